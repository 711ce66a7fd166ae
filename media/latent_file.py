"""ComfyUI's .latent files: safetensors that hold `latent_tensor` and an empty format marker. Ours add the clip's facts
as metadata, and any audio part as a further tensor."""

import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..errors import FileError
from . import kinds
from .atomic import replacing
from .facts import ClipFacts

TENSOR, MARKER, AUDIO = "latent_tensor", "latent_format_version_0", "audio_latent_tensor"
REMEDY = "Use a .latent file, or a safetensors, .pt or .pth file that holds a video latent."


class Header(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of the tensors of floats
    metadata: dict[str, str]
    marked: bool
    facts: ClipFacts


def read_header(path: Path) -> Header:
    """Of any safetensors file."""
    if (kind := kinds.kind_of(path)) != kinds.SAFETENSORS:
        raise FileError(f"{path} is {kind + ', ' if kind else ''}not a latent file. {REMEDY}")
    try:
        with path.open("rb") as file:
            entries = json.loads(file.read(min(*struct.unpack("<Q", file.read(8)), 10**8)))
        metadata = entries.pop("__metadata__", None) or {}
        floats = {key: tuple(each["shape"]) for key, each in entries.items() if each["dtype"].startswith(("F", "BF"))}
        facts = ClipFacts.from_metadata(metadata if TENSOR in entries else {})
        return Header(floats, metadata, MARKER in entries, facts)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, error) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Into memory: were the file mapped, copying another over it would kill the process."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, OSError, KeyError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> FileError:
    return FileError(f"{path} is cut short or damaged ({str(error)[:200]}). Copy or save it again.")


def write_slabs(
    path: Path,
    shape: Sequence[int],
    slabs: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
    audio: Tensor | None = None,
) -> None:
    """Write float32 from slabs that follow one another along axis 2. safetensors' own writer needs it all at once."""
    shapes, end = {MARKER: [0], **({} if audio is None else {AUDIO: audio.shape}), TENSOR: shape}, 0
    entries: dict[str, Any] = {"__metadata__": dict(metadata or {})}
    for name, size in shapes.items():
        entries[name] = {"dtype": "F32", "shape": list(size), "data_offsets": [end, end := end + 4 * math.prod(size)]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    row_bytes, written = 4 * math.prod(shape[2:]), 0  # a row is one channel of one batch item
    with replacing(path) as partial, partial.open("r+b") as file:
        start = file.write(struct.pack("<Q", len(header)) + header + (b"" if audio is None else _bytes(audio)))
        for slab in slabs:
            for number, row in enumerate(slab.reshape(shape[0] * shape[1], -1)):
                file.seek(start + number * row_bytes + written)
                file.write(_bytes(row))
            written += 4 * math.prod(slab.shape[2:])


def _bytes(values: Tensor) -> bytes:
    return values.detach().to("cpu", torch.float32).numpy().astype("<f4").tobytes()
