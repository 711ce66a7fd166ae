"""Locks that tell other processes, and other threads, that a name in a folder is in use."""

import fnmatch
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_NAME = ".tiled-video-vae-{}.lock"
# A run that only looks whether a name is in use holds its lock for a moment, so a run that wants the name waits.
_WAIT_SECONDS = 0.5


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Try to lock a name for the length of the block, and yield whether it is the caller's. Its folder must exist."""
    with _holding(_lock_file_of(path), _WAIT_SECONDS if wait else 0, without_locks=True) as is_ours:
        yield is_ours


@contextmanager
def locked_if_abandoned(path: Path) -> Iterator[bool]:
    """Yield whether it is certain that no run uses this name. If so, none can start to during the block."""
    with _holding(_lock_file_of(path), 0, without_locks=False) as is_abandoned:
        yield is_abandoned


@contextmanager
def locked_in_turn(lock_file: Path, wait_seconds: float) -> Iterator[None]:
    """Wait for a lock, and hold it during the block. Raises an `OSError` first if that cannot be done."""
    with _holding(lock_file, wait_seconds, without_locks=False) as is_ours:
        if not is_ours:
            raise OSError(f"{lock_file} is held by another process, or its disk has no locks")
        yield


def is_in_use(path: Path) -> bool:
    with locked(path, wait=False) as is_ours:
        return not is_ours


def delete_abandoned_locks(folder: Path, names: list[str]) -> None:
    """Delete the lock files that killed runs have left among these names in `folder`."""
    for name in fnmatch.filter(names, _LOCK_NAME.format("*")):
        with suppress(OSError), _holding(folder / name, 0, without_locks=True):  # another user's cannot be opened
            pass


def _lock_file_of(path: Path) -> Path:
    name = os.fsencode(os.path.normcase(path.name))
    return path.with_name(_LOCK_NAME.format(hashlib.sha256(name).hexdigest()[:16]))


@contextmanager
def _holding(lock_file: Path, wait_seconds: float, without_locks: bool) -> Iterator[bool]:
    """Yield whether the lock was got, or `without_locks` on a disk that has none. Its file goes when it is released."""
    try:
        lock = FileLock(lock_file, timeout=wait_seconds)
        _acquire(lock)
        is_ours = True
    except Timeout:
        is_ours = False
    except NotImplementedError:
        is_ours = without_locks
    if not is_ours:
        yield False
        return
    try:
        yield True
    finally:
        # Windows deletes no open file. Elsewhere the file must go first, or it could be another run's lock by then.
        if sys.platform == "win32":
            lock.release()
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def _acquire(lock: FileLock) -> None:
    lock.acquire()
    while not os.path.exists(lock.lock_file):  # its last holder deleted it just after we had opened it
        lock.release()
        lock.acquire()
