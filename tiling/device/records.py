"""Small records on disk, by which a process plans as an earlier one did. What is lost is found out again."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...disk import locks

_LOCK_SECONDS = 120  # the lock's holder may be timing the kernels, on a busy machine


def folder() -> Path:
    """Return the records' folder. It lies in torch's own cache, so that TORCH_HOME moves it."""
    return Path(torch.hub.get_dir(), "tiled-video-vae")


class Record:
    """One JSON value, in a file that is named after its kind and a digest of what it applies to."""

    def __init__(self, kind: str, applies_to: object) -> None:
        self.path = folder() / f"{kind}-{_digest(repr(applies_to))}.json"

    def read(self) -> Any:
        """Return the stored value, or None if the file is missing, damaged, or being written."""
        try:
            stored = json.loads(self.path.read_bytes())
            return stored["value"] if stored["digest"] == _digest(json.dumps(stored["value"])) else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. Raises OSError, before the block starts, if the record cannot be written."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locks.locked_in_turn(self.path.with_name("lock"), _LOCK_SECONDS):
            self.path.open("ab").close()
            yield

    def write(self, value: Any) -> None:
        """Store the value with its digest, by which `read` notices damage."""
        self.path.write_text(json.dumps({"value": value, "digest": _digest(json.dumps(value))}, indent=1))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
