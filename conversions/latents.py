"""Reading a video latent from our files and from other tools', and writing one."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FileError, InputError
from ..media import kinds
from ..media.latent_files.facts import ClipFacts
from ..media.latent_files.latent_file import AUDIO, REMEDY, TENSOR, damaged, read_header, read_tensors, write_slabs
from ..media.rates import checked_rate, rates_that_fit
from ..notices import Notice, Wording, naming, warning
from ..vae.families.ltx.graphs import LTX_LATENTS
from ..vae.families.registry import formats_with
from .output import guarded

UNMARKED_SCALE = 0.18215  # ComfyUI divides files without the marker by this
_MAX_LISTED_TENSORS = 12  # in an error message
_LTX_AUDIO_LATENTS_PER_SECOND = 25
# With no VAE at hand, an axis of these lengths is taken for the channels, and one of the first kind before any other.
# Never add to them, or files would be read in another way than before.
_FIRST_CHANNELS = 16, 48, 128
_OTHER_CHANNELS_OF_CLIPS = (32,)
_OTHER_CHANNELS_OF_STILLS = 32, 64
_MAX_NESTING = 4  # of the dicts and lists that are searched in a PyTorch file


class LatentFile(NamedTuple):
    """A video latent that was read from a file, with what the file says of it."""

    samples: Tensor  # [B, C, t, h, w], or stills [B, C, h, w]
    facts: ClipFacts
    audio: Tensor | None  # the audio part of LTX-2's latent
    key: str  # of `samples` in the file
    rescaled: bool  # it was divided, as ComfyUI does with its oldest files
    batch_axis_is_a_guess: bool = False  # the file has four axes, which were read as one clip

    def for_a_vae(self, channels: int) -> "LatentFile":
        """Return it with the axes that give a VAE its channels, if the file leaves them open."""
        return self._replace(samples=with_axes_for(self.samples, channels, self.batch_axis_is_a_guess))

    def assumptions(self, values_given: bool = False) -> list[Notice]:
        """Return a warning for whatever had to be assumed about the file's axes and values."""
        return self.assumed_axes() + self._assumed_values(values_given)

    def assumed_axes(self) -> list[Notice]:
        """Return a warning if another tool's tensor is read as stills, but may be a clip with its frames first."""
        if self.key == TENSOR or self.samples.ndim != 4 or len(self.samples) == 1:
            return []
        return [
            warning(
                f"The latent {list(self.samples.shape)} has four axes, and is read as {len(self.samples)} still "
                "images. If it is one clip [frames, channels, height, width], save latent.movedim(0, 1)[None] instead."
            )
        ]

    def _assumed_values(self, values_given: bool) -> list[Notice]:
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
        stored = _unpickled(path)
        tensors = dict(_tensors_in(stored))
        key = _choose_key(path, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, key)
        facts = ClipFacts(frame_rate=_rate_in(stored))
        rescaled = False
    else:
        header = read_header(path)
        key = _choose_key(path, header.shapes, key)
        tensors = read_tensors(path)
        facts = header.facts
        rescaled = rescale and key == TENSOR and not header.has_format_marker
    samples = tensors[key].float() / UNMARKED_SCALE if rescaled else tensors[key].detach()
    audio = tensors.get(AUDIO) if key == TENSOR else None
    if is_a_guess := _lacks_batch_axis(samples, key):
        samples = samples[None]
    return LatentFile(samples, with_the_rate_of_its_sound(facts, samples, audio), audio, key, rescaled, is_a_guess)


def _rate_in(stored: Any) -> Fraction | None:
    """Return the frame rate that a trainer has stored beside its latent, if it is a plain number that can be one."""
    rate = stored.get("fps", stored.get("frame_rate")) if isinstance(stored, Mapping) else None
    if isinstance(rate, Tensor) and rate.numel() == 1:
        rate = rate.item()
    with suppress(InputError):
        return checked_rate(rate) if isinstance(rate, int | float) else None
    return None


