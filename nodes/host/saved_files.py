"""Keeping ComfyUI from serving a saving node from its cache once the file that it saved has gone."""

from collections.abc import Sequence
from pathlib import Path

from . import running_job

_Signature = tuple[str, str | None]  # of a node's inputs, and of the job's switch
_saved: dict[_Signature, list[Path]] = {}
_losses: dict[_Signature, int] = {}


def _signature_of(node: str) -> _Signature:
    return running_job.signature_of(node), running_job.signature_of_the_switch()


def remember(paths: Sequence[Path]) -> None:
    """Note what the running node has saved. The first and the last of many pictures stand for them all."""
    if (node := running_job.node_id()) and paths:
        _saved[_signature_of(node)] = [paths[0], paths[-1]]


def times_lost() -> int:
    """Return a count, for a node's `fingerprint_inputs`, that rises whenever a file that it saved is missing."""
    node = running_job.node_id()
    if node is None:
        return 0
    signature = _signature_of(node)
    if not all(path.exists() for path in _saved.get(signature, [])):
        del _saved[signature]
        _losses[signature] = _losses.get(signature, 0) + 1
    return _losses.get(signature, 0)
