"""Reading a LATENT, and saving it when a decode fails."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import folder_paths
from torch import Tensor

from ..media.latent_file import write_latent
from ..tiling.errors import TiledVAEError
from . import host

_PADDING = "tiled_video_vae_padding"  # on a LATENT: [its latent frames, the frames of its source]


def _parts(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if getattr(samples, "is_nested", False) else [samples]


def video_part(samples: Any) -> Tensor:
    """An audio and video latent holds the video first."""
    return _parts(samples)[0]


def padded(samples: Tensor, frames: int) -> dict[str, Any]:
    return {"samples": samples, _PADDING: [samples.shape[2], frames]}


def source_frames(latent: dict[str, Any]) -> int | None:
    """The count to cut the decoded clip to. Nodes that trim or extend a latent copy its keys, so check its length."""
    latent_frames, frames = latent.get(_PADDING, (None, None))
    video = video_part(latent["samples"])
    return frames if video.ndim == 5 and video.shape[2] == latent_frames else None


@contextmanager
def rescuing(latent: dict[str, Any]) -> Iterator[None]:
    """If the block fails for any reason but Cancel, save the latent, and say where in the error."""
    try:
        yield
    except Exception as error:
        if host.is_cancel(error):
            raise
        ours = isinstance(error, TiledVAEError)
        cause = str(error) if ours else f"{type(error).__name__}: {error}"
        raise (type(error) if ours else RuntimeError)(f"{cause}\n{_save(latent)}") from error


def _save(latent: dict[str, Any]) -> str:
    folder = Path(folder_paths.get_output_directory(), "latents")
    stem = f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:6]}"
    saved = []
    try:
        for number, part in enumerate(_parts(latent["samples"])):
            path = folder / f"{stem}{f'_audio{number}' if number else ''}.latent"
            write_latent(path, part.shape, [part], None if number else source_frames(latent))
            saved.append(str(path))
    except Exception as error:  # the decode's own error matters more
        if not saved:
            return f"The latent could not be saved either: {error}"
    return (
        f"The latent was saved as {' and '.join(saved)}. Copy it to the input folder and open it with LoadLatent, "
        "or use `tiled-video-vae decode`."
    )
