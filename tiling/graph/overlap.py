"""stable-diffusion.cpp's schedule for time, which is not exact. Only `temporal_overlap` asks for it."""

import math

import numpy as np

from .schedule import Axis, Range
from .span import whole
from .wiring import Wiring


class OverlapAxis(Axis):
    """Each step keeps its past but treats its own end as the end of the clip. Its last `overlap` units are only
    look-ahead: the next step starts before them. It always covers the whole clip."""

    def __init__(self, wiring: Wiring, overlap: int) -> None:
        super().__init__(wiring, [whole(size) for size in wiring.graph.sizes], 0)
        self.overlap = min(overlap, self.units - 1)

    def count(self, tile: int) -> int:
        return math.ceil((self.units - self.overlap) / (tile - self.overlap))

    def _blocks(self, tiles: np.ndarray, steps: np.ndarray) -> tuple[Range, np.ndarray]:
        starts = steps * (tiles - self.overlap)
        bounds = np.zeros((len(self.floor), 2, len(steps)), dtype=np.int64)
        bounds[0] = np.where(starts < self.units - self.overlap, starts, self.units), starts + tiles
        bounds[0] = np.minimum(bounds[0], self.units)
        for source, target, span in self.edges:
            bounds[target] = np.maximum(span.size(bounds[source]), 0)
        return Range(bounds[:, 0], bounds[:, 1]), bounds[:, 1].copy()
