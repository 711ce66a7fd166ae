"""Reading and marking a LATENT."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths
import torch
from torch import Tensor

from ..errors import FileError
from ..media.latent_file import read_header, read_latent

_PADDING = "tiled_video_vae_padding"  # on a LATENT: [its batch, its latent frames, the frames of its source]


def parts(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def video_part(samples: Any) -> Tensor:
    """An audio and video latent holds the video first."""
    return parts(samples)[0]


def padded(samples: Tensor, frames: int) -> dict[str, Any]:
    return {"samples": samples, _PADDING: [len(samples), samples.shape[2], frames]}


def source_frames(latent: dict[str, Any]) -> int | None:
    """The count to cut the decoded clips to. In doubt it is None: padding may show, but no real frame is lost."""
    video = video_part(latent["samples"])
    if not isinstance(video, Tensor) or video.ndim != 5:
        return None
    if _PADDING not in latent:
        return _frames_on_file(video)
    # Nodes that trim, extend, join or pick from latents copy the first one's keys.
    batch, latent_frames, frames = latent[_PADDING]
    same_clips = len(video) == batch or all(torch.equal(item, video[0]) for item in video[1:])
    return int(frames) if video.shape[2] == latent_frames and same_clips and "batch_index" not in latent else None


def _frames_on_file(video: Tensor) -> int | None:
    """LoadLatent drops a file's metadata, so look for the file that holds these very values."""
    for path in Path(folder_paths.get_input_directory()).glob("*.latent"):
        with suppress(FileError):
            header = read_header(path)
            if header.frames and header.shape == video.shape and torch.equal(read_latent(path)[0].to(video), video):
                return header.frames
    return None
