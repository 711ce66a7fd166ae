"""ComfyUI's .latent files: safetensors that hold `latent_tensor` and an empty format marker."""

import json
import math
import struct
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import FileError
from .atomic import replacing

_TENSOR, _MARKER = "latent_tensor", "latent_format_version_0"
_UNMARKED_SCALE = 0.18215  # ComfyUI divides files without the marker by this


class LatentFile(NamedTuple):
    samples: Tensor  # mapped from the file, so only the parts in use take memory
    frames: int | None  # of the source clip, where it was padded
    frame_rate: Fraction | None


def read_latent(path: Path) -> LatentFile:
    remedy = "Use a file from `tiled-video-vae encode` or from ComfyUI's SaveLatent node."
    try:
        with safe_open(path, framework="pt") as file:
            names, notes = file.keys(), file.metadata() or {}
            if _TENSOR not in names:
                raise FileError(f"{path} is not a latent file: it holds no {_TENSOR}. {remedy}")
            samples = file.get_tensor(_TENSOR)
        frames = int(notes["frames"]) if "frames" in notes else None
        frame_rate = Fraction(notes["frame_rate"]) if "frame_rate" in notes else None
    except FileError:
        raise
    except (SafetensorError, OSError, ValueError, ZeroDivisionError) as error:
        raise FileError(f"{path} is missing, cut short or not a latent file ({error}). {remedy}") from error
    return LatentFile(samples if _MARKER in names else samples.float() / _UNMARKED_SCALE, frames, frame_rate)


def write_latent(
    path: Path,
    shape: Sequence[int],
    slabs: Iterable[Tensor],
    frames: int | None = None,
    frame_rate: Fraction | None = None,
) -> None:
    """Write float32 from slabs that follow one another along axis 2. safetensors' own writer needs it all at once."""
    size_bytes = 4 * math.prod(shape)
    notes = {"frames": frames, "frame_rate": frame_rate}
    header = json.dumps(
        {
            "__metadata__": {key: str(value) for key, value in notes.items() if value},
            _MARKER: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]},
            _TENSOR: {"dtype": "F32", "shape": list(shape), "data_offsets": [0, size_bytes]},
        }
    ).encode()
    header += b" " * (-len(header) % 8)
    row_bytes, written = 4 * math.prod(shape[2:]), 0  # a row is one channel of one batch item
    with replacing(path) as partial, partial.open("wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        for slab in slabs:
            rows = slab.detach().to("cpu", torch.float32).reshape(shape[0] * shape[1], -1).numpy()
            for number, row in enumerate(rows):
                file.seek(start + number * row_bytes + written)
                file.write(row.astype("<f4").tobytes())
            written += rows[0].nbytes
