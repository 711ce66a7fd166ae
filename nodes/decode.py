"""The nodes that decode: to images, with a timestep, and straight to a file."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import InputImpl, io
from torch import Tensor

from ..media.video_writer import QUALITIES, Sound, write_video
from ..tiling.settings import Tiling
from ..vae.decoding import IGNORED_CONDITIONING
from ..vae.network import Conditioning
from ..vae.source import Sink
from . import inputs, reports, versions
from .adoption import bounded
from .bounded_vae import to_unit_range
from .latents import source_frames, video_part
from .rescue import rescuing


def _to_images(
    samples: dict[str, Any], vae: Any, tiling: dict[str, Any], conditioning: Conditioning | None = None
) -> io.NodeOutput:
    started = time.perf_counter()
    with rescuing(samples):
        settings, vae = Tiling.from_inputs(**tiling), bounded(vae)
        source = vae.latents(video_part(samples["samples"]), conditioning, source_frames(samples))
        if conditioning and not source.layout.timestep_conditioned:
            source.notes.append(IGNORED_CONDITIONING)
        job = vae.job(source, settings)
        images = to_unit_range(job.run(versions.progress())).flatten(0, 1)
    return reports.with_plan(job, started, images)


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
            description="The exact tiled decode, with the timestep and seeded noise of LTX-Video 0.9.1 to 0.9.8.",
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

        def slabs(stream: Iterator[Tensor]) -> Iterator[Tensor]:
            nonlocal last_frame
            for (slab,) in stream:
                last_frame = slab[-1:].clone()
                yield slab

        with rescuing(samples):
            settings, vae = Tiling.from_inputs(**tiling), bounded(vae)
            sound = Sound(audio["waveform"][0], audio["sample_rate"]) if audio else None
            source = vae.latents(video_part(samples["samples"]), frames=source_frames(samples))
            if source.layout.output_channels > 3:
                source.notes.append("The alpha channel is left out: H.264 has none.")
            job = vae.job(source, settings, Sink(torch.device("cpu"), torch.float32, stream=True, lockstep=False))
            with closing(job.stream(versions.progress())) as stream:
                write_video(path, slabs(stream), frame_rate, quality, sound)
        image = to_unit_range(last_frame).to(vae.output_device, versions.output_dtype())
        return reports.with_plan(job, started, InputImpl.VideoFromFile(str(path)), image)
