"""The node that encodes."""

import time
from typing import Any

import nodes as stock_nodes
from comfy_api.latest import io
from torch import Tensor

from ..tiling.settings import Tiling
from ..vae.encoding import EXTRA_FRAMES
from . import inputs, reports
from .adoption import routed
from .latents import padded


class TiledSpatialEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledSpatialEncode",
            display_name="Tiled Spatial Encode",
            category=inputs.CATEGORY,
            description="Encodes a clip in tiles of time, height and width, with the untiled result.",
            inputs=[
                io.Image.Input("pixels", tooltip="The frames of one clip."),
                inputs.vae_input(),
                *inputs.tiling_inputs(),
                io.Combo.Input(
                    "extra_frames",
                    options=list(EXTRA_FRAMES),
                    default="trim",
                    optional=True,
                    tooltip="Frames past 4n + 1 (Wan) or 8n + 1 (LTX). trim: drop them, and say so. pad: repeat the "
                    "last frame; this pack's decode nodes give the original count back. error: stop.",
                ),
                inputs.host_input(),
            ],
            outputs=[io.Latent.Output(tooltip="The video latent."), inputs.plan_output()],
        )

    @classmethod
    def execute(cls, pixels: Tensor, vae: Any, extra_frames: str = "trim", **tiling: Any) -> io.NodeOutput:
        started, settings = time.perf_counter(), Tiling.from_inputs(**tiling)
        vae, obstacle = routed(vae, "encode", pixels)
        if obstacle:
            ignored = [f"extra_frames = {extra_frames} is ignored."] * (extra_frames != "trim")
            text = "\n".join([reports.not_tiled(obstacle), *ignored])
            return reports.with_text(text, stock_nodes.VAEEncode().encode(vae, pixels)[0])
        source = vae.pixels(pixels, extra_frames)
        job = vae.job(source, settings)
        samples = job.run(reports.progress()).movedim(4, 1)
        latent = padded(samples, source.length) if source.padded else {"samples": samples}
        return reports.with_text(reports.plan_text(job, started), latent)
