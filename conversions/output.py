"""What an output may replace. A slip of the hand must not cost a video or a model."""

import itertools
import os
import stat
from contextlib import suppress
from pathlib import Path

from ..errors import FileError, InputError
from ..media import kinds
from ..media.atomic import explaining, mode_of, refuse_protected
from ..media.formats import Format
from ..media.latent_file import TENSOR, read_header
from ..media.sequences import Numbered
from ..notices import Notice, warning


def is_same_file(path: Path, other: Path | str | int) -> bool:
    with suppress(OSError):  # a file's faults are for its reader or writer to name
        return os.path.samestat(path.stat(), os.stat(other))
    return False


def check_not_an_input(path: Path, *inputs: Path | None) -> None:
    with explaining(path):
        mode_of(path)
    if any(source and is_same_file(path, source) for source in inputs):
        raise InputError(f"The output {path} is also an input, which would be lost. Choose another output.")


def is_pipe(path: Path) -> bool:
    """Or a device, or a name of the standard output."""
    mode = mode_of(path)
    return bool(mode and not stat.S_ISDIR(mode) and (not stat.S_ISREG(mode) or is_same_file(path, 1)))


def check_latent_replaceable(path: Path) -> None:
    with suppress(FileError):
        if path.is_file() and TENSOR in read_header(path).shapes:
            return
    _check_kind(path, kinds.SAFETENSORS if path.resolve().suffix.lower() == ".latent" else None, (".latent",))


def check_video_replaceable(path: Path, form: Format, first_number: int = 1, frames: int = 0) -> list[Notice]:
    """Returns a warning if pictures of an earlier sequence will stay."""
    if not form.is_sequence:
        _check_kind(path, form.kind, form.suffixes)
        return []
    if (pictures := Numbered.of(path)) is None:
        raise InputError(
            f"{form.label} pictures cannot go through a pipe. Name them, as in name_%04d{form.suffixes[0]}."
        )
    if not 0 <= first_number < 10**9:
        raise InputError(f"first_number is {first_number}. Give 0 to 999,999,999.")
    written = range(first_number, first_number + frames)
    with explaining(path):
        present = pictures.present()
        for each in (pictures.path(number) for number in present if number in written):
            refuse_protected(each)
            _check_kind(each, form.kind, form.suffixes)
    stale = [pictures.path(number).name for number in present if number not in written]
    if not stale:
        return []
    return [warning(f"{len(stale)} earlier pictures of that name stay, from {stale[0]} to {stale[-1]}.")]


def _check_kind(path: Path, wanted: str | None, suffixes: tuple[str, ...]) -> None:
    """An earlier file gives way only to one of its own kind."""
    if not path.is_file():
        return
    kind, has_the_suffix = kinds.kind_of(path), path.resolve().name.lower().endswith(suffixes)
    if kind == "empty" or (kind in (None, "text") and has_the_suffix) or (wanted and kind == wanted):
        return
    what = "a latent file" if ".latent" in suffixes else wanted
    raise FileError(
        f"The output {path} is {kind + ', ' if kind else ''}not {what}, and would be lost. Choose another output, or "
        "delete it first."
    )


def free_name(path: Path) -> Path:
    """name.1.suffix, or the next that is free."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
