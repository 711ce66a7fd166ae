"""Convolutions, and the ways in which their filters follow from stored weights."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..span import POINT, Size, Span, Spans
from ..weight import Weight
from .base import Op
from .resample import DepthToSpace


def channels_last(weight: Tensor) -> Tensor:
    """A 2-D or 3-D filter in the memory order of the blocks, so that no backend has to transpose either."""
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclass(frozen=True)
class Conv(Op):
    """`weight` is [out, in, kt, kh, kw], or [out, in, kh, kw]. Outputs past `channels` are not computed."""

    in_channels: int
    weight: Weight
    bias: Weight | None
    reach: Spans
    tolerant: bool = False  # in half precision, the network stays exact if this layer rounds a few times more
    still: Span | None = None  # the time span that a clip of one frame made needless

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    @functools.cached_property
    def filter_size(self) -> Size:
        return self.reach[0].kernel, self.reach[1].kernel, self.reach[2].kernel

    @functools.cached_property
    def stride(self) -> Size:
        return self.reach[0].stride, self.reach[1].stride, self.reach[2].stride

    @functools.cached_property
    def depth(self) -> int:
        """The products in one output."""
        return math.prod(self.filter_size) * self.in_channels

    @property
    def cell_flops(self) -> float:
        return 2 * self.depth * self.channels

    def for_one_frame(self) -> "Conv":
        """The 2-D convolution that gives the same result on a clip of one frame."""
        return replace(self, reach=(POINT, self.reach[1], self.reach[2]), still=self.reach[0])

    def filters(self, stored: Tensor, outputs: slice) -> Tensor:
        """[outputs, kt, kh, kw, in], contiguous."""
        filters = self._rearranged(
            stored.movedim(1, -1) if stored.ndim == 5 else stored.movedim(1, -1)[:, None], outputs
        )
        if self.still and self.still.mode == "zeros":
            filters = filters[:, self.still.before, None].clone()  # a view would keep the other frames' taps
        elif self.still:
            filters = filters.sum(1, keepdim=True)
        return filters.contiguous()

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        return stored[outputs]

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        """The most that `filters` allocates for so many outputs. With 0, it gives a view."""
        if not self.still:
            return 0
        widened = self.still.mode != "zeros" and itemsize < 4  # a CPU sums half precision in float32 copies
        return outputs * self.depth * (itemsize + widened * (self.still.kernel + 1) * 4)


@dataclass(frozen=True)
class PairedConv(Conv):
    """Stored as a 2-D convolution of this frame and the one before, side by side in its channels."""

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        now, before = stored[outputs].chunk(2, dim=4)
        return torch.cat([before, now], dim=1, out=stored.new_empty(len(now), 2, *now.shape[2:]))

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        return 2 * outputs * self.weight.elements // self.channels * itemsize


@dataclass(frozen=True)
class FoldedConv(Conv):
    """Nearest 2x and a zero-padded 3x3 convolution, as a 2x2 one with four times the outputs: 4/9 of the multiplies.

    Along one axis, outputs 2i - 1 and 2i both read inputs i - 1 and i, with taps (a + b, c) and (a, b + c).
    """

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        filters = stored.new_empty(outputs.stop - outputs.start, 1, 2, 2, self.in_channels)
        for place in range(outputs.start // len(stored), math.ceil(outputs.stop / len(stored))):
            first = place * len(stored)
            lo, hi = max(outputs.start, first), min(outputs.stop, first + len(stored))
            taps = stored[lo - first : hi - first].to(torch.promote_types(stored.dtype, torch.float32))
            for axis, second in (2, place // 2), (3, place % 2):
                a, b, c = taps.unbind(axis)
                taps = torch.stack([a, b + c] if second else [a + b, c], dim=axis)
            filters[lo - outputs.start : hi - outputs.start] = taps
            del a, b, c
        return filters

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        taps = min(outputs, self.channels // 4) * self.in_channels * (4 + 9 + 3 + 6) * max(4, itemsize)
        return outputs * self.depth * itemsize + taps


def fold_upsampling(weight: Weight, bias: Weight | None) -> tuple[FoldedConv, DepthToSpace]:
    channels, in_channels = weight.shape[:2]
    pair, double = Span(kernel=2, before=1, after=1), Span(up=2, drop=1, drop_after=1)
    bias = bias and Weight(f"{bias.name} x4", (4 * channels,), _four_times, (bias,))
    conv = FoldedConv(4 * channels, in_channels, weight, bias, (POINT, pair, pair))
    return conv, DepthToSpace(channels, (POINT, double, double), "dt dy dx c")


def _four_times(bias: Tensor) -> Tensor:
    return bias.repeat(4)
