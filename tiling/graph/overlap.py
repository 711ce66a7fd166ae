"""stable-diffusion.cpp's schedule for time, which is not exact. Only `temporal_overlap` asks for it."""

import math

import numpy as np

from .schedule import Axis, Range
from .span import whole
from .wiring import Wiring


class OverlapAxis(Axis):
    """A schedule for time in which each step keeps its past, but treats its own end as the end of the clip.

    A step's last `overlap` units are only look-ahead: the next step starts before them. The schedule always covers the
    whole clip.
    """

    def __init__(self, wiring: Wiring, overlap: int) -> None:
        super().__init__(wiring, [whole(size) for size in wiring.graph.sizes], 0)
        self.overlap = min(overlap, self.units - 1)

    def count(self, tile: int) -> int:
        return math.ceil((self.units - self.overlap) / (tile - self.overlap))

    def _blocks(self, tiles: np.ndarray, steps: np.ndarray) -> tuple[Range, np.ndarray]:
        starts = steps * (tiles - self.overlap)
        ends = starts + tiles
        starts = np.where(starts < self.units - self.overlap, starts, self.units)
        bounds = np.zeros((len(self.box_starts), 2, len(steps)), dtype=np.int64)  # [value, start or end, step]
        bounds[0, 0] = np.minimum(starts, self.units)
        bounds[0, 1] = np.minimum(ends, self.units)
        for source, target, span in self.edges:
            bounds[target] = np.maximum(span.size(bounds[source]), 0)
        return Range(bounds[:, 0], bounds[:, 1]), bounds[:, 1].copy()
