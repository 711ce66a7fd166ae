"""A command's output file: what it may replace, and where messages go meanwhile."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path

from ..errors import FileError, InputError
from ..media import kinds
from ..media.atomic import explaining, mode_of
from ..media.latent_file import read_header

VIDEO_SUFFIXES = (".mp4", ".m4v")


@contextmanager
def writing_to(path: Path, *inputs: Path | None) -> Iterator[None]:
    """If the output is the standard output, messages go to the standard error."""
    with explaining(path):
        found = mode_of(path) and path.stat()
    if found and any(source and _is(found, source) for source in inputs):
        raise InputError(f"The output {path} is also an input, which would be lost. Choose another with --output.")
    with redirect_stdout(sys.stderr) if found and _is(found, 1) and not _is(found, os.devnull) else nullcontext():
        yield


def _is(found: os.stat_result, other: Path | str | int) -> bool:
    with suppress(OSError):  # an input's faults are for its reader to name
        return os.path.samestat(found, os.stat(other))
    return False


def is_pipe(path: Path) -> bool:
    """Or a device, or a name of the standard output."""
    mode = mode_of(path)
    return bool(mode and not stat.S_ISDIR(mode) and (not stat.S_ISREG(mode) or _is(path.stat(), 1)))


def check_replaceable(path: Path, video: bool) -> None:
    """An earlier file gives way only to one of its own kind: a slip of the hand must not cost a video or a model."""
    if not path.is_file():
        return
    kind, suffix = kinds.kind_of(path), path.resolve().suffix.lower()
    if kind == "empty" or (kind in (None, "text") and suffix in (VIDEO_SUFFIXES if video else (".latent",))):
        return
    with suppress(FileError):
        if kind == kinds.MP4 if video else (kind == kinds.SAFETENSORS and suffix == ".latent") or read_header(path):
            return
    raise FileError(
        f"The output {path} is {kind + ', ' if kind else ''}not {'an MP4' if video else 'a latent file'}, and would be "
        "lost. Choose another with --output, or delete it first."
    )
