"""Winograd convolution in height and width: 4x4 outputs from 36 multiplies in place of 144.

Each frame is transformed once and used by every time tap. The rounding is fine in float32, not in half precision.
"""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from ..span import Box, extent
from .base import Op
from .conv import Conv

PATCH = 4  # outputs along each side of a patch
_POINTS = (0, 1, -1, 0.5, -2)  # small and of mixed size, which rounds better than 0, 1, -1, 2, -2
_MIN_ROWS, _MAX_ROWS = 48, 256  # of one matrix product: few wait for the weights to arrive, many leave the cache
_MAX_FRAMES = 32


@functools.cache
def _transforms(kernel: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The 2-D Cook-Toom matrices for a patch's inputs, for the kernel and for the patch's outputs."""
    side = PATCH + kernel - 1

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(_POINTS[: side - 1], terms, increasing=True), at_infinity])

    matrices = np.linalg.inv(evaluate(side)).T, evaluate(kernel), evaluate(PATCH).T
    inputs, kernels, outputs = (torch.from_numpy(np.kron(m, m)).to(dtype).contiguous() for m in matrices)
    return inputs, kernels, outputs


class WinogradConv(Op):
    """Stands in for a CPU convolution of stride 1 that is 2x2 or 3x3 in space."""

    quantum = (1, PATCH, PATCH)
    launches = 20

    def __init__(self, conv: Conv, scratch_elements: float = math.inf) -> None:
        """It works in chunks that take about `scratch_elements`, if that leaves them of a useful size."""
        self.spans, self.channels, self.in_channels, self.bias = conv.spans, conv.channels, conv.in_channels, conv.bias
        self.time_taps, self.kernel = conv.kernel[:2]
        self.side = PATCH + self.kernel - 1
        self.points = self.side**2
        shape = (self.time_taps, self.points, self.in_channels, self.channels)
        self.weight = conv.weight.derive("winograd", shape, self._transform_kernel)
        self.weights = (self.weight, self.bias) if self.bias else (self.weight,)
        transforms = self.points * (self.points * self.in_channels + PATCH**2 * self.channels)
        self.flops_per_cell = 2 * (self.weight.elements + transforms) / PATCH**2
        row_elements = 3 * self.points * max(self.channels, self.in_channels)
        self.rows = int(min(_MAX_ROWS, max(_MIN_ROWS, scratch_elements / row_elements)))
        self.input_rows = self.rows * 3 // 2 if self.time_taps > 1 else self.rows  # with the time halo

    @staticmethod
    def suits(conv: Conv) -> bool:
        return conv.stride == (1, 1, 1) and conv.kernel[1:] in ((2, 2), (3, 3))

    def _transform_kernel(self, weight: Tensor) -> Tensor:
        taps = weight.reshape(self.channels, self.in_channels, self.time_taps, -1).permute(2, 3, 1, 0)
        transformed = _transforms(self.kernel, weight.dtype)[1] @ taps.flatten(2)
        return transformed.unflatten(2, (self.in_channels, self.channels))

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        (window,) = windows
        frames, height, width = (extent(part) for part in box)
        result = window.new_empty(frames, height, width, self.channels)

        # A chunk is as many frames as possible, because each chunk transforms its time halo again.
        step_t = _even_step(frames, _MAX_FRAMES)
        patches = min(self.rows // step_t, self.input_rows // (step_t + self.time_taps - 1))
        step_x = _even_step(math.ceil(width / PATCH), patches)
        step_y = _even_step(math.ceil(height / PATCH), patches // step_x)
        planes = max((step_t + self.time_taps - 1) * self.in_channels, step_t * self.channels)
        buffers = window.new_empty(2, self.points * step_y * step_x * planes)

        dy, dx, halo = step_y * PATCH, step_x * PATCH, self.kernel - 1
        for t, y, x in itertools.product(range(0, frames, step_t), range(0, height, dy), range(0, width, dx)):
            source = window[t : t + step_t + self.time_taps - 1, y : y + dy + halo, x : x + dx + halo]
            self._chunk(source, result[t : t + step_t, y : y + dy, x : x + dx], *buffers)
        return result

    def _chunk(self, source: Tensor, target: Tensor, one: Tensor, two: Tensor) -> None:
        """`one` and `two` are scratch. Every product is a batch of small ones, which BLAS runs fastest."""
        to_points, _, from_points = _transforms(self.kernel, source.dtype)
        frames, height, width, _ = target.shape
        spare_y, spare_x = -height % PATCH, -width % PATCH
        if spare_y or spare_x:
            length, rows_in, columns_in, channels = source.shape
            padded = _front(two, length, rows_in + spare_y, columns_in + spare_x, channels).zero_()
            padded[:, :rows_in, :columns_in] = source
            source = padded
        patches = source.unfold(1, self.side, PATCH).unfold(2, self.side, PATCH).movedim(3, 5)  # [t, y, x, 6, 6, C]
        down, across = patches.shape[1:3]
        per_frame, rows = down * across, frames * down * across

        gathered = _front(one, *patches.shape).copy_(patches).view(-1, self.points, self.in_channels)
        inputs = torch.bmm(to_points.expand(len(gathered), -1, -1), gathered, out=_front(two, *gathered.shape))
        products, weight = _front(one, self.points, rows, self.channels), self.weight.get()
        for tap in range(self.time_taps):
            later = inputs[tap * per_frame : tap * per_frame + rows].transpose(0, 1)
            products.baddbmm_(later, weight[tap], beta=1 if tap else 0)
        outputs = _front(two, rows, PATCH**2, self.channels)
        torch.bmm(from_points.expand(rows, -1, -1), products.transpose(0, 1), out=outputs)

        outputs = outputs.view(frames, down, across, PATCH, PATCH, -1).transpose(2, 3)
        whole = _front(one, frames, down * PATCH, across * PATCH, self.channels) if spare_y or spare_x else target
        torch.add(outputs, self.bias.get() if self.bias else 0, out=whole.view(outputs.shape))
        if whole is not target:
            target.copy_(whole[:, :height, :width])

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        rows = window_cells / self.kernel**2  # no patch has a smaller window than this
        inputs = self.in_channels * np.minimum(rows, self.input_rows)
        return 2 * self.points * np.maximum(inputs, self.channels * np.minimum(rows, self.rows))


def _even_step(total: int, most: int) -> int:
    """The step that covers `total` in the fewest, most equal parts of at most `most`."""
    return math.ceil(total / math.ceil(total / max(1, most)))


def _front(buffer: Tensor, *shape: int) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)
