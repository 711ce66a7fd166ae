"""Saving a LATENT when its decode fails, or may get the process killed."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ...errors import TiledVAEError
from ...notices import Audience
from ...tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ...vae.job import Job
from . import folders
from .latents import facts_of, parts, save


class Rescue:
    """A context manager. If its block fails for any reason but Cancel, it saves the latent and says where."""

    def __init__(self, latent: dict[str, Any]) -> None:
        self._latent = latent
        self._saved_in_advance: Path | None = None

    def save_if_risky(self, job: Job) -> None:
        """Keep the latent on disk during a job that takes more host memory than is free, and so may be killed."""
        if job.plan.overdrawn and not (path := _path_for(self._latent)).exists():
            with suppress(TiledVAEError):
                save(path, self._latent, {})
                self._saved_in_advance = path

    def __enter__(self) -> "Rescue":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, management.InterruptProcessingException)
        if isinstance(error, Exception) and is_failure and not getattr(error, "tells_of_a_rescue", False):
            raise _with_outcome(error, _try_to_save(self._latent)) from error
        if self._saved_in_advance:
            self._saved_in_advance.unlink(missing_ok=True)


def _with_outcome(error: Exception, outcome: str) -> Exception:
    """Make an error of the same kind, as far as ComfyUI cares, whose message also tells what became of the latent."""
    result: Any
    if isinstance(error, TiledVAEError):
        result = type(error)(f"{error.text(Audience.EDITOR)}\n{outcome}")
    else:
        kind = DeviceFullError if shortage_in(error) is Shortage.DEVICE else RuntimeError
        result = kind(f"{type(error).__name__}: {error}\n{outcome}")
    result.tells_of_a_rescue = True  # one of our nodes may have called another `decode` of ours
    return result


def _path_for(latent: dict[str, Any]) -> Path:
    """Return where to save a latent. One that was saved before gets that path, so a retry saves no second copy."""
    folder = Path(folder_paths.get_output_directory(), "latents")
    digest = hashlib.sha256(repr(facts_of(latent)).encode())
    for part in parts(latent["samples"]):
        digest.update(repr(part.shape).encode())
        digest.update(part.detach().cpu().float().contiguous().numpy().data)
    ending = f"{digest.hexdigest()[:10]}.latent"
    return next(folder.glob(f"rescued_*_{ending}"), folder / f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{ending}")


def _try_to_save(latent: dict[str, Any]) -> str:
    """Save the latent, and return a message that says where it is, or why it could not be saved."""
    try:
        if not (path := _path_for(latent)).exists():
            save(path, latent, {})
    except Exception as error:  # the decode's own error matters more
        return f"The latent could not be saved either: {error}"
    return (
        f"The latent was saved as {folders.shown(path)}. Open it with Load Video Latent, after pressing R to list it."
    )
