"""The layouts of the published convolutional LTX VAEs."""

from ..layout import Layout
from .graphs import LTX_23, LTX_23_PRUNED, Block, LTXLayout

_FACTORS = {"all": (2, 2, 2), "space": (1, 2, 2), "time": (2, 1, 1)}

# These lists of blocks are in execution order, and `parse_blocks` explains their notation.
_ENCODER_090 = (
    "res 128 4, stride 128 all, widen 256, res 256 3, stride 256 all, widen 512, res 512 3, stride 512 all, "
    "res 512 3, res 512 4"
)
_ENCODER_095 = (
    "res 128 4, down 256 space, res 256 6, down 512 time, res 512 6, down 1024 all, res 1024 2, down 2048 all, "
    "res 2048 2"
)
ENCODER_23 = (
    "res 128 4, down 256 space, res 256 6, down 512 time, res 512 4, down 1024 all, res 1024 2, down 1024 all, "
    "res 1024 2"
)
_DECODER_090 = (
    "res 512 4, res 512 3, up 512 all, res 512 3, widen 256, up 256 all, res 256 3, widen 128, up 128 all, res 128 4"
)
_DECODER_091 = "res 1024 8, up 512 all, res 512 7*, up 256 all, res 256 6*, up 128 all, res 128 5*"
_DECODER_095 = "res 1024 5, up 512 all, res 512 5, up 256 all, res 256 5, up 128 all, res 128 5"
_DECODER_23 = (
    "res 1024 2, up 512 all, res 512 2, up 512 all, res 512 4, up 256 time, res 256 6, up 128 space, res 128 4"
)
_DECODER_PRUNED = (
    "res 1024 2, up 512 all, res 512 2, widen 384, up 384 all, res 384 4, widen 256, up 128 time, res 128 6, "
    "up 64 space, res 64 4"
)


def parse_blocks(text: str, skip: bool = False) -> tuple[Block, ...]:
    """Parse a list of blocks such as "res 128 4, up 64 all". With `skip`, its upsamplers get skip connections.

    An item gives the kind, the output width, and then the depth (with * for noise) or the axes that are resampled.
    """
    blocks = []
    for item in text.split(", "):
        kind, width, *rest = item.split()
        detail = rest[0] if rest else "1"
        depth = 1 if detail in _FACTORS else int(detail.rstrip("*"))
        factors = _FACTORS.get(detail, (1, 1, 1))
        blocks.append(Block(kind, int(width), depth, factors, skip=skip and kind == "up", noise=detail.endswith("*")))
    return tuple(blocks)


def _layout(
    name: str, encoder: str, decoder: str, *, skip: bool, timestep: bool = False, padding: str = "reflect"
) -> Layout:
    """Build a released layout from the lists of its encoder's and its decoder's blocks."""
    blocks = parse_blocks(decoder, skip)
    return LTXLayout(
        name=name,
        encoder_stem=128,
        encoder_blocks=parse_blocks(encoder),
        encoder_head=129,
        decoder_stem=blocks[0].width,
        decoder_blocks=blocks,
        decoder_padding=padding,
        timestep_conditioned=timestep,
    )


RELEASED: dict[str, Layout] = {
    "ltx0.9.0": _layout("LTX-Video 0.9.0", _ENCODER_090, _DECODER_090, skip=False),
    "ltx0.9.1": _layout("LTX-Video 0.9.1", _ENCODER_090, _DECODER_091, skip=True, timestep=True),
    "ltx0.9.5": _layout("LTX-Video 0.9.5 to 0.9.8", _ENCODER_095, _DECODER_095, skip=True, timestep=True),
    "ltx2": _layout("LTX-2", _ENCODER_095, _DECODER_095, skip=True),
    "ltx2.3": _layout(LTX_23, ENCODER_23, _DECODER_23, skip=False, padding="zeros"),
    "ltx2.3-pruned": _layout(LTX_23_PRUNED, ENCODER_23, _DECODER_PRUNED, skip=False, padding="zeros"),
}
