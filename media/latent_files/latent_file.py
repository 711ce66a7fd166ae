"""Reading and writing ComfyUI's .latent files.

They are safetensors files that hold `latent_tensor` and an empty format marker. Ours add the clip's facts as metadata,
and any audio part as a further tensor.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ...disk.atomic import replacing
from ...errors import FileError
from .. import kinds
from .facts import ClipFacts

TENSOR = "latent_tensor"
MARKER = "latent_format_version_0"
AUDIO = "audio_latent_tensor"
_FLOAT32_BYTES = 4
REMEDY = "Use a .latent file, or a safetensors, .pt or .pth file that holds a video latent."


class Header(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of the tensors of floats
    metadata: dict[str, str]
    has_format_marker: bool
    facts: ClipFacts


def read_header(path: Path) -> Header:
    """Return the shapes and the metadata of any safetensors file, without reading a tensor. A cut file is refused."""
    kind = kinds.kind_of(path)
    if kind != kinds.SAFETENSORS:
        what = f"{kind}, not a latent file" if kind else "not a latent file"
        raise FileError(f"{path} is {what}. {REMEDY}")
    try:
        # With framework="pt", a path that is not UTF-8 could not be opened.
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            metadata = file.metadata() or {}
            shapes = {}
            for name in names:
                entry = file.get_slice(name)
                if entry.get_dtype().startswith(("F", "BF")):
                    shapes[name] = tuple(entry.get_shape())
        facts = ClipFacts.from_metadata(metadata if TENSOR in names else {})
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise damaged(path, error) from error
    return Header(shapes, metadata, MARKER in names, facts)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read all of a file's tensors into memory. Were it mapped, copying another file over it would kill the process."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, OSError, KeyError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> FileError:
    """Return the error to raise for a latent file that its reader has failed on."""
    return FileError(f"{path} is cut short or damaged ({str(error)[:200]}). Copy or save it again.")


def write_slabs(
    path: Path,
    shape: Sequence[int],
    slabs: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
    audio: Tensor | None = None,
) -> None:
    """Write a .latent file in float32, from slabs that follow one another along axis 2.

    safetensors' own writer is not used, because it needs the whole tensor at once.
    """
    shapes: dict[str, Sequence[int]] = {MARKER: [0]}
    if audio is not None:
        shapes[AUDIO] = audio.shape
    shapes[TENSOR] = shape
    header = _header_bytes(shapes, metadata or {})

    # A row is one channel of one batch item, and each slab holds a piece of every row.
    rows = shape[0] * shape[1]
    row_bytes = _FLOAT32_BYTES * math.prod(shape[2:])
    written_row_bytes = 0
    with replacing(path) as partial, partial.open("r+b") as file:
        tensor_offset = file.write(header)
        if audio is not None:
            tensor_offset += file.write(_float32_bytes(audio))
        for slab in slabs:
            for row, piece in enumerate(slab.reshape(rows, -1)):
                file.seek(tensor_offset + row * row_bytes + written_row_bytes)
                file.write(_float32_bytes(piece))
            written_row_bytes += _FLOAT32_BYTES * math.prod(slab.shape[2:])


def _header_bytes(shapes: Mapping[str, Sequence[int]], metadata: Mapping[str, str]) -> bytes:
    """Return the start of a safetensors file in which float32 tensors of these shapes follow, in this order."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name, shape in shapes.items():
        end = start + _FLOAT32_BYTES * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # the tensors start at a multiple of 8 bytes
    return struct.pack("<Q", len(text)) + text


def _float32_bytes(values: Tensor) -> bytes:
    return values.detach().to("cpu", torch.float32).numpy().astype("<f4").tobytes()
