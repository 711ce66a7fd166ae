"""Small VAEs with seeded random weights, and inputs for them."""

import functools
import itertools
import json
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from support import CONFIGS
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.device.seconds import Seconds
from tiled_video_vae.tiling.kernels.conv.filters import ConvKernel
from tiled_video_vae.tiling.planning import policy
from tiled_video_vae.vae.families.hunyuan.graphs import HunyuanLayout
from tiled_video_vae.vae.families.ltx.graphs import LTXLayout
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.noise import block_noise, latent_noise
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.pixels import Pixels
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

FAMILIES = list(RELEASED)
# Between them, they have every operation.
CORE_FAMILIES = ["wan2.1", "wan2.2", "ltx0.9.1", "ltx2.3", "taew2_2", "ltx2.5-diffusion"]
CORE_FAMILIES += ["hunyuan1.5", "lighttaehy1_5", "qwen-image-2.1"]
ORDERS = list(itertools.permutations(range(3)))
METADATA = {
    "ltx0.9.0": "ltxv-0.9.0",
    "ltx0.9.1": "ltxv-0.9.1",
    "ltx0.9.5": "ltxv-0.9.5",
    "ltx2": "ltx-2.0",
    "ltx2.3": "ltx-2.3",
}


def released_config(family):
    return json.loads((CONFIGS / f"{METADATA[family]}.metadata.json").read_text())["vae"]


@functools.cache
def small_vae(family, dtype=torch.float64, device="cpu", divisor=32, shallow=True):
    """`shallow` keeps one res block of each stack, which has every operation at a third of the time."""
    layout = RELEASED[family].narrowed(min(divisor, 16) if "ltx" in family or "tae" in family else divisor)
    if shallow and isinstance(layout, LTXLayout):
        halves = {half: getattr(layout, half) for half in ("encoder_blocks", "decoder_blocks")}
        layout = replace(
            layout, **{half: tuple(replace(b, depth=1) for b in blocks) for half, blocks in halves.items()}
        )
    if shallow and isinstance(layout, HunyuanLayout):
        layout = replace(layout, depth=0)
    if shallow and not layout.has_time_axis:
        layout = replace(layout, depth=1)
    if shallow and layout.takes_noise:
        layout = replace(layout, stages=tuple(replace(s, depth=1 + (s.factors == (1, 1, 1))) for s in layout.stages))
    return random_vae(layout, device, dtype)


def latent(vae, frames, height, width, batch=1, seed=0, dtype=None):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, vae.latent_channels, frames, height, width, generator=generator).to(dtype or vae.dtype)


def clip(vae, frames, height, width, batch=1, seed=0, dtype=None):
    """Sized in latent cells."""
    size = vae.layout.pixel_frames(frames), height * vae.space_ratio, width * vae.space_ratio
    values = torch.rand(batch, vae.layout.input_channels, *size, generator=torch.Generator().manual_seed(seed))
    return (values * 2 - 1).to(dtype or vae.dtype)


def usual_tilings(vae, frames):
    """No settings, tiles in space, and tiles in time if there is more than one latent frame to cut."""
    in_time = [Tiling(tile_frames=1)] if frames > 1 else []
    return [None, Tiling(tile_frames=2, tile_size=2 * vae.space_ratio), *in_time]


def job_for(vae, kind, size, tiling=None, dtype=None):
    """`kind` is "decode", "stream" or "encode", and `size` is in latent cells."""
    if kind == "encode":
        return vae.job(Pixels(vae.layout, clip(vae, *size, dtype=dtype).movedim(1, 4)), tiling=tiling)
    source = Latents(vae.layout, latent(vae, *size, dtype=dtype), vae.conditioning())
    return vae.job(source, Sink(stream=kind == "stream"), tiling)


@contextmanager
def preparing_for_free():
    """Let even a small job prepare its weights, which it would otherwise never repay."""
    with (
        mock.patch.object(ConvKernel, "preparing_seconds", return_value=Seconds()),
        mock.patch.object(policy, "within", policy.within.__wrapped__),
    ):
        yield


def result_of(job):
    return torch.cat(list(job.stream()), dim=1) if job.sink.stream else job.run()


def distance(a, b):
    assert a.shape == b.shape
    return float((a - b).abs().max())


def with_latent_noise(z, scale, seed):
    batch, channels, frames, height, width = z.shape
    noise = [[latent_noise(seed, b, t, height, width, channels) for t in range(frames)] for b in range(batch)]
    return (1 - scale) * z + scale * torch.stack(list(map(torch.stack, noise))).movedim(4, 1).to(z.dtype)


def our_block_noise(original_names, seed):
    """Answers a reference's calls to torch.randn, which come in execution order, with our planes."""
    scales = [name for name in original_names if "per_channel_scale" in name]
    names = iter(sorted(scales, key=lambda name: ([int(part) for part in name.split(".") if part.isdigit()], name)))
    return mock.patch("torch.randn", lambda shape, dtype, **_: block_noise(seed, next(names), *shape).to(dtype))


def image_to_video(x):
    """A clip [B, C, F, H, W] as Wan's image-to-video nodes make it: its first frame, and then grey."""
    return torch.cat([x[:, :, :1], torch.zeros_like(x[:, :, 1:])], dim=2)


def noise_for(vae, z, seed=1):
    size = vae.layout.pixel_frames(z.shape[2]), *(side * vae.space_ratio for side in z.shape[3:])
    return torch.randn(len(z), 3, *size, generator=torch.Generator().manual_seed(seed)).to(z.dtype)
