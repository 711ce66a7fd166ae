"""Reading the diffusion decoder's layout: from its config if it has one, else from shapes and released values."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from ...errors import FileError
from ...tiling.graph.span import Size
from .family import Family, renamed
from .layout import Config, Shapes, agreed_width, count_numbered, elements
from .ltx import DEVIATION, MEAN
from .ltx_config import agree, understood, with_encoder_config
from .ltx_diffusion import DiffusionLayout, Stage
from .ltx_files import blocks_of
from .ltx_names import STATISTICS_RULES
from .ltx_released import ENCODER_23, parse_blocks

NAME = "LTX-2.5 (diffusion decoder)"
RELEASED_STAGES = (
    Stage(2048, 4, (3, 7, 7), (1, 2, 2)),
    Stage(1024, 6, (3, 7, 7), (2, 1, 1)),
    Stage(512, 4, (3, 5, 5), (2, 2, 2)),
    Stage(512, 2, (3, 5, 5), (2, 2, 2)),
    Stage(256, 8, (11, 11, 11)),
)
_FACTORS: dict[float, Size] = {1: (1, 1, 1), 2: (2, 1, 1), 4: (1, 2, 2), 8: (2, 2, 2)}
_VARIANT_TENSORS = re.compile(r"decoder\.(?:.*\.)?(gate_(?:msa|mlp|ctx)|coarse_\w+)")
# The only values that the released file has, and that this pack runs.
_PLAIN = {"model_output_type": "x0", "default_num_inference_steps": 1, "resampler_kind": "linear"}
_MOST = 64  # cells in a neighbourhood or a patch, along one axis
_DIFFUSION_RULES = (
    (r"\.attn\.to_out\.0\.", ".attn.proj."),
    (r"\.attn\.norm_([qk])\.", r".attn.\1_norm."),
    (r"\.t_embedder\.timestep_embedder\.linear_1\.", ".t_embedder.mlp.0."),
    (r"\.t_embedder\.timestep_embedder\.linear_2\.", ".t_embedder.mlp.2."),
    *STATISTICS_RULES,
)


def matches(shapes: Shapes) -> bool:
    return any(re.match(r"decoder\.(conv_in_x_t|det_stages|diff_blocks)\.", name) for name in shapes)


def recognise(shapes: Shapes, config: Config) -> DiffusionLayout:
    if variant := next(filter(None, map(_VARIANT_TENSORS.match, shapes)), None):
        raise _variant(f"{variant[1]} tensors")
    layout = _from_shapes(shapes)
    if config:
        with understood():
            layout = _with_config(layout, config)
    _check(layout)
    return _with_ratios(layout)


def _variant(what: str) -> FileError:
    return FileError(
        f"is a variant of the LTX-2.5 diffusion decoder with {what}, which the released file does not have and this "
        "pack does not run.",
        "Use ltx-2.5-video-vae-bf16.safetensors, or the stock VAE nodes.",
    )


def _from_shapes(shapes: Shapes) -> DiffusionLayout:
    count = max(1, count_numbered(shapes, "decoder.upsamples"))
    groups = [*(f"decoder.det_stages.{number}" for number in range(count)), "decoder.diff_blocks"]
    depths = [count_numbered(shapes, group) for group in groups]
    widths = [
        agreed_width(shapes, *(f"{group}.0.{part}" for part in ("norm1.weight", "norm2.weight", "attn.proj.bias")))
        for group in groups
    ]
    released = RELEASED_STAGES if count == len(RELEASED_STAGES) - 1 else [RELEASED_STAGES[-1]] * (count + 1)
    stages = []
    for number, (width, depth, like) in enumerate(zip(widths, depths, released, strict=True)):
        places = elements(shapes, f"decoder.upsamples.{number}.proj.bias") / widths[number + 1] if number < count else 1
        stages.append(Stage(width, depth, like.neighbourhood, _FACTORS.get(places, like.factors)))
    has_encoder, first = any(name.startswith("encoder.") for name in shapes), "decoder.diff_blocks.0.attn"
    return DiffusionLayout(
        name=NAME,
        latent_channels=agreed_width(shapes, MEAN, DEVIATION),
        has_encoder=has_encoder,
        encoder_stem=elements(shapes, "encoder.conv_in.conv.bias") if has_encoder else 0,
        encoder_blocks=blocks_of(shapes, "encoder") if has_encoder else (),
        encoder_head=elements(shapes, "encoder.conv_out.conv.bias") if has_encoder else 0,
        stages=tuple(stages),
        head_width=agreed_width(shapes, f"{first}.q_norm.weight", f"{first}.k_norm.weight"),
        embedding_width=agreed_width(shapes, "decoder.t_embedder.mlp.0.bias", "decoder.t_embedder.mlp.2.bias"),
        patch=max(1, math.isqrt(elements(shapes, "decoder.conv_out.bias") // 3)),
        assumptions=("No config: assumed the released neighbourhoods, and one denoising step.",),
    )


def _with_config(layout: DiffusionLayout, config: Mapping[str, Any]) -> DiffusionLayout:
    """The original nests the decoder's keys, and diffusers puts `decoder_` in front of them."""
    flat = {key.removeprefix("decoder_"): value for key, value in config.items()}
    given = {**flat, **config.get("decoder", {})}
    given["default_num_inference_steps"] = given.get("default_num_inference_steps", given.get("num_inference_steps", 1))
    for key, value in _PLAIN.items():
        if given.get(key, value) != value:
            raise _variant(f"{key} = {brief(given[key])}")
    if "stage_kernels" not in given and "stage5_kernel" not in given and "stage_channels" not in given:
        return layout

    stages, count = layout.stages, len(layout.stages) - 1
    found = {
        "stage_channels": [stage.width for stage in stages],
        "stage_depths": [stage.depth for stage in stages],
        "head_dim": layout.head_width,
        "patch_size": layout.patch,
        "out_channels": layout.output_channels,
    }
    for key, value in found.items():
        stated = given.get(key, value)
        agree(key, list(stated) if isinstance(value, list) else stated, value)
    sizes = [*given.get("stage_kernels", [s.neighbourhood for s in stages])[:count]]
    sizes.append(given.get("stage5_kernel", stages[-1].neighbourhood))
    strides = [stride for stride, _ in given["upsamples"]] if "upsamples" in given else given.get("upsample_strides")
    strides = [*(strides or [stage.factors for stage in stages[:-1]]), (1, 1, 1)]
    stages = tuple(
        replace(stage, neighbourhood=_size(size), factors=_size(stride))
        for stage, size, stride in zip(stages, sizes, strides, strict=True)
    )
    multiplier = float(given.get("timestep_scale_multiplier", layout.timestep_multiplier))
    if not math.isfinite(multiplier):
        raise ValueError(f"timestep_scale_multiplier is {multiplier}")
    layout = replace(layout, stages=stages, timestep_multiplier=multiplier, assumptions=())
    return with_encoder_config(layout, config["encoder"]) if layout.has_encoder and "encoder" in config else layout


