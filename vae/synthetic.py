"""The released architectures with seeded random weights, for checks and benchmarks that have no weight file."""

import math
import re

import torch
from torch import Tensor

from .families.layout import Layout
from .families.ltx import DEVIATION, MULTIPLIER, Block, LTXLayout
from .families.ltx_diffusion import DiffusionLayout
from .families.ltx_diffusion_shapes import NAME, RELEASED_STAGES
from .families.tiny import TinyLayout
from .families.wan import WanLayout
from .video_vae import VideoVAE
from .weights import Weights, own_copy

_FACTORS = {"all": (2, 2, 2), "space": (1, 2, 2), "time": (2, 1, 1)}


def _blocks(text: str, skip: bool = False) -> tuple[Block, ...]:
    """From "res 128 4, up 64 all": kind, output width, then the depth (with * for noise) or the axes resampled."""
    blocks = []
    for item in text.split(", "):
        kind, width, detail = [*item.split(), "1"][:3]
        depth = 1 if detail in _FACTORS else int(detail.rstrip("*"))
        factors = _FACTORS.get(detail, (1, 1, 1))
        blocks.append(Block(kind, int(width), depth, factors, skip and kind == "up", detail.endswith("*")))
    return tuple(blocks)


def _ltx(
    name: str, encoder: str, decoder: str, *, skip: bool, timestep: bool = False, padding: str = "reflect"
) -> Layout:
    blocks = _blocks(decoder, skip)
    return LTXLayout(
        name=name,
        encoder_stem=128,
        encoder_blocks=_blocks(encoder),
        encoder_head=129,
        decoder_stem=blocks[0].width,
        decoder_blocks=blocks,
        decoder_padding=padding,
        timestep_conditioned=timestep,
    )


_ENCODER_090 = (
    "res 128 4, stride 128 all, widen 256, res 256 3, stride 256 all, widen 512, res 512 3, stride 512 all, "
    "res 512 3, res 512 4"
)
_ENCODER_095 = (
    "res 128 4, down 256 space, res 256 6, down 512 time, res 512 6, down 1024 all, res 1024 2, down 2048 all, "
    "res 2048 2"
)
_ENCODER_23 = (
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

RELEASED: dict[str, Layout] = {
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
    "ltx0.9.0": _ltx("LTX-Video 0.9.0", _ENCODER_090, _DECODER_090, skip=False),
    "ltx0.9.1": _ltx("LTX-Video 0.9.1", _ENCODER_090, _DECODER_091, skip=True, timestep=True),
    "ltx0.9.5": _ltx("LTX-Video 0.9.5 to 0.9.8", _ENCODER_095, _DECODER_095, skip=True, timestep=True),
    "ltx2": _ltx("LTX-2", _ENCODER_095, _DECODER_095, skip=True),
    "ltx2.3": _ltx("LTX-2.3 or 2.5", _ENCODER_23, _DECODER_23, skip=False, padding="zeros"),
    "ltx2.3-pruned": _ltx("LTX-2.3 (pruned decoder)", _ENCODER_23, _DECODER_PRUNED, skip=False, padding="zeros"),
    "ltx2.5-diffusion": DiffusionLayout(
        name=NAME, encoder_stem=128, encoder_blocks=_blocks(_ENCODER_23), encoder_head=129, stages=RELEASED_STAGES
    ),
    "taew2_1": TinyLayout(name="Tiny VAE for Wan 2.1", latent_channels=16, time_ratio=4, space_ratio=8),
    "taew2_2": TinyLayout(name="Tiny VAE for Wan 2.2", latent_channels=48, time_ratio=4, space_ratio=16),
    "taeltx": TinyLayout(name="Tiny VAE for LTX", latent_channels=128, time_ratio=8, space_ratio=32),
}


def narrowed(layout: Layout, divisor: int) -> Layout:
    """The same layers with fewer channels inside."""
    return layout.narrowed(divisor)


def random_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Scaled so that activations keep their size through the network. No bias is zero: that would hide padding."""
    if name.endswith(MULTIPLIER):
        return torch.tensor(1000.0)
    values = torch.rand(shape, generator=generator).sub_(0.5).mul_(12**0.5)
    if name.endswith(("gamma", DEVIATION, "latents_std")) or re.search(r"norm(\d|_\w+)?\.weight$", name):
        return values.mul_(0.1).add_(1)
    return values.mul_(math.prod(shape[1:]) ** -0.5 if name.endswith("weight") else 0.1)


def random_vae(layout: Layout, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> VideoVAE:
    device, generator = torch.empty(0, device=device).device, torch.Generator().manual_seed(seed)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, device="meta") if device.type == "meta" else random_tensor(name, shape, generator)
        return own_copy(values, device, dtype)

    weights = Weights({name: tensor(name, shape) for name, shape in layout.tensor_shapes().items()})
    return VideoVAE(layout, weights, device, dtype)
