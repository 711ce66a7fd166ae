"""Latents whose names the user did not choose: which sources a folder holds, what is done, and what must be kept."""

import collections
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileError
from ..media.atomic import explaining
from ..media.latent_file import read_header
from ..media.sequences import PICTURE_SUFFIXES, sequence_at, sequences_among
from ..vae.video_vae import VideoVAE
from .encoding import mark_of
from .output import free_name

_VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".mxf", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob",
    ".wmv", ".flv", ".ogv", ".3gp", ".dv", ".y4m", ".nut", ".gif", ".apng", ".h264", ".hevc", ".ivf",
)  # fmt: skip


def latent_name(source: Path) -> str:
    pictures = sequence_at(source)
    return f"{pictures.stem if pictures else source.stem}.latent"


def sources_in(folder: Path, target: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Each video and sequence with its latent under `target`, and the other files. Hidden ones are skipped."""
    files, seen = list[Path](), set[str]()
    for parent, children, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        again = os.path.realpath(parent) in seen
        seen.add(os.path.realpath(parent))
        children[:] = [] if again else sorted(name for name in children if not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if not (again or name.startswith("."))]
    sequences = sequences_among([file for file in files if file.suffix.lower() in PICTURE_SUFFIXES])
    sources = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES] + [each.pattern for each in sequences]
    used = {*sources, *(each.path(number) for each in sequences for number in each.present())}
    wanted = {source: target / source.parent.relative_to(folder) / latent_name(source) for source in sorted(sources)}
    for _ in range(2):  # a longer name may be another source's usual one
        counts = collections.Counter(str(path).casefold() for path in wanted.values())
        clashing = [source for source, path in wanted.items() if counts[str(path).casefold()] > 1]
        wanted |= {source: wanted[source].with_name(f"{source.name}.latent") for source in clashing}
    return wanted, [file for file in files if file not in used and file.suffix != ".latent"]


def _unreadable(error: OSError) -> None:
    raise FileError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error


def fingerprint(vae: VideoVAE) -> str:
    """Of its layers, and of the start of each weight."""
    starts = [tensor[(0,) * (tensor.ndim - 1)].flatten()[:8].tolist() for tensor in vae.weights.parameters()]
    return hashlib.sha256(repr((vae.layout, starts)).encode()).hexdigest()


def recipe_of(source: Path, settings: object) -> str:
    """It changes with the settings, and with the size or the date of the source."""
    pictures, stamps = sequence_at(source), []
    with suppress(OSError):  # which is for the reader to name
        stamps = [
            (found.st_size, found.st_mtime_ns) for found in map(os.stat, pictures.files() if pictures else [source])
        ]
    return hashlib.sha256(repr((source.name, stamps, settings)).encode()).hexdigest()[:16]


def stored(latent: Path, key: str) -> str | None:
    with suppress(FileError):
        return read_header(latent).metadata.get(key, "")
    return None


@contextmanager
def keeping_another_sources(latent: Path, source: Path) -> Iterator[Path | None]:
    """A latent of that name, but not known to be of `source`, gets another name unless the block fails."""
    if stored(latent, "source") in (None, mark_of(source)) or latent.is_symlink():
        yield None
        return
    with explaining(latent):
        kept = latent.rename(free_name(latent))
    try:
        yield kept
    except BaseException:
        kept.rename(latent)
        raise
