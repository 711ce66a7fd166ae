"""Writing a file so that a failure leaves neither half of it nor a damaged earlier one."""

import errno
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import FileError

_PARTIAL_NAME = ".tiled-video-vae-{}.partial"
_MARKER_SUFFIX = ".writing"  # as long as the partial file's own suffix, so that both names fit or neither does
_RENAME_SECONDS = 2  # how long another program may hold a file on Windows
_WINDOWS_PATH_LIMIT = 248  # characters, for a folder; a file may have 12 more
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
        with ensuring_folder(target.parent), _partial_file(target.parent, len(target.name)) as (partial, locked_file):
            mode_of(target)  # a name that is too long shows only once its folder exists
            yield partial
            with suppress(OSError):  # there is no earlier file, or the disk has no modes
                shutil.copymode(target, partial)
            # Windows renames no open file. Elsewhere the lock is kept, so that no other run deletes the file.
            if sys.platform == "win32":
                locked_file.close()
            _rename(partial, target)


def _rename(partial: Path, target: Path) -> None:
    """Put `partial` in the place of `target`. On Windows, wait a little for a virus scanner or a reader to let go."""
    deadline = time.monotonic() + _RENAME_SECONDS
    while True:
        try:
            partial.replace(target)
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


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
        raise FileError(f"{path} cannot be written ({error.strerror or error}). {_remedy_for(error)}") from error


def _remedy_for(error: OSError) -> str:
    """Return what to do about an error in writing.

    Windows reports a file that is open elsewhere as forbidden, and a path that is too long as missing or invalid.
    """
    if sys.platform == "win32":
        if error.errno == errno.EACCES:
            return "Close any program that has it open, change its permissions, or choose another folder."
        is_long = len(os.path.abspath(str(error.filename))) >= _WINDOWS_PATH_LIMIT
        if is_long and error.errno in (errno.ENOENT, errno.EINVAL):
            return "Choose a shorter name, or a folder with a shorter path."
    return _REMEDIES.get(error.errno or 0, "Check the path, or choose another.")


@contextmanager
def ensuring_folder(folder: Path) -> Iterator[None]:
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
            if sys.platform == "win32":
                earlier.with_suffix(_MARKER_SUFFIX).unlink(missing_ok=True)
            else:
                _lock(stack.enter_context(earlier.open("rb")), wait=False)
            earlier.unlink()
    if sys.platform == "win32":  # a run may have been killed between renaming its file and deleting the marker
        for marker in folder.glob(f".tiled-video-vae-*{_MARKER_SUFFIX}"):
            with suppress(OSError):
                marker.unlink()


@contextmanager
def _partial_file(folder: Path, name_length: int = 0) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield the path of a new temporary file in `folder`, and the locked handle that shows it to be in use.

    Its name has at least `name_length` characters, because Windows refuses too long a name only when it is created.
    """
    _delete_abandoned_files(folder)
    while True:
        unique = uuid.uuid4().hex.ljust(name_length - len(_PARTIAL_NAME.format("")), "0")
        path = folder / _PARTIAL_NAME.format(unique)
        with _marked_in_use(path), _new_file(path) as file:
            with suppress(OSError):  # on a disk without locks, other runs delete nothing either
                _lock(file, wait=True)
            if path.exists():  # another run may have deleted it before it was locked
                yield path, file
                return


def _marked_in_use(partial: Path) -> AbstractContextManager[object]:
    """On Windows, hold a marker open beside a partial file, which must itself be closed before it is renamed.

    Windows deletes no open file, and other runs leave alone a partial file whose marker they cannot delete.
    """
    if sys.platform == "win32":
        return _new_file(partial.with_suffix(_MARKER_SUFFIX))
    return nullcontext()


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """Create a file and yield it open. After the block it is deleted, unless it has been renamed."""
    try:
        with path.open("x+b") as file:
            yield file
    finally:
        with suppress(OSError):  # if another program holds it, a later run deletes it
            path.unlink()


def _lock(file: BinaryIO, wait: bool) -> None:
    """Take an exclusive lock, except on Windows. Without `wait`, a file that is already locked raises `OSError`."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
