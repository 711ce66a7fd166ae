"""Small VAEs with seeded random weights, and inputs for them."""

import functools
import itertools
from dataclasses import replace

import torch

from tiled_video_vae.vae.families.ltx import LTXLayout
from tiled_video_vae.vae.synthetic import RELEASED, narrowed, random_vae

FAMILIES = list(RELEASED)
ORDERS = list(itertools.permutations(range(3)))


@functools.cache
def small_vae(family, dtype=torch.float64, device="cpu", divisor=32, shallow=True):
    """`shallow` keeps one res block of each LTX stack, which has every operation at a third of the time."""
    layout = narrowed(RELEASED[family], min(divisor, 16) if family.startswith(("ltx", "tae")) else divisor)
    if shallow and isinstance(layout, LTXLayout):
        halves = {half: getattr(layout, half) for half in ("encoder_blocks", "decoder_blocks")}
        layout = replace(
            layout, **{half: tuple(replace(b, depth=1) for b in blocks) for half, blocks in halves.items()}
        )
    return random_vae(layout, device, dtype)


def latent(vae, frames, height, width, batch=1, seed=0, dtype=None):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, vae.latent_channels, frames, height, width, generator=generator).to(dtype or vae.dtype)


def clip(vae, frames, height, width, batch=1, seed=0, dtype=None):
    """Sized in latent cells."""
    size = vae.layout.pixel_frames(frames), height * vae.space_ratio, width * vae.space_ratio
    values = torch.rand(batch, vae.layout.input_channels, *size, generator=torch.Generator().manual_seed(seed))
    return (values * 2 - 1).to(dtype or vae.dtype)


def distance(a, b):
    assert a.shape == b.shape
    return float((a - b).abs().max())
