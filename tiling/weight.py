"""Handles to weights, so that a graph can be built and planned without touching a tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Weight:
    """A stored tensor, or one prepared from stored ones.

    Stored tensors are looked up at each use, because a host may move them between calls.
    """

    name: str
    shape: tuple[int, ...]
    make: Callable[[], Tensor]
    cache: dict[str, Tensor]  # where prepared tensors are kept
    prepared: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def pending(self) -> bool:
        """Whether the next use will allocate it."""
        return self.prepared and self.name not in self.cache

    def get(self) -> Tensor:
        if not self.prepared:
            return self.make()
        if self.name not in self.cache:
            self.cache[self.name] = self.make()
        return self.cache[self.name]

    def derive(self, tag: str, shape: tuple[int, ...], transform: Callable[[Tensor], Tensor]) -> "Weight":
        """A weight prepared from this one on first use. Only the last link of a chain is kept."""
        return Weight(f"{self.name}:{tag}", shape, lambda: transform(self.make()), self.cache, prepared=True)
