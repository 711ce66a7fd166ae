"""Operations that look at one position at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..span import POINTWISE, Box, Spans
from ..weight import Lookup, Weight
from .base import Figure, SimpleOp


@dataclass(frozen=True)
class Pointwise(SimpleOp):
    """`function(block, into, *vectors)` allocates nothing. It is a module's function, never a closure."""

    function: Callable[..., object]
    vectors: tuple[Weight, ...] = ()

    in_place = True
    launches = 2

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        self.function(windows[0], into, *map(lookup, self.vectors))


def affine(block: Tensor, into: Tensor, gain: Tensor, shift: Tensor) -> None:
    torch.addcmul(shift, block, gain, out=into)


def inverse_affine(block: Tensor, into: Tensor, gain: Tensor, shift: Tensor) -> None:
    torch.sub(block, shift, out=into).div_(gain)


def relu(block: Tensor, into: Tensor) -> None:
    torch.clamp_min(block, 0, out=into)


@dataclass(frozen=True)
class LayerNorm(SimpleOp):
    eps: float
    gain: Weight
    shift: Weight

    launches, passes = 2, 4

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        into.copy_(functional.layer_norm(windows[0], (self.channels,), lookup(self.gain), lookup(self.shift), self.eps))

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return box_cells * (2 * self.channels * itemsize + 16)  # a dense input, the result, and two statistics


@dataclass(frozen=True)
class Add(SimpleOp):
    relu: bool = False
    bias: Weight | None = None  # see `Wiring`

    in_place = True
    passes = 3

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, POINTWISE

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        torch.add(windows[0], windows[1], out=into)
        if self.relu:
            into.relu_()


@dataclass(frozen=True)
class AddPlane(SimpleOp):
    """Adds the same [H, W] plane to every frame, scaled for each channel."""

    plane: Weight
    scale: Weight

    in_place = True

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        torch.addcmul(windows[0], lookup(self.plane)[box[1], box[2], None], lookup(self.scale).view(-1), out=into)
