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

ENDLESS = 2**40


class Range(NamedTuple):
    """In whole-clip coordinates, with a column for each step."""

    lo: np.ndarray
    hi: np.ndarray

    @property
    def length(self) -> np.ndarray:
        return np.maximum(self.hi - self.lo, 0)


class Schedule(NamedTuple):
    # A row for each value:
    block: Range  # what this step computes
    tail: Range  # what the step before kept
    read: Range  # what its readers read of those two
    buffer: Range  # all of these, and the padding
    # A row for each edge, in the coordinates of its source:
    window: Range  # empty if the reader makes nothing in this step
    inside: Range  # the same without the padding

    @property
    def idle(self) -> np.ndarray:
        """[value, step]: it is neither computed nor read, so its tails stay where they are."""
        return (self.block.length == 0) & (self.read.length == 0)


class Axis:
    """The exact schedule of one axis, for the cells in `boxes`, with tiles of any length."""

    def __init__(self, wiring: Wiring, boxes: list[Box], axis: int) -> None:
        graph = wiring.graph
        self.wiring, self.cell = wiring, graph.cell[axis]
        self.edges = [(edge.source, edge.target, edge.spans[axis]) for edge in graph.edges]
        self.floor = np.array([box[axis].start for box in boxes])[:, None]
        self.ceiling = np.array([box[axis].stop for box in boxes])[:, None]
        self.border = np.array([size[axis] for size in graph.sizes])[:, None]
        self.origin = boxes[0][axis].start // self.cell * self.cell
        self.units = math.ceil((boxes[0][axis].stop - self.origin) / self.cell)

        # Tiles cut an endless clip: else the last one would swallow the network's whole reach.
        ends = [box[axis].stop for box in boxes]
        reach = {graph.last: (ENDLESS, ENDLESS + 1)}  # of one cell, far from any border
        for source, target, span in reversed(self.edges):
            ends[source] = max(ends[source], span.endless().needs(0, ends[target])[1])
            lo, hi = span.endless().needs(*reach[target])
            known = reach.get(source, (lo, hi))
            reach[source] = min(lo, known[0]), max(hi, known[1])
        # Before a layer that takes whole frames, the boxes are wider than the output's by more than the reach.
        wanted = extent(boxes[-1][axis]) * graph.sizes[0][axis] // graph.sizes[-1][axis]
        self._length = ends[0] - self.origin
        self._uneven = reach[0][1] - reach[0][0] + max(0, extent(boxes[0][axis]) - wanted)  # input cells at each end

    def count(self, tile: int) -> int:
        """The number of steps."""
        return 1 if tile >= self.units else math.ceil(self._length / (tile * self.cell))

    def sample(self, tile: int) -> tuple[np.ndarray, np.ndarray]:
        """Some steps, and how many each stands for: away from both ends, all steps are alike."""
        count, near = self.count(tile), self._uneven // (tile * self.cell) + 3
        if count <= 2 * near + 1:
            return np.arange(count), np.ones(count, dtype=np.int64)
        repeats = np.ones(2 * near + 1, dtype=np.int64)
        repeats[near] = count - 2 * near
        return np.r_[: near + 1, count - near : count], repeats

    def _arrived(self, tiles: np.ndarray, steps: np.ndarray) -> dict[int, np.ndarray]:
        """For the values that the steps themselves hold back: the cells that each may have before each step."""
        return {0: np.where(tiles < self.units, self.origin + steps * tiles * self.cell, ENDLESS)}

    def _blocks(self, tiles: np.ndarray, steps: np.ndarray) -> tuple[Range, np.ndarray]:
        """With each value's end, past which lies padding."""
        tiles, steps = np.tile(tiles, 2), np.r_[steps, steps + 1]
        frontiers = np.full((len(self.floor), len(steps)), np.iinfo(np.int64).max)
        for value, cells in self._arrived(tiles, steps).items():
            frontiers[value] = cells
        for source, target, span in self.edges:
            np.minimum(frontiers[target], span.ready(frontiers[source]), out=frontiers[target])
        frontiers = np.where(steps == 0, self.floor, np.clip(frontiers, self.floor, self.ceiling))
        return Range(*np.hsplit(frontiers, 2)), self.border

    def schedule(self, tiles: int | np.ndarray, steps: np.ndarray) -> Schedule:
        """`tiles` is one length in units, or one for each step. The step after the last may be asked for too."""
        (lo, hi), border = self._blocks(np.broadcast_to(tiles, steps.shape), steps)
        finished = lo >= self.ceiling
        window = Range(*np.empty((2, len(self.edges), len(steps)), dtype=np.int64))
        tail_lo, span_lo, span_hi = lo.copy(), np.full_like(lo, ENDLESS), np.full_like(lo, -ENDLESS)
        for number, (source, target, span) in reversed(list(enumerate(self.edges))):
            first, end = span.needs(lo[target], hi[target])
            active = hi[target] > lo[target]
            window.lo[number], window.hi[number] = first, np.where(active, end, first)
            np.minimum(span_lo[source], first, out=span_lo[source], where=active)
            np.maximum(span_hi[source], end, out=span_hi[source], where=active)
            wanted = np.maximum(first, self.floor[source])
            if source in self.wiring.recomputed:
                lo[source] = tail_lo[source] = wanted
                hi[source] = np.where(active, np.minimum(end, border[source]), wanted)
                finished[source] = finished[target]
            else:
                np.minimum(tail_lo[source], wanted, out=tail_lo[source], where=~finished[target])
        sources = [source for source, _, _ in self.edges]
        return Schedule(
            block=Range(lo, hi),
            tail=Range(tail_lo, lo),
            read=Range(np.maximum(span_lo, 0), np.minimum(span_hi, border)),
            buffer=Range(np.minimum(tail_lo, span_lo), np.maximum(hi, span_hi)),
            window=window,
            inside=Range(np.maximum(window.lo, 0), np.minimum(window.hi, border[sources])),
        )


def busy_range(steps: np.ndarray, repeats: np.ndarray, busy: np.ndarray, layers: range) -> range:
    """From the first to the last step in which these layers have anything to do. `busy` is [value, sampled step]."""
    found = np.flatnonzero(busy[layers.start - 1 : layers.stop].any(0))
    return range(int(steps[found[0]]), int(steps[found[-1]] + repeats[found[-1]]))
