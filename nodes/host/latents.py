"""Reading a LATENT, and marking it with its clip's facts."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
import torch
from torch import Tensor

from ...conversions.latents import read_latent
from ...errors import FileError, InputError
from ...media.facts import ClipFacts
from ...media.latent_file import TENSOR, read_header, write_slabs
from ...vae.part import unpadded

_CLIP = "tiled_video_vae_clip"  # on a LATENT: the facts as metadata, and the shape that they were noted for


def parts(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def video_part(samples: Any) -> Tensor:
    """An audio and video latent holds the video first."""
    return parts(samples)[0]


def marked(samples: Any, facts: ClipFacts) -> dict[str, Any]:
    return {"samples": samples, _CLIP: {"shape": list(video_part(samples).shape), "facts": facts.as_metadata()}}


def facts_of(latent: dict[str, Any]) -> ClipFacts:
    """In doubt the length and the size are unknown: padding may then show, but nothing real is lost."""
    video = video_part(latent["samples"])
    if not isinstance(video, Tensor) or video.ndim != 5:
        return ClipFacts()
    if _CLIP not in latent:
        return _facts_on_file(video)
    # Nodes that trim, extend, scale, join or pick from latents copy the first one's keys.
    shape, facts = latent[_CLIP]["shape"], ClipFacts.from_metadata(latent[_CLIP]["facts"])
    same_clips = len(video) == shape[0] or all(torch.equal(item, video[0]) for item in video[1:])
    same_clips = same_clips and "batch_index" not in latent
    if not (same_clips and video.shape[2] == shape[2]):
        facts = replace(facts, frames=None, start_seconds=None)
    return facts if same_clips and list(video.shape[3:]) == shape[3:] else replace(facts, width=None, height=None)


def _facts_on_file(video: Tensor) -> ClipFacts:
    """LoadLatent drops a file's metadata, so look for the file that holds these very values."""
    for path in Path(folder_paths.get_input_directory()).glob("*.latent"):
        with suppress(FileError):
            header = read_header(path)
            may_be = header.facts.known() and header.shapes[TENSOR] == video.shape
            if may_be and torch.equal(read_latent(path).samples.to(video), video):
                return header.facts
    return ClipFacts()


def without_padding(clips: Tensor, samples: dict[str, Any], scale: int = 1) -> Tensor:
    """Of [B, F, H, W, C], which other code than the engine decoded from these samples."""
    facts, (_, frames, height, width, _) = facts_of(samples), clips.shape
    *_, latent_frames, rows, _ = video_part(samples["samples"]).shape
    cell = (frames - 1) // max(1, latent_frames - 1), height // scale // rows
    frames, height, width = unpadded((frames, height, width), facts, *cell, scale)
    return clips[:, :frames, :height, :width]


def save(path: Path, latent: dict[str, Any], metadata: dict[str, str]) -> None:
    video, *others = parts(latent["samples"])
    if len(others) > 1 or video.ndim < 3 or not video.numel():
        raise InputError("This is neither a video latent, nor an audio and video one. Connect one of those.")
    write_slabs(path, video.shape, [video], metadata | facts_of(latent).as_metadata(), *others)
