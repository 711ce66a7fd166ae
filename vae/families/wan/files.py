"""Recognising Wan's files, translating diffusers' names for their tensors, and the released layouts."""

import math
import re
import reprlib

from ....errors import FileError
from ..family import Family, renamed
from ..layout import Config, Layout, Shapes, agreed_width, count_numbered, elements
from .graphs import WanLayout, block_name
from .latents import WAN_21, WAN_22

_RELEASED: dict[str, Layout] = {
    "wan2.1": WanLayout(
        name="Wan 2.1",
        nested=False,
        latent_channels=16,
        space_ratio=8,
        encoder_widths=(96, 96, 192, 384, 384),
        decoder_widths=(384, 384, 384, 192, 96),
    ),
    "wan2.2": WanLayout(
        name="Wan 2.2",
        nested=True,
        latent_channels=48,
        space_ratio=16,
        encoder_widths=(160, 160, 320, 640, 640),
        decoder_widths=(1024, 1024, 1024, 512, 256),
    ),
}

_DIFFUSERS_RULES = (
    (r"^quant_conv\.", "conv1."),
    (r"^post_quant_conv\.", "conv2."),
    (r"\.conv_in\.", ".conv1."),
    (r"\.norm_out\.", ".head.0."),
    (r"\.conv_out\.", ".head.2."),
    (r"(?<=\d)\.norm1\.", ".residual.0."),
    (r"(?<=\d)\.conv1\.", ".residual.2."),
    (r"(?<=\d)\.norm2\.", ".residual.3."),
    (r"(?<=\d)\.conv2\.", ".residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
)
_NESTED_RULES = (
    (r"down_blocks\.(\d+)\.resnets", r"downsamples.\1.downsamples"),
    (r"up_blocks\.(\d+)\.resnets", r"upsamples.\1.upsamples"),
)


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of a Wan VAE."""
    has_blocks = any(name.startswith("decoder.middle.") and ".residual." in name for name in shapes)
    return has_blocks and not has_2d_filters(shapes)


def has_2d_filters(shapes: Shapes) -> bool:
    """Say whether the decoder's middle has Wan's res blocks, but with filters of 3 x 3 values, not 3 x 3 x 3."""
    convolutions = (f"decoder.middle.{block}.residual.{layer}" for block in (0, 2) for layer in (2, 6))
    return any(
        math.prod(shapes[f"{name}.weight"]) == 3 * 3 * math.prod(shapes[f"{name}.bias"]) ** 2 > 0
        for name in convolutions
        if f"{name}.weight" in shapes and f"{name}.bias" in shapes
    )


def recognise(shapes: Shapes, config: Config) -> WanLayout:
    """Read a Wan layout from tensor shapes. They tell everything, so a config is only checked against them."""
    return read_layout(shapes, config, stages=4, patch=2 if is_nested(shapes) else 1, time_taps=3)


def is_nested(shapes: Shapes) -> bool:
    """Say whether the blocks are grouped in stages with skip connections, as Wan 2.2's are."""
    return any(name.startswith("decoder.upsamples.0.upsamples.") for name in shapes)


def count_stages(shapes: Shapes) -> int:
    """Count the decoder's stages. Where the blocks are in one list, each but the last has an upsampler after them."""
    modules = count_numbered(shapes, "decoder.upsamples")
    return modules if is_nested(shapes) else modules // (_depth(shapes, nested=False) + 2) + 1


def read_layout(shapes: Shapes, config: Config, stages: int, patch: int, time_taps: int) -> WanLayout:
    """Read the widths and channels of Wan's blocks, whose filters are `time_taps` frames long."""
    nested = is_nested(shapes)
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    depth = _depth(shapes, nested)
    patch_pixels = patch**2

    def block_width(name: str) -> int:
        return agreed_width(shapes, *(f"{name}.residual.{part}" for part in ("2.bias", "3.gamma", "6.bias")))

    def stage_widths(half: str) -> list[int]:
        return [block_width(block_name(half, nested, depth, stage, 0)) for stage in range(stages)]

    decoder_widths = (block_width("decoder.middle.0"), *stage_widths("decoder"))
    head_channels = elements(shapes, "decoder.head.2.bias")
    output_scale = 2 if not nested and head_channels in (12, 16) else 1  # such a head makes 2 x 2 RGB or RGBA pixels
    output_channels = head_channels // (patch_pixels * output_scale**2)

    encoder_widths: tuple[int, ...] = ()
    input_channels = output_channels
    if has_encoder:
        first_norm = block_name("encoder", nested, depth, 0, 0) + ".residual.0.gamma"
        encoder_widths = (agreed_width(shapes, "encoder.conv1.bias", first_norm), *stage_widths("encoder"))
        values_per_channel = encoder_widths[0] * patch_pixels * time_taps * 3 * 3
        input_channels = max(1, elements(shapes, "encoder.conv1.weight") // values_per_channel)
    latent_channels = elements(shapes, "conv2.bias")
    if config and config.get("z_dim", latent_channels) != latent_channels:
        raise FileError(
            f"does not match its config: z_dim is {reprlib.repr(config['z_dim'])} in the config but {latent_channels} "
            "in the tensors.",
            "Use the config that was released with these weights.",
        )
    name = "Wan 2.2" if nested else "Wan 2.1"
    if output_channels == 4:
        name += ", RGBA"
    if output_scale == 2:
        name += ", 2x upscaling"
    return WanLayout(
        name=name,
        nested=nested,
        depth=depth,
        latent_channels=latent_channels,
        space_ratio=patch * 2 ** (stages - 1),
        encoder_widths=encoder_widths,
        decoder_widths=decoder_widths,
        input_channels=input_channels,
        output_channels=output_channels,
        output_scale=output_scale,
        has_encoder=has_encoder,
    )


def _depth(shapes: Shapes, nested: bool) -> int:
    """Return the number of res blocks in a stage of the encoder, judged by where the decoder's first upsampler is."""
    for depth in (2, 1, 3, 4):
        upsampler = block_name("decoder", nested, depth, 0, depth + 1)
        if f"{upsampler}.resample.1.bias" in shapes:
            return depth
    return 2  # the released depth, so that the check of the tensors names what is missing


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    """Map diffusers' names for Wan's tensors to the original ones, or return None if these are other names."""
    has_rms_norms = any(".mid_block.resnets." in name and name.endswith(".gamma") for name in names)
    if not has_rms_norms or any(".conv1.conv." in name for name in names):  # other families wrap their convolutions
        return None
    nested = any(".upsampler." in name for name in names)
    block_numbers = {name.split(".")[4] for name in names if name.startswith("decoder.up_blocks.0.resnets.")}
    return {name: _original_name(name, nested, len(block_numbers)) for name in names}


def _original_name(name: str, nested: bool, decoder_depth: int) -> str:
    """Translate one of diffusers' names.

    A stage of the decoder has `decoder_depth` res blocks, and a stage of the encoder has one less. The original numbers
    a stage's resampler as the block after them.
    """
    name = renamed(name, _DIFFUSERS_RULES)
    name = name.replace(".downsampler.", f".resnets.{decoder_depth - 1}.")
    name = re.sub(r"\.upsampler(s\.0)?\.", f".resnets.{decoder_depth}.", name)
    if nested:
        return renamed(name, _NESTED_RULES)

    def in_flat_list(match: re.Match[str]) -> str:
        stage, block = map(int, match.groups())
        return f"upsamples.{(decoder_depth + 1) * stage + block}"

    # Wan 2.1 numbers its decoder blocks in one flat list.
    name = name.replace(".down_blocks.", ".downsamples.")
    return re.sub(r"up_blocks\.(\d+)\.resnets\.(\d+)", in_flat_list, name)


FAMILY = Family(
    description="Wan 2.1, Wan 2.2",
    matches=matches,
    recognise=recognise,
    released=_RELEASED,
    latent_formats=(WAN_21, WAN_22),
    other_name_starts=("conv1.", "conv2.", "quant_conv.", "post_quant_conv."),
    from_diffusers_names=from_diffusers_names,
    diffusers_classes=("AutoencoderKLWan", "AutoencoderKLQwenImage"),
)
