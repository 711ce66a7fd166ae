"""Saving a LATENT when its decode fails, or may get the process killed."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ..errors import TiledVAEError
from ..media.latent_file import write_latent
from ..tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ..vae.job import Job
from .latents import parts, source_frames

_SAVED = "The latent was saved as"


@contextmanager
def rescuing(latent: dict[str, Any]) -> Iterator[Callable[[Job], Job]]:
    """If the block fails for any reason but Cancel, save the latent, and say where in the error.

    Pass the job through what this yields. If it takes more host memory than is free, the latent is on disk meanwhile.
    """
    saved: list[Path] = []

    def insure(job: Job) -> Job:
        if job.plan.overdrawn:
            with suppress(TiledVAEError):
                saved.extend(_save(latent))
        return job

    try:
        yield insure
    except Exception as error:
        if isinstance(error, management.InterruptProcessingException) or _SAVED in str(error):
            raise
        ours = isinstance(error, TiledVAEError)
        kind = type(error) if ours else DeviceFullError if shortage_in(error) is Shortage.DEVICE else RuntimeError
        cause, kept, saved = str(error) if ours else f"{type(error).__name__}: {error}", saved, []
        raise kind(f"{cause}\n{_whereabouts(latent, kept)}") from error
    finally:
        for path in saved:
            path.unlink(missing_ok=True)


def _save(latent: dict[str, Any]) -> Iterator[Path]:
    folder = Path(folder_paths.get_output_directory(), "latents")
    stem = f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:6]}"
    for number, part in enumerate(parts(latent["samples"])):
        path = folder / f"{stem}{f'_audio{number}' if number else ''}.latent"
        write_latent(path, part.shape, [part], None if number else source_frames(latent))
        yield path


def _whereabouts(latent: dict[str, Any], saved: list[Path]) -> str:
    try:
        saved.extend(() if saved else _save(latent))
    except Exception as error:  # the decode's own error matters more
        if not saved:
            return f"The latent could not be saved either: {error}"
    return (
        f"{_SAVED} {' and '.join(map(str, saved))}. Copy it to the input folder and open it with LoadLatent, "
        "or use `tiled-video-vae decode`."
    )
