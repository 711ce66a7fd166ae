"""The nodes that decode to images."""

from typing import Any

from comfy_api.latest import io

from ..vae.network import Conditioning
from . import inputs
from .host.calls.decoding import decoding
from .host.reporting import showing

_SHARED_INPUTS = (*inputs.TILING, "temporal_overlap", "host_gib", *inputs.PART, "latent_values")


def _to_images(samples: dict[str, Any], vae: Any, settings: dict[str, Any]) -> io.NodeOutput:
    """Decode a LATENT, and return a node's two outputs: the IMAGE and the report's text."""
    with decoding(vae, samples, **settings) as decode:
        images = decode.images()
    return showing.with_text(decode.report(), images)


class TiledTemporalDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledTemporalDecode",
            display_name="Tiled Temporal Decode",
            search_aliases=["vae decode", "tiled vae", "latent to image", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes a video latent in tiles of time, height and width, with the untiled result.",
            inputs=[*inputs.required("samples", "vae"), *inputs.optional(*_SHARED_INPUTS)],
            outputs=[io.Image.Output(tooltip="These are the decoded frames."), inputs.plan_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any, **settings: Any) -> io.NodeOutput:
        return _to_images(samples, vae, settings)


class TimestepConditionedDecode(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TimestepConditionedDecode",
            display_name="Timestep Conditioned Decode",
            search_aliases=["vae decode noise", "tiled vae seed", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes exactly in tiles, with the timestep and seeded noise of LTX-Video 0.9.1 to 0.9.8, or "
            "the seed of LTX-2.5's diffusion decoder.",
            inputs=[
                *inputs.required("samples", "vae"),
                *inputs.optional("decode_timestep", "decode_noise_scale", "seed", *_SHARED_INPUTS),
            ],
            outputs=[io.Image.Output(tooltip="These are the decoded frames."), inputs.plan_output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        decode_timestep: float = Conditioning.timestep,
        decode_noise_scale: float = Conditioning.noise_scale,
        seed: int = 0,
        **settings: Any,
    ) -> io.NodeOutput:
        conditioning = Conditioning(decode_timestep, decode_noise_scale, seed)
        return _to_images(samples, vae, settings | {"conditioning": conditioning})
