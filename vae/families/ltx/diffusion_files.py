"""Recognising the files of the LTX-2.5 diffusion decoder, translating diffusers' names, and the released layout."""

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....errors import FileError
from ....tiling.graph.span import Size
from ..family import Family, renamed
from ..layout import Config, Layout, Shapes, agreed_width, count_numbered, elements
from .config import check_agreement, explaining_bad_config, with_encoder_config
from .diffusion_graph import DiffusionLayout, Stage
from .files import read_blocks
from .graphs import DEVIATION, LTX_25_DIFFUSION, MEAN
from .names import STATISTICS_RULES
from .released import ENCODER_23, parse_blocks

_RELEASED_STAGES = (
    Stage(2048, 4, (3, 7, 7), (1, 2, 2)),
    Stage(1024, 6, (3, 7, 7), (2, 1, 1)),
    Stage(512, 4, (3, 5, 5), (2, 2, 2)),
    Stage(512, 2, (3, 5, 5), (2, 2, 2)),
    Stage(256, 8, (11, 11, 11)),
)
_RELEASED: dict[str, Layout] = {
    "ltx2.5-diffusion": DiffusionLayout(
        name=LTX_25_DIFFUSION,
        encoder_stem=128,
        encoder_blocks=parse_blocks(ENCODER_23),
        encoder_head=129,
        stages=_RELEASED_STAGES,
    ),
}

