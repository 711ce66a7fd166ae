"""The schedule for time of a graph that leaves repeated frames out."""

import math

import numpy as np

from .schedule import ENDLESS, Axis
from .span import Box
from .wiring import Wiring


class PacedAxis(Axis):
    """A schedule whose steps go through the whole clip's time, and give each value the frames that are due in them.

    No block is therefore longer than it would be in a moving clip, however long the run that a layer restores.
    """

    def __init__(self, wiring: Wiring, boxes: list[Box]) -> None:
        super().__init__(wiring, boxes, 0)
        self.times = wiring.graph.frame_times
        first_frame = int(self.times[0][boxes[0][0].start])
        last_frame = max(int(times[boxes[value][0].stop - 1]) for value, times in self.times.items())
        self.origin = first_frame // self.cells_per_unit * self.cells_per_unit
        self.units = (last_frame - self.origin) // self.cells_per_unit + 1

    def count(self, tile: int) -> int:
        return math.ceil(self.units / tile)

    def sample(self, tile: int) -> tuple[np.ndarray, np.ndarray]:
        """Return every step, each standing for itself alone, because any two steps may differ."""
        steps = np.arange(self.count(tile))
        return steps, np.ones_like(steps)

    def _available_cells(self, tiles: np.ndarray, steps: np.ndarray) -> dict[int, np.ndarray]:
        units_done = steps * tiles
        clip_frames = self.origin + units_done * self.cells_per_unit
        return {
            value: np.where(units_done < self.units, np.searchsorted(times, clip_frames), ENDLESS)
            for value, times in self.times.items()
        }
