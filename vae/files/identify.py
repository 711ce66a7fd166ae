"""Telling which VAE a file holds, or what it is instead, and checking every tensor before any is read."""

import math
import re

from ...errors import FileError
from ..families.layout import Config, Layout, Shapes, missing
from ..families.registry import FAMILIES

_VIDEO_FILES = "wan_2.1_vae, wan2.2_vae or an LTX video VAE such as LTX23_video_vae_bf16"


def identify(shapes: Shapes, stored: Shapes, config: Config) -> Layout:
    """`shapes` are the VAE's tensors under their original names; `stored` is all that the file holds."""
    family = next((family for family in FAMILIES if family.matches(shapes)), None)
    if family is None:
        raise FileError(*_what_else(shapes, stored))
    layout: Layout = family.recognise(shapes, config)
    _check_tensors(layout, shapes)
    return layout


def _check_tensors(layout: Layout, shapes: Shapes) -> None:
    expected = layout.tensor_shapes()
    if absent := [name for name in expected if name not in shapes]:
        raise missing(absent[0] + (f" and {len(absent) - 1} more" if len(absent) > 1 else ""))
    for name, shape in expected.items():
        if not _same_values(shapes[name], shape):
            raise FileError(
                f"has a misshapen tensor: {name} is {list(shapes[name])}, where {layout.name} needs {list(shape)}.",
                "Download it again, or use the original release.",
            )
    if extra := [name for name in shapes if name not in expected and not layout.ignores(name)]:
        raise FileError(
            f"looks like {layout.name} but also holds {extra[0]}, so it is another network or a scaled "
            "quantisation, and would decode wrongly.",
            "Use the original release.",
        )


def _same_values(stored: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """GGUF converters drop axes of length 1, and merge the first two axes of a 3-D kernel."""

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [length for length in shape if length != 1]

    merged = (math.prod(expected[:2]), *expected[2:]) if len(expected) == 5 else expected
    return squeezed(stored) in (squeezed(expected), squeezed(merged))


def _what_else(shapes: Shapes, stored: Shapes) -> tuple[str, str]:
    """Say what a file of no known family is instead. Returns an error's cause and its remedy."""

    def has(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in stored)

    ranks = {len(shape) for shape in shapes.values()}
    # LTX's audio VAE is a 2-D network over spectrograms, with LTX's statistics.
    audio = has(r"^(audio_vae|vocoder)\.") or (has("per_channel_statistics|^latents_mean") and 5 not in ranks)
    if has(r"(^|\.)(diffusion_model|transformer_blocks|double_blocks|patch_embedding|patchify_proj|input_blocks)\."):
        if not shapes:
            return "is a diffusion model or a LoRA, with no VAE inside.", f"Use {_VIDEO_FILES}."
    elif audio or max(ranks, default=0) == 3:
        return "is an audio VAE.", "Use the video VAE that was released with it, such as LTX23_video_vae_bf16."
    if has(r"^(conv_in_x_t|det_stages|diff_blocks)\."):
        return "holds the LTX-2.5 diffusion decoder without its statistics.", "Use ltx-2.5-video-vae-bf16.safetensors."
    if max(ranks, default=0) == 4 or has(r"^taesd_"):
        return "is an image VAE.", f"Use the stock VAE nodes for it; for video, use {_VIDEO_FILES}."
    if shapes and not any(name.startswith("decoder.") for name in shapes):
        return "holds an encoder but no decoder.", f"Use a whole VAE: {_VIDEO_FILES}."
    *others, last = (family.description for family in FAMILIES)
    return "is not a VAE that this pack knows.", f"It knows {', '.join(others)} and {last}."
