"""The node that gives the demo workflow a clip with nothing to download."""

from comfy_api.latest import io

from ..demo.shapes import moving_shapes
from ..pixel_range import to_unit_range_
from . import inputs
from .host.reporting.progress import Bar


class VideoVAEDemoClip(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VideoVAEDemoClip",
            display_name="Video VAE Demo Clip",
            category=inputs.CATEGORY,
            description="Draws moving shapes, of the kind that the demo VAE was trained on.",
            inputs=[
                io.Int.Input("frames", default=33, min=1, max=241, step=4, tooltip="The clip has this many frames."),
                io.Int.Input(
                    "width", default=256, min=8, max=512, step=8, tooltip="The clip is this many pixels wide."
                ),
                io.Int.Input(
                    "height", default=192, min=8, max=512, step=8, tooltip="The clip is this many pixels high."
                ),
            ],
            outputs=[io.Image.Output(tooltip="These are the frames of the clip.")],
        )

    @classmethod
    def execute(cls, frames: int, width: int, height: int) -> io.NodeOutput:
        clip = moving_shapes(frames, height, width, seed=0, progress=Bar())
        return io.NodeOutput(to_unit_range_(clip.movedim(0, 3)))
