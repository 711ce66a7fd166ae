"""The engine behind `first_stage_model.decode` and `.encode`, with the shapes and ranges of ComfyUI's own networks."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ....notices import Audience
from ....pixel_range import to_unit_range_
from ....tiling.running.executor import Progress
from ....vae.families.layout import Layout
from ....vae.jobs.job import Job
from ....vae.network import Conditioning
from ....vae.sources.latents import Latents
from ....vae.sources.pixels import Pixels
from ....vae.sources.source import Source
from ..reporting import showing
from ..reporting.progress import check_cancel
from ..reporting.report import report_on


def conditioning(layout: Layout, model: Any, seed: int = 0) -> Conditioning:
    """Return the layout's conditioning with this seed, and any timestep or noise scale that a pack set on the model."""
    settings = {name: getattr(model, f"decode_{name}", None) for name in ("timestep", "noise_scale")}
    given = {name: value for name, value in settings.items() if value is not None and layout.timestep_conditioned}
    return replace(layout.conditioning, seed=seed, **given)


def decode(layout: Layout, make_job: Callable[[Source], Job], z: Tensor, conditioning: Conditioning) -> Tensor:
    """Decode a latent to pixels [B, C, F, H, W], in the range that ComfyUI's network for this family gives."""
    if layout.stock.takes_frames_first:
        if z.ndim == 4:
            z = z[None]
        if z.shape[1] != layout.latent_channels:
            z = z.movedim(1, 2)
    result = _run(make_job, Latents(layout, z, conditioning), _are_stills(layout, z))
    return to_unit_range_(result) if layout.stock.takes_unit_range else result


def encode(layout: Layout, make_job: Callable[[Source], Job], x: Tensor) -> Tensor:
    """Encode pixels [B, C, F, H, W], which are in the range that ComfyUI's network for this family takes."""
    return _run(make_job, pixels(layout, x), _are_stills(layout, x))


def pixels(layout: Layout, x: Tensor) -> Pixels:
    """Return the source that encodes what ComfyUI gives its network."""
    clips = x[:, :, None] if _are_stills(layout, x) else x
    return Pixels(layout, clips.movedim(1, -1), unit_range=layout.stock.takes_unit_range)


def _are_stills(layout: Layout, values: Tensor) -> bool:
    """Say whether this is [B, C, H, W] for an image VAE, whose network then gives no axis of frames either."""
    return values.ndim == 4 and not layout.has_time_axis


def _run(make_job: Callable[[Source], Job], source: Source, as_stills: bool) -> Tensor:
    """Run a job with no progress bar, and return its result as [B, C, F, H, W], or `as_stills` [B, C, H, W]."""
    result = run_and_report(make_job(source), check_cancel).movedim(4, 1)
    return result[:, :, 0] if as_stills else result


def run_and_report(job: Job, progress: Progress) -> Tensor:
    """Run a job for a node that is not ours. Its warnings are told at once, and its figures afterwards.

    It shows no frames, for which the editor would make that node larger.
    """
    showing.show_warnings_on_running_node(job.plan.notices)
    started = time.perf_counter()
    result = job.run(progress)
    showing.show_on_running_node(report_on(job, time.perf_counter() - started, Audience.STOCK_NODE))
    return result
