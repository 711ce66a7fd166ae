"""The schedule for time of a clip that arrives piece by piece, and whose end is not known until it comes."""

import numpy as np

from .schedule import Axis, Range, Schedule
from .span import Box, Span
from .wiring import Wiring

LIVE_UNITS = 2**34  # the graph of such a clip is built for this length, which no clip reaches


class LiveAxis(Axis):
    """A schedule that is told each step just before it runs. To the planner, it is that of tiles of equal length.

    No step crosses from one of those tiles into the next. So each is a part of a step that the planner has priced, and
    fits in the same buffers. The first unit has only `first_cells` cells, so that each unit completes a latent frame.
    """

    steps_per_page = 1

    def __init__(self, wiring: Wiring, boxes: list[Box], first_cells: int) -> None:
        super().__init__(wiring, boxes, 0)
        self.origin = first_cells - self.cells_per_unit
        self._cells_before = 0  # of the input, before the step that runs now
        self._cells_after = 0
        self._schedule: Schedule | None = None  # of that step, which every segment asks for

    @property
    def read_cells(self) -> int:
        """The cells of the input that the steps so far have taken."""
        return self._cells_after

    def whole_units_of(self, cells: int) -> int:
        """Return how many of so many cells of the input make whole units."""
        return max(0, cells - (cells - self.origin) % self.cells_per_unit)

    def outputs_from(self, cells: int) -> int:
        """Return how many cells of the output so many of the input determine."""
        return int(self._done_cells({0: np.array([cells])})[-1, 0])

    def step_towards(self, cells: float, tile: int) -> None:
        """Begin the next step. It takes the input up to `cells`, or to the end of its tile if that comes first."""
        tile_cells = tile * self.cells_per_unit
        tile_end = self._cells_after + tile_cells - (self._cells_after - self.origin) % tile_cells
        self._cells_before = self._cells_after
        self._cells_after = int(min(cells, tile_end))
        self._schedule = None

    def end_at(self, cells: int) -> int:
        """Let the input end after so many cells, and return the length of the output. Later steps only flush."""
        lengths = {0: cells}
        for number, (source, target, span) in enumerate(self.edges):
            if span.length:
                span = Span.shifted(span.taps, lengths[source])
                self.edges[number] = source, target, span
            lengths.setdefault(target, span.size(lengths[source]))  # a layer's first input gives its length
        self.borders = np.array([[lengths[value]] for value in range(len(lengths))])
        self.box_ends = self.borders
        return lengths[self.wiring.graph.last]

    def page(self, tile: int, first_step: int) -> Schedule:
        """Return the step that has begun. The one after it takes no input, since its tails do not depend on that."""
        if self._schedule is None:
            done = self._done_cells({0: np.array([self._cells_before, self._cells_after, self._cells_after])})
            self._schedule = self._schedule_of(Range(done[:, :-1].copy(), done[:, 1:].copy()), self.borders)
        return self._schedule
