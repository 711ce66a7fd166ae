"""The hidden folders in which the parts of videos wait. Each is named after what it holds, and locked while in use."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..disk import locks
from ..disk.atomic import ensuring_folder
from ..notices import Notice, warning
from ..tiling.device.memory import GIB, gib_text
from .ranks import Ranks

MANIFEST = "manifest.json"  # only a folder that has one can be resumed from
_NAME = ".tiled-video-vae-{}.parts"
_DAY_SECONDS = 24 * 3600
_KEPT_DAYS = 7
_KEPT_BYTES = 20 * GIB  # for all stopped decodes in one folder. The latest is kept even if it is larger


@contextmanager
def claimed(parent: Path, digest: str | None, ranks: Ranks, tell: Callable[[Notice], None]) -> Iterator[Path]:
    """Yield the folder under `parent` for the job with this digest, and keep other jobs from it during the block.

    A job with no digest, or whose twin is running, gets a new folder. Expired folders beside it are deleted.
    """
    with ensuring_folder(parent), ExitStack() as stack:
        name = _NAME.format(digest or secrets.token_hex(12))
        if ranks.rank == 0 and not stack.enter_context(locks.locked(parent / name)):
            name = _NAME.format(secrets.token_hex(12))
            stack.enter_context(locks.locked(parent / name))
        folder = parent / ranks.gather(name)[0]
        if ranks.rank != 0:  # on a common disk this fails, because rank 0 holds the lock for all
            stack.enter_context(locks.locked(folder, wait=False))
        folder.mkdir(exist_ok=True)
        _delete_expired(parent, tell)
        yield folder


def finished_parts(folder: Path) -> list[Path]:
    """Return the parts in a folder that a later run could resume from. Earlier releases kept them in a subfolder."""
    return list(folder.rglob("*.part")) if any(folder.rglob(MANIFEST)) else []


def stopped_today(parent: Path) -> list[Path]:
    """Return the folders under `parent` of the decodes that stopped within the last day, the latest first."""
    return [each.folder for each in _stopped_in(parent) if each.parts and each.age_seconds < _DAY_SECONDS]


def discard(folder: Path) -> None:
    """Delete a folder of parts, as far as that is possible."""
    shutil.rmtree(folder, ignore_errors=True)


class _Stopped(NamedTuple):
    age_seconds: float
    size_bytes: int
    parts: int
    folder: Path


def _delete_expired(parent: Path, tell: Callable[[Notice], None]) -> None:
    """Delete the parts of stopped decodes that are too old or take too much space, and tell of each."""
    kept_bytes = 0
    for stopped in _stopped_in(parent):
        if stopped.age_seconds > _KEPT_DAYS * _DAY_SECONDS:
            reason = f"they were more than {_KEPT_DAYS} days old"
        elif kept_bytes and kept_bytes + stopped.size_bytes > _KEPT_BYTES:
            reason = f"those of all stopped decodes there took more than {gib_text(_KEPT_BYTES)}"
        elif stopped.parts:
            kept_bytes += stopped.size_bytes
            continue
        else:
            reason = ""  # it holds no finished work
        with suppress(OSError), locks.locked_if_abandoned(stopped.folder) as is_abandoned:
            if is_abandoned:
                discard(stopped.folder)
        if stopped.parts and not stopped.folder.exists():
            what = f"{stopped.parts} finished parts of another, stopped decode ({gib_text(stopped.size_bytes)})"
            tell(warning(f"Deleted {what} in {parent}, because {reason}."))


def _stopped_in(parent: Path) -> list[_Stopped]:
    """Return the folders of parts that no run is using, the latest first."""
    found = []
    for folder in parent.glob(_NAME.format("*")):
        # An error means that the folder has just gone, or is another user's.
        with suppress(OSError), locks.locked_if_abandoned(folder) as is_abandoned:
            if is_abandoned:
                parts = [part.stat() for part in finished_parts(folder)]
                age_seconds = min((time.time() - part.st_mtime for part in parts), default=0)
                found.append(_Stopped(age_seconds, sum(part.st_size for part in parts), len(parts), folder))
    return sorted(found)
