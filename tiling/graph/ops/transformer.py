"""The layers of a transformer whose attention is local."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..span import POINTWISE, Size, Spans
from ..weight import Weight
from .base import Op


class Norm(NamedTuple):
    """An RMS norm: x / sqrt(mean over channels of x^2 + eps) * gain + shift."""

    eps: float
    gain: Weight
    shift: Weight | None = None


@dataclass(frozen=True)
class Linear(Op):
    """An optional norm, a linear map, and a depth-to-space by the spans' `up`. `order` is as in `DepthToSpace`."""

    weight: Weight
    bias: Weight
    reach: Spans = POINTWISE
    order: str = "dt dy dx c"
    norm: Norm | None = None

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)


@dataclass(frozen=True)
class AddLinear(Linear):
    """Adds the `Linear` of its second input to its first. The second waits at its low resolution, in small tails."""

    in_place = True

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, self.reach


@dataclass(frozen=True)
class GatedMLP(Op):
    """Computes x + down(silu(gate(y)) * up(y)), with y = norm(x)."""

    norm: Norm
    gate: Weight
    up: Weight
    down: Weight

    in_place = True


@dataclass(frozen=True)
class NeighbourhoodAttention(Op):
    """Computes x + project(attend(norm(x))). Each head's queries and keys are normed and rotated by their position.

    Only x is handed on between tiles, and the keys of its tails are made again: that costs a few percent of the
    multiplies, where tails of keys and values would take two and a half times the memory.
    """

    reach: Spans  # shifted inward at the borders
    norm: Norm
    qkv: tuple[Weight, Weight]  # the matrix and its bias
    query_gain: Weight
    key_gain: Weight
    project: tuple[Weight, Weight]

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    @property
    def head_width(self) -> int:
        return self.key_gain.elements

    @property
    def neighbourhood(self) -> Size:
        return self.reach[0].taps, self.reach[1].taps, self.reach[2].taps

    @property
    def cell_flops(self) -> float:
        return super().cell_flops + self.attending_flops

    @property
    def attending_flops(self) -> int:
        """The FLOPs of attention for one cell, without the linear maps, and with no multiply wasted."""
        return 4 * self.channels * math.prod(self.neighbourhood)
