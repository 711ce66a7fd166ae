"""The tile lengths that are tried along one axis, and the lengths that each gives every value."""

import math

import numpy as np

from ..graph.schedule import Axis, Range, busy_range
from ..kernels.base import Lengths
from .request import Request

_TILES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)  # latent cells
_MAX_STEPS = 4096  # along one axis, unless the user asks for more


class Candidates:
    """Figures are arrays [value, ...], with the candidates on their own axis of a grid [time, height, width]."""

    def __init__(self, request: Request, axis: Axis, number: int) -> None:
        self._shape = [-1 if other == number else 1 for other in range(3)]
        asked = _asked(request, axis.units, number)
        self.tiles = sorted({*asked, axis.units}) if number else asked  # attention takes whole frames regardless
        self.asked = np.isin(self.tiles, asked).reshape(self._shape)
        self.whole = (np.array(self.tiles) >= axis.units).reshape(self._shape)

        samples = [axis.sample(tile) for tile in self.tiles]
        counts = [len(steps) for steps, _ in samples]
        steps, self._repeats = map(np.concatenate, zip(*samples, strict=True))
        self._starts = np.cumsum([0, *counts[:-1]])
        schedule = axis.schedule(np.repeat(self.tiles, counts), steps)
        moved_tails = Range(schedule.tail.lo, np.where(schedule.idle, schedule.tail.lo, schedule.tail.hi))
        self.block, self.tail = self._lengths(schedule.block), self._lengths(moved_tails)
        self.read, self.buffer = self._lengths(schedule.read), self._lengths(schedule.buffer)
        self._steps, self._busy = steps, schedule.block.length > 0

    def step_count(self, candidate: int, layers: range) -> int:
        columns = slice(*[*self._starts, None][candidate : candidate + 2])
        return len(busy_range(self._steps[columns], self._repeats[columns], self._busy[:, columns], layers))

    def _lengths(self, ranges: Range) -> Lengths:
        length = ranges.length
        changed = length != np.roll(length, 1, axis=1)
        changed[:, self._starts] = True
        figures = [np.maximum.reduceat(length, self._starts, axis=1)]
        for summed in length * self._repeats, (length > 0) * self._repeats, 1 * (changed & (length > 0)):
            figures.append(np.add.reduceat(summed, self._starts, axis=1))
        figures[3] = np.minimum(figures[3], figures[0])  # a length that comes back is no new kind
        shape = [len(self.tiles) if side < 0 else 1 for side in self._shape]
        return Lengths(*(figure.astype(np.float64).reshape(-1, *shape) for figure in figures))  # int64 would overflow


def of_value(lengths: Lengths, value: int | list[int]) -> Lengths:
    return Lengths(*(figure[value] for figure in lengths))  # type: ignore[index]


def _asked(request: Request, units: int, axis: int) -> list[int]:
    given = request.tile_side if axis else request.tile_frames
    if given and axis == 0 and request.overlap is not None:
        return [given]
    if given and not request.at_most:
        return [min(given, units)]
    most = min(given or units, units)
    sizes = {*_TILES, most, math.ceil(units / 2), math.ceil(units / 3)}
    return sorted(size for size in sizes if size == most or units / _MAX_STEPS <= size < most)
