"""Convolution, and the two rewrites of it that need fewer multiplies."""

import functools

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from ..devices import torch_release
from ..span import POINT, Box, Span, Spans
from ..weight import Weight
from .base import Op
from .resample import DepthToSpace


def channels_last(weight: Tensor) -> Tensor:
    """A 2-D or 3-D kernel in the memory order of the blocks, so that no backend has to transpose either."""
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


class Conv(Op):
    """`weight` is [out, in, kt, kh, kw], or [out, in, kh, kw] where it is one frame long."""

    launches = 2  # cuDNN adds the bias separately

    def __init__(self, weight: Weight, bias: Weight | None, spans: Spans) -> None:
        self.weight, self.bias, self.spans = weight, bias, (spans,)
        self.weights = (weight, bias) if bias else (weight,)
        self.channels, self.in_channels = weight.shape[:2]
        self.kernel = tuple(span.kernel for span in spans)
        self.stride = tuple(span.stride for span in spans)
        self.flops_per_cell = 2 * weight.elements
        self.unfolded_per_cell = 0 if self.kernel == (1, 1, 1) else weight.elements // self.channels

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        (window,) = windows
        weight, bias = self.weight.get(), self.bias.get() if self.bias else None
        if self.kernel == (1, 1, 1):
            rows = functional.linear(window.reshape(-1, self.in_channels), weight.flatten(1), bias)
            return rows.unflatten(0, window.shape[:3])
        window = window.contiguous()
        if self.kernel[0] == 1:
            return functional.conv2d(window.movedim(3, 1), weight, bias, self.stride[1:]).movedim(1, 3)
        return _conv3d(window[None].movedim(4, 1), weight, bias, self.stride)[0].movedim(0, 3)

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        # A padded window of stride 1 is a fresh, whole buffer. Any other may have to be made contiguous.
        padded = any(span.before for span in self.spans[0]) and self.stride == (1, 1, 1)
        return 0 if padded else window_cells * self.in_channels

    def for_one_frame(self) -> "Conv":
        """The 2-D convolution that gives the same result on a clip of one frame."""
        time, *space = self.spans[0]

        def flatten(weight: Tensor) -> Tensor:
            return channels_last(weight[:, :, time.before] if time.mode == "zeros" else weight.sum(2))

        shape = (self.channels, self.in_channels, *self.kernel[1:])
        return Conv(self.weight.derive("still", shape, flatten), self.bias, (POINT, space[0], space[1]))


def fold_upsampling(weight: Weight, bias: Weight | None) -> tuple[Conv, DepthToSpace]:
    """Nearest 2x and a zero-padded 3x3 convolution, as a 2x2 one with four times the outputs: 4/9 of the multiplies.

    Along one axis, outputs 2i - 1 and 2i both read inputs i - 1 and i, with taps (a + b, c) and (a, b + c).
    """
    channels, in_channels = weight.shape[:2]

    def fold(kernel: Tensor) -> Tensor:
        wide = kernel.to(torch.promote_types(kernel.dtype, torch.float32))
        taps = wide.new_tensor([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])  # [output, input, tap]
        # Sums, not a matrix product, which a GPU may round to TF32.
        rows = (wide[:, :, None, None] * taps[..., None]).sum(4)  # [out, in, dy, ky, 3]
        both = (rows[..., None, None, :] * taps).sum(-1)
        return channels_last(rearrange(both, "o i dy ky dx kx -> (dy dx o) i ky kx").to(kernel.dtype))

    pair = Span(kernel=2, before=1, after=1)
    conv = Conv(
        weight.derive("folded", (4 * channels, in_channels, 2, 2), fold),
        bias.derive("folded", (4 * channels,), lambda values: values.repeat(4)) if bias else None,
        (POINT, pair, pair),
    )
    double = Span(up=2, drop=1, drop_after=1)
    return conv, DepthToSpace(conv.channels, (POINT, double, double), "dt dy dx c")


def _conv3d(clip: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...]) -> Tensor:
    if clip.is_cuda and not torch.backends.cudnn.enabled:
        result = functional.conv3d(clip, weight, None, stride)  # torch's own kernel takes a launch per bias value
    elif clip.is_cuda and clip.dtype in (torch.float16, torch.bfloat16) and _torch_avoids_cudnn():
        result = torch.cudnn_convolution(clip, weight, (0, 0, 0), stride, (1, 1, 1), 1, False, False, True)
    else:
        return functional.conv3d(clip, weight, bias, stride)
    return result if bias is None else result.add_(bias.view(-1, 1, 1, 1))


@functools.cache
def _torch_avoids_cudnn() -> bool:
    """These versions send half-precision conv3d to a kernel that takes 3x the memory (pytorch/pytorch#166643)."""
    cudnn = (torch.backends.cudnn.version() or 0) if torch.version.cuda else 0
    return (2, 9) <= torch_release() <= (2, 10) and 91002 <= cudnn < 91500
