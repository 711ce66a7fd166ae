"""Where each layer is cut along one axis, and what each value must keep from one step to the next.

Every step hands the input a few more cells, and every layer then computes as far as its inputs allow. So deeper
layers lag behind by their reach, nothing is multiplied twice, and the last steps read nothing and only flush. A step
is worked out from its number alone, so a long clip needs no long table.
"""

import math
from typing import NamedTuple

import numpy as np

from .span import Box, extent
from .wiring import Wiring

ENDLESS = 2**40  # more cells than any clip has along an axis


class Range(NamedTuple):
    """Ranges [lo, hi) of cells in whole-clip coordinates, with a column for each step."""

    lo: np.ndarray
    hi: np.ndarray

    @property
    def length(self) -> np.ndarray:
        return np.maximum(self.hi - self.lo, 0)


class Schedule(NamedTuple):
    """The cells that some steps compute, keep and read along one axis."""

    # These have a row for each value.
    block: Range  # what this step computes
    tail: Range  # what the step before kept
    read: Range  # what its readers read of those two
    buffer: Range  # all of these, and the padding
    # These have a row for each edge, and are in the coordinates of the edge's source.
    window: Range  # what the edge reads, which is empty if its layer makes nothing in this step
    inside: Range  # the same without the padding

    @property
    def idle(self) -> np.ndarray:
        """A mask [value, step] of where a value is neither computed nor read, so that its tails stay where they are."""
        return (self.block.length == 0) & (self.read.length == 0)


