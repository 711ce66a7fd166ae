"""An encode by a `ChunkedVAE`, which fits a clip to its rule for frames and its rule for sides."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ....errors import InputError, check_choice
from ....media.latent_files.facts import ClipFacts
from ....media.reading.footage import Footage
from ....notices import Notice
from ....pixel_range import to_unit_range_
from ....tiling.kernels.base import rounded_up
from ....vae.sources import pixels
from ....vae.sources.source import check_size, pad_by_repeating
from ..reporting.progress import Bar
from .chunked_vae import ChunkedVAE

_Read = Callable[[int, int], Tensor]  # from frames [lo, hi) of a clip to an IMAGE


def encode(
    vae: ChunkedVAE, clips: Tensor | Footage, extra_frames: str = "trim", extra_pixels: str = "crop"
) -> tuple[Tensor, ClipFacts, list[Notice]]:
    """Encode clips [B, F, H, W, C] or footage, and return the latent, its facts and what to tell the user."""
    check_choice("extra_frames", extra_frames, pixels.EXTRA_FRAMES)
    check_choice("extra_pixels", extra_pixels, pixels.EXTRA_PIXELS)
    frames, height, width, channels = clips.shape[-4:]
    check_size(frames, height, width, batch=len(clips) if isinstance(clips, Tensor) else 1)
    name = vae.latent_format.family
    ratio = vae.space_ratio
    pixels.check_not_too_small(name, ratio, (1, frames, height, width), extra_pixels)
    if isinstance(clips, Tensor):
        notices = pixels.range_warnings(pixels.check_pixels(clips, 1, 0), unit_range=True)
    else:
        notices = list(clips.notices)
    if channels > 3:
        notices.append(pixels.alpha_left_out(name))

    encoded_frames, kept_frames = _lengths(vae, frames, extra_frames, notices)
    if extra_pixels == "crop":  # ComfyUI's own code does the cropping
        kept_size = height - height % ratio, width - width % ratio
        padded_size = height, width
    else:
        kept_size = height, width
        padded_size = rounded_up(height, ratio), rounded_up(width, ratio)
    notices += pixels.changes_of_size(ratio, (height, width), kept_size)

    def padded(read: _Read, lo: int, hi: int) -> Tensor:
        """Read frames that may reach past the clip's last frame, row and column."""
        image = read(min(lo, frames - 1), min(hi, frames))
        return pad_by_repeating(image, (slice(lo, hi), slice(0, padded_size[0]), slice(0, padded_size[1])))

    bar = Bar()
    latents = [vae.encode(functools.partial(padded, read), encoded_frames, bar) for read in _readers(clips)]
    known = ClipFacts() if isinstance(clips, Tensor) else clips.facts
    facts = replace(known, frames=kept_frames, height=kept_size[0], width=kept_size[1], family=name)
    return torch.stack(latents), facts, notices


def _lengths(vae: ChunkedVAE, frames: int, extra_frames: str, notices: list[Notice]) -> tuple[int, int]:
    """Return how many frames the VAE is given, and how many of the clip's come back. Add a notice if any differ."""
    shorter = vae.usual_length(frames, math.floor)
    longer = vae.usual_length(frames, math.ceil)
    rule = f"{vae.chunk_frames}n + {vae.usual_length(2, math.floor)}"
    if frames == longer:
        return frames, frames
    if extra_frames == "error":
        choices = f"{shorter} or {longer}" if shorter < longer else str(longer)
        raise InputError(
            f"The clip has {frames} frames, but {vae.latent_format.family} takes {rule}.",
            f"Give it {choices}, or set extra_frames to trim or pad.",
        )
    # ComfyUI fills up the last chunk that the clip reaches into, and keeps only the start of that chunk.
    stock_keeps_all = math.ceil(frames / vae.chunk_frames) == math.ceil(longer / vae.chunk_frames)
    if extra_frames == "pad" or stock_keeps_all:
        notices.append(pixels.added_frames(longer - frames, frames))
        return longer, frames
    notices.append(pixels.dropped_frames(rule, frames, shorter))
    return frames, shorter


def _readers(clips: Tensor | Footage) -> list[_Read]:
    if isinstance(clips, Footage):
        footage = clips
        return [lambda lo, hi: to_unit_range_(footage.frames(lo, hi))]
    return [functools.partial(_frames_of, clip) for clip in clips]


def _frames_of(clip: Tensor, lo: int, hi: int) -> Tensor:
    return clip[lo:hi]
