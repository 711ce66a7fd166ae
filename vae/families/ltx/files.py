"""Recognising the files of the convolutional LTX VAEs, and reading their layouts from tensor shapes."""

import itertools
import math
import statistics
from dataclasses import replace

from ....errors import FileError
from ..family import Family
from ..layout import Config, Shapes, agreed_width, count_numbered, elements, missing_tensor_error
from .config import with_config
from .graphs import DEVIATION, LTX_23, LTX_23_PRUNED, LTX_LATENTS, MEAN, MULTIPLIER, Block, LTXLayout
from .names import from_diffusers_names
from .released import RELEASED

# A resampler's factors in time, height and width, by the number of cells that it gathers into one or spreads one over.
_FACTORS = {2: (2, 1, 1), 4: (1, 2, 2), 8: (2, 2, 2)}
_PATCH_BY_HEAD_WIDTH = {3: 1, 12: 2}  # any other head is taken for the released one, whose patch is 4
_FILTER_TAPS = 3 * 3 * 3


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of a convolutional LTX VAE."""
    return any(name.startswith("decoder.up_blocks.") and ".res_blocks." in name and ".conv." in name for name in shapes)


def recognise(shapes: Shapes, config: Config) -> LTXLayout:
    """Read the layout from tensor shapes, and complete it from the config if there is one."""
    layout = _from_shapes(shapes)
    return with_config(layout, config) if config else layout


def _from_shapes(shapes: Shapes) -> LTXLayout:
    """Read the layout from tensor shapes, with the released models' values for what shapes cannot tell."""
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    decoder = read_blocks(shapes, "decoder")
    conditioned = any(name.startswith("decoder.") and "scale_shift_table" in name for name in shapes)
    upsamplers = [block for block in decoder if block.kind == "up"]
    name, skip, padding = _guess_release(decoder, conditioned)
    patch = _PATCH_BY_HEAD_WIDTH.get(elements(shapes, "decoder.conv_out.conv.bias"), 4)
    latent_widths = [elements(shapes, MEAN), elements(shapes, DEVIATION), _conv_inputs(shapes, "decoder.conv_in.conv")]
    skips = "with" if skip else "without"
    return LTXLayout(
        name=name,
        latent_channels=statistics.median_low(latent_widths),  # the majority wins, so that an error blames the odd one
        has_encoder=has_encoder,
        encoder_stem=elements(shapes, "encoder.conv_in.conv.bias") if has_encoder else 0,
        encoder_blocks=read_blocks(shapes, "encoder") if has_encoder else (),
        encoder_head=elements(shapes, "encoder.conv_out.conv.bias") if has_encoder else 0,
        decoder_stem=elements(shapes, "decoder.conv_in.conv.bias"),
        decoder_blocks=tuple(replace(block, skip=skip and block.kind == "up") for block in decoder),
        decoder_padding=padding,
        time_ratio=math.prod(block.factors[0] for block in upsamplers),
        conv_patch=patch,
        space_ratio=patch * math.prod(block.factors[1] for block in upsamplers),
        timestep_conditioned=conditioned,
        stores_multiplier=MULTIPLIER in shapes or not conditioned,
        assumptions=(f"No config: assumed {padding} padding and upsamplers {skips} skip connections, as released.",),
    )


def _guess_release(decoder: tuple[Block, ...], conditioned: bool) -> tuple[str, bool, str]:
    """Find the release that has such a decoder. Return its name, whether its upsamplers have skips, and its padding."""
    widens = any(block.kind == "widen" for block in decoder)
    if any(block.kind == "up" and block.factors != (2, 2, 2) for block in decoder):
        name = LTX_23_PRUNED if widens else LTX_23
        return name, False, "zeros"
    if widens:
        return "LTX-Video 0.9.0", False, "reflect"
    if any(block.noise for block in decoder):
        return "LTX-Video 0.9.1", True, "reflect"
    name = "LTX-Video 0.9.5 to 0.9.8" if conditioned else "LTX-2"
    return name, True, "reflect"


def read_blocks(shapes: Shapes, half: str) -> tuple[Block, ...]:
    """Read the blocks of the "encoder" or "decoder" half from tensor shapes, in execution order."""
    group = f"{half}.up_blocks" if half == "decoder" else f"{half}.down_blocks"
    names = [f"{group}.{number}" for number in range(count_numbered(shapes, group))]
    return tuple(_read_block(shapes, name, following) for name, following in itertools.pairwise([*names, half]))


def _read_block(shapes: Shapes, name: str, following: str) -> Block:
    """Read one block from the names and shapes of its tensors.

    A resampler's factors show only in the width after it. So `following` names the next block, or the half itself
    after its last block.
    """
    inside = {key.removeprefix(f"{name}.") for key in shapes if key.startswith(f"{name}.")}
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
        return Block("stride", elements(shapes, f"{name}.conv.bias"), factors=(2, 2, 2))
    return _read_resampler(shapes, name, following)


def _read_resampler(shapes: Shapes, name: str, following: str) -> Block:
    """Read an "up" or "down" block, whose factors follow from its convolution's width and the width after it."""
    outputs = elements(shapes, f"{name}.conv.conv.bias")
    width = _input_width(shapes, following)
    kind = "up" if name.startswith("decoder") else "down"
    places = outputs / width if kind == "up" else width / outputs
    if places not in _FACTORS:
        raise FileError(
            f"has a misshapen tensor: {name}.conv.conv.bias has {outputs} values, which does not fit the "
            f"{width} channels after it.",
            "Download it again, or use the original release.",
        )
    return Block(kind, width, factors=_FACTORS[int(places)])


def _input_width(shapes: Shapes, name: str) -> int:
    """Return how many channels a block reads or, given the name of a half, how many its last convolution reads."""
    if count_numbered(shapes, f"{name}.res_blocks"):
        return _read_block(shapes, name, "").width
    for conv in ("conv1.conv", "conv.conv", "conv", "conv_out.conv"):
        if f"{name}.{conv}.weight" in shapes or f"{name}.{conv}.bias" in shapes:
            return _conv_inputs(shapes, f"{name}.{conv}")
    raise missing_tensor_error(f"{name}.*")


def _conv_inputs(shapes: Shapes, conv: str) -> int:
    """Return how many channels a 3x3x3 convolution reads."""
    filter_values = elements(shapes, f"{conv}.weight")
    outputs = elements(shapes, f"{conv}.bias")
    return max(1, filter_values // (_FILTER_TAPS * outputs))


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
