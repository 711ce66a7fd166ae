"""Reading an LTX layout from tensor shapes, with the released models' values for what shapes cannot tell."""

import math
import statistics
from dataclasses import replace

from ...errors import FileError
from .family import Family
from .layout import Config, Shapes, agreed_width, count_numbered, elements, missing
from .ltx import DEVIATION, LTX_LATENTS, MEAN, MULTIPLIER, Block, LTXLayout
from .ltx_config import with_config
from .ltx_names import from_diffusers_names
from .ltx_released import RELEASED

FACTORS = {2: (2, 1, 1), 4: (1, 2, 2), 8: (2, 2, 2)}  # by the number of places that a resampler gathers or spreads
_TAPS = 27


def matches(shapes: Shapes) -> bool:
    return any(name.startswith("decoder.up_blocks.") and ".res_blocks." in name and ".conv." in name for name in shapes)


def recognise(shapes: Shapes, config: Config) -> LTXLayout:
    layout = _from_shapes(shapes)
    return with_config(layout, config) if config else layout


def _from_shapes(shapes: Shapes) -> LTXLayout:
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    decoder = blocks_of(shapes, "decoder")
    conditioned = any(name.startswith("decoder.") and "scale_shift_table" in name for name in shapes)
    kinds = {block.kind for block in decoder}
    ups = [block for block in decoder if block.kind == "up"]
    skip, padding = True, "reflect"
    if any(block.factors != FACTORS[8] for block in ups):
        name, skip, padding = "LTX-2.3 (pruned decoder)" if "widen" in kinds else "LTX-2.3 or 2.5", False, "zeros"
    elif "widen" in kinds:
        name, skip = "LTX-Video 0.9.0", False
    elif any(block.noise for block in decoder):
        name = "LTX-Video 0.9.1"
    else:
        name = "LTX-Video 0.9.5 to 0.9.8" if conditioned else "LTX-2"
    patch = {3: 1, 12: 2}.get(elements(shapes, "decoder.conv_out.conv.bias"), 4)
    skips = "with" if skip else "without"
    return LTXLayout(
        name=name,
        latent_channels=statistics.median_low(
            [elements(shapes, MEAN), elements(shapes, DEVIATION), _inputs(shapes, "decoder.conv_in.conv")]
        ),
        has_encoder=has_encoder,
        encoder_stem=elements(shapes, "encoder.conv_in.conv.bias") if has_encoder else 0,
        encoder_blocks=blocks_of(shapes, "encoder") if has_encoder else (),
        encoder_head=elements(shapes, "encoder.conv_out.conv.bias") if has_encoder else 0,
        decoder_stem=elements(shapes, "decoder.conv_in.conv.bias"),
        decoder_blocks=tuple(replace(block, skip=skip and block.kind == "up") for block in decoder),
        decoder_padding=padding,
        time_ratio=math.prod(block.factors[0] for block in ups),
        conv_patch=patch,
        space_ratio=patch * math.prod(block.factors[1] for block in ups),
        timestep_conditioned=conditioned,
        stores_multiplier=MULTIPLIER in shapes or not conditioned,
        assumptions=(f"No config: assumed {padding} padding and upsamplers {skips} skip connections, as released.",),
    )


def blocks_of(shapes: Shapes, half: str) -> tuple[Block, ...]:
    group = f"{half}.{'up' if half == 'decoder' else 'down'}_blocks"
    names = [f"{group}.{number}" for number in range(count_numbered(shapes, group))]
    return tuple(_block(shapes, name, following) for name, following in zip(names, [*names[1:], half], strict=False))


def _block(shapes: Shapes, name: str, following: str) -> Block:
    inside = {key[len(name) + 1 :] for key in shapes if key.startswith(name + ".")}
    noise = any("per_channel_scale" in key for key in inside)
    if any("attention" in key or "to_qkv" in key for key in inside):
        raise FileError(f"has attention in {name}, which cannot be tiled exactly.", "Use a released convolutional VAE.")
    if depth := count_numbered(shapes, f"{name}.res_blocks"):
        biases = [f"{name}.res_blocks.{number}.conv{conv}.conv.bias" for number in range(depth) for conv in (1, 2)]
        return Block("res", agreed_width(shapes, *biases), depth, noise=noise)
    if inside & {"conv1.conv.weight", "conv2.conv.weight"}:
        biases = [f"{name}.{conv}.bias" for conv in ("conv1.conv", "conv2.conv", "conv_shortcut")]
        return Block("widen", agreed_width(shapes, *biases), noise=noise)
    if inside & {"conv.weight", "conv.bias"}:
        return Block("stride", elements(shapes, f"{name}.conv.bias"), factors=FACTORS[8])

    outputs, width = elements(shapes, f"{name}.conv.conv.bias"), _input_width(shapes, following)
    kind, places = ("up", outputs / width) if name.startswith("decoder") else ("down", width / outputs)
    if places not in FACTORS:
        raise FileError(
            f"has a misshapen tensor: {name}.conv.conv.bias has {outputs} values, which does not fit the "
            f"{width} channels after it.",
            "Download it again, or use the original release.",
        )
    return Block(kind, width, factors=FACTORS[int(places)])


def _input_width(shapes: Shapes, name: str) -> int:
    """Of a block, or of a half's last convolution."""
    if count_numbered(shapes, f"{name}.res_blocks"):
        return _block(shapes, name, "").width
    for conv in ("conv1.conv", "conv.conv", "conv", "conv_out.conv"):
        if f"{name}.{conv}.weight" in shapes or f"{name}.{conv}.bias" in shapes:
            return _inputs(shapes, f"{name}.{conv}")
    raise missing(f"{name}.*")


def _inputs(shapes: Shapes, conv: str) -> int:
    return max(1, elements(shapes, f"{conv}.weight") // (_TAPS * elements(shapes, f"{conv}.bias")))


FAMILY = Family(
    description="the convolutional LTX VAEs (0.9.0 to 2.5)",
    matches=matches,
    recognise=recognise,
    released=RELEASED,
    latent_formats=(LTX_LATENTS,),
    other_name_starts=("per_channel_statistics.", "latents_mean", "latents_std"),
    from_diffusers_names=from_diffusers_names,
    diffusers_classes=("AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video"),
)
