"""ComfyUI's .latent files: safetensors that hold `latent_tensor` and an empty format marker."""

import json
import math
import re
import struct
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..errors import FileError
from . import kinds
from .atomic import replacing

_TENSOR, _MARKER = "latent_tensor", "latent_format_version_0"
UNMARKED_SCALE = 0.18215  # ComfyUI divides files without the marker by this
_REMEDY = "Use a file from `tiled-video-vae encode` or from ComfyUI's SaveLatent node."


class Header(NamedTuple):
    shape: tuple[int, ...]
    marked: bool
    frames: int | None  # of the source clip, where it was padded
    frame_rate: Fraction | None
    pixel_aspect: Fraction | None  # width over height


def read_header(path: Path) -> Header:
    if (kind := kinds.kind_of(path)) != kinds.SAFETENSORS:
        raise FileError(f"{path} is {kind + ', ' if kind else ''}not a latent file. {_REMEDY}")
    try:
        with path.open("rb") as file:
            entries = json.loads(file.read(min(*struct.unpack("<Q", file.read(8)), 10**8)))
        if _TENSOR not in entries:
            raise FileError(f"{path} is a safetensors file, but not a latent file: it holds no {_TENSOR}. {_REMEDY}")
        notes = entries.get("__metadata__") or {}
        frames, rate, aspect = (_number(notes, key) for key in ("frames", "frame_rate", "pixel_aspect"))
        return Header(tuple(entries[_TENSOR]["shape"]), _MARKER in entries, frames and int(frames), rate, aspect)
    except FileError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(path, error) from error


def read_latent(path: Path, rescale: bool = True) -> tuple[Tensor, Header]:
    """Into memory: were the file mapped, copying another over it would kill the process."""
    header = read_header(path)
    try:
        samples = safetensors.torch.load(path.read_bytes())[_TENSOR]
    except (safetensors.SafetensorError, OSError, KeyError) as error:
        raise _damaged(path, error) from error
    return (samples.float() / UNMARKED_SCALE if rescale and not header.marked else samples), header


def _number(notes: dict[str, Any], key: str) -> Any:
    if key in notes and not re.fullmatch(r"\d{1,20}(\.\d{1,20}|/[1-9]\d{0,19})?", notes[key]):
        raise ValueError(f"its {key} is {notes[key][:20]!r}")
    return Fraction(notes[key]) if key in notes else None


def _damaged(path: Path, error: Exception) -> FileError:
    return FileError(f"{path} is cut short or damaged ({str(error)[:200]}). Copy or save it again.")


def write_latent(
    path: Path,
    shape: Sequence[int],
    slabs: Iterable[Tensor],
    frames: int | None = None,
    frame_rate: Fraction | None = None,
    pixel_aspect: Fraction | None = None,
) -> None:
    """Write float32 from slabs that follow one another along axis 2. safetensors' own writer needs it all at once."""
    size_bytes = 4 * math.prod(shape)
    notes = {"frames": frames, "frame_rate": frame_rate, "pixel_aspect": pixel_aspect != 1 and pixel_aspect}
    header = json.dumps(
        {
            "__metadata__": {key: str(value) for key, value in notes.items() if value},
            _MARKER: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]},
            _TENSOR: {"dtype": "F32", "shape": list(shape), "data_offsets": [0, size_bytes]},
        }
    ).encode()
    header += b" " * (-len(header) % 8)
    row_bytes, written = 4 * math.prod(shape[2:]), 0  # a row is one channel of one batch item
    with replacing(path) as partial, partial.open("r+b") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        for slab in slabs:
            rows = slab.detach().to("cpu", torch.float32).reshape(shape[0] * shape[1], -1).numpy()
            for number, row in enumerate(rows):
                file.seek(start + number * row_bytes + written)
                file.write(row.astype("<f4").tobytes())
            written += rows[0].nbytes
