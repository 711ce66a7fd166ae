"""One encode by one of our nodes. It runs on the engine, in the VAE's own chunks, or in one call of its own code."""

import time
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import nodes as stock_nodes
import torch
from torch import Tensor

from ....errors import check_choice
from ....media.latent_files.facts import LATENT_VALUES, ClipFacts
from ....media.reading.footage import Footage
from ....notices import Audience, note, warning_texts
from ....tiling.settings import Tiling
from ....vae.families.latent_format import USUAL_FRAME_RATE
from ....vae.sources.latents import placeholder
from ..reporting.obstacle import Obstacle
from ..reporting.progress import Bar
from ..reporting.report import Report, report_on
from ..vaes import adoption, chunked_encoding, handover, vae_kinds
from ..vaes.chunked_vae import ChunkedVAE
from ..vaes.engine_vae import as_clips, as_image
from ..values.latents import in_stock_shape, with_facts

IMAGES_ARE = ("clip", "stills")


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
    images_are: str = "clip",
    **tiling_inputs: Any,
) -> Encoded:
    """Encode an IMAGE or footage with a node's inputs."""
    started = time.perf_counter()
    tiling = Tiling.from_inputs(**tiling_inputs)
    check_choice("images_are", images_are, IMAGES_ARE)
    check_choice("latent_values", latent_values, LATENT_VALUES)
    if images_are == "stills" and isinstance(clip, Tensor):
        clip = as_clips(clip, frames_are_stills=True).flatten(0, 1)[:, None]  # each is a clip of one frame
    vae, obstacle = adoption.routed(vae, "encode", clip if isinstance(clip, Tensor) else placeholder(clip.shape))
    if chunked := ChunkedVAE.of(vae, obstacle):
        clips = as_clips(clip, getattr(vae, "not_video", False)) if isinstance(clip, Tensor) else clip
        samples, facts, notices = chunked_encoding.encode(chunked, clips, extra_frames, extra_pixels)
        frame_rate = facts.frame_rate or chunked.latent_format.frame_rate
        return Encoded(samples, facts, frame_rate, chunked.report("encode").with_notices(notices))
    if obstacle:
        return _handed_over(vae, clip, obstacle, extra_frames, extra_pixels, latent_values)
    source = vae.pixels(clip, extra_frames=extra_frames, extra_pixels=extra_pixels, latent_values=latent_values)
    if isinstance(clip, Tensor) and (source.facts.frames or 0) <= 0.75 * source.length:
        source.notices.append(note("If these are separate pictures, set images_are to stills."))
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

    def own_code() -> Tensor:
        clips = pixels if pixels.ndim == 5 else [pixels]  # the stock node takes one clip
        latents = [stock_nodes.VAEEncode().encode(vae, each)[0]["samples"] for each in clips]
        return latents[0] if len(latents) == 1 else torch.cat(latents)

    latent, call = handover.hand_over(vae, "encode", obstacle, pixels[0] if pixels.ndim == 5 else pixels, own_code)
    samples = adoption.converted(vae, latent, "raw", latent_values)
    latent_format = vae_kinds.latent_format_of(vae)
    frame_rate = facts.frame_rate or (latent_format.frame_rate if latent_format else USUAL_FRAME_RATE)
    return Encoded(
        samples, replace(facts, latent_values=latent_values), frame_rate, Report(warnings=warnings, calls=[call])
    )
