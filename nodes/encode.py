"""The nodes that encode: from images, and straight from a video."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..media.reading.colour import Colour
from ..media.reading.footage import Selection
from . import inputs
from .host.calls.encoding import encode
from .host.reporting import showing
from .host.values.videos import as_audio, clip_in


class TiledSpatialEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledSpatialEncode",
            display_name="Tiled Spatial Encode",
            search_aliases=["vae encode", "tiled vae", "image to latent", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Encodes a clip in tiles of time, height and width, with the untiled result.",
            inputs=[
                *inputs.required("pixels", "vae"),
                *inputs.optional(*inputs.TILING, "extra_frames", "host_gib", "extra_pixels", "latent_values"),
                *inputs.optional("images_are"),
            ],
            outputs=[io.Latent.Output(tooltip="This is the video latent."), inputs.plan_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, pixels: Tensor, vae: Any, **settings: Any) -> io.NodeOutput:
        with showing.errors_for_the_editor():
            encoded = encode(vae, pixels, **settings)
        return showing.with_text(encoded.report, encoded.latent)


class TiledEncodeVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledEncodeVideo",
            display_name="Tiled Encode Video",
            search_aliases=["vae encode", "tiled vae", "video to latent", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Encodes a video a few frames at a time, so that memory does not grow with its length. The "
            "latent remembers the clip's length, size, frame rate and colour tags.",
            inputs=[
                *inputs.required("video", "vae"),
                *inputs.optional("source_first_frame", "source_frame_count", "width", "height", "source_frame_rate"),
                *inputs.optional("extra_frames", "extra_pixels", "latent_values"),
                *inputs.optional(*inputs.TILING, "host_gib", "colour_matrix", "colour_range"),
            ],
            outputs=[
                io.Latent.Output(tooltip="This is the video latent."),
                io.Audio.Output(tooltip="This is the sound of the encoded frames, or silence if the video has none."),
                io.Float.Output("rate", display_name="frame_rate", tooltip="The encoded frames have this rate."),
                inputs.plan_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls, video: Any, vae: Any, colour_matrix: str = "auto", colour_range: str = "auto", **settings: Any
    ) -> io.NodeOutput:
        fields = {name: settings.pop(name, 0) for name in Selection.__dataclass_fields__}
        selection = Selection.to_be_encoded(settings.get("extra_pixels", "crop"), **fields)
        colour = Colour.checked(
            None if colour_matrix == "auto" else colour_matrix,
            None if colour_range == "auto" else colour_range,
        )
        with showing.errors_for_the_editor(), clip_in(video, selection, colour) as clip:
            encoded = encode(vae, clip.footage, **settings)
            seconds = (encoded.facts.frames or clip.footage.shape[0]) / encoded.frame_rate
            audio = as_audio(clip.sound(seconds), seconds)
        return showing.with_text(encoded.report, encoded.latent, audio, float(encoded.frame_rate))
