"""Reading and saving a LATENT, and attaching its clip's facts to it."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
import torch
from torch import Tensor

from ....conversions.latents import read_latent, with_axes_for, with_the_rate_of_its_sound
from ....conversions.output import guarded
from ....errors import FileError, InputError
from ....media.latent_files.facts import ClipFacts
from ....media.latent_files.latent_file import TENSOR, read_header, write_slabs
from ....notices import Notice, warning
from ....vae.families import minimax
from ....vae.families.layout import Layout
from ....vae.sources.wanted_box import unpadded

# Under this key, a LATENT holds its clip's facts as metadata, and the shape that they were noted for.
_CLIP_KEY = "tiled_video_vae_clip"
BATCH_AXIS_IS_A_GUESS = "tiled_video_vae_batch_axis_is_a_guess"  # a key too: its file had four axes


def parts(samples: Any) -> list[Tensor]:
    """Return the tensors of a nested audio and video latent, or a plain latent as a list of one."""
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def video_part(samples: Any) -> Tensor:
    """Return a latent's video tensor. An audio and video latent holds the video first."""
    return parts(samples)[0]


def has_sound(latent: dict[str, Any]) -> bool:
    return len(parts(latent.get("samples"))) > 1


def in_stock_shape(samples: Tensor, layout: Layout) -> Tensor:
    """Shape the engine's latents [B, C, t, h, w] as ComfyUI does, where an image VAE's frames are a batch of stills."""
    if layout.has_time_axis:
        return samples
    stills = samples.movedim(2, 1).flatten(0, 1).contiguous()
    return stills[:, :, None] if layout.latent_format.has_frames else stills


def with_facts(samples: Any, facts: ClipFacts) -> dict[str, Any]:
    """Return a LATENT of these samples that carries their clip's facts."""
    return {"samples": samples, _CLIP_KEY: {"shape": list(video_part(samples).shape), "facts": facts.as_metadata()}}


def for_a_vae(latent: dict[str, Any], channels: int) -> dict[str, Any]:
    """Return a LATENT whose file had four axes as one clip or as stills, whichever gives a VAE its channels."""
    samples = latent.get("samples")
    if not isinstance(samples, Tensor):
        return latent
    return latent | {"samples": with_axes_for(samples, channels, latent.get(BATCH_AXIS_IS_A_GUESS, False))}


def facts_of(latent: dict[str, Any]) -> ClipFacts:
    """Return the facts of a LATENT's clip, with the frame rate that any audio part gives."""
    video, *others = parts(latent["samples"])
    facts = _noted_facts(latent)
    return with_the_rate_of_its_sound(facts, video, others[0]) if others else facts


def _noted_facts(latent: dict[str, Any]) -> ClipFacts:
    """Return the facts that were noted for a LATENT's clip, less those that other nodes may have made untrue.

    In doubt, the length and the size are left unknown: padding may then show, but nothing real is lost.
    """
    video = video_part(latent["samples"])
    if not isinstance(video, Tensor) or video.ndim not in (4, 5):
        return ClipFacts()
    if _CLIP_KEY not in latent:
        return _facts_from_input_folder(video)
    # Nodes that trim, extend, scale, join or pick from latents copy the first one's keys.
    noted_shape = latent[_CLIP_KEY]["shape"]
    facts = ClipFacts.from_metadata(latent[_CLIP_KEY]["facts"])
    same_or_repeated_batch = len(video) == noted_shape[0] or all(torch.equal(item, video[0]) for item in video[1:])
    same_clips = same_or_repeated_batch and "batch_index" not in latent
    if not (same_clips and list(video.shape[2:-2]) == noted_shape[2:-2]):
        facts = replace(facts, frames=None, start_seconds=None)
    row_factor, column_factor = _size_factors(latent)
    if not (same_clips and facts.width and facts.height and row_factor == column_factor >= 1):
        return replace(facts, width=None, height=None, upscaled_by=None)
    if row_factor == 1:
        return facts
    return replace(
        facts,
        width=math.floor(facts.width * column_factor),
        height=math.floor(facts.height * row_factor),
        upscaled_by=(facts.upscaled_by or 1) * row_factor,
    )


def _size_factors(latent: dict[str, Any]) -> tuple[Fraction, Fraction]:
    """Return by how much the latent's height and width have grown since its facts were noted."""
    *_, rows, columns = video_part(latent["samples"]).shape
    *_, noted_rows, noted_columns = latent[_CLIP_KEY]["shape"]
    return Fraction(rows, noted_rows), Fraction(columns, noted_columns)


def padding_warnings(latent: dict[str, Any], cell_pixels: int) -> list[Notice]:
    """Warn if the latent's clip was padded, and the latent was then resized so that the padding cannot be found."""
    if _CLIP_KEY not in latent or facts_of(latent).width:
        return []
    noted = ClipFacts.from_metadata(latent[_CLIP_KEY]["facts"])
    *_, noted_rows, noted_columns = latent[_CLIP_KEY]["shape"]
    row_factor, column_factor = _size_factors(latent)
    padded_size = noted_columns * cell_pixels, noted_rows * cell_pixels
    if (
        not (noted.width and noted.height)
        or (noted.width, noted.height) == padded_size
        or row_factor == column_factor == 1
    ):
        return []
    return [
        warning(
            "The clip was padded for encoding and its latent was resized since, so the padding may show on the right "
            f"and at the bottom. To cut it off, set crop_width to {math.floor(noted.width * column_factor)} and "
            f"crop_height to {math.floor(noted.height * row_factor)}."
        )
    ]


def _facts_from_input_folder(video: Tensor) -> ClipFacts:
    """Return the facts of the file in input/ that holds these very values. The stock LoadLatent drops them."""
    for path in Path(folder_paths.get_input_directory()).glob("*.latent"):
        with suppress(FileError):
            header = read_header(path)
            if not header.facts.known() or header.shapes[TENSOR] != video.shape:
                continue
            if torch.equal(read_latent(path).samples.to(video), video):
                return header.facts
    return ClipFacts()


def without_padding(clips: Tensor, latent: dict[str, Any], scale: int = 1) -> Tensor:
    """Cut the encode's padding off clips [B, F, H, W, C] that other code than the engine decoded from this LATENT.

    The decoded picture is `scale` times as large as the encoded one.
    """
    facts = facts_of(latent)
    _, frames, height, width, _ = clips.shape
    *_, latent_frames, latent_height, _ = video_part(latent["samples"]).shape
    if facts.family == minimax.MINIMAX_H3.family:
        cell_frames = minimax.CHUNK_FRAMES
    else:
        cell_frames = (frames - 1) // max(1, latent_frames - 1)
    cell_pixels = height // scale // latent_height
    frames, height, width = unpadded((frames, height, width), facts, cell_frames, cell_pixels, scale)
    return clips[:, :frames, :height, :width]


def save(path: Path, latent: dict[str, Any], metadata: dict[str, str]) -> None:
    """Write a LATENT to a file, with its clip's facts and any audio part."""
    video, *others = parts(latent["samples"])
    if len(others) > 1 or video.ndim < 3 or not video.numel():
        raise InputError("This is neither a video latent, nor an audio and video one. Connect one of those.")
    with guarded(path, None):
        write_slabs(path, video.shape, [video], metadata | facts_of(latent).as_metadata(), *others)
