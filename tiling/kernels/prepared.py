"""Prepared weights that outlive a call. Only a CPU keeps any: a GPU makes them again in milliseconds."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

MAX_PREPARED_BYTES = 2 * 2**30  # in one plan, and in one model's store


class PreparedStore:
    """Of one model. It is dropped with it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, int]] = {}  # with their bytes, the longest unused first

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model starts empty: oneDNN's tensors cannot be copied."""
        return type(self), ()

    @property
    def held_bytes(self) -> int:
        return sum(size for _, size in self._entries.values())

    def make_room(self, wanted: Mapping[Hashable, int], most_bytes: float) -> None:
        """Drop others until they fit in `most_bytes` together with `wanted`, which gives bytes by key."""
        others = [key for key in self._entries if key not in wanted]
        total = sum(wanted.values()) + sum(self._entries[key][1] for key in others)
        while others and total > most_bytes:
            total -= self._entries.pop(others.pop(0))[1]

    def fetch(self, key: Hashable, size_bytes: int, make: Callable[[], Any]) -> Any:
        self._entries[key] = self._entries.pop(key) if key in self._entries else (make(), size_bytes)
        return self._entries[key][0]

    def clear(self) -> None:
        self._entries.clear()
