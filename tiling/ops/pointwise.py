"""Operations that look at one position at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..span import POINTWISE, Box
from ..weight import Weight
from .base import Op


class Pointwise(Op):
    """`function(block, *weights)` returns a new tensor, and makes at most one temporary of that size."""

    launches = 2

    def __init__(self, channels: int, function: Callable[..., Tensor], *weights: Weight) -> None:
        self.channels, self.function, self.weights = channels, function, weights

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        return self.function(windows[0], *(weight.get() for weight in self.weights))

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        return box_cells * (self.channels + 4)  # and a norm's mean and deviation, in float32


def affine(block: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, block, gain)


def inverse_affine(block: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return (block - shift).div_(gain)


class Add(Op):
    in_place = True
    spans = (POINTWISE, POINTWISE)

    def __init__(self, channels: int, relu: bool = False) -> None:
        self.channels, self.relu = channels, relu

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        total = windows[0].add_(windows[1])
        return total.relu_() if self.relu else total


class AddPlane(Op):
    """Adds the same [H, W, 1] plane to every frame, scaled for each channel."""

    in_place = True

    def __init__(self, plane: Weight, scale: Weight) -> None:
        self.channels, self.plane, self.scale, self.weights = scale.elements, plane, scale, (plane, scale)

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        return windows[0].addcmul_(self.plane.get()[box[1:]], self.scale.get().view(-1))
