"""The schedule for time of a graph that leaves repeated frames out."""

import math

import numpy as np

from .schedule import ENDLESS, Axis
from .span import Box
from .wiring import Wiring


class PacedAxis(Axis):
    """Its steps go through the whole clip's time, and each value gets those of its frames that are due in a step.

    So no block is longer than it would be in a moving clip, however long the run that a layer restores.
    """

    def __init__(self, wiring: Wiring, boxes: list[Box]) -> None:
        super().__init__(wiring, boxes, 0)
        self.times = wiring.graph.frame_times
        first = int(self.times[0][boxes[0][0].start])
        last = max(int(times[boxes[value][0].stop - 1]) for value, times in self.times.items())
        self.origin = first // self.cell * self.cell
        self.units = (last - self.origin) // self.cell + 1

    def count(self, tile: int) -> int:
        return math.ceil(self.units / tile)

    def sample(self, tile: int) -> tuple[np.ndarray, np.ndarray]:
        """Any two steps may differ, so all are taken."""
        steps = np.arange(self.count(tile))
        return steps, np.ones_like(steps)

    def _arrived(self, tiles: np.ndarray, steps: np.ndarray) -> dict[int, np.ndarray]:
        units = steps * tiles
        now = self.origin + units * self.cell
        return {
            value: np.where(units < self.units, np.searchsorted(times, now), ENDLESS)
            for value, times in self.times.items()
        }
