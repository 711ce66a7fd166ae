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

_PARTIAL = ".tiled-video-vae-{}.partial"
_REMEDIES = {
    **dict.fromkeys([errno.ENOSPC, errno.EFBIG, errno.EDQUOT], "Free some disk space, or choose another disk."),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], "Change its permissions, or choose another folder."),
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EPIPE: "Check the program that reads it.",
}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file, which becomes `path` if the block ends well. A link is followed, a pipe or a device is
    written through, and a write-protected file is refused."""
    with explaining(path):
        refuse_protected(path)
        if (mode := mode_of(path)) and not stat.S_ISREG(mode):
            with path.open("wb") as pipe, _partial(Path(tempfile.gettempdir())) as (partial, lock):
                yield partial
                shutil.copyfileobj(lock, pipe)
            return
        target = Path(os.path.realpath(path))
        with _folder(target.parent), _partial(target.parent) as (partial, lock):
            mode_of(target)  # a name that is too long shows only once its folder exists
            yield partial
            with suppress(OSError):  # there is no earlier file, or the disk has no modes
                shutil.copymode(target, partial)
            if sys.platform == "win32":  # which renames no open file. Elsewhere the lock keeps other runs' sweeps off
                lock.close()
            partial.replace(target)


def refuse_protected(path: Path) -> None:
    mode = mode_of(path) or 0
    if stat.S_ISDIR(mode):
        raise FileError(f"{path} is a folder. Give the name of a file to write.")
    if stat.S_ISREG(mode) and not (mode & 0o222 and os.access(path, os.W_OK)):
        raise FileError(f"{path} is write-protected. Make it writable, or choose another name.")


def mode_of(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return None


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # PyAV's errors of this kind are OSErrors too
        remedy = _REMEDIES.get(error.errno or 0, "Check the path, or choose another.")
        raise FileError(f"{path} cannot be written ({error.strerror or error}). {remedy}") from error


@contextmanager
def _folder(folder: Path) -> Iterator[None]:
    """Made if it is missing, and removed again if nothing comes to lie in it."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()


@contextmanager
def _partial(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file, and the open handle that marks it as in use. Those that killed runs left in `folder` go first."""
    for earlier in folder.glob(_PARTIAL.format("*")):
        with suppress(OSError), ExitStack() as stack:  # it is in use, or another user's
            if sys.platform != "win32":  # which removes no open file anyway
                _lock(stack.enter_context(earlier.open("rb")), wait=False)
            earlier.unlink()
    while True:
        path = folder / _PARTIAL.format(uuid.uuid4().hex)
        try:
            with path.open("x+b") as file:
                with suppress(OSError):  # a disk without locks, where nothing is swept either
                    _lock(file, wait=True)
                if path.exists():  # else another run swept it before it was locked
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
