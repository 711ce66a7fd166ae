"""What an output may replace. A slip of the hand must not cost a video or a model."""

import itertools
import os
import stat
from contextlib import suppress
from pathlib import Path

from ..errors import FileError, InputError
from ..media import kinds
from ..media.atomic import explaining_write_errors, mode_of, refuse_protected
from ..media.formats import Format
from ..media.latent_file import TENSOR, read_header
from ..media.sequences import PictureSequence
from ..notices import Notice, warning

_STDOUT_DESCRIPTOR = 1


def is_same_file(path: Path, other: Path | str | int) -> bool:
    """Say whether `path` and another path, or a file descriptor, lead to one existing file."""
    with suppress(OSError):  # the file's reader or writer will report it
        return os.path.samestat(path.stat(), os.stat(other))
    return False


def check_not_an_input(path: Path, *inputs: Path | None) -> None:
    """Raise if the output `path` cannot be looked up, or is the same file as one of the inputs."""
    with explaining_write_errors(path):
        mode_of(path)
    if any(source and is_same_file(path, source) for source in inputs):
        raise InputError(f"The output {path} is also an input, which would be lost. Choose another output.")


def is_pipe(path: Path) -> bool:
    """Say whether `path` is a pipe, a device, or a name of the standard output."""
    mode = mode_of(path)
    if not mode or stat.S_ISDIR(mode):
        return False
    return not stat.S_ISREG(mode) or is_same_file(path, _STDOUT_DESCRIPTOR)


def check_latent_replaceable(path: Path) -> None:
    """Raise if writing a latent to `path` would destroy a file of another kind."""
    with suppress(FileError):
        if path.is_file() and TENSOR in read_header(path).shapes:
            return
    is_named_a_latent = path.resolve().suffix.lower() == ".latent"
    _check_kind(path, kinds.SAFETENSORS if is_named_a_latent else None, (".latent",))


def check_video_replaceable(path: Path, form: Format, first_number: int = 1, frames: int = 0) -> list[Notice]:
    """Raise if writing a video or numbered pictures to `path` would destroy a file of another kind.

    Return a warning if pictures of an earlier sequence will stay.
    """
    if not form.is_sequence:
        _check_kind(path, form.kind, form.suffixes)
        return []
    if (pictures := PictureSequence.of(path)) is None:
        raise InputError(
            f"{form.label} pictures cannot go through a pipe. Name them, as in name_%04d{form.suffixes[0]}."
        )
    if not 0 <= first_number < 10**9:
        raise InputError(f"first_number is {first_number}. Give 0 to 999,999,999.")
    written = range(first_number, first_number + frames)
    with explaining_write_errors(path):
        present = pictures.present()
        replaced = [pictures.path(number) for number in present if number in written]
        for picture in replaced:
            refuse_protected(picture)
            _check_kind(picture, form.kind, form.suffixes)
    stale = [pictures.path(number).name for number in present if number not in written]
    if not stale:
        return []
    return [warning(f"{len(stale)} earlier pictures of that name stay, from {stale[0]} to {stale[-1]}.")]


def _check_kind(path: Path, wanted: str | None, suffixes: tuple[str, ...]) -> None:
    """Raise unless an existing file may be replaced.

    It may be if it is empty or of the wanted kind, or if it has one of the suffixes and is text or of no known kind.
    """
    if not path.is_file():
        return
    kind = kinds.kind_of(path)
    has_the_suffix = path.resolve().name.lower().endswith(suffixes)
    if kind == "empty" or (kind in (None, "text") and has_the_suffix) or (wanted and kind == wanted):
        return
    expected = "a latent file" if ".latent" in suffixes else wanted
    what = f"{kind}, not {expected}" if kind else f"not {expected}"
    raise FileError(f"The output {path} is {what}, and would be lost. Choose another output, or delete it first.")


def free_name(path: Path) -> Path:
    """Return the first of name.1.suffix, name.2.suffix and so on that does not exist."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
