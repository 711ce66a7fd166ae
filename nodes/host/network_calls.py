"""The engine behind `first_stage_model.decode` and `.encode`, with the shapes and ranges of ComfyUI's own networks."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...notices import Audience
from ...pixel_range import to_unit_range_
from ...tiling.running.executor import OnFrame, Progress
from ...vae.decoding import Latents
from ...vae.encoding import Pixels
from ...vae.families.layout import Layout
from ...vae.job import Job
from ...vae.network import Conditioning
from ...vae.source import Source
from . import reports
from .progress import check_cancel
from .report import report_on


def conditioning(layout: Layout, model: Any, seed: int = 0) -> Conditioning:
    """Return the layout's conditioning with this seed, and any timestep or noise scale that a pack set on the model."""
    settings = {name: getattr(model, f"decode_{name}", None) for name in ("timestep", "noise_scale")}
    given = {name: value for name, value in settings.items() if value is not None and layout.timestep_conditioned}
    return replace(layout.conditioning, seed=seed, **given)


def decode(layout: Layout, make_job: Callable[[Source], Job], z: Tensor, conditioning: Conditioning) -> Tensor:
    """Decode a latent to pixels [B, C, F, H, W], in the range that ComfyUI's network for this family gives."""
    if layout.stock_takes_frames_first:
        if z.ndim == 4:
            z = z[None]
        if z.shape[1] != layout.latent_channels:
            z = z.movedim(1, 2)
    pixels = _run(make_job, Latents(layout, z, conditioning))
    return to_unit_range_(pixels) if layout.stock_takes_unit_range else pixels


def encode(layout: Layout, make_job: Callable[[Source], Job], x: Tensor) -> Tensor:
    """Encode pixels [B, C, F, H, W], which are in the range that ComfyUI's network for this family takes."""
    return _run(make_job, Pixels(layout, x.movedim(1, -1), unit_range=layout.stock_takes_unit_range))


def _run(make_job: Callable[[Source], Job], source: Source) -> Tensor:
    """Run a job with no progress bar, and return its result as [B, C, F, H, W]."""
    return run_and_report(make_job(source), check_cancel).movedim(4, 1)


def run_and_report(job: Job, progress: Progress, on_frame: OnFrame | None = None) -> Tensor:
    """Run a job for a node that is not ours. That node shows the warnings at once, and the figures afterwards."""
    reports.show_warnings_on_running_node(job.plan.notices)
    started = time.perf_counter()
    result = job.run(progress, on_frame=on_frame)
    reports.show_on_running_node(report_on(job, time.perf_counter() - started, Audience.STOCK_NODE))
    return result
