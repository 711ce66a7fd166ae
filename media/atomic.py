"""Writing a file so that a failure leaves neither half of it nor a damaged earlier one."""

import errno
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import FileError

_PARTIAL_NAME = ".tiled-video-vae-{}.partial"
_REMEDIES = {
    **dict.fromkeys([errno.ENOSPC, errno.EFBIG, errno.EDQUOT], "Free some disk space, or choose another disk."),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], "Change its permissions, or choose another folder."),
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EPIPE: "Check the program that reads it.",
}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield the path of a new file, which becomes `path` if the block raises nothing.

    A link is followed, a pipe or a device is written through, and a write-protected file is refused.
    """
    with explaining_write_errors(path):
        refuse_protected(path)
        mode = mode_of(path)
        if mode and not stat.S_ISREG(mode):
            with path.open("wb") as pipe, _partial_file(Path(tempfile.gettempdir())) as (partial, locked_file):
                yield partial
                shutil.copyfileobj(locked_file, pipe)
            return
        target = Path(os.path.realpath(path))
        with _ensuring_folder(target.parent), _partial_file(target.parent) as (partial, locked_file):
            mode_of(target)  # a name that is too long shows only once its folder exists
            yield partial
            with suppress(OSError):  # there is no earlier file, or the disk has no modes
                shutil.copymode(target, partial)
            # Windows renames no open file. Elsewhere the lock is kept, so that no other run deletes the file.
            if sys.platform == "win32":
                locked_file.close()
            partial.replace(target)


def refuse_protected(path: Path) -> None:
    """Raise if `path` is a folder or a write-protected file."""
    mode = mode_of(path) or 0
    if stat.S_ISDIR(mode):
        raise FileError(f"{path} is a folder. Give the name of a file to write.")
    if stat.S_ISREG(mode) and not (mode & 0o222 and os.access(path, os.W_OK)):
        raise FileError(f"{path} is write-protected. Make it writable, or choose another name.")


def mode_of(path: Path) -> int | None:
    """Return the file's type and permission bits, or None if it does not exist. Any other `OSError` is raised."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return None


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `FileError` that says why `path` cannot be written, and what to do."""
    try:
        yield
    except OSError as error:  # PyAV's errors of this kind are OSErrors too
        remedy = _REMEDIES.get(error.errno or 0, "Check the path, or choose another.")
        raise FileError(f"{path} cannot be written ({error.strerror or error}). {remedy}") from error


@contextmanager
def _ensuring_folder(folder: Path) -> Iterator[None]:
    """Create the folder and its missing parents, and remove them again if they are still empty after the block."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in created:
            with suppress(OSError):
                each.rmdir()


def _delete_abandoned_files(folder: Path) -> None:
    """Delete the partial files that killed runs have left in `folder`."""
    for earlier in folder.glob(_PARTIAL_NAME.format("*")):
        with suppress(OSError), ExitStack() as stack:  # the file is in use, or is another user's
            if sys.platform != "win32":  # Windows needs no lock, as it removes no open file
                _lock(stack.enter_context(earlier.open("rb")), wait=False)
            earlier.unlink()


@contextmanager
def _partial_file(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield the path of a new temporary file in `folder`, and the locked handle that shows it to be in use."""
    _delete_abandoned_files(folder)
    while True:
        path = folder / _PARTIAL_NAME.format(uuid.uuid4().hex)
        try:
            with path.open("x+b") as file:
                with suppress(OSError):  # on a disk without locks, other runs delete nothing either
                    _lock(file, wait=True)
                if path.exists():  # another run may have deleted it before it was locked
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _lock(file: BinaryIO, wait: bool) -> None:
    """Take an exclusive lock, except on Windows. Without `wait`, a file that is already locked raises `OSError`."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
