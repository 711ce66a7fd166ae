"""Keeping ComfyUI from serving a saving node from its cache once the file that it saved has gone."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import running_job

_REMEMBERED_NODES = 256  # one that has been forgotten runs again


@dataclass
class _Saving:
    fingerprint: str = field(default_factory=lambda: uuid.uuid4().hex)
    paths: Sequence[Path] = ()


_saved: dict[tuple[str, str | None], _Saving] = {}  # by a node's signature and the switch's, the longest unused first


def _saving_of_the_running_node() -> _Saving:
    """Return what the running node has saved with these inputs. If any of that is missing, it starts afresh."""
    node = running_job.node_id()
    if node is None:
        return _Saving()
    signatures = running_job.signature_of(node), running_job.signature_of_the_switch()
    saving = _saved.pop(signatures, None)
    if saving is None or not all(path.exists() for path in saving.paths):
        saving = _Saving()
    _saved[signatures] = saving
    if len(_saved) > _REMEMBERED_NODES:
        del _saved[next(iter(_saved))]
    return saving


def remember(paths: Sequence[Path]) -> None:
    """Note what the running node has saved. The first and the last of many pictures stand for them all."""
    _saving_of_the_running_node().paths = [*paths[:1], *paths[-1:]]


def fingerprint() -> str:
    """Return a text, for a node's `fingerprint_inputs`, that changes whenever a file that it saved is missing."""
    return _saving_of_the_running_node().fingerprint
