"""Saving a LATENT when its decode fails, or may get the process killed."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ....errors import TiledVAEError
from ....notices import Audience
from ....tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ....vae.jobs.job import Job
from .. import folders
from ..jobs import running_job
from ..reporting import showing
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
        is_cancel = isinstance(error, management.InterruptProcessingException)
        if isinstance(error, Exception) and not is_cancel and not getattr(error, "tells_of_a_rescue", False):
            raise _after_saving(self._latent, error) from error
        if self._saved_in_advance:
            self._saved_in_advance.unlink(missing_ok=True)


def _after_saving(latent: dict[str, Any], error: Exception) -> Exception:
    """Save the latent. Returns an error of the same kind, as far as ComfyUI cares, that also tells of that.

    A node may swallow the error and call again, as a preview does at each step. So the cause is shown on the node too,
    and only its first latent is saved.
    """
    kind: type[Exception] = DeviceFullError if shortage_in(error) is Shortage.DEVICE else RuntimeError
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, TiledVAEError):
        kind = type(error)
        text = error.text(Audience.EDITOR)
    run = running_job.node_run()
    if text not in run.failures:
        showing.tell(f"The decode failed. {text}")
    run.failures.append(text)
    if len(run.failures) == 1:
        text = _with_news_of_saving(text, latent)
    result: Any = kind(text)
    result.tells_of_a_rescue = True  # one of our nodes may have called another `decode` of ours
    return result


def _with_news_of_saving(text: str, latent: dict[str, Any]) -> str:
    try:
        if not (path := _path_for(latent)).exists():
            save(path, latent, {})
    except Exception as second_error:  # the decode's own error matters more
        return f"{text}\nThe latent could not be saved either: {second_error}"
    news = f"The latent was saved as {folders.shown(path)}. Press R, and open it with Load Video Latent."
    showing.tell(news)
    return f"Your latent is saved. {text}\n{news}"  # the editor shows only the first lines without scrolling


def _path_for(latent: dict[str, Any]) -> Path:
    """Return where to save a latent. One that was saved before gets that path, so a retry saves no second copy."""
    folder = Path(folder_paths.get_output_directory(), "latents")
    digest = hashlib.sha256(repr(facts_of(latent)).encode())
    for part in parts(latent["samples"]):
        digest.update(repr(part.shape).encode())
        digest.update(part.detach().cpu().float().contiguous().numpy().data)
    ending = f"{digest.hexdigest()[:10]}.latent"
    return next(folder.glob(f"rescued_*_{ending}"), folder / f"rescued_{time.strftime('%Y%m%d_%H%M%S')}_{ending}")
