"""A network as a list of operations in execution order, for one clip size."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from .ops.base import Op
from .span import Box, Size, Spans, size_of
from .weight import Weight


class Edge(NamedTuple):
    """One input of a layer: layer `target` reads value `source` through these spans."""

    source: int  # values are numbered: 0 is the input, and value n is the result of layer n
    target: int
    spans: Spans


@dataclass
class Graph:
    """The layers of a network, and the size of each value for one clip."""

    sizes: list[Size]  # of each value
    channels: list[int]
    cells_per_unit: Size  # input cells in one unit of tile size: a latent cell, for a VAE
    ops: dict[int, Op] = field(default_factory=dict)  # by the value that each makes
    edges: list[Edge] = field(default_factory=list)
    inputs: dict[int, list[int]] = field(default_factory=dict)  # value -> the numbers of its edges
    breaks: set[int] = field(default_factory=set)  # values after which a segment may end
    # This is filled only where repeated frames are left out. For the input, and for each value that restores some, it
    # gives the frame of the whole clip at which each of the value's frames is due.
    frame_times: dict[int, np.ndarray] = field(default_factory=dict, compare=False)

    def __hash__(self) -> int:
        """Hash the values' shapes, so that plans can be cached by their graph. A built graph is never changed."""
        return hash((*self.sizes, *self.channels))

    @property
    def last(self) -> int:
        """The number of the last value, which is the output."""
        return len(self.sizes) - 1

    @property
    def attends_across_frames(self) -> bool:
        """Whether some layer reads all frames of the clip, or all so far."""
        return any(op.whole_frames and op.spans[0][0].slides for op in self.ops.values())

    def add(self, op: Op, *sources: int) -> int:
        """Append a layer and return its value. Of several sources, the one that lags most goes first."""
        value = len(self.sizes)
        self.inputs[value] = []
        for source, spans in zip(sources, op.spans, strict=True):
            self._check_edge(source, value, spans)
            self.inputs[value].append(len(self.edges))
            self.edges.append(Edge(source, value, spans))
        t, h, w = (span.size(length) for span, length in zip(op.spans[0], self.sizes[sources[0]], strict=True))
        self.sizes.append((t, h, w))
        self.channels.append(op.channels)
        self.ops[value] = op
        if op.whole_frames:  # it gets a stage of its own, so that its neighbours can be tiled in space
            self.breaks |= {value - 1, value}
        return value

    def _check_edge(self, source: int, value: int, spans: Spans) -> None:
        """Raise if layer `value` cannot read `source` through these spans."""
        for span, length in zip(spans, self.sizes[source], strict=True):
            if max(span.before, span.after) >= span.taps:
                raise ValueError(f"Layer {value} has a window that is all padding.")
            if span.mode == "reflect" and length < 2:
                raise InputError(
                    "This VAE mirrors the picture at its borders, which takes at least 2 latent cells in height "
                    "and in width. Use a larger picture."
                )
        if any(source < end < value for end in self.breaks):
            raise ValueError(f"Layer {value} reads value {source} across a break.")

    def allow_break(self) -> None:
        """Let a segment end at the last value. No skip connection may pass over it."""
        self.breaks.add(self.last)

    def stages(self) -> list[range]:
        """Return the runs of layers between breaks."""
        return [range(start + 1, end + 1) for start, end in pairwise(sorted(self.breaks | {0, self.last}))]

    def section_bounds(self) -> list[int]:
        """Return the values that no skip connection passes over, the input and the output among them."""
        passed_over = {value for edge in self.edges for value in range(edge.source + 1, edge.target)}
        return [value for value in range(self.last + 1) if value not in passed_over]

    def sources(self, value: int) -> list[int]:
        """Return the values that this layer reads, in the order of its inputs."""
        return [self.edges[number].source for number in self.inputs[value]]

    def made_weights(self) -> list[Weight]:
        """Return the weights that are computed in each call, including those that only serve to compute others."""
        found = [weight for op in self.ops.values() for weight in op.weights]
        for weight in found:  # the list grows, so the arguments of arguments are found too
            found += [argument for argument in weight.arguments if isinstance(argument, Weight)]
        made_by_name = {weight.name: weight for weight in found if weight.make}
        return list(made_by_name.values())


def demand(graph: Graph, box: Box) -> list[Box]:
    """Return, for each value, the box of it that this box of the output depends on.

    This is what makes a part of a clip cheap: Wan reaches 38 latent frames back, but only in its cheapest layers.
    """
    boxes = {graph.last: box}
    for edge in reversed(graph.edges):
        size = graph.sizes[edge.source]
        if graph.ops[edge.target].whole_frames:
            _, height, width = size
            boxes[edge.target] = boxes[edge.target][0], slice(0, height), slice(0, width)
        parts = []
        for axis, part in enumerate(boxes[edge.target]):
            lo, hi = edge.spans[axis].needs(part.start, part.stop)
            if edge.source in boxes:  # a later layer reads this value too
                known = boxes[edge.source][axis]
                lo = min(lo, known.start)
                hi = max(hi, known.stop)
            parts.append(slice(max(0, lo), min(size[axis], hi)))
        boxes[edge.source] = parts[0], parts[1], parts[2]
    return [boxes[value] for value in range(graph.last + 1)]


def work_of(graph: Graph, box: Box) -> float:
    """Estimate the FLOPs that this box of the output takes, for comparing boxes."""
    boxes = demand(graph, box)
    return float(sum(op.cell_flops * math.prod(size_of(boxes[value])) for value, op in graph.ops.items()))
