"""Recognising the files of the tiny VAEs, and their released layouts."""

from ...errors import FileError
from .family import Family
from .layout import Config, Layout, Shapes, agreed_width, elements
from .tiny import MODELS, TinyLayout

_RELEASED: dict[str, Layout] = {
    "taew2_1": TinyLayout(name="Tiny VAE for Wan 2.1", latent_channels=16, time_ratio=4, space_ratio=8),
    "taew2_2": TinyLayout(name="Tiny VAE for Wan 2.2", latent_channels=48, time_ratio=4, space_ratio=16),
    "taeltx": TinyLayout(name="Tiny VAE for LTX", latent_channels=128, time_ratio=8, space_ratio=32),
}


def matches(shapes: Shapes) -> bool:
    """Say whether these are the tensors of a tiny VAE."""
    return "decoder.22.bias" in shapes or "decoder.19.conv.weight" in shapes


def recognise(shapes: Shapes, config: Config) -> TinyLayout:
    """Read a tiny VAE's layout from tensor shapes. Its latent channels tell which model it is made for."""

    def block_width(name: str) -> int:
        return agreed_width(shapes, *(f"{name}.conv.{number}.bias" for number in (0, 2, 4)))

    remedy = "Use taew2_1, taew2_2, taeltx_2, taeltx2_3 or a lighttae file."
    if "decoder.0.weight" in shapes or shapes.get("decoder.1.weight", (0,))[0] >= 1024:
        raise FileError("is a 'super' or 'wide' tiny VAE, whose blocks this pack does not have.", remedy)
    widths = [block_width(f"decoder.{number}") for number in (3, 9, 15)]
    channels = elements(shapes, "decoder.1.weight") // (3 * 3 * widths[0])
    if channels not in MODELS:
        raise FileError(f"is a tiny VAE with {channels} latent channels, made for neither Wan nor LTX.", remedy)
    latent_format, time_ratio, patch = MODELS[channels]
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    return TinyLayout(
        name=f"Tiny VAE for {latent_format.family}",
        latent_channels=channels,
        time_ratio=time_ratio,
        space_ratio=8 * patch,
        has_encoder=has_encoder,
        encoder_width=block_width("encoder.4") if has_encoder else 0,
        decoder_widths=(*widths, elements(shapes, "decoder.20.weight") // (3 * 3 * widths[-1])),
    )


FAMILY = Family(
    description="their tiny VAEs (taew, taeltx, lighttae)",
    matches=matches,
    recognise=recognise,
    released=_RELEASED,
)
