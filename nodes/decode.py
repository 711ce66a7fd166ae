"""The nodes that decode: to images, with a timestep, and straight to a file."""

import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import InputImpl, io
from torch import Tensor

from ..errors import InputError
from ..media.video_writer import ALPHA_DROPPED, QUALITIES, Sound, check_settings, write_video
from ..tiling.settings import Tiling
from ..vae.decoding import IGNORED_CONDITIONING
from ..vae.network import Conditioning
from ..vae.source import Sink
from . import changes, inputs, reports, versions
from .adoption import routed
from .bounded_vae import BoundedVAE
from .latents import source_frames, video_part
from .model_view import model_behind
from .rescue import rescuing


def as_images(vae: BoundedVAE, pixels: Tensor) -> Tensor:
    """An IMAGE from the engine's [B, F, H, W, C]. ComfyUI leaves a tiny VAE's unclamped."""
    images = vae.processed(pixels).flatten(0, 1)
    return images.clamp_(0, 1) if changes.is_stock(vae.process_output) else images


def own_images(vae: Any, samples: dict[str, Any], conditioning: Conditioning | None = None) -> Tensor:
    """An IMAGE from the VAE's own code."""
    with ExitStack() as stack:
        options = {}
        if conditioning and _takes_conditioning(vae):
            options = stack.enter_context(versions.conditioned(model_behind(vae.first_stage_model), conditioning))
        images = vae.decode(video_part(samples["samples"]), *[options] * bool(options))
    if images.ndim not in (4, 5):
        raise InputError("This VAE makes no pictures: it may be an audio VAE. Connect the video VAE.")
    return images[:, : source_frames(samples)].flatten(0, 1) if images.ndim == 5 else images


def _takes_conditioning(vae: Any) -> bool:
    model = model_behind(getattr(vae, "first_stage_model", None))
    return changes.is_stock(type(model)) and bool(getattr(model, "timestep_conditioning", False))


def _to_images(
    samples: dict[str, Any], vae: Any, tiling: dict[str, Any], conditioning: Conditioning | None = None
) -> io.NodeOutput:
    started = time.perf_counter()
    with rescuing(samples) as insure:
        settings, latent = Tiling.from_inputs(**tiling), video_part(samples["samples"])
        vae, obstacle = routed(vae, "decode", latent)
        if obstacle:
            ignored = [IGNORED_CONDITIONING] * bool(conditioning and not _takes_conditioning(vae))
            text = "\n".join([reports.not_tiled(obstacle), *ignored])
            return reports.with_text(text, own_images(vae, samples, conditioning))
        source = vae.latents(latent, conditioning, source_frames(samples))
        source.note_unused(bool(conditioning), bool(conditioning))
        job = insure(vae.job(source, settings))
        images = as_images(vae, job.run(reports.progress()))
    return reports.with_text(reports.plan_text(job, started), images)


class _TemporaryPath(str):
    """Its file goes when it does. A VIDEO holds it, and hands it on to any that is trimmed from that one."""

    def __deepcopy__(self, memo: Any) -> "_TemporaryPath":
        return self


def _temporary_video(path: Path) -> Any:
    name = _TemporaryPath(path)
    weakref.finalize(name, _remove, path)
    return InputImpl.VideoFromFile(name)


def _remove(path: Path) -> None:
    with suppress(OSError):  # ComfyUI empties the folder itself in the end
        path.unlink()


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
            inputs=[inputs.samples_input(), inputs.vae_input(), *inputs.tiling_inputs(), inputs.overlap_input()],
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


class TiledDecodeToVideo(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledDecodeToVideo",
            display_name="Tiled Decode to Video",
            category=inputs.CATEGORY,
            description="Decodes straight to an MP4, so that memory does not grow with the length of the clip.",
            inputs=[
                inputs.samples_input(),
                inputs.vae_input(),
                io.Audio.Input("audio", optional=True, tooltip="Starts with the first frame, and is cut at the last."),
                io.Float.Input(
                    "frame_rate",
                    default=24,
                    min=0.01,
                    max=1000,
                    step=1,
                    round=0.001,
                    optional=True,
                    tooltip="Frames per second: 16 for Wan 2.1 and Wan 2.2 14B, 24 for Wan 2.2 5B, 24 or 25 for LTX.",
                ),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default="high",
                    optional=True,
                    tooltip="H.264 rate factor: " + ", ".join(f"{name} {crf}" for name, crf in QUALITIES.items()) + ".",
                ),
                *inputs.tiling_inputs(),
                inputs.overlap_input(),
            ],
            outputs=[
                io.Video.Output(tooltip="A temporary file: keep it with SaveVideo."),
                io.Image.Output("last_frame", display_name="last_frame", tooltip="Uncompressed, to extend the clip."),
                inputs.plan_output(),
            ],
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        audio: dict[str, Any] | None = None,
        frame_rate: float = 24,
        quality: str = "high",
        **tiling: Any,
    ) -> io.NodeOutput:
        started, last_frame = time.perf_counter(), torch.empty(0)
        path = Path(folder_paths.get_temp_directory(), f"tiled_video_vae_{uuid.uuid4().hex}.mp4")

        def slabs(stream: Iterable[Tensor]) -> Iterator[Tensor]:
            nonlocal last_frame
            for images in stream:
                last_frame = images[-1:].clone()
                yield from (image[None] * 2 - 1 for image in images)

        with rescuing(samples) as insure:
            settings, latent = Tiling.from_inputs(**tiling), video_part(samples["samples"])
            check_settings(frame_rate, quality)
            sound = Sound(audio["waveform"][0], audio["sample_rate"]) if audio else None
            vae, obstacle = routed(vae, "decode", latent)
            if obstacle:
                images = own_images(vae, samples)
                if images.shape[3] not in (3, 4):
                    raise InputError(f"This VAE's own code gives {images.shape[3]} channels. Use its own decode node.")
                write_video(path, slabs([images]), frame_rate, quality, sound, len(images))
                text = "\n".join([reports.not_tiled(obstacle), *[ALPHA_DROPPED] * (images.shape[3] == 4)])
            else:
                source = vae.latents(latent, frames=source_frames(samples))
                source.warnings += [ALPHA_DROPPED] * (source.layout.output_channels > 3)
                sink = Sink(torch.device("cpu"), torch.float32, stream=True, lockstep=False)
                job = insure(vae.job(source, settings, sink))
                with closing(job.stream(reports.progress())) as stream:
                    frames = slabs(as_images(vae, slab) for slab in stream)
                    write_video(path, frames, frame_rate, quality, sound, source.batch * source.frames)
                last_frame = last_frame.to(vae.output_device, versions.output_dtype(vae))
                text = reports.plan_text(job, started)
        return reports.with_text(text, _temporary_video(path), last_frame)