class Axis:
    """The exact schedule of one axis, for the cells in `boxes`, with tiles of any length.

    Tile lengths are in units of `cells_per_unit` input cells. The input's box is `units` long, from the cell `origin`.
    """

    steps_per_page = 64  # the executor works out so many steps together

    def __init__(self, wiring: Wiring, boxes: list[Box], axis: int) -> None:
        graph = wiring.graph
        self.wiring = wiring
        self.cells_per_unit = graph.cells_per_unit[axis]
        self.edges = [(edge.source, edge.target, edge.spans[axis]) for edge in graph.edges]
        # These three are [value, 1], so that they broadcast over steps.
        self.box_starts = np.array([box[axis].start for box in boxes])[:, None]
        self.box_ends = np.array([box[axis].stop for box in boxes])[:, None]
        self.borders = np.array([size[axis] for size in graph.sizes])[:, None]
        self.origin = boxes[0][axis].start // self.cells_per_unit * self.cells_per_unit
        self.units = math.ceil((boxes[0][axis].stop - self.origin) / self.cells_per_unit)

        # Tiles cut an endless clip: else the last one would swallow the network's whole reach.
        self._tiled_cells = self._endless_input_end([box[axis].stop for box in boxes]) - self.origin
        # Before a layer that takes whole frames, the boxes are wider than the output's by more than the reach.
        output_in_input_cells = extent(boxes[-1][axis]) * graph.sizes[0][axis] // graph.sizes[-1][axis]
        extra_cells = max(0, extent(boxes[0][axis]) - output_in_input_cells)
        self._margin_cells = self._receptive_field() + extra_cells  # steps differ within so many cells of each end

    def _endless_input_end(self, box_ends: list[int]) -> int:
        """Return how far the input of an endless clip must go for each value to reach the end of its box."""
        ends = list(box_ends)
        for source, target, span in reversed(self.edges):
            _, needed_end = span.endless().needs(0, ends[target])
            ends[source] = max(ends[source], needed_end)
        return ends[0]

    def _receptive_field(self) -> int:
        """Return the number of input cells that one cell of the output depends on, far from any border."""
        needed = {self.wiring.graph.last: (ENDLESS, ENDLESS + 1)}
        for source, target, span in reversed(self.edges):
            lo, hi = span.endless().needs(*needed[target])
            known_lo, known_hi = needed.get(source, (lo, hi))
            needed[source] = min(lo, known_lo), max(hi, known_hi)
        lo, hi = needed[0]
        return hi - lo

    def count(self, tile: int) -> int:
        """Return the number of steps with tiles of this length."""
        return 1 if tile >= self.units else math.ceil(self._tiled_cells / (tile * self.cells_per_unit))

    def sample(self, tile: int) -> tuple[np.ndarray, np.ndarray]:
        """Return some steps, and how many steps each stands for. Away from both ends, all steps are alike."""
        count = self.count(tile)
        margin_steps = self._margin_cells // (tile * self.cells_per_unit) + 3
        if count <= 2 * margin_steps + 1:
            return np.arange(count), np.ones(count, dtype=np.int64)
        steps = np.concatenate([np.arange(margin_steps + 1), np.arange(count - margin_steps, count)])
        repeats = np.ones(len(steps), dtype=np.int64)
        repeats[margin_steps] = count - 2 * margin_steps
        return steps, repeats

    def _available_cells(self, tiles: np.ndarray, steps: np.ndarray) -> dict[int, np.ndarray]:
        """Return the cells that a value may have before each step, for the values that the steps themselves limit.

        Any other value is limited only by its inputs.
        """
        return {0: np.where(tiles < self.units, self.origin + steps * tiles * self.cells_per_unit, ENDLESS)}

    def _blocks(self, tiles: np.ndarray, steps: np.ndarray) -> tuple[Range, np.ndarray]:
        """Return each value's block at each step, and each value's border, past which lies padding.

        A block runs from the cells that are done before its step to those that are done before the next. The borders
        are the clip's own, except in the subclass for `temporal_overlap`, where each step has others.
        """
        both_steps = np.concatenate([steps, steps + 1])  # both ends of all blocks are worked out in one pass
        done = self._done_cells(self._available_cells(np.tile(tiles, 2), both_steps))
        starts, ends = np.hsplit(np.where(both_steps == 0, self.box_starts, done), 2)
        return Range(starts, ends), self.borders

    def _done_cells(self, available: dict[int, np.ndarray]) -> np.ndarray:
        """Return how far each value gets, as [value, column], if some values are limited to so many cells."""
        done = np.full((len(self.box_starts), len(available[0])), np.iinfo(np.int64).max)
        for value, cells in available.items():
            done[value] = cells
        for source, target, span in self.edges:
            np.minimum(done[target], span.ready(done[source]), out=done[target])
        return np.clip(done, self.box_starts, self.box_ends)

    def page(self, tile: int, first_step: int) -> Schedule:
        """Return the schedule of a page of steps and of the one after it, whose tails the page's last step keeps."""
        end_step = min(first_step + self.steps_per_page, self.count(tile))
        return self.schedule(tile, np.arange(first_step, end_step + 1))

    def schedule(self, tiles: int | np.ndarray, steps: np.ndarray) -> Schedule:
        """Return the schedule of these steps, which may include the step after the last.

        `tiles` is one length in units, or one for each step.
        """
        return self._schedule_of(*self._blocks(np.broadcast_to(tiles, steps.shape), steps))

    def _schedule_of(self, blocks: Range, borders: np.ndarray) -> Schedule:
        """Work out the windows, tails and buffers that go with these blocks."""
        lo, hi = blocks
        finished = lo >= self.box_ends
        window = Range(*np.empty((2, len(self.edges), lo.shape[1]), dtype=np.int64))
        tail_lo = lo.copy()
        # These two bound all the windows on each value, padding included.
        read_lo = np.full_like(lo, ENDLESS)
        read_hi = np.full_like(lo, -ENDLESS)
        for number, (source, target, span) in reversed(list(enumerate(self.edges))):
            start, end = span.needs(lo[target], hi[target])
            active = hi[target] > lo[target]
            window.lo[number] = start
            window.hi[number] = np.where(active, end, start)
            np.minimum(read_lo[source], start, out=read_lo[source], where=active)
            np.maximum(read_hi[source], end, out=read_hi[source], where=active)
            first_needed = np.maximum(start, self.box_starts[source])
            if source in self.wiring.recomputed:  # it keeps no tail, so its block is its reader's whole window
                lo[source] = first_needed
                tail_lo[source] = first_needed
                hi[source] = np.where(active, np.minimum(end, borders[source]), first_needed)
                finished[source] = finished[target]
            else:
                np.minimum(tail_lo[source], first_needed, out=tail_lo[source], where=~finished[target])
        sources = [source for source, _, _ in self.edges]
        return Schedule(
            block=Range(lo, hi),
            tail=Range(tail_lo, lo),
            read=Range(np.maximum(read_lo, 0), np.minimum(read_hi, borders)),
            buffer=Range(np.minimum(tail_lo, read_lo), np.maximum(hi, read_hi)),
            window=window,
            inside=Range(np.maximum(window.lo, 0), np.minimum(window.hi, borders[sources])),
        )


def busy_range(steps: np.ndarray, repeats: np.ndarray, busy: np.ndarray, layers: range) -> range:
    """Return the steps from the first to the last in which these layers or their input have anything to do.

    `steps` and `repeats` come from `Axis.sample`, and `busy` is a mask [value, sampled step].
    """
    busy_columns = np.flatnonzero(busy[layers.start - 1 : layers.stop].any(0))
    first = busy_columns[0]
    last = busy_columns[-1]
    return range(int(steps[first]), int(steps[last] + repeats[last]))