# An upsampler's factors in time, height and width, by the number of cells that it spreads each one over.
_FACTORS: dict[float, Size] = {1: (1, 1, 1), 2: (2, 1, 1), 4: (1, 2, 2), 8: (2, 2, 2)}
# Only variants of the network, which this pack does not run, have these tensors.
_VARIANT_TENSORS = re.compile(r"decoder\.(?:.*\.)?(gate_(?:msa|mlp|ctx)|coarse_\w+)")
# The only values that the released file has, and that this pack runs.
_SUPPORTED_OPTIONS = {"model_output_type": "x0", "default_num_inference_steps": 1, "resampler_kind": "linear"}
_MAX_LENGTH = 64  # cells in a neighbourhood or a patch, along one axis
_DIFFUSERS_RULES = (
    (r"\.attn\.to_out\.0\.", ".attn.proj."),
    (r"\.attn\.norm_([qk])\.", r".attn.\1_norm."),
    (r"\.t_embedder\.timestep_embedder\.linear_1\.", ".t_embedder.mlp.0."),
    (r"\.t_embedder\.timestep_embedder\.linear_2\.", ".t_embedder.mlp.2."),
    *STATISTICS_RULES,
)


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of the diffusion decoder."""
    return any(re.match(r"decoder\.(conv_in_x_t|det_stages|diff_blocks)\.", name) for name in shapes)


def recognise(shapes: Shapes, config: Config) -> DiffusionLayout:
    """Read the layout from tensor shapes, and complete it from the config if there is one."""
    for name in shapes:
        if variant := _VARIANT_TENSORS.match(name):
            raise _variant_error(f"{variant[1]} tensors")
    layout = _from_shapes(shapes)
    if config:
        with explaining_bad_config():
            layout = _with_config(layout, config)
    _check_stages(layout)
    return _with_ratios(layout)


def _from_shapes(shapes: Shapes) -> DiffusionLayout:
    """Read the layout from tensor shapes, with the released model's values for what shapes cannot tell."""
    stages = _read_stages(shapes)
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    attention = "decoder.diff_blocks.0.attn"
    return DiffusionLayout(
        name=LTX_25_DIFFUSION,
        latent_channels=agreed_width(shapes, MEAN, DEVIATION),
        has_encoder=has_encoder,
        encoder_stem=elements(shapes, "encoder.conv_in.conv.bias") if has_encoder else 0,
        encoder_blocks=read_blocks(shapes, "encoder") if has_encoder else (),
        encoder_head=elements(shapes, "encoder.conv_out.conv.bias") if has_encoder else 0,
        stages=stages,
        head_width=agreed_width(shapes, f"{attention}.q_norm.weight", f"{attention}.k_norm.weight"),
        embedding_width=agreed_width(shapes, "decoder.t_embedder.mlp.0.bias", "decoder.t_embedder.mlp.2.bias"),
        patch=max(1, math.isqrt(elements(shapes, "decoder.conv_out.bias") // 3)),
        assumptions=("No config: assumed the released neighbourhoods, and one denoising step.",),
    )


def _read_stages(shapes: Shapes) -> tuple[Stage, ...]:
    """Read the stages from tensor shapes. Those do not show the neighbourhoods, so the released ones stand in."""
    upsamplers = max(1, count_numbered(shapes, "decoder.upsamples"))
    groups = [*(f"decoder.det_stages.{number}" for number in range(upsamplers)), "decoder.diff_blocks"]
    depths = [count_numbered(shapes, group) for group in groups]
    widths = [
        agreed_width(shapes, *(f"{group}.0.{part}" for part in ("norm1.weight", "norm2.weight", "attn.proj.bias")))
        for group in groups
    ]
    defaults = _RELEASED_STAGES if len(groups) == len(_RELEASED_STAGES) else [_RELEASED_STAGES[-1]] * len(groups)
    stages = []
    for number, (width, depth, default) in enumerate(zip(widths, depths, defaults, strict=True)):
        if number < upsamplers:
            places = elements(shapes, f"decoder.upsamples.{number}.proj.bias") / widths[number + 1]
        else:
            places = 1
        stages.append(Stage(width, depth, default.neighbourhood, _FACTORS.get(places, default.factors)))
    return tuple(stages)


def _with_config(layout: DiffusionLayout, config: Mapping[str, Any]) -> DiffusionLayout:
    """Check a config against the layout, and return the layout with what only the config can tell."""
    options = _decoder_options(config)
    for key, value in _SUPPORTED_OPTIONS.items():
        if options.get(key, value) != value:
            raise _variant_error(f"{key} = {reprlib.repr(options[key])}")
    if not any(key in options for key in ("stage_kernels", "stage5_kernel", "stage_channels")):
        return layout  # the config does not describe this decoder

    _check_options(layout, options)
    stages = _with_stage_options(layout.stages, options)
    multiplier = float(options.get("timestep_scale_multiplier", layout.timestep_multiplier))
    if not math.isfinite(multiplier):
        raise ValueError(f"timestep_scale_multiplier is {multiplier}")
    layout = replace(layout, stages=stages, timestep_multiplier=multiplier, assumptions=())
    if layout.has_encoder and "encoder" in config:
        return with_encoder_config(layout, config["encoder"])
    return layout


def _decoder_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoder's keys in one flat dict. The original nests them, and diffusers puts `decoder_` in front."""
    unprefixed = {key.removeprefix("decoder_"): value for key, value in config.items()}
    options = {**unprefixed, **config.get("decoder", {})}
    options.setdefault("default_num_inference_steps", options.get("num_inference_steps", 1))
    return options


def _check_options(layout: DiffusionLayout, options: Mapping[str, Any]) -> None:
    """Raise an error if the config states other widths, depths or patches than the tensors have."""
    found = {
        "stage_channels": [stage.width for stage in layout.stages],
        "stage_depths": [stage.depth for stage in layout.stages],
        "head_dim": layout.head_width,
        "patch_size": layout.patch,
        "out_channels": layout.output_channels,
    }
    for key, value in found.items():
        stated = options.get(key, value)
        check_agreement(key, list(stated) if isinstance(value, list) else stated, value)


def _with_stage_options(stages: tuple[Stage, ...], options: Mapping[str, Any]) -> tuple[Stage, ...]:
    """Return the stages with the neighbourhoods and the upsamplers' factors that the config gives."""
    *context_stages, denoising_stage = stages
    kernels = options.get("stage_kernels", [stage.neighbourhood for stage in stages])
    neighbourhoods = [*kernels[: len(context_stages)], options.get("stage5_kernel", denoising_stage.neighbourhood)]
    strides: Any = options.get("upsample_strides")
    if "upsamples" in options:
        strides = [stride for stride, _ in options["upsamples"]]
    if not strides:
        strides = [stage.factors for stage in context_stages]
    strides = [*strides, (1, 1, 1)]  # no upsampler follows the denoising stage
    return tuple(
        replace(stage, neighbourhood=_checked_size(neighbourhood), factors=_checked_size(stride))
        for stage, neighbourhood, stride in zip(stages, neighbourhoods, strides, strict=True)
    )


def _checked_size(values: Any) -> Size:
    """Return a config's list as a size in time, height and width, or raise an error if it is not a sensible one."""
    frames, height, width = values
    if not all(type(length) is int and 1 <= length <= _MAX_LENGTH for length in values):
        raise ValueError(f"{reprlib.repr(values)} is not three whole numbers from 1 to {_MAX_LENGTH}")
    return frames, height, width


def _check_stages(layout: DiffusionLayout) -> None:
    """Raise an error if the neighbourhoods are unknown, or if the pack cannot run these heads or upsamplers."""
    if layout.assumptions and len(layout.stages) != len(_RELEASED_STAGES):
        raise FileError(
            f"has {len(layout.stages)} stages and no config, so its neighbourhoods are unknown.",
            "Use the original file.",
        )
    if layout.head_width % 8 or any(stage.width % layout.head_width for stage in layout.stages):
        raise FileError(
            f"has a misshapen tensor: attn.q_norm.weight and attn.k_norm.weight give heads of {layout.head_width}, "
            "which do not fit its widths.",
            "Download it again, or use the original release.",
        )
    if any(stage.factors[0] > 2 or stage.factors[1] != stage.factors[2] for stage in layout.stages):
        raise _variant_error("an upsampler that more than doubles time, or stretches the picture")


def _with_ratios(layout: DiffusionLayout) -> DiffusionLayout:
    """Return the layout with the ratios that its upsamplers give, or raise an error if its encoder has others."""
    time_ratio = math.prod(stage.factors[0] for stage in layout.stages)
    space_ratio = layout.patch * math.prod(stage.factors[1] for stage in layout.stages)
    if layout.has_encoder:
        encoder_time_ratio = math.prod(block.factors[0] for block in layout.encoder_blocks)
        encoder_space_ratio = layout.conv_patch * math.prod(block.factors[1] for block in layout.encoder_blocks)
        if (encoder_time_ratio, encoder_space_ratio) != (time_ratio, space_ratio):
            raise _variant_error("an encoder and a decoder of different ratios")
    return replace(layout, time_ratio=time_ratio, space_ratio=space_ratio)


def _variant_error(what: str) -> FileError:
    return FileError(
        f"is a variant of the LTX-2.5 diffusion decoder with {what}, which the released file does not have and this "
        "pack does not run.",
        "Use ltx-2.5-video-vae-bf16.safetensors, or the stock VAE nodes.",
    )


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    """Map diffusers' names for this decoder's tensors to the original ones, or return None for another network's."""
    if not any(name.startswith("decoder.diff_blocks.") for name in names):
        return None
    return {name: renamed(name, _DIFFUSERS_RULES) for name in names}


FAMILY = Family(
    description="LTX-2.5's diffusion decoder",
    matches=matches,
    recognise=recognise,
    released=_RELEASED,
    from_diffusers_names=from_diffusers_names,
    diffusers_classes=("LTX2VideoDiffusionDecoderModel",),
)
