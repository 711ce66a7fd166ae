"""The nodes that decode to images."""

import time
from contextlib import ExitStack
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..errors import InputError
from ..vae.decoding import IGNORED_CONDITIONING, Latents
from ..vae.network import Conditioning
from ..vae.part import box_of, unpadded
from . import changes, inputs, reports, versions
from .adoption import as_held, routed
from .bounded_vae import BoundedVAE
from .inputs import Part
from .latents import facts_of, video_part
from .model_view import model_behind
from .progress import Bar
from .reports import Report
from .rescue import rescuing

_SHARED = (*inputs.TILING, "temporal_overlap", "host_gib", *inputs.PART, "latent_values")


def as_images(vae: BoundedVAE, pixels: Tensor, clamped: bool = True) -> Tensor:
    """An IMAGE from the engine's [B, F, H, W, C]. ComfyUI leaves a tiny VAE's unclamped."""
    if not changes.is_stock(vae.process_output):
        return vae.processed(pixels).flatten(0, 1)
    images = pixels.add_(1).div_(2).flatten(0, 1)
    return images.clamp_(0, 1) if clamped else images


def own_images(
    vae: Any,
    samples: dict[str, Any],
    latent_values: str = "raw",
    conditioning: Conditioning | None = None,
    part: Part | None = None,
) -> Tensor:
    """An IMAGE from the VAE's own code, which decodes all of it even if only a part is wanted."""
    latent = as_held(vae, video_part(samples["samples"]), latent_values, "raw")
    with ExitStack() as stack:
        options = {}
        if conditioning and _takes_conditioning(vae):
            options = stack.enter_context(versions.conditioned(model_behind(vae.first_stage_model), conditioning))
        images = vae.decode(latent, *[options] * bool(options))
    if images.ndim not in (4, 5):
        raise InputError("This VAE makes no pictures: it may be an audio VAE. Connect the video VAE.")
    clips = without_padding(images, samples) if images.ndim == 5 else images[None]
    size = clips.shape[1], clips.shape[2], clips.shape[3]
    return clips[(slice(None), *box_of(size, *(part or Part()).of(size)))].flatten(0, 1)


def without_padding(clips: Tensor, samples: dict[str, Any], scale: int = 1) -> Tensor:
    """Of [B, F, H, W, C], which other code than the engine decoded from these samples."""
    facts, (_, frames, height, width, _) = facts_of(samples), clips.shape
    *_, latent_frames, rows, _ = video_part(samples["samples"]).shape
    cell = (frames - 1) // max(1, latent_frames - 1), height // scale // rows
    frames, height, width = unpadded((frames, height, width), facts, *cell, scale)
    return clips[:, :frames, :height, :width]


def source_of(
    vae: BoundedVAE, samples: dict[str, Any], part: Part, latent_values: str, conditioning: Conditioning | None = None
) -> Latents:
    latent, told = video_part(samples["samples"]), {"facts": facts_of(samples), "latent_values": latent_values}
    whole = vae.latents(latent, conditioning, **told)
    frames, crop = part.of(whole.size)
    return vae.latents(latent, conditioning, frames=frames, crop=crop, **told) if any(part) else whole


def _takes_conditioning(vae: Any) -> bool:
    model = model_behind(getattr(vae, "first_stage_model", None))
    return changes.is_stock(type(model)) and bool(getattr(model, "timestep_conditioning", False))


def _to_images(
    samples: dict[str, Any], vae: Any, tiling: dict[str, Any], conditioning: Conditioning | None = None
) -> io.NodeOutput:
    started, values = time.perf_counter(), tiling.pop("latent_values", "raw")
    with rescuing(samples) as insure:
        settings, part = inputs.split(tiling)
        vae, obstacle = routed(vae, "decode", video_part(samples["samples"]))
        if obstacle:
            ignored = [IGNORED_CONDITIONING] * bool(conditioning and not _takes_conditioning(vae))
            report = Report(ignored, [reports.not_tiled(obstacle)])
            return reports.with_text(report, own_images(vae, samples, values, conditioning, part))
        source = source_of(vae, samples, part, values, conditioning)
        source.note_unused(bool(conditioning), bool(conditioning))
        job = insure(vae.job(source, settings))
        images = as_images(vae, job.run(bar := Bar(), on_frame=bar.show))
    return reports.with_text(reports.of_job(job, started), images)


class TiledTemporalDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TiledTemporalDecode",
            display_name="Tiled Temporal Decode",
            search_aliases=["vae decode", "tiled vae", "latent to image", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes a video latent in tiles of time, height and width, with the untiled result.",
            inputs=[*inputs.required("samples", "vae"), *inputs.optional(*_SHARED)],
            outputs=[io.Image.Output(tooltip="The frames."), inputs.plan_output()],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any, **tiling: Any) -> io.NodeOutput:
        return _to_images(samples, vae, tiling)


class TimestepConditionedDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TimestepConditionedDecode",
            display_name="Timestep Conditioned Decode",
            search_aliases=["vae decode noise", "tiled vae seed", "ltx"],
            category=inputs.CATEGORY,
            description="The exact tiled decode, with the timestep and seeded noise of LTX-Video 0.9.1 to 0.9.8, or "
            "the seed of LTX-2.5's diffusion decoder.",
            inputs=[
                *inputs.required("samples", "vae"),
                *inputs.optional("decode_timestep", "decode_noise_scale", "seed", *_SHARED),
            ],
            outputs=[io.Image.Output(tooltip="The frames."), inputs.plan_output()],
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        decode_timestep: float = Conditioning.timestep,
        decode_noise_scale: float = Conditioning.noise_scale,
        seed: int = 0,
        **tiling: Any,
    ) -> io.NodeOutput:
        conditioning = Conditioning(decode_timestep, decode_noise_scale, seed)
        return _to_images(samples, vae, tiling, conditioning)
