"""Recognising the footage that a latent was made from, without giving its path away."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ..sequences import ClipPath, ListedSequence

_END_BYTES = 2**16  # of each end of a file go into its digest


def path_digest(video: Path) -> str:
    """Return a digest of a source's real path. It is stored in users' latent files, so its value must not change."""
    return hashlib.sha256(os.fsencode(os.path.realpath(video))).hexdigest()[:16]


def marks_of(clip: ClipPath) -> set[str]:
    """Return digests of where a clip lies and of what it holds. A clip that shares one of them is the same footage.

    What it holds finds it under another name, also after its folder has moved. Numbered pictures go by their ends.
    """
    files = [Path(clip)]
    if isinstance(clip, ListedSequence):
        files = [clip.names.path(number) for number in clip.numbers[:1] + clip.numbers[-1:]]
    marks = {path_digest(Path(clip))}
    for path in files:
        with suppress(OSError):  # there is no such file yet, or its reader will say what is wrong
            if path.is_file():
                marks.add(_content_digest(path))
    return marks


def _content_digest(path: Path) -> str:
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(0, size_bytes - _END_BYTES))
        return hashlib.sha256(b"%d %b%b" % (size_bytes, start, file.read())).hexdigest()[:16]
