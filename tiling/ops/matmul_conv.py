"""A wide CPU convolution on a small box, as plain matrix products.

oneDNN rearranges the whole kernel at every call, which takes longer than the convolution when there are few cells.
"""

import math

import numpy as np
from torch import Tensor

from ..span import Box, extent
from .conv import Conv

_MAX_CELLS = 512


class MatmulConv(Conv):
    """Stands in for a convolution of stride 1."""

    def __init__(self, conv: Conv) -> None:
        super().__init__(conv.weight, conv.bias, conv.spans[0])
        self.columns = self.kernel[1] * self.kernel[2] * self.in_channels

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        size = [extent(part) for part in box]
        if math.prod(size) > _MAX_CELLS:
            return super().run(box, *windows)
        (window,) = windows
        # A view, because kernels are stored channels-last.
        weight = self.weight.get().movedim(1, -1).reshape(self.channels, self.kernel[0], self.columns)
        patches = window.unfold(1, self.kernel[1], 1).unfold(2, self.kernel[2], 1).movedim(3, 5)
        result = window.new_zeros(math.prod(size), self.channels)
        for tap in range(self.kernel[0]):
            result.addmm_(patches[tap : tap + size[0]].reshape(-1, self.columns), weight[:, tap].T)
        return (result.add_(self.bias.get()) if self.bias else result).view(*size, -1)

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        plain = super().scratch_elements(window_cells, box_cells)
        return np.maximum(plain, np.minimum(box_cells, _MAX_CELLS) * self.columns)
