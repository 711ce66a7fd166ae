"""How a segment is cut into tiles that each depend on nothing but the segment's input.

The executor hands tails from tile to tile. A backward pass meets the layers in reverse, so here each tile instead
computes all the cells that its part of the segment's output depends on, and neighbouring tiles overlap.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ...graph.graph import Graph
from ...graph.schedule import Range
from ...graph.span import Box, Size


def cells_per_unit(graph: Graph, value: int, axis: int) -> int:
    """Return how many cells of a value one latent cell stands for, along one axis."""
    cells = graph.cells_per_unit[axis]
    units = 1
    while value > 0:
        edge = graph.edges[graph.inputs[value][0]]
        cells *= edge.spans[axis].up
        units *= edge.spans[axis].stride
        value = edge.source
    return math.ceil(cells / units)


def steps_of(part: slice, tile_cells: int) -> Range:
    """Cut one axis of a box into tiles of this length. The last may be shorter."""
    lo = np.arange(part.start, part.stop, tile_cells)
    return Range(lo, np.minimum(lo + tile_cells, part.stop))


def demand_along(graph: Graph, boxes: list[Box], layers: range, axis: int, steps: Range) -> dict[int, Range]:
    """Do what `demand` does for many tiles at once, along one axis and within these layers.

    `steps` are ranges of the last layer's value. `boxes` is the demand of the whole job, which no tile's exceeds.
    """
    ranges = {layers[-1]: steps}
    for value in reversed(layers):
        for number in graph.inputs[value]:
            source, _, spans = graph.edges[number]
            lo, hi = spans[axis].needs(*ranges[value])
            if spans[axis].stride > spans[axis].taps:  # the cells that it skips must belong to some tile too
                hi = hi + spans[axis].stride - spans[axis].taps
            if source in ranges:
                lo = np.minimum(lo, ranges[source].lo)
                hi = np.maximum(hi, ranges[source].hi)
            limits = boxes[source][axis]
            ranges[source] = Range(np.maximum(lo, limits.start), np.minimum(hi, limits.stop))
    return ranges


class Tiles:
    """The tiles of one segment, with time as the outermost loop and width as the innermost."""

    def __init__(self, graph: Graph, boxes: list[Box], layers: range, tile: Size) -> None:
        last = layers[-1]
        self._ranges = []
        for axis in range(3):
            steps = steps_of(boxes[last][axis], tile[axis] * cells_per_unit(graph, last, axis))
            self._ranges.append(demand_along(graph, boxes, layers, axis, steps))
        self.input_ranges = [ranges[layers.start - 1] for ranges in self._ranges]  # by axis

    def __len__(self) -> int:
        return math.prod(len(steps.lo) for steps in self.input_ranges)

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], dict[int, Box]]]:
        """Yield each tile's step along each axis, and its box of each value."""
        for steps in itertools.product(*(range(len(each.lo)) for each in self.input_ranges)):
            yield steps, {value: self._box(value, steps) for value in self._ranges[0]}

    def _box(self, value: int, steps: tuple[int, ...]) -> Box:
        t, y, x = (
            slice(int(ranges[value].lo[step]), int(ranges[value].hi[step]))
            for ranges, step in zip(self._ranges, steps, strict=True)
        )
        return t, y, x

    @property
    def input_box(self) -> Box:
        """The part of the segment's input that its tiles read between them."""
        t, y, x = (slice(int(steps.lo[0]), int(steps.hi[-1])) for steps in self.input_ranges)
        return t, y, x
