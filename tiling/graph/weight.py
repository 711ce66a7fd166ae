"""Weights by name, so that a graph can be built and planned without a tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Setting:
    """A placeholder for a value that is given when the graph is run, such as a seed."""

    name: str


@dataclass(frozen=True)
class Weight:
    """A stored tensor or, with `make`, a small one that is made once in each call."""

    name: str
    shape: tuple[int, ...]
    make: Callable[..., Tensor] | None = None  # a module's function, never a closure
    arguments: tuple[Any, ...] = ()  # `make` gets these, with any weights and settings among them looked up
    indices: bool = False  # it holds int64

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Lookup(Protocol):
    """A function that finds the tensor behind a `Weight`."""

    def __call__(self, weight: Weight, /) -> Tensor:
        """Return the weight's values, on the compute device and in its dtype."""
