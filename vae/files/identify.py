"""Telling which VAE a file holds, or what it is instead, and checking every tensor before any is read."""

import math
import re

from ...errors import FileError
from ..families.layout import Config, Layout, Shapes, missing_tensor_error
from ..families.registry import FAMILIES

_VIDEO_FILES = "wan_2.1_vae, wan2.2_vae or an LTX video VAE such as LTX23_video_vae_bf16"
_DIFFUSION_MODEL_NAMES = (
    r"(^|\.)(diffusion_model|transformer_blocks|double_blocks|patch_embedding|patchify_proj|input_blocks)\."
)


def identify(shapes: Shapes, stored: Shapes, config: Config) -> Layout:
    """Return the layout of the VAE that a file holds, or raise a `FileError` that says what is wrong with it.

    `shapes` are the VAE's tensors under their original names, and `stored` is all that the file holds.
    """
    family = next((family for family in FAMILIES if family.matches(shapes)), None)
    if family is None:
        cause, remedy = _describe_unknown_file(shapes, stored)
        raise FileError(cause, remedy)
    layout: Layout = family.recognise(shapes, config)
    _check_tensors(layout, shapes)
    return layout


def _check_tensors(layout: Layout, shapes: Shapes) -> None:
    """Raise an error if a tensor is missing or misshapen, or if the file has one that the layout does not know."""
    expected = layout.tensor_shapes()
    if absent := [name for name in expected if name not in shapes]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise missing_tensor_error(absent[0] + more)
    for name, shape in expected.items():
        if not _is_equivalent_shape(shapes[name], shape):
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


def _is_equivalent_shape(stored: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Say whether a stored shape is the expected one, or what a GGUF converter makes of it.

    Those converters drop axes of length 1, and merge the first two axes of a 3-D convolution's filters.
    """

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [length for length in shape if length != 1]

    merged = (math.prod(expected[:2]), *expected[2:]) if len(expected) == 5 else expected
    return squeezed(stored) in (squeezed(expected), squeezed(merged))


def _describe_unknown_file(shapes: Shapes, stored: Shapes) -> tuple[str, str]:
    """Work out what a file of no known family is instead, and return an error's cause and its remedy."""

    def has_name(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in stored)

    axis_counts = {len(shape) for shape in shapes.values()}
    most_axes = max(axis_counts, default=0)  # the filters of a 1-D, 2-D or 3-D convolution have 3, 4 or 5
    # LTX's audio VAE is a 2-D network over spectrograms, with LTX's statistics.
    has_ltx_statistics = has_name("per_channel_statistics|^latents_mean")
    is_ltx_audio = has_name(r"^(audio_vae|vocoder)\.") or (has_ltx_statistics and 5 not in axis_counts)
    if has_name(_DIFFUSION_MODEL_NAMES):
        if not shapes:
            return "is a diffusion model or a LoRA, with no VAE inside.", f"Use {_VIDEO_FILES}."
    elif is_ltx_audio or most_axes == 3:
        return "is an audio VAE.", "Use the video VAE that was released with it, such as LTX23_video_vae_bf16."
    if has_name(r"^(conv_in_x_t|det_stages|diff_blocks)\."):
        return "holds the LTX-2.5 diffusion decoder without its statistics.", "Use ltx-2.5-video-vae-bf16.safetensors."
    if most_axes == 4 or has_name(r"^taesd_"):
        return "is an image VAE.", f"Use the stock VAE nodes for it; for video, use {_VIDEO_FILES}."
    if shapes and not any(name.startswith("decoder.") for name in shapes):
        return "holds an encoder but no decoder.", f"Use a whole VAE: {_VIDEO_FILES}."
    *others, last = (family.description for family in FAMILIES)
    return "is not a VAE that this pack knows.", f"It knows {', '.join(others)} and {last}."
