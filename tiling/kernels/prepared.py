"""Prepared weights that outlive a call. Only a CPU keeps any: a GPU makes them again in milliseconds."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

MAX_PREPARED_BYTES = 2 * 2**30  # the limit both for one plan and for one model's store


class _Entry(NamedTuple):
    prepared: Any
    size_bytes: int


class PreparedStore:
    """A least-recently-used cache of one model's prepared weights. It is dropped with the model."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used comes first

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a pickle of the store start empty, as its entries can be prepared again."""
        return type(self), ()

    @property
    def held_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self._entries.values())

    def make_room(self, wanted: Mapping[Hashable, int], most_bytes: float) -> None:
        """Drop entries that are not wanted, oldest first, until the rest and the wanted ones fit in `most_bytes`.

        `wanted` gives the bytes for each key, whether or not that key is stored yet.
        """
        others = [key for key in self._entries if key not in wanted]
        total_bytes = sum(wanted.values()) + sum(self._entries[key].size_bytes for key in others)
        while others and total_bytes > most_bytes:
            oldest = others.pop(0)
            total_bytes -= self._entries.pop(oldest).size_bytes

    def fetch(self, key: Hashable, size_bytes: int, make: Callable[[], Any]) -> Any:
        """Return the weights under `key`, making them if they are missing, and record them as the last used."""
        entry = self._entries.pop(key) if key in self._entries else _Entry(make(), size_bytes)
        self._entries[key] = entry
        return entry.prepared

    def clear(self) -> None:
        self._entries.clear()
