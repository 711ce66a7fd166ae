"""The nodes that decode: to images, with a timestep, and straight to a file."""

import time
from contextlib import ExitStack
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..errors import InputError
from ..vae.decoding import IGNORED_CONDITIONING, Latents
from ..vae.network import Conditioning
from ..vae.part import box_of
from . import changes, inputs, reports, versions
from .adoption import routed
from .bounded_vae import BoundedVAE
from .inputs import Part
from .latents import source_frames, video_part
from .model_view import model_behind
from .rescue import rescuing


def as_images(vae: BoundedVAE, pixels: Tensor) -> Tensor:
    """An IMAGE from the engine's [B, F, H, W, C]. ComfyUI leaves a tiny VAE's unclamped."""
    images = vae.processed(pixels).flatten(0, 1)
    return images.clamp_(0, 1) if changes.is_stock(vae.process_output) else images


def own_images(
    vae: Any, samples: dict[str, Any], conditioning: Conditioning | None = None, part: Part | None = None
) -> Tensor:
    """An IMAGE from the VAE's own code, which decodes all of it even if only a part is wanted."""
    with ExitStack() as stack:
        options = {}
        if conditioning and _takes_conditioning(vae):
            options = stack.enter_context(versions.conditioned(model_behind(vae.first_stage_model), conditioning))
        images = vae.decode(video_part(samples["samples"]), *[options] * bool(options))
    if images.ndim not in (4, 5):
        raise InputError("This VAE makes no pictures: it may be an audio VAE. Connect the video VAE.")
    clips = images[:, : source_frames(samples)] if images.ndim == 5 else images[None]
    size = clips.shape[1], clips.shape[2], clips.shape[3]
    return clips[(slice(None), *box_of(size, *(part or Part()).of(size)))].flatten(0, 1)


def source_of(
    vae: BoundedVAE, samples: dict[str, Any], part: Part, conditioning: Conditioning | None = None
) -> Latents:
    latent, length = video_part(samples["samples"]), source_frames(samples)
    whole = vae.latents(latent, conditioning, source_frames=length)
    frames, crop = part.of(whole.size)
    return vae.latents(latent, conditioning, frames=frames, crop=crop, source_frames=length) if any(part) else whole


def _takes_conditioning(vae: Any) -> bool:
    model = model_behind(getattr(vae, "first_stage_model", None))
    return changes.is_stock(type(model)) and bool(getattr(model, "timestep_conditioning", False))


def _to_images(
    samples: dict[str, Any], vae: Any, tiling: dict[str, Any], conditioning: Conditioning | None = None
) -> io.NodeOutput:
    started = time.perf_counter()
    with rescuing(samples) as insure:
        settings, part = inputs.split(tiling)
        vae, obstacle = routed(vae, "decode", video_part(samples["samples"]))
        if obstacle:
            ignored = [IGNORED_CONDITIONING] * bool(conditioning and not _takes_conditioning(vae))
            text = "\n".join([reports.not_tiled(obstacle), *ignored])
            return reports.with_text(text, own_images(vae, samples, conditioning, part))
        source = source_of(vae, samples, part, conditioning)
        source.note_unused(bool(conditioning), bool(conditioning))
        job = insure(vae.job(source, settings))
        images = as_images(vae, job.run(reports.progress()))
    return reports.with_text(reports.plan_text(job, started), images)


def _share_input(name: str, default: float, meaning: str) -> Any:
    return io.Float.Input(
        name, default=default, min=0, max=1, step=0.005, round=0.0001, optional=True, tooltip=f"From 0 to 1: {meaning}."
    )


class TiledTemporalDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledTemporalDecode",
            display_name="Tiled Temporal Decode",
            category=inputs.CATEGORY,
            description="Decodes a video latent in tiles of time, height and width, with the untiled result.",
            inputs=[
                inputs.samples_input(),
                inputs.vae_input(),
                *inputs.tiling_inputs(),
                inputs.overlap_input(),
                inputs.host_input(),
                *inputs.part_inputs(),
            ],
            outputs=[io.Image.Output(tooltip="The frames."), inputs.plan_output()],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any, **tiling: Any) -> io.NodeOutput:
        return _to_images(samples, vae, tiling)


class TimestepConditionedDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TimestepConditionedDecode",
            display_name="Timestep Conditioned Decode",
            category=inputs.CATEGORY,
            description="The exact tiled decode, with the timestep and seeded noise of LTX-Video 0.9.1 to 0.9.8, or "
            "the seed of LTX-2.5's diffusion decoder.",
            inputs=[
                inputs.samples_input(),
                inputs.vae_input(),
                _share_input(
                    "decode_timestep", Conditioning.timestep, "how noisy the decoder is told that the latent is"
                ),
                _share_input(
                    "decode_noise_scale", Conditioning.noise_scale, "the share of noise that is mixed into the latent"
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=versions.fixed_seed(),
                    optional=True,
                    tooltip="64 bits. The same seed gives the same noise, at any tiling and on any device.",
                ),
                *inputs.tiling_inputs(),
                inputs.overlap_input(),
                inputs.host_input(),
                *inputs.part_inputs(),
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
