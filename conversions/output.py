"""The guard that every output passes. A slip of the hand must not cost a video or a model."""

import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..disk import locks
from ..disk.atomic import delete_abandoned_files, ensuring_folder, explaining_write_errors, mode_of, refuse_protected
from ..errors import FileError, InputError
from ..media import kinds
from ..media.latent_files import origin
from ..media.latent_files.facts import ClipFacts
from ..media.latent_files.latent_file import TENSOR, read_header
from ..media.sequences import ClipPath, ListedSequence, PictureSequence, listed
from ..notices import Notice, warning

if TYPE_CHECKING:  # that module needs PyAV, and writing a latent does not
    from ..media.formats import Format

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


def check_not_the_footage(path: Path, numbers: range, facts: ClipFacts) -> None:
    """Raise if the output `path`, or one of its pictures with these `numbers`, is what a latent was made from."""
    with explaining_write_errors(path):
        clip = listed(path)
    if isinstance(clip, ListedSequence):
        pictures = [clip.names.path(number) for number in clip.numbers if number in numbers]
        replaced: list[ClipPath] = [clip, *pictures] if clip.numbers else []
    else:
        replaced = [clip] if os.path.isfile(clip) else []
    if facts.made_from and any(facts.made_from & origin.marks_of(each) for each in replaced):
        raise InputError(
            f"The output {path} is the footage that this latent was made from, and would be lost.",
            "Choose another output.",
        )


def is_pipe(path: Path) -> bool:
    """Say whether `path` is a pipe, a device, or a name of the standard output."""
    mode = mode_of(path)
    if not mode or stat.S_ISDIR(mode):
        return False
    return not stat.S_ISREG(mode) or is_same_file(path, _STDOUT_DESCRIPTOR)


@contextmanager
def guarded(path: Path, form: "Format | None", numbers: range = range(0)) -> Iterator[None]:
    """Keep other writers from an output during the block, or raise if it must not or cannot be written.

    `form` is a video's format, or None for a latent. `numbers` are those of the pictures, if it is a sequence.
    """
    with explaining_write_errors(path):
        if is_pipe(path):
            yield
            return
        target = Path(os.path.realpath(path))
        with ensuring_folder(target.parent):
            delete_abandoned_files(target.parent)
            with locks.locked(target) as is_ours:
                if not is_ours:
                    raise FileError(
                        f"The output {path} is in use by another run.", "Wait for that one, or choose another output."
                    )
                for file in _files_of(path, form, numbers):
                    refuse_protected(file)  # this also finds a name that is too long
                    _check_replaceable(file, form)
                yield


def _files_of(path: Path, form: "Format | None", numbers: range) -> list[Path]:
    """Return the files that an output would replace. Of numbered pictures, the last counts too, for its name."""
    pictures = PictureSequence.of(path) if form and form.is_sequence else None
    if pictures is None:
        return [path]
    return [pictures.path(number) for number in (*pictures.present(), numbers[-1]) if number in numbers]


def check_pictures(path: Path, form: "Format", numbers: range) -> list[Notice]:
    """Raise if pictures cannot be numbered so. Return a warning if pictures of an earlier sequence will stay."""
    if (pictures := PictureSequence.of(path)) is None:
        raise InputError(
            f"{form.label} pictures cannot go through a pipe. Name them, as in name_%04d{form.suffixes[0]}."
        )
    if not 0 <= numbers.start < 10**9:
        raise InputError(f"first_number is {numbers.start}. Give 0 to 999,999,999.")
    with explaining_write_errors(path):
        stale = [pictures.path(number).name for number in pictures.present() if number not in numbers]
    if not stale:
        return []
    return [warning(f"{len(stale)} earlier pictures of that name stay, from {stale[0]} to {stale[-1]}.")]


def _check_replaceable(path: Path, form: "Format | None") -> None:
    """Raise if `path` is a file of another kind than a video of this format or, with None, than a latent."""
    if form:
        _check_kind(path, form.kind, form.suffixes)
        return
    if not path.is_file():
        return
    try:
        holds_a_latent = TENSOR in read_header(path).shapes
        may_be_a_cut_latent = False
    except FileError:
        holds_a_latent = False
        may_be_a_cut_latent = path.resolve().suffix.lower() == ".latent"
    if not holds_a_latent:
        _check_kind(path, kinds.SAFETENSORS if may_be_a_cut_latent else None, (".latent",))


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
