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
    source: int  # values are numbered: 0 is the input, and value n is the result of layer n
    target: int
    spans: Spans


@dataclass
class Graph:
    sizes: list[Size]  # of each value
    channels: list[int]
    cell: Size  # input cells in one unit of tile size: a latent cell, for a VAE
    ops: dict[int, Op] = field(default_factory=dict)  # by the value that each makes
    edges: list[Edge] = field(default_factory=list)
    inputs: dict[int, list[int]] = field(default_factory=dict)  # value -> the numbers of its edges
    breaks: set[int] = field(default_factory=set)  # values after which a segment may end
    # Only where repeated frames are left out. For the input, and for each value that restores some: the frame of the
    # whole clip at which each of its frames is due.
    frame_times: dict[int, np.ndarray] = field(default_factory=dict, compare=False)

    def __hash__(self) -> int:
        """Plans are remembered by their graph, which is never changed once it is built."""
        return hash((*self.sizes, *self.channels))

    @property
    def last(self) -> int:
        return len(self.sizes) - 1

    def add(self, op: Op, *sources: int) -> int:
        """Append a layer and return its value. Of several sources, the one that lags most goes first."""
        value = len(self.sizes)
        self.inputs[value] = []
        for source, spans in zip(sources, op.spans, strict=True):
            for span, length in zip(spans, self.sizes[source], strict=True):
                if max(span.before, span.after) >= span.kernel:
                    raise ValueError(f"Layer {value} has a window that is all padding.")
                if span.mode == "reflect" and length < 2:
                    raise InputError(
                        "This VAE mirrors the picture at its borders, which takes at least 2 latent cells in height "
                        "and in width. Use a larger picture."
                    )
            if any(source < end < value for end in self.breaks):
                raise ValueError(f"Layer {value} reads value {source} across a break.")
            self.inputs[value].append(len(self.edges))
            self.edges.append(Edge(source, value, spans))
        t, h, w = (span.size(length) for span, length in zip(op.spans[0], self.sizes[sources[0]], strict=True))
        self.sizes.append((t, h, w))
        self.channels.append(op.channels)
        self.ops[value] = op
        if op.whole_frames:  # a stage of its own, so that its neighbours can be tiled in space
            self.breaks |= {value - 1, value}
        return value

    def allow_break(self) -> None:
        """Let a segment end at the last value. No skip connection may pass over it."""
        self.breaks.add(self.last)

    def stages(self) -> list[range]:
        """The runs of layers between breaks."""
        return [range(start + 1, end + 1) for start, end in pairwise(sorted(self.breaks | {0, self.last}))]

    def sources(self, value: int) -> list[int]:
        return [self.edges[number].source for number in self.inputs[value]]

    def made_weights(self) -> list[Weight]:
        """Those that are made in each call, with those that they are made from."""
        found = [weight for op in self.ops.values() for weight in op.weights]
        for weight in found:
            found += [argument for argument in weight.arguments if isinstance(argument, Weight)]
        return list({weight.name: weight for weight in found if weight.make}.values())


def demand(graph: Graph, box: Box) -> list[Box]:
    """For each value, the box of it that this box of the output depends on."""
    boxes = {graph.last: box}
    for edge in reversed(graph.edges):
        _, height, width = size = graph.sizes[edge.source]
        if graph.ops[edge.target].whole_frames:
            boxes[edge.target] = boxes[edge.target][0], slice(0, height), slice(0, width)
        parts = []
        for axis, part in enumerate(boxes[edge.target]):
            lo, hi = edge.spans[axis].needs(part.start, part.stop)
            known = boxes[edge.source][axis] if edge.source in boxes else slice(lo, hi)
            parts.append(slice(max(0, min(lo, known.start)), min(size[axis], max(hi, known.stop))))
        boxes[edge.source] = parts[0], parts[1], parts[2]
    return [boxes[value] for value in range(graph.last + 1)]


def work_of(graph: Graph, box: Box) -> float:
    """About the FLOPs that this box of the output takes, for comparing boxes."""
    boxes = demand(graph, box)
    return float(sum(op.cell_flops * math.prod(size_of(boxes[value])) for value, op in graph.ops.items()))
