"""Saving a LATENT when its decode fails."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import folder_paths

from ..errors import TiledVAEError
from ..media.latent_file import write_latent
from . import versions
from .latents import parts, source_frames


@contextmanager
def rescuing(latent: dict[str, Any]) -> Iterator[None]:
    """If the block fails for any reason but Cancel, save the latent, and say where in the error."""
    try:
        yield
    except Exception as error:
        if versions.is_cancel(error):
            raise
        ours = isinstance(error, TiledVAEError)
        cause = str(error) if ours else f"{type(error).__name__}: {error}"
        raise (type(error) if ours else RuntimeError)(f"{cause}\n{_save(latent)}") from error


def _save(latent: dict[str, Any]) -> str:
    folder = Path(folder_paths.get_output_directory(), "latents")
    stem = f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:6]}"
    saved = []
    try:
        for number, part in enumerate(parts(latent["samples"])):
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
