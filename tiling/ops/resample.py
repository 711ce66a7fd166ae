"""Moving values between channels and positions.

An `order` names the parts of the channel index, slowest first: "c dt dy dx" is torch's pixel shuffle.
"""

import math

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..span import POINTWISE, Box, Spans, extent
from ..weight import Weight
from .base import Op


def spread(window: Tensor, box: Box, spans: Spans, order: str) -> Tensor:
    """Depth-to-space of `window`, cut to `box`."""
    dt, dy, dx = (span.up for span in spans)
    groups = rearrange(window, f"t y x ({order}) -> (t dt) (y dy) (x dx) c", dt=dt, dy=dy, dx=dx)
    starts = [(part.start + span.drop) % span.up for part, span in zip(box, spans, strict=True)]
    return groups[tuple(slice(start, start + extent(part)) for start, part in zip(starts, box, strict=True))]


class DepthToSpace(Op):
    def __init__(self, in_channels: int, spans: Spans, order: str) -> None:
        self.in_channels, self.spans, self.order = in_channels, (spans,), order
        self.channels = in_channels // math.prod(span.up for span in spans)

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        return spread(windows[0], box, self.spans[0], self.order)

    def result_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray:
        return window_cells * self.in_channels


class SpaceToDepth(Op):
    """With `average_to`, runs of consecutive channels are then averaged down to that many."""

    launches = 2

    def __init__(self, in_channels: int, spans: Spans, order: str, average_to: int | None = None) -> None:
        self.spans, self.order = (spans,), order
        self.depth = in_channels * math.prod(span.stride for span in spans)
        self.channels = average_to or self.depth

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        dt, dy, dx = (span.stride for span in self.spans[0])
        deep = rearrange(windows[0], f"(t dt) (y dy) (x dx) c -> t y x ({self.order})", dt=dt, dy=dy, dx=dx)
        return deep if self.channels == self.depth else deep.unflatten(3, (self.channels, -1)).mean(4)

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        return 0 if self.channels == self.depth else box_cells * self.depth


class AddUpsampled(Op):
    """Adds a low-resolution skip connection, spread out by a table of its channels.

    It is one operation so that the skip waits for the main path at the low resolution, where its tails are small.
    """

    in_place = True
    launches = 3

    def __init__(self, channels: int, spans: Spans, table: Weight) -> None:
        """`table` is [dt * dy * dx * channels]: which channel of the skip goes to each place."""
        self.channels, self.spans, self.table, self.weights = channels, (POINTWISE, spans), table, (table,)

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        main, skip = windows
        picked = torch.gather(skip, 3, self.table.get().expand(*skip.shape[:3], -1))
        return main.add_(spread(picked, box, self.spans[1], "dt dy dx c"))

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        return 2 * window_cells * self.table.elements
