"""Reading and marking a LATENT."""

from typing import Any

from torch import Tensor

_PADDING = "tiled_video_vae_padding"  # on a LATENT: [its latent frames, the frames of its source]


def parts(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def video_part(samples: Any) -> Tensor:
    """An audio and video latent holds the video first."""
    return parts(samples)[0]


def padded(samples: Tensor, frames: int) -> dict[str, Any]:
    return {"samples": samples, _PADDING: [samples.shape[2], frames]}


def source_frames(latent: dict[str, Any]) -> int | None:
    """The count to cut the decoded clip to. Nodes that trim or extend a latent copy its keys, so check its length."""
    latent_frames, frames = latent.get(_PADDING, (None, None))
    video = video_part(latent["samples"])
    return frames if video.ndim == 5 and video.shape[2] == latent_frames else None
