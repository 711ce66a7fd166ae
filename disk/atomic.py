"""Writing a file so that a failure leaves neither half of it nor a damaged earlier one."""

import errno
import fnmatch
import functools
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileError
from . import locks

_PARTIAL_NAME = ".tiled-video-vae-{}.partial"
_NAMES_PER_CALL = 32  # so many of a folder's names are listed for each file that is written there, on average
_REMEMBERED_FOLDERS = 64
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
            with path.open("wb") as pipe, _partial_file(Path(tempfile.gettempdir())) as partial:
                yield partial
                with partial.open("rb") as finished:
                    shutil.copyfileobj(finished, pipe)
            return
        target = Path(os.path.realpath(path))
        with ensuring_folder(target.parent), _partial_file(target.parent, len(target.name)) as partial:
            mode_of(target)  # a name that is too long shows only once its folder exists
            yield partial
            with suppress(OSError):  # there is no earlier file, or the disk has no modes
                shutil.copymode(target, partial)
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


@functools.lru_cache(_REMEMBERED_FOLDERS)
def _calls_to_skip(folder: Path) -> list[int]:
    return [0]


def delete_abandoned_files(folder: Path) -> None:
    """Delete the partial files and the locks that killed runs have left in `folder`.

    That takes a listing of the folder. A large one is listed only at every so many calls, so that filling it with
    ten times the files takes ten times as long.
    """
    to_skip = _calls_to_skip(folder)
    if to_skip[0]:
        to_skip[0] -= 1
        return
    names = []
    with suppress(OSError):  # one may be allowed to write to a folder, but not to list it
        names = os.listdir(folder)
    to_skip[0] = len(names) // _NAMES_PER_CALL
    for name in fnmatch.filter(names, _PARTIAL_NAME.format("*")):
        with suppress(OSError), locks.locked_if_abandoned(folder / name) as is_abandoned:  # it may be another user's
            if is_abandoned:
                (folder / name).unlink()
    locks.delete_abandoned_locks(folder, names)


@contextmanager
def _partial_file(folder: Path, name_length: int = 0) -> Iterator[Path]:
    """Yield the path of a new, empty file in `folder`. Unless it has been renamed, it is deleted after the block.

    Its name has at least `name_length` characters, because Windows refuses too long a name only when it is created.
    """
    delete_abandoned_files(folder)
    while True:
        unique = uuid.uuid4().hex.ljust(name_length - len(_PARTIAL_NAME.format("")), "0")
        path = folder / _PARTIAL_NAME.format(unique)
        # The lock comes first, so that no other run takes the file for abandoned.
        with locks.locked(path) as is_ours:
            if not is_ours:  # another run is deleting the new lock, which it took for a killed run's
                continue
            try:
                path.touch(exist_ok=False)
                yield path
                return
            finally:
                with suppress(OSError):  # if another program holds it, a later run deletes it
                    path.unlink()
