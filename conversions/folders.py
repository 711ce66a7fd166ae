"""Encoding to latents whose names the user did not choose.

This module finds a folder's sources, tells which latents are up to date, and keeps those that came from other sources.
"""

import collections
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileError
from ..media.atomic import explaining_write_errors
from ..media.latent_file import read_header
from ..media.sequences import PICTURE_SUFFIXES, sequence_at, sequences_among
from ..vae.video_vae import VideoVAE
from .encoding import path_digest
from .output import free_name

_VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".mxf", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob",
    ".wmv", ".flv", ".ogv", ".3gp", ".dv", ".y4m", ".nut", ".gif", ".apng", ".h264", ".hevc", ".ivf",
)  # fmt: skip


def latent_name(source: Path) -> str:
    """Return the usual file name for the latent of a video or of numbered pictures."""
    pictures = sequence_at(source)
    return f"{pictures.stem if pictures else source.stem}.latent"


def sources_in(folder: Path, target: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Find the videos and sequences under `folder`, skipping hidden files and folders.

    Return the path under `target` for each one's latent, and the files that are neither sources nor latents.
    """
    files = _visible_files(folder)
    sequences = sequences_among([file for file in files if file.suffix.lower() in PICTURE_SUFFIXES])
    videos = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES]
    sources = videos + [sequence.pattern for sequence in sequences]
    pictures = [sequence.path(number) for sequence in sequences for number in sequence.present()]
    used = {*sources, *pictures}
    others = [file for file in files if file not in used and file.suffix != ".latent"]
    return _latent_paths(sources, folder, target), others


def _visible_files(folder: Path) -> list[Path]:
    """Return the files under a folder that are not hidden. Links are followed, but no folder is visited twice."""
    files: list[Path] = []
    visited: set[str] = set()
    for parent, subfolders, names in os.walk(folder, onerror=_raise_unreadable, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def _latent_paths(sources: list[Path], folder: Path, target: Path) -> dict[Path, Path]:
    """Return the path of each source's latent. Where usual names would clash, the source's whole name is used."""
    latents = {source: target / source.parent.relative_to(folder) / latent_name(source) for source in sorted(sources)}
    for _ in range(2):  # a longer name may be another source's usual one
        counts = collections.Counter(str(path).casefold() for path in latents.values())
        clashing = [source for source, path in latents.items() if counts[str(path).casefold()] > 1]
        for source in clashing:
            latents[source] = latents[source].with_name(f"{source.name}.latent")
    return latents


def _raise_unreadable(error: OSError) -> None:
    raise FileError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error


def vae_digest(vae: VideoVAE) -> str:
    """Return a digest of a VAE's layout and of the first values of each weight.

    It goes into the recipes that are stored in users' latent files, so its value must not change.
    """
    starts = [tensor[(0,) * (tensor.ndim - 1)].flatten()[:8].tolist() for tensor in vae.weights.parameters()]
    return hashlib.sha256(repr((vae.layout, starts)).encode()).hexdigest()


def recipe_of(source: Path, settings: object) -> str:
    """Return a digest of the settings and of the source's name, size and date, to tell whether a latent is up to date.

    It is stored in users' latent files as "recipe", so its value must not change.
    """
    pictures = sequence_at(source)
    sizes_and_dates = []
    with suppress(OSError):  # the source's reader will report it
        files = pictures.files() if pictures else [source]
        sizes_and_dates = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    return hashlib.sha256(repr((source.name, sizes_and_dates, settings)).encode()).hexdigest()[:16]


def stored_metadata(latent: Path, key: str) -> str | None:
    """Return one value of a latent's metadata. It is "" if the key is missing, and None if the file is unreadable."""
    with suppress(FileError):
        return read_header(latent).metadata.get(key, "")
    return None


@contextmanager
def keeping_foreign_latent(latent: Path, source: Path) -> Iterator[Path | None]:
    """Move an existing latent that is not known to come from `source` to a free name, and back if the block fails.

    Yield its new path, or None if nothing was moved.
    """
    if stored_metadata(latent, "source") in (None, path_digest(source)) or latent.is_symlink():
        yield None
        return
    with explaining_write_errors(latent):
        kept = latent.rename(free_name(latent))
    try:
        yield kept
    except BaseException:
        kept.rename(latent)
        raise
