"""Time resamplers that let the first frame pass, so that 1 + n frames become 1 + 2n, and back."""

import numpy as np
from torch import Tensor

from ..span import POINT, Box, Span
from ..weight import Weight
from .base import Op
from .conv import Conv
from .resample import spread


class TimeDown(Conv):
    """Output 0 is frame 0. Output j is the kernel over frames 2j - 2 to 2j."""

    def __init__(self, weight: Weight, bias: Weight | None) -> None:
        super().__init__(weight, bias, (Span(kernel=3, stride=2, before=2), POINT, POINT))

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        result = super().run(box, *windows)
        if box[0].start == 0:
            result[0] = windows[0][2]
        return result


class TimeUp(Op):
    """Output 0 is frame 0. Each later frame gives two, from a causal kernel whose history leaves frame 0 out."""

    launches = 3

    def __init__(self, weight: Weight, bias: Weight | None) -> None:
        self.conv = Conv(weight, bias, (Span(kernel=3, before=2), POINT, POINT))
        self.spans = ((Span(kernel=3, before=2, up=2, drop=1), POINT, POINT),)
        self.channels, self.weights = self.conv.in_channels, self.conv.weights
        self.flops_per_cell, self.unfolded_per_cell = self.conv.flops_per_cell / 2, self.conv.unfolded_per_cell

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        (window,) = windows
        first = -self.spans[0][0].needs(box[0].start, box[0].stop)[0]  # where frame 0 lies in the window
        history = window
        if first >= 0:
            history = window.clone()
            history[first] = 0
        pairs = self.conv.run(box, history)
        del history
        result = spread(pairs, box, self.spans[0], "dt dy dx c")
        if box[0].start == 0:
            result[0] = window[first]
        return result

    def result_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray:
        return 2 * window_cells * self.channels

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        return 2 * window_cells * self.channels
