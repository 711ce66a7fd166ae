"""A network as a list of operations in execution order, for one clip size."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .errors import InputError
from .ops.base import Activation, Op
from .span import Size, Spans
from .weight import Weight


class Edge(NamedTuple):
    source: int  # values are numbered: 0 is the input, and value n is the result of operation n - 1
    target: int
    spans: Spans
    activation: Activation | None


@dataclass
class Graph:
    sizes: list[Size]  # of each value
    channels: list[int]
    cell: Size  # input cells in one unit of tile size: a latent cell, for a VAE
    ops: dict[int, Op] = field(default_factory=dict)  # by the value that each makes
    edges: list[Edge] = field(default_factory=list)
    inputs: dict[int, list[int]] = field(default_factory=dict)  # value -> the numbers of its edges
    breaks: set[int] = field(default_factory=set)  # values after which a segment may end

    @property
    def last(self) -> int:
        return len(self.sizes) - 1

    def add(self, op: Op, *sources: int, activation: Activation | None = None) -> int:
        """Append an operation and return its value. The activation applies to its first input."""
        value = len(self.sizes)
        for span, length in zip(op.spans[0], self.sizes[sources[0]], strict=True):
            if span.mode == "reflect" and length < 2:
                raise InputError(
                    "This VAE mirrors the picture at its borders, which takes at least 2 latent cells in height "
                    "and in width. Use a larger picture."
                )
        self.inputs[value] = []
        for position, (source, spans) in enumerate(zip(sources, op.spans, strict=True)):
            self.inputs[value].append(len(self.edges))
            self.edges.append(Edge(source, value, spans, None if position else activation))
        t, h, w = (span.size(length) for span, length in zip(op.spans[0], self.sizes[sources[0]], strict=True))
        self.sizes.append((t, h, w))
        self.channels.append(op.channels)
        self.ops[value] = op
        return value

    def allow_break(self, value: int) -> None:
        """Let a segment end at `value`. No skip connection may pass over it."""
        self.breaks.add(value)

    def stages(self) -> list[range]:
        """The runs of values between breaks. An operation on whole frames is a stage of its own."""
        forced = {end for value, op in self.ops.items() if op.whole_frames for end in (value - 1, value)}
        ends = sorted(self.breaks | forced | {0, self.last})
        return [range(start + 1, end + 1) for start, end in pairwise(ends)]

    def last_uses(self) -> dict[int, int]:
        """For each value, the number of the last edge that reads it."""
        return {edge.source: number for number, edge in enumerate(self.edges)}

    def weights(self) -> list[Weight]:
        owners: list[Op | Activation] = [
            *self.ops.values(),
            *(edge.activation for edge in self.edges if edge.activation),
        ]
        return list({weight.name: weight for owner in owners for weight in owner.weights}.values())
