"""Saying what a file is when it is not what was asked for."""

import os
import re
import stat
import struct
from contextlib import suppress
from pathlib import Path

from ..errors import FileError

SAFETENSORS = "a safetensors file"
PYTORCH = "a PyTorch or zip file"
MP4 = "an MP4 or MOV video"
MATROSKA = "a Matroska or WebM video"
WEBP = "a WebP picture"
PICTURE = "a picture"
PLAYLIST = "a playlist"
_SIGNATURES = {  # the first pattern that matches the start of a file gives its kind
    rb"\Z": "empty",
    rb".{4}\0{4}\{": SAFETENSORS,
    rb"GGUF": "a GGUF model",
    rb"PK\x03\x04|\x80[\x02-\x05]": PYTORCH,
    rb"\x93NUMPY": "a NumPy array",
    rb".{4}(ftyp|moov|mdat|wide)": MP4,
    rb"\x1aE\xdf\xa3": MATROSKA,
    rb"RIFF.{4}WEBP": WEBP,
    rb"RIFF.{4}AVI ": "an AVI video",
    rb"RIFF.{4}WAVE|fLaC|ID3[\x02-\x04]": "a sound file",
    rb"\x89PNG|\xff\xd8\xff|GIF8|v/1\x01": PICTURE,
    rb"(\xef\xbb\xbf)?(ffconcat|#EXTM3U)|<\?xml.*<MPD|v=0\r?\n": PLAYLIST,
    rb"[^\0-\x08\x0e-\x1a]*\Z": "text",
}


def kind_of(path: Path) -> str | None:
    """Return what a file's first bytes show it to be, phrased to follow "is", or None if they are not recognised.

    Whatever cannot be read as a plain file is refused here.
    """
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            found = "a folder. Name a file in it" if stat.S_ISDIR(mode) else "a pipe or a device. Save it to a file"
            raise FileError(f"{path} is {found}.")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise FileError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from error
    return next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def is_animated_png(path: Path) -> bool:
    """Say whether a file is a PNG that announces an animation before its first pixels."""
    with suppress(OSError, struct.error):  # whoever reads the file will report it
        if not path.is_file():
            return False
        with path.open("rb") as file:
            if not file.read(8).startswith(b"\x89PNG"):
                return False
            chunk = b"IHDR"
            while chunk.isalpha() and chunk not in (b"acTL", b"IDAT"):
                length, chunk = struct.unpack(">I4s", file.read(8))
                file.seek(length + 4, os.SEEK_CUR)  # past the content and its checksum
            return chunk == b"acTL"
    return False
