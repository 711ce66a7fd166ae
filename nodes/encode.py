"""The nodes that encode: from images, and straight from a video."""

import time
from dataclasses import replace
from typing import Any

import nodes as stock_nodes
from comfy_api.latest import io
from torch import Tensor

from ..media.colour import Colour
from ..media.facts import ClipFacts
from ..media.footage import Footage, Selection
from ..tiling.settings import Tiling
from ..vae.decoding import placeholder
from . import inputs, reports, versions
from .adoption import as_held, routed
from .bounded_vae import as_image
from .latents import marked
from .progress import Bar
from .reports import Report
from .videos import footage_in

_FITTING = {"extra_frames": "trim", "extra_pixels": "crop", "latent_values": "raw"}


def _encoded(vae: Any, clip: Tensor | Footage, settings: dict[str, Any]) -> tuple[Tensor, ClipFacts, Report]:
    """The latent, its facts, and what to show."""
    started, fitting = time.perf_counter(), {name: settings.pop(name, usual) for name, usual in _FITTING.items()}
    tiling = Tiling.from_inputs(**settings)
    vae, obstacle = routed(vae, "encode", clip if isinstance(clip, Tensor) else placeholder(clip.shape))
    if obstacle:
        values = fitting.pop("latent_values")
        ignored = [f"{name} = {value} is ignored." for name, value in fitting.items() if value != _FITTING[name]]
        samples = as_held(vae, stock_nodes.VAEEncode().encode(vae, as_image(clip))[0]["samples"], "raw", values)
        facts, doubts = (ClipFacts(), []) if isinstance(clip, Tensor) else (clip.facts, clip.warnings)
        return (
            samples,
            replace(facts, latent_values=values),
            Report((), [reports.not_tiled(obstacle), *ignored, *doubts]),
        )
    source = vae.pixels(clip, **fitting)
    job = vae.job(source, tiling)
    return job.run(Bar()).movedim(4, 1), source.facts, reports.of_job(job, started)


class TiledSpatialEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TiledSpatialEncode",
            display_name="Tiled Spatial Encode",
            search_aliases=["vae encode", "tiled vae", "image to latent", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Encodes a clip in tiles of time, height and width, with the untiled result.",
            inputs=[
                *inputs.required("pixels", "vae"),
                *inputs.optional(*inputs.TILING, "extra_frames", "host_gib", "extra_pixels", "latent_values"),
            ],
            outputs=[io.Latent.Output(tooltip="The video latent."), inputs.plan_output()],
        )

    @classmethod
    def execute(cls, pixels: Tensor, vae: Any, **settings: Any) -> io.NodeOutput:
        samples, facts, report = _encoded(vae, pixels, settings)
        return reports.with_text(report, marked(samples, facts))


class TiledEncodeVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TiledEncodeVideo",
            display_name="Tiled Encode Video",
            search_aliases=["vae encode", "tiled vae", "video to latent", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Encodes a video a few frames at a time, so that memory does not grow with its length. The "
            "latent remembers the clip's length, size, frame rate and colour tags.",
            inputs=[
                *inputs.required("video", "vae"),
                *inputs.optional("source_first_frame", "source_frame_count", "width", "height", "source_frame_rate"),
                *inputs.optional(*_FITTING, *inputs.TILING, "host_gib", "colour_matrix", "colour_range"),
            ],
            outputs=[
                io.Latent.Output(tooltip="The video latent."),
                io.Audio.Output(tooltip="The sound of the encoded frames, if the video has any."),
                io.Float.Output("rate", display_name="frame_rate", tooltip="Of the encoded frames."),
                inputs.plan_output(),
            ],
        )

    @classmethod
    def execute(
        cls, video: Any, vae: Any, colour_matrix: str = "auto", colour_range: str = "auto", **settings: Any
    ) -> io.NodeOutput:
        selection = Selection(**{name: settings.pop(name, 0) for name in Selection.__dataclass_fields__})
        colour = Colour.checked(*(None if value == "auto" else value for value in (colour_matrix, colour_range)))
        with footage_in(video, selection, colour) as (footage, sound_at):
            samples, facts, report = _encoded(vae, footage, settings)
            rate = facts.frame_rate or ClipFacts.usual_rate(samples.shape[1])
            sound = sound_at(facts.start_seconds or 0, (facts.frames or footage.shape[0]) / rate)
        audio = sound and {"waveform": sound.waveform[None], "sample_rate": sound.sample_rate}
        return reports.with_text(report, marked(samples, facts), audio, float(rate))
