"""The smallest VAE of each of diffusers' classes, with seeded random weights, and a check that the engine ran."""

import contextlib
import copy
import functools

import diffusers
import pytest
import torch

import tiled_video_vae as tvv
from support.references import randomise

TILES = tvv.Tiling(tile_frames=1, tile_size=16)
STRICT_WARNINGS = pytest.mark.filterwarnings(
    "error::tiled_video_vae.TiledVAEWarning", "ignore:flex_attention called without"
)

_WAN = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
_LTX_HALF = {
    "block_out_channels": (8,) * 4,
    "layers_per_block": (1,) * 5,
    "spatio_temporal_scaling": (True, True, False, False),
}
_LTX = {"latent_channels": 8, "patch_size": 2, **_LTX_HALF, **{f"decoder_{key}": v for key, v in _LTX_HALF.items()}}
_LTX2 = {
    "latent_channels": 8,
    "patch_size": 2,
    "block_out_channels": (16, 32),
    "layers_per_block": (1, 1, 1),
    "down_block_types": ("LTX2VideoDownBlock3D",) * 2,
    "downsample_type": ("spatiotemporal",) * 2,
    "spatio_temporal_scaling": (True, True),
    "decoder_block_out_channels": (16, 32),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_inject_noise": (False,) * 3,
    "upsample_residual": (True, True),
    "upsample_factor": (2, 2),
    "decoder_causal": False,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
_DIFFUSION = {
    "latent_channels": 8,
    "patch_size": 2,
    "decoder_head_dim": 16,
    "decoder_stage_channels": (32, 16, 16),
    "decoder_stage_depths": (1, 1, 1),
    "decoder_stage_kernels": ((3, 3, 3), (3, 3, 3)),
    "decoder_upsample_strides": ((2, 2, 2), (2, 2, 2)),
    "decoder_upsample_channel_reductions": (2, 1),
    "decoder_stage5_kernel": (3, 3, 3),
    "decoder_t_emb_dim": 16,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
_HUNYUAN = {"latent_channels": 4, "block_out_channels": (8, 8, 8, 16, 16), "layers_per_block": 1}
# All of them shrink time by 4, and space by 8 or, in HunyuanVideo 1.5, by 16.
_RECIPES = {
    "wan": ("AutoencoderKLWan", _WAN),
    "qwen": ("AutoencoderKLQwenImage", _WAN),
    "ltx": ("AutoencoderKLLTXVideo", _LTX | {"timestep_conditioning": True}),
    "ltx2": ("AutoencoderKLLTX2Video", _LTX2),
    "hunyuan": ("AutoencoderKLHunyuanVideo15", _HUNYUAN),
    "diffusion": ("LTX2VideoDiffusionDecoderModel", _DIFFUSION),
}
KINDS = list(_RECIPES)


def small(kind, seed=0, **changes):
    """Return a new, frozen VAE."""
    return copy.deepcopy(_built(kind, seed, tuple(changes.items())))


@functools.cache
def _built(kind, seed, changes):
    name, config = _RECIPES[kind]
    return randomise(getattr(diffusers, name)(**config | dict(changes)), seed)


def clip(frames=5, height=24, width=24, batch=1):
    return torch.rand(batch, 3, frames, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1


def latent(vae, batch=1):
    channels = vae.config.get("z_dim") or vae.config.latent_channels
    return torch.randn(batch, channels, 2, 3, 3, generator=torch.Generator().manual_seed(0))


def decoded(vae, z=None):
    """Decode with whatever else the class needs."""
    z = latent(vae) if z is None else z
    more = {"temb": torch.full((len(z),), 0.1, dtype=z.dtype)} if vae.config.get("timestep_conditioning") else {}
    if not hasattr(vae, "encode"):
        more = {"generator": torch.Generator().manual_seed(1)}
    return vae.decode(z, **more).sample


@contextlib.contextmanager
def on_the_engine(*vaes):
    """Fail if any layer of these VAEs runs inside the block."""
    layers = {layer for vae in vaes for layer in vae.modules() if layer is not vae}

    def refuse(layer, _):
        assert layer not in layers, f"diffusers' own {type(layer).__name__} ran"

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        yield
