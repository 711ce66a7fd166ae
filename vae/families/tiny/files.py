"""Recognising the files of the tiny VAEs, and their released layouts."""

from dataclasses import replace

from ....errors import FileError
from ..family import Family
from ..hunyuan.latents import HUNYUAN_10, HUNYUAN_15
from ..latent_format import LatentFormat
from ..layout import Config, Layout, Shapes, agreed_width, elements
from ..ltx.graphs import LTX_LATENTS
from ..wan.latents import WAN_21, WAN_22
from .graphs import TinyLayout, name_for


def _released(made_for: LatentFormat, time_ratio: int, space_ratio: int) -> TinyLayout:
    return TinyLayout(
        name=name_for(made_for),
        made_for=made_for,
        latent_channels=made_for.channels,
        time_ratio=time_ratio,
        space_ratio=space_ratio,
    )


# Shapes tell only these apart. `TinyLayout.named` finds the others, which have the shapes of one of these.
_BY_CHANNELS = {
    16: _released(WAN_21, 4, 8),
    32: _released(HUNYUAN_15, 4, 16),
    48: _released(WAN_22, 4, 16),
    128: _released(LTX_LATENTS, 8, 32),
}
_RELEASED: dict[str, Layout] = {
    "taew2_1": _BY_CHANNELS[16],
    "taew2_2": _BY_CHANNELS[48],
    "taeltx": _BY_CHANNELS[128],
    "taehv": _BY_CHANNELS[16].for_model(HUNYUAN_10),
    "taehv1_5": _BY_CHANNELS[32],
    "lighttaehy1_5": replace(_BY_CHANNELS[32].as_lighttaehy(), normalised=False),
}


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of a tiny VAE."""
    return "decoder.22.bias" in shapes or "decoder.19.conv.weight" in shapes


def recognise(shapes: Shapes, config: Config) -> TinyLayout:
    """Read a tiny VAE's layout from tensor shapes. Its latent channels tell which models it may be made for."""

    def block_width(name: str) -> int:
        return agreed_width(shapes, *(f"{name}.conv.{number}.bias" for number in (0, 2, 4)))

    remedy = "Use taew2_1, taew2_2, taeltx_2, taeltx2_3, taehv, taehv1_5 or a lighttae file."
    if "decoder.0.weight" in shapes or shapes.get("decoder.1.weight", (0,))[0] >= 1024:
        raise FileError("is a 'super' or 'wide' tiny VAE, whose blocks this pack does not have.", remedy)
    widths = [block_width(f"decoder.{number}") for number in (3, 9, 15)]
    channels = elements(shapes, "decoder.1.weight") // (3 * 3 * widths[0])
    if channels not in _BY_CHANNELS:
        raise FileError(f"is a tiny VAE with {channels} latent channels, not for Wan, LTX or HunyuanVideo.", remedy)
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    return replace(
        _BY_CHANNELS[channels],
        has_encoder=has_encoder,
        encoder_width=block_width("encoder.4") if has_encoder else 0,
        decoder_widths=(*widths, elements(shapes, "decoder.20.weight") // (3 * 3 * widths[-1])),
    )


FAMILY = Family(
    description="their tiny VAEs (taew, taeltx, taehv, lighttae)",
    matches=matches,
    recognise=recognise,
    released=_RELEASED,
    latent_formats=(HUNYUAN_10,),
)
