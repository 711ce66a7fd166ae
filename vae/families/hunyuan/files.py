"""Recognising HunyuanVideo 1.5's files, and translating diffusers' names for their tensors."""

from ....errors import FileError
from ..family import Family, renamed
from ..layout import Config, Shapes, agreed_width, count_numbered, elements
from .graphs import STAGES, HunyuanLayout
from .latents import HUNYUAN_15

_NAME = "HunyuanVideo 1.5"
_FILTER_TAPS = 3 * 3 * 3
_DIFFUSERS_RULES = (
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0\.(to_)?", "mid.attn_1."),
    (r"(up|down)_blocks\.(\d+)\.resnets", r"\1.\2.block"),
    (r"(up|down)_blocks\.(\d+)\.(up|down)samplers\.0", r"\1.\2.\1sample"),
)


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of HunyuanVideo 1.5. Its relatives with group norms have no `gamma`."""
    return any(name.startswith("decoder.mid.block_") and name.endswith(".gamma") for name in shapes)


def recognise(shapes: Shapes, config: Config) -> HunyuanLayout:
    """Read the layout from tensor shapes, which tell everything."""

    def stage_width(stage: int) -> int:
        parts = "norm1.gamma", "conv1.conv.bias", "conv2.conv.bias"
        return agreed_width(shapes, *(f"decoder.up.{stage}.block.0.{part}" for part in parts))

    widths = tuple(stage_width(stage) for stage in reversed(range(STAGES)))
    channels = elements(shapes, "decoder.conv_out.conv.bias")
    layout = HunyuanLayout(
        name=_NAME,
        widths=widths,
        depth=count_numbered(shapes, "decoder.up.0.block") - 1,
        latent_channels=max(1, elements(shapes, "decoder.conv_in.conv.weight") // (widths[-1] * _FILTER_TAPS)),
        input_channels=channels,
        output_channels=channels,
        has_encoder=any(name.startswith("encoder.") for name in shapes),
    )
    if not layout.has_whole_skips:
        raise FileError(
            f"looks like {_NAME}, but no skip connection fits its widths {widths} and {layout.latent_channels} latent "
            "channels.",
            "Use the original release.",
        )
    return layout


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    """Map diffusers' names for this family's tensors to the original ones, or return None if these are other names."""
    has_rms_norms = any(".mid_block.resnets." in name and name.endswith(".gamma") for name in names)
    if not (has_rms_norms and any(".conv1.conv." in name for name in names)):
        return None
    return {name: renamed(name, _DIFFUSERS_RULES) for name in names}


FAMILY = Family(
    description=_NAME,
    matches=matches,
    recognise=recognise,
    released={"hunyuan1.5": HunyuanLayout(name=_NAME)},
    latent_formats=(HUNYUAN_15,),
    from_diffusers_names=from_diffusers_names,
    diffusers_classes=("AutoencoderKLHunyuanVideo15",),
)