def with_the_rate_of_its_sound(facts: ClipFacts, samples: Tensor, audio: Tensor | None) -> ClipFacts:
    """Complete an LTX-2 latent's facts with the frame rate at which it lasts as long as its audio part [B, C, t, f]."""
    is_ltx = samples.ndim == 5 and samples.shape[1] == LTX_LATENTS.channels
    if facts.frame_rate or not is_ltx or audio is None or audio.ndim != 4:
        return facts
    frames = 8 * samples.shape[2] - 7
    seconds = Fraction(audio.shape[2], _LTX_AUDIO_LATENTS_PER_SECOND)
    rates = rates_that_fit(frames, seconds, slack_seconds=Fraction(1, 2 * _LTX_AUDIO_LATENTS_PER_SECOND))
    return replace(facts, frame_rate=rates[0]) if len(rates) == 1 else facts


def with_axes_for(samples: Tensor, channels: int, batch_axis_is_a_guess: bool) -> Tensor:
    """Return four axes as one clip or as stills, if only one of those readings gives a VAE its channels."""
    stored = samples[0] if batch_axis_is_a_guess and samples.ndim == 5 and len(samples) == 1 else samples
    if stored.ndim != 4 or stored.shape[:2].count(channels) != 1:
        return samples
    return stored[None] if stored.shape[0] == channels else stored


def _lacks_batch_axis(samples: Tensor, key: str) -> bool:
    """Say whether a tensor is one clip [C, t, h, w]. Under ComfyUI's key, stills [B, C, h, w] win where both fit."""
    if samples.ndim != 4:
        return False
    first, second = samples.shape[:2]
    if first in _FIRST_CHANNELS or second in _FIRST_CHANNELS:
        is_a_clip, are_stills = first in _FIRST_CHANNELS, second in _FIRST_CHANNELS
    else:
        is_a_clip, are_stills = first in _OTHER_CHANNELS_OF_CLIPS, second in _OTHER_CHANNELS_OF_STILLS
    return is_a_clip and not (are_stills and key == TENSOR)


def write_latent(
    path: str | os.PathLike[str], samples: Tensor, facts: ClipFacts | None = None, audio: Tensor | None = None
) -> None:
    """Write a .latent file, in float32, that ComfyUI's Load Latent opens too."""
    if not (isinstance(samples, Tensor) and samples.ndim in (4, 5) and samples.numel()):
        raise InputError("The latent must be a tensor [batch, channels, frames, height, width] that is not empty.")
    with guarded(Path(path), None):
        write_slabs(Path(path), samples.shape, [samples], (facts or ClipFacts()).as_metadata(), audio)


class SeveralLatentsError(FileError):
    """The user has to choose which of a file's tensors is the latent."""


def _choose_key(path: Path, shapes: Mapping[str, tuple[int, ...]], key: str | None) -> str:
    """Return the latent's key: the one asked for, else ComfyUI's, else the only one that fits. Otherwise raise."""
    candidates = [name for name, shape in shapes.items() if len(shape) in (4, 5)]
    if not candidates:
        raise FileError(f"{path} holds no video latent: none of its tensors is of floats with 4 or 5 axes. {REMEDY}")
    if key is not None:
        if key in candidates:
            return key
        cause = f"has no latent {key!r}, but"
    elif TENSOR in candidates:
        return TENSOR
    elif len(candidates) == 1:
        return candidates[0]
    elif any(name.endswith(".bias") for name in shapes):
        raise FileError(f"{path} is a model, not a latent file. {REMEDY}")
    else:
        cause = f"holds {len(candidates)} tensors that could be a latent:"
    listed = ", ".join(f"{name} {list(shapes[name])}" for name in candidates[:_MAX_LISTED_TENSORS])
    if len(candidates) > _MAX_LISTED_TENSORS:
        listed += ", ..."
    remedy = Wording(
        "Choose one with key.", command_line="Choose one with --key.", editor="Choose one with the key input."
    )
    raise SeveralLatentsError(f"{path} {cause} {listed}.", remedy)


def _unpickled(path: Path) -> Any:
    """Load a PyTorch file into host memory, without running any code in it."""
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


def _tensors_in(stored: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each dense tensor of floats in nested dicts and lists, with its keys joined by dots as its name."""
    if isinstance(stored, Tensor) and stored.is_floating_point() and stored.layout == torch.strided:
        yield ".".join(keys), stored
    elif isinstance(stored, Mapping | list | tuple) and len(keys) < _MAX_NESTING:
        items = stored.items() if isinstance(stored, Mapping) else enumerate(stored)
        for key, value in items:
            yield from _tensors_in(value, (*keys, str(key)))
