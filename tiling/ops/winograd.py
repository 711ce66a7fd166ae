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
_BUFFER_ELEMENTS = 2**20  # of one scratch buffer, so that a chunk stays in cache
_MIN_ROWS = 96  # of one matrix product: with fewer, it waits for the weights to arrive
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

    def __init__(self, conv: Conv) -> None:
        self.spans, self.channels, self.in_channels, self.bias = conv.spans, conv.channels, conv.in_channels, conv.bias
        self.time_taps, self.kernel = conv.kernel[:2]
        self.side = PATCH + self.kernel - 1
        self.points = self.side**2
        shape = (self.time_taps, self.points, self.in_channels, self.channels)
        self.weight = conv.weight.derive("winograd", shape, self._transform_kernel)
        self.weights = (self.weight, self.bias) if self.bias else (self.weight,)
        transforms = self.points * (self.points * self.in_channels + PATCH**2 * self.channels)
        self.flops_per_cell = 2 * (self.weight.elements + transforms) / PATCH**2
        self.rows = max(_MIN_ROWS, _BUFFER_ELEMENTS // (self.points * max(self.channels, self.in_channels)))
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

        time = self.spans[0][0]
        blank_frames = time.before - box[0].start if time.mode == "zeros" else 0
        dy, dx, halo = step_y * PATCH, step_x * PATCH, self.kernel - 1
        for t, y, x in itertools.product(range(0, frames, step_t), range(0, height, dy), range(0, width, dx)):
            blank = max(0, blank_frames - t)
            source = window[t + blank : t + step_t + self.time_taps - 1, y : y + dy + halo, x : x + dx + halo]
            self._chunk(source, result[t : t + step_t, y : y + dy, x : x + dx], blank, *buffers)
        return result

    def _chunk(self, source: Tensor, target: Tensor, blank: int, one: Tensor, two: Tensor) -> None:
        """`source` lacks its first `blank` frames, which are zero padding. `one` and `two` are scratch."""
        to_points, _, from_points = _transforms(self.kernel, source.dtype)
        frames, height, width, _ = target.shape
        spare_y, spare_x = -height % PATCH, -width % PATCH
        if spare_y or spare_x:
            length, rows_in, columns_in, channels = source.shape
            padded = _front(two, length, rows_in + spare_y, columns_in + spare_x, channels).zero_()
            padded[:, :rows_in, :columns_in] = source
            source = padded
        patches = source.unfold(1, self.side, PATCH).unfold(2, self.side, PATCH).permute(4, 5, 0, 1, 2, 3)
        down, across = patches.shape[3:5]
        count = down * across

        gathered = _front(one, *patches.shape).copy_(patches).view(self.points, -1)
        inputs = torch.mm(to_points, gathered, out=_front(two, *gathered.shape)).view(self.points, -1, self.in_channels)
        products, weight = _front(one, self.points, frames * count, self.channels), self.weight.get()
        for tap in reversed(range(self.time_taps)):
            skip = max(0, blank - tap)  # output frames for which this tap meets only padding
            rows = inputs[:, (skip + tap - blank) * count : (frames + tap - blank) * count]
            if tap == self.time_taps - 1:
                torch.bmm(rows, weight[tap], out=products)
            elif skip < frames:
                products[:, skip * count :].baddbmm_(rows, weight[tap])

        flat = products.view(self.points, -1)
        outputs = torch.mm(from_points, flat, out=_front(two, PATCH**2, flat.shape[1]))
        outputs = outputs.view(PATCH, PATCH, frames, down, across, -1).permute(2, 3, 0, 4, 1, 5)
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
