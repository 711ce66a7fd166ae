"""Encoding to latents whose names the user did not choose.

This module finds a folder's sources, tells which latents are up to date, and keeps those that came from other sources.
"""

import collections
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..disk.atomic import explaining_write_errors
from ..errors import FileError
from ..media.kinds import is_animated_png
from ..media.latent_files.latent_file import read_header
from ..media.latent_files.origin import path_digest
from ..media.reading.grouping import sequences_among
from ..media.reading.video_file import is_video
from ..media.sequences import PICTURE_SUFFIXES, ClipPath, ListedSequence, listed
from ..vae.video_vae import VideoVAE
from .output import free_name

# A file with one of these suffixes fails if it cannot be read. Any other is a source only if it proves to be a video.
_VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".mxf", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob",
    ".wmv", ".flv", ".ogv", ".3gp", ".dv", ".y4m", ".nut", ".gif", ".apng", ".h264", ".hevc", ".ivf", ".m2t", ".m2v",
)  # fmt: skip


def latent_name(source: ClipPath) -> str:
    """Return the usual file name for the latent of a video or of numbered pictures."""
    source = listed(source)
    return f"{source.names.stem if isinstance(source, ListedSequence) else source.stem}.latent"


def sources_in(folder: Path, target: Path) -> tuple[dict[ClipPath, Path], list[Path]]:
    """Find the videos and sequences under `folder`, skipping hidden files and folders. Each folder is listed once.

    Return the path under `target` for each one's latent, and the files that are neither sources nor latents.
    """
    files = [file for file in _visible_files(folder) if file.suffix != ".latent"]
    pictures = [file for file in files if file.suffix.lower() in PICTURE_SUFFIXES]
    sequences = sequences_among(pictures)
    in_sequences = _pictures_of(sequences)

    # Looking into every frame would be slow, so a sequence whose ends are stills is taken to hold only stills.
    suspects = _pictures_of(filter(_has_an_animated_end, sequences)) | (set(pictures) - in_sequences)
    animations = set(filter(is_animated_png, suspects))
    if animations & in_sequences:
        sequences = sequences_among([picture for picture in pictures if picture not in animations])
        in_sequences = _pictures_of(sequences)

    videos = animations | set(filter(_is_a_source, set(files) - set(pictures)))
    others = [file for file in files if file not in videos and file not in in_sequences]
    return _latent_paths([*videos, *sequences], folder, target), others


def _pictures_of(sequences: Iterable[ListedSequence]) -> set[Path]:
    return {sequence.names.path(number) for sequence in sequences for number in sequence.numbers}


def _has_an_animated_end(sequence: ListedSequence) -> bool:
    return any(is_animated_png(sequence.names.path(sequence.numbers[end])) for end in (0, -1))


def _is_a_source(file: Path) -> bool:
    """Say whether a file that is no picture is named as a video, or holds one."""
    return file.suffix.lower() in _VIDEO_SUFFIXES or is_video(file)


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


def _clashing(latents: dict[ClipPath, Path]) -> set[ClipPath]:
    """Return the sources that share their latent's path with another, on a disk that ignores case."""
    counts = collections.Counter(str(path).casefold() for path in latents.values())
    return {source for source, path in latents.items() if counts[str(path).casefold()] > 1}


def _latent_paths(sources: list[ClipPath], folder: Path, target: Path) -> dict[ClipPath, Path]:
    """Return the path of each source's latent. Where usual names would clash, the source's whole name is used.

    A source keeps the name that its latent has already, so that adding or removing a namesake leaves no spare latent.
    """
    latents = {}
    whole_names = {}
    settled = set()
    for source in sorted(sources, key=Path):
        path = Path(source)
        usual = target / path.parent.relative_to(folder) / latent_name(source)
        whole_names[source] = usual.with_name(f"{path.name}.latent")
        existing = [latent for latent in (usual, whole_names[source]) if _is_made_from(latent, path)]
        latents[source] = existing[0] if existing else usual
        if len(existing) == 1:
            settled.add(source)
    # Sources whose latents exist give up their names last, and only if they clash with each other.
    for keeping_their_names in settled, set():
        while True:  # a whole name may in turn be another source's usual one
            renamed = latents | {source: whole_names[source] for source in _clashing(latents) - keeping_their_names}
            if renamed == latents:
                break
            latents = renamed
    return latents


def _is_made_from(latent: Path, source: Path) -> bool:
    return os.path.isfile(latent) and stored_metadata(latent, "source") == path_digest(source)


def obsolete_latents(target: Path, current: Iterable[Path]) -> list[Path]:
    """Return the latents under `target` that the encode of a folder has made, and that are not among `current`."""
    found = {Path(parent, name) for parent, _, names in os.walk(target) for name in names if name.endswith(".latent")}
    return sorted(latent for latent in found - set(current) if stored_metadata(latent, "recipe"))


def _raise_unreadable(error: OSError) -> None:
    raise FileError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error


def vae_digest(vae: VideoVAE) -> str:
    """Return a digest of a VAE's layout and of the first values of each weight.

    It goes into the recipes that are stored in users' latent files, so its value must not change.
    """
    starts = [tensor[(0,) * (tensor.ndim - 1)].flatten()[:8].tolist() for tensor in vae.weights.parameters()]
    return hashlib.sha256(repr((vae.layout, starts)).encode()).hexdigest()


def recipe_of(source: ClipPath, settings: object) -> str:
    """Return a digest of the settings and of the source's name, size and date, to tell whether a latent is up to date.

    It is stored in users' latent files as "recipe", so its value must not change.
    """
    source = listed(source)
    sizes_and_dates = []
    with suppress(OSError):  # the source's reader will report it
        files = source.files() if isinstance(source, ListedSequence) else [source]
        sizes_and_dates = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    return hashlib.sha256(repr((Path(source).name, sizes_and_dates, settings)).encode()).hexdigest()[:16]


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
