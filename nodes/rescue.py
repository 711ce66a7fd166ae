"""Saving a LATENT when its decode fails, or may get the process killed."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ..errors import TiledVAEError
from ..tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ..vae.job import Job
from . import folders
from .latents import facts_of, parts, save

_SAVED = "The latent was saved as"


@contextmanager
def rescuing(latent: dict[str, Any]) -> Iterator[Callable[[Job], Job]]:
    """If the block fails for any reason but Cancel, save the latent, and say where in the error.

    Pass the job through what this yields. If it takes more host memory than is free, the latent is on disk meanwhile.
    """
    insured: list[Path] = []

    def insure(job: Job) -> Job:
        if job.plan.overdrawn and not (path := _path_for(latent)).exists():
            with suppress(TiledVAEError):
                save(path, latent, {})
                insured.append(path)
        return job

    try:
        yield insure
    except Exception as error:
        if isinstance(error, management.InterruptProcessingException) or _SAVED in str(error):
            raise
        ours = isinstance(error, TiledVAEError)
        kind = type(error) if ours else DeviceFullError if shortage_in(error) is Shortage.DEVICE else RuntimeError
        insured.clear()
        raise kind(f"{error if ours else f'{type(error).__name__}: {error}'}\n{_rescued(latent)}") from error
    finally:
        for path in insured:
            path.unlink(missing_ok=True)


def _path_for(latent: dict[str, Any]) -> Path:
    """The same for the same latent, so that a retry saves no second copy."""
    folder, digest = (
        Path(folder_paths.get_output_directory(), "latents"),
        hashlib.sha256(repr(facts_of(latent)).encode()),
    )
    for part in parts(latent["samples"]):
        digest.update(repr(part.shape).encode())
        digest.update(part.detach().cpu().float().contiguous().numpy().data)
    ending = f"{digest.hexdigest()[:10]}.latent"
    return next(folder.glob(f"rescued_*_{ending}"), folder / f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{ending}")


def _rescued(latent: dict[str, Any]) -> str:
    try:
        if not (path := _path_for(latent)).exists():
            save(path, latent, {})
    except Exception as error:  # the decode's own error matters more
        return f"The latent could not be saved either: {error}"
    return f"{_SAVED} {folders.shown(path)}. Open it with Load Video Latent, after pressing R to list it."
