"""One encode by one of our nodes. It runs on the engine where that gives the stock result, and else is handed over."""

import time
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import nodes as stock_nodes
from torch import Tensor

from ....media.latent_files.facts import ClipFacts
from ....media.reading.footage import Footage
from ....notices import Audience, warning_texts
from ....tiling.settings import Tiling
from ....vae.families.latent_format import USUAL_FRAME_RATE
from ....vae.sources.latents import placeholder
from ..reporting.obstacle import Obstacle
from ..reporting.progress import Bar
from ..reporting.report import Report, report_on
from ..vaes import adoption, handover, vae_kinds
from ..vaes.engine_vae import as_image
from ..values.latents import in_stock_shape, with_facts


class Encoded(NamedTuple):
    samples: Tensor
    facts: ClipFacts
    frame_rate: Fraction  # the clip's own, else the usual one of the VAE's family
    report: Report

    @property
    def latent(self) -> dict[str, Any]:
        return with_facts(self.samples, self.facts)


def encode(
    vae: Any,
    clip: Tensor | Footage,
    extra_frames: str = "trim",
    extra_pixels: str = "crop",
    latent_values: str = "raw",
    **tiling_inputs: Any,
) -> Encoded:
    """Encode an IMAGE or footage with a node's inputs."""
    started = time.perf_counter()
    tiling = Tiling.from_inputs(**tiling_inputs)
    vae, obstacle = adoption.routed(vae, "encode", clip if isinstance(clip, Tensor) else placeholder(clip.shape))
    if obstacle:
        return _handed_over(vae, clip, obstacle, extra_frames, extra_pixels, latent_values)
    source = vae.pixels(clip, extra_frames=extra_frames, extra_pixels=extra_pixels, latent_values=latent_values)
    job = vae.job(source, tiling)
    samples = in_stock_shape(job.run(Bar()).movedim(4, 1), source.layout)
    frame_rate = source.facts.frame_rate or source.layout.latent_format.frame_rate
    return Encoded(samples, source.facts, frame_rate, report_on(job, time.perf_counter() - started))


def _handed_over(
    vae: Any, clip: Tensor | Footage, obstacle: Obstacle, extra_frames: str, extra_pixels: str, latent_values: str
) -> Encoded:
    """Encode with the VAE's own code, and warn of the inputs that it ignores."""
    warnings = [obstacle.warning]
    if extra_frames != "trim":
        warnings.append(f"extra_frames = {extra_frames} is ignored.")
    if extra_pixels != "crop":
        warnings.append(f"extra_pixels = {extra_pixels} is ignored.")
    facts = ClipFacts()
    if isinstance(clip, Footage):
        facts = clip.facts
        warnings += warning_texts(clip.notices, Audience.EDITOR)

    pixels = as_image(clip)
    (latent,), call = handover.hand_over(
        vae, "encode", obstacle, pixels, lambda: stock_nodes.VAEEncode().encode(vae, pixels)
    )
    samples = adoption.converted(vae, latent["samples"], "raw", latent_values)
    latent_format = vae_kinds.latent_format_of(vae)
    frame_rate = facts.frame_rate or (latent_format.frame_rate if latent_format else USUAL_FRAME_RATE)
    return Encoded(
        samples, replace(facts, latent_values=latent_values), frame_rate, Report(warnings=warnings, calls=[call])
    )