def _size(values: Any) -> Size:
    t, h, w = values
    if not all(type(length) is int and 1 <= length <= _MOST for length in values):
        raise ValueError(f"{brief(values)} is not three whole numbers from 1 to {_MOST}")
    return t, h, w


def _check(layout: DiffusionLayout) -> None:
    if layout.assumptions and len(layout.stages) != len(RELEASED_STAGES):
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
        raise _variant("an upsampler that more than doubles time, or stretches the picture")


def _with_ratios(layout: DiffusionLayout) -> DiffusionLayout:
    time, space, _ = (math.prod(stage.factors[axis] for stage in layout.stages) for axis in range(3))
    if layout.has_encoder:
        factors = [math.prod(block.factors[axis] for block in layout.encoder_blocks) for axis in (0, 1)]
        if (factors[0], 4 * factors[1]) != (time, space * layout.patch):
            raise _variant("an encoder and a decoder of different ratios")
    return replace(layout, time_ratio=time, space_ratio=space * layout.patch)


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    if not any(name.startswith("decoder.diff_blocks.") for name in names):
        return None
    return {name: renamed(name, _DIFFUSION_RULES) for name in names}


FAMILY = Family(
    description="LTX-2.5's diffusion decoder",
    matches=matches,
    recognise=recognise,
    released={
        "ltx2.5-diffusion": DiffusionLayout(
            name=NAME,
            encoder_stem=128,
            encoder_blocks=parse_blocks(ENCODER_23),
            encoder_head=129,
            stages=RELEASED_STAGES,
        ),
    },
    from_diffusers_names=from_diffusers_names,
)
