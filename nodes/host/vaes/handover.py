"""Running a VAE's own code in place of the engine, and reporting on that."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ....errors import InputError
from ....media.latent_files.facts import ClipFacts
from ....tiling.device.shortage import shortage_in
from ....vae.families.registry import formats_with, likely_format
from ....vae.sources.latents import wrong_channels
from ..jobs import running_job
from ..reporting.obstacle import Obstacle, own_tiles
from ..reporting.report import HANDED_OVER, Call
from . import vae_kinds


def note_call(verb: str, values: Any) -> None:
    """Note that the running node has given a VAE these values [B, C, F, H, W], which may be one tile of its own."""
    run = running_job.node_run()
    run.has_called_a_vae = True
    if getattr(values, "ndim", None) == 5:
        run.note_call(verb, values.shape[2:])
    if run.works_in_pieces(verb) and running_job.switch().must_be_tiled:
        raise own_tiles(verb).as_error()


def is_forbidden(vae: Any) -> bool:
    """Say whether the job would rather stop than have this VAE run its own code."""
    return running_job.switch().must_be_tiled and vae_kinds.is_for_video(vae)


def hand_over(vae: Any, verb: str, obstacle: Obstacle, values: Tensor, run: Callable[[], Any]) -> tuple[Any, Call]:
    """Call `run`, which has the VAE's own code encode or decode these values. Returns its result and the figures."""
    if is_forbidden(vae):
        raise obstacle.as_error()
    is_clip = verb == "decode" and getattr(values, "ndim", None) == 5
    if is_clip and any(not each.has_frames for each in formats_with(values.shape[1])):
        refuse_a_clip_for_an_image_vae(vae, values)
    started = time.perf_counter()
    try:
        with running_job.own_code():
            result = run()
    except RuntimeError as error:
        if verb == "decode" and not shortage_in(error):
            _check_that_it_takes(vae, values, error)
        raise
    in_ram = torch.device(getattr(vae, "device", "cpu")).type == "cpu"
    seconds = time.perf_counter() - started
    return result, Call(verb, HANDED_OVER, obstacle.reason, _estimated_bytes(vae, verb, values), in_ram, seconds)


def refuse_a_clip_for_an_image_vae(vae: Any, latent: Tensor) -> None:
    """Newer versions of ComfyUI would decode the first frame alone, and to a wrong picture."""
    if getattr(vae, "latent_dim", None) == 2 and latent.ndim == 5 and latent.shape[2] > 1:
        raise _video_latent_error(latent)


def _check_that_it_takes(vae: Any, latent: Tensor, failure: RuntimeError) -> None:
    """After a failure, raise an error that names the right VAE if the latent is plainly another's."""
    if getattr(vae, "first_stage_model", None) is None or latent.ndim not in (4, 5):
        return
    if getattr(vae, "latent_dim", 3) != 3 and latent.ndim == 5:
        raise _video_latent_error(latent) from failure
    channels = getattr(vae, "latent_channels", latent.shape[1])
    if channels != latent.shape[1]:
        raise wrong_channels(
            type(vae.first_stage_model).__name__, channels, list(latent.shape), ClipFacts()
        ) from failure


def _video_latent_error(latent: Tensor) -> InputError:
    found = likely_format(latent.shape[1], ClipFacts())
    return InputError(
        f"This is a video latent of {latent.shape[1]} channels, but the VAE is for images or audio.",
        found.right_vae if found else "Use the VAE of the model that made it.",
    )


def _estimated_bytes(vae: Any, verb: str, values: Tensor) -> int | None:
    """Return the memory that ComfyUI expects the call to take, or None if the VAE has no estimate for this shape."""
    shape = values.shape
    if verb == "encode" and values.ndim == 4:  # an IMAGE, which ComfyUI turns channels first
        clip = values.movedim(3, 0)[None] if getattr(vae, "latent_dim", 2) == 3 else values.movedim(3, 1)
        shape = clip.shape
    with suppress(AttributeError, LookupError, TypeError):
        return int(vars(vae)[f"memory_used_{verb}"](shape, vae.vae_dtype))
    return None
