"""The tile lengths that are tried along one axis, and the lengths that each gives every value."""

import math

import numpy as np

from ..graph.schedule import Axis, Range, busy_range
from ..kernels.base import Lengths
from .request import Request

_TILES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)  # latent cells
_MAX_STEPS = 4096  # along one axis, unless the user asks for more


class Candidates:
    """The candidate tile lengths of one axis, and the blocks, tails, reads and buffers that each leads to.

    Those four are `Lengths` of arrays [value, time tile, height tile, width tile]. Only this axis's own dimension of
    the last three is longer than 1, so the arrays of the three axes broadcast to the grid of all candidate tiles.
    """

    def __init__(self, request: Request, axis: Axis, axis_number: int) -> None:
        asked_tiles = _asked_tiles(request, axis.units, axis_number)
        if axis_number == 0:
            self.tiles = asked_tiles
        else:  # attention takes whole frames, whatever was asked for
            self.tiles = sorted({*asked_tiles, axis.units})
        self._grid_shape = [len(self.tiles) if other == axis_number else 1 for other in range(3)]
        self.is_asked = np.isin(self.tiles, asked_tiles).reshape(self._grid_shape)
        self.is_whole = (np.array(self.tiles) >= axis.units).reshape(self._grid_shape)

        # One schedule serves all candidates. Its columns are the sampled steps of one candidate after another.
        samples = [axis.sample(tile) for tile in self.tiles]
        column_counts = [len(steps) for steps, _ in samples]
        self._steps = np.concatenate([steps for steps, _ in samples])
        self._repeats = np.concatenate([repeats for _, repeats in samples])  # how many steps each column stands for
        self._first_columns = np.cumsum([0, *column_counts[:-1]])
        schedule = axis.schedule(np.repeat(self.tiles, column_counts), self._steps)
        self._busy = schedule.block.length > 0

        # The tails of an idle value stay where they are, so they count as empty.
        moved_tails = Range(schedule.tail.lo, np.where(schedule.idle, schedule.tail.lo, schedule.tail.hi))
        self.block = self._summarise(schedule.block)
        self.tail = self._summarise(moved_tails)
        self.read = self._summarise(schedule.read)
        self.buffer = self._summarise(schedule.buffer)

    def step_count(self, candidate: int, layers: range) -> int:
        """Count the steps that these layers take along this axis, with the tile of this index."""
        is_last = candidate == len(self.tiles) - 1
        columns = slice(self._first_columns[candidate], None if is_last else self._first_columns[candidate + 1])
        return len(busy_range(self._steps[columns], self._repeats[columns], self._busy[:, columns], layers))

    def _summarise(self, ranges: Range) -> Lengths:
        """Reduce ranges [value, column] to their longest and total length, number and kinds, for each candidate."""
        first_columns = self._first_columns
        length = ranges.length
        is_used = length > 0
        is_new_length = length != np.roll(length, 1, axis=1)
        is_new_length[:, first_columns] = True

        most = np.maximum.reduceat(length, first_columns, axis=1)
        total = np.add.reduceat(length * self._repeats, first_columns, axis=1)
        boxes = np.add.reduceat(is_used * self._repeats, first_columns, axis=1)
        changes = np.add.reduceat((is_new_length & is_used).astype(np.int64), first_columns, axis=1)
        kinds = np.minimum(changes, most)  # a length that comes back is no new kind

        # They are floats, because their products would overflow int64.
        figures = most, total, boxes, kinds
        return Lengths(*(figure.astype(np.float64).reshape(-1, *self._grid_shape) for figure in figures))


def of_value(lengths: Lengths, value: int | list[int]) -> Lengths:
    """Select one value, or a list of them, from lengths whose first dimension is the value."""
    return Lengths(*(figure[value] for figure in lengths))  # type: ignore[index]


def _asked_tiles(request: Request, axis_cells: int, axis_number: int) -> list[int]:
    """Return the tile lengths that the request allows along an axis of so many latent cells, shortest first."""
    is_time = axis_number == 0
    given = request.tile_frames if is_time else request.tile_side
    if given and is_time and request.overlap is not None:
        return [given]
    if given and not request.at_most:
        return [min(given, axis_cells)]
    if is_time and request.is_live and request.stream:
        axis_cells = given or request.stream.slab_frames
    longest = min(given or axis_cells, axis_cells)
    lengths = {*_TILES, longest, math.ceil(axis_cells / 2), math.ceil(axis_cells / 3)}
    return sorted(length for length in lengths if length == longest or axis_cells / _MAX_STEPS <= length < longest)
