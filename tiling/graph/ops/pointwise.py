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
    """Calls `function(block, into, *vectors)`, which is a module's function, never a closure.

    It writes to `into` and allocates nothing. Where `into` is None, it returns a new tensor that autograd can follow.
    """

    function: Callable[..., Tensor]
    vectors: tuple[Weight, ...] = ()

    in_place = True
    launches = 2

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        self.function(windows[0], into, *map(lookup, self.vectors))

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return self.function(windows[0], None, *map(lookup, self.vectors))


def affine(block: Tensor, into: Tensor | None, gain: Tensor, shift: Tensor) -> Tensor:
    """Write block * gain + shift to `into`."""
    return torch.addcmul(shift, block, gain, out=into)


def inverse_affine(block: Tensor, into: Tensor | None, gain: Tensor, shift: Tensor) -> Tensor:
    """Write (block - shift) / gain to `into`."""
    return torch.sub(block, shift, out=into).div_(gain)


def relu(block: Tensor, into: Tensor | None) -> Tensor:
    return torch.clamp_min(block, 0, out=into)


@dataclass(frozen=True)
class LayerNorm(SimpleOp):
    """A layer norm over the channels of each cell."""

    eps: float
    gain: Weight
    shift: Weight

    launches = 2
    passes = 4

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        into.copy_(self.formula(lookup, box, *windows))

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return functional.layer_norm(windows[0], (self.channels,), lookup(self.gain), lookup(self.shift), self.eps)

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return box_cells * (2 * self.channels * itemsize + 16)  # a dense input, the result, and two statistics


@dataclass(frozen=True)
class Add(SimpleOp):
    """The sum of two inputs, with an optional ReLU after it."""

    relu: bool = False
    bias: Weight | None = None  # only a fused kernel adds it: see `Wiring`
    negative_slope: float = 0  # above 0, the ReLU is leaky

    in_place = True
    passes = 3

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, POINTWISE

    @property
    def linear(self) -> bool:
        return not self.relu

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        self._activated(torch.add(windows[0], windows[1], out=into))

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return self._activated(windows[0] + windows[1])

    def _activated(self, total: Tensor) -> Tensor:
        """Apply any ReLU in place."""
        if not self.relu:
            return total
        return functional.leaky_relu_(total, self.negative_slope) if self.negative_slope else total.relu_()


@dataclass(frozen=True)
class AddPlane(SimpleOp):
    """Adds the same [H, W] plane to every frame, scaled for each channel."""

    plane: Weight
    scale: Weight

    in_place = True
    linear = True

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        plane = lookup(self.plane)[box[1], box[2], None]
        torch.addcmul(windows[0], plane, lookup(self.scale).view(-1), out=into)

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return windows[0] + lookup(self.plane)[box[1], box[2], None] * lookup(self.scale).view(-1)
