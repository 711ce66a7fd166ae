"""Reading a video latent from our files and from other tools', and writing one."""

import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FileError, InputError
from ..media import kinds
from ..media.facts import ClipFacts
from ..media.latent_file import AUDIO, REMEDY, TENSOR, damaged, read_header, read_tensors, write_slabs
from ..notices import Notice, Wording, naming, warning
from ..vae.families.registry import formats_with

UNMARKED_SCALE = 0.18215  # ComfyUI divides files without the marker by this
_LISTED, _DEEPEST = 12, 4


class LatentFile(NamedTuple):
    samples: Tensor  # [B, C, t, h, w], or stills [B, C, h, w]
    facts: ClipFacts
    audio: Tensor | None  # the audio part of LTX-2's latent
    key: str  # of `samples` in the file
    rescaled: bool  # it was divided, as ComfyUI does with its oldest files

    def assumptions(self, values_given: bool = False) -> list[Notice]:
        """Return a warning for whatever had to be assumed about the file's values."""
        if self.rescaled:
            divided = (
                f"The file has no format marker, so it is divided by {UNMARKED_SCALE}, as ComfyUI's LoadLatent does."
            )
            remedy = Wording(
                python="If the picture is burnt, decode with rescale=False.",
                command_line="If the picture is burnt, decode with --no-rescale.",
                editor=f"If the picture is burnt, put a LatentMultiply of {UNMARKED_SCALE} after this node.",
            )
            return [warning(divided, remedy)]
        may_be_normalised = any(each.normalises for each in formats_with(self.samples.shape[1]))
        if self.key != TENSOR and may_be_normalised and not values_given:
            remedy = naming("latent_values", "if the picture is washed out, decode with {} set to normalised.")
            return [warning("This is another tool's file. Most hold normalised values:", remedy)]
        return []


def read_latent(path: str | os.PathLike[str], key: str | None = None, rescale: bool = True) -> LatentFile:
    """Open a .latent file, or a safetensors, .pt or .pth file that holds one latent under any key.

    `key` picks one of several. A clip without a batch axis gets one. No code in the file is run.
    """
    path = Path(path)
    if kinds.kind_of(path) == kinds.PYTORCH:
        tensors, facts, unmarked = dict(_tensors_in(_unpickled(path))), ClipFacts(), False
        key = _chosen(path, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, key)
    else:
        header = read_header(path)
        key, facts = _chosen(path, header.shapes, key), header.facts
        tensors, unmarked = read_tensors(path), rescale and key == TENSOR and not header.marked
    samples = tensors[key].float() / UNMARKED_SCALE if unmarked else tensors[key].detach()
    if samples.ndim == 4 and formats_with(len(samples)) and (key != TENSOR or not formats_with(samples.shape[1])):
        samples = samples[None]
    return LatentFile(samples, facts, tensors.get(AUDIO) if key == TENSOR else None, key, unmarked)


def write_latent(
    path: str | os.PathLike[str], samples: Tensor, facts: ClipFacts | None = None, audio: Tensor | None = None
) -> None:
    """Write a .latent file, in float32, that ComfyUI's Load Latent opens too."""
    if not (isinstance(samples, Tensor) and samples.ndim in (4, 5) and samples.numel()):
        raise InputError("The latent must be a tensor [batch, channels, frames, height, width] that is not empty.")
    write_slabs(Path(path), samples.shape, [samples], (facts or ClipFacts()).as_metadata(), audio)


class SeveralLatentsError(FileError):
    """The user has to choose."""


def _chosen(path: Path, shapes: Mapping[str, tuple[int, ...]], key: str | None) -> str:
    found = [name for name, shape in shapes.items() if len(shape) in (4, 5)]
    usual = TENSOR if TENSOR in found else found[0] if len(found) == 1 else None
    if (chosen := usual if key is None else key) is not None and chosen in found:
        return chosen
    if not found:
        raise FileError(f"{path} holds no video latent: none of its tensors is of floats with 4 or 5 axes. {REMEDY}")
    if key is None and any(name.endswith(".bias") for name in shapes):
        raise FileError(f"{path} is a model, not a latent file. {REMEDY}")
    listed = ", ".join(f"{name} {list(shapes[name])}" for name in found[:_LISTED])
    if len(found) > _LISTED:
        listed += ", ..."
    cause = f"has no latent {key!r}, but" if key is not None else f"holds {len(found)} tensors that could be a latent:"
    remedy = Wording(
        "Choose one with key.", command_line="Choose one with --key.", editor="Choose one with the key input."
    )
    raise SeveralLatentsError(f"{path} {cause} {listed}.", remedy)


def _unpickled(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FileError(
            f"{path} is damaged, or holds Python objects besides tensors; those could run code, so it was not opened. "
            "Save the tensor by itself."
        ) from error
    except Exception as error:  # torch raises many types for a broken archive
        raise damaged(path, error) from error


def _tensors_in(stored: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Keys are joined with dots."""
    if isinstance(stored, Tensor) and stored.is_floating_point() and stored.layout == torch.strided:
        yield ".".join(path), stored
    elif isinstance(stored, Mapping | list | tuple) and len(path) < _DEEPEST:
        for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _tensors_in(value, (*path, str(key)))
