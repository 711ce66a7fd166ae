"""Checks against classes that came with ComfyUI 0.32: LTX-2.5's diffusion decoder, and Select VAE Device."""

import json
from dataclasses import replace
from unittest import mock

import comfy.model_management as management
import comfy.sd
import nodes
import torch

from support.models import distance, latent, noise_for, small_vae
from tiled_video_vae import Tiling
from tiled_video_vae.nodes.decode import TiledTemporalDecode
from tiled_video_vae.nodes.encode import TiledSpatialEncode

from .checks import CPU, ours
from .use_checks import tiling, watching, z_for


def stock_ltx_25():
    """Return a narrow VAE of ours, and ComfyUI's own with the same weights. Only the config tells the neighbourhood."""
    vae = small_vae("ltx2.5-diffusion", torch.float32, divisor=16, shallow=False)
    *first, last = vae.layout.stages
    vae = replace(vae, layout=replace(vae.layout, stages=(*first, replace(last, neighbourhood=(3, 5, 7)))))
    decoder = {
        "head_dim": vae.layout.head_width,
        "stage_channels": [stage.width for stage in vae.layout.stages],
        "stage5_kernel": [3, 5, 7],
    }
    config = {"encoder": {"base_channels": vae.layout.encoder_stem}, "decoder": decoder, "model_output_type": "x0"}
    return vae, comfy.sd.VAE(sd=vae.weights.plain_tensors(), metadata={"config": json.dumps({"vae": config})})


def as_images(pixels):
    return (pixels[0].movedim(0, 3) / 2 + 0.5).clamp(0, 1)


def the_stock_diffusion_decoder_is_adopted_and_matched():
    vae, theirs = stock_ltx_25()
    z = latent(vae, 2, 2, 3)
    noise = noise_for(vae, z, seed=0)  # as ComfyUI draws it
    expected = theirs.decode(z)[0]
    assert expected.std() > 0.05
    assert distance(as_images(vae.decode(z, Tiling(tile_frames=1, tile_size=32), noise=noise)), expected) < 5e-4
    images, text = TiledTemporalDecode.execute({"samples": z}, theirs, tile_frames=1).args
    assert "Exact" in text and distance(images, as_images(vae.decode(z))) < 1e-4


def ltx_25_encodes_sides_that_are_no_multiple_of_32():
    _, theirs = stock_ltx_25()
    pixels = torch.rand(9, 72, 128, 3, generator=torch.Generator().manual_seed(0))
    cropped = theirs.encode(pixels[:, 4:68])
    found, text = TiledSpatialEncode.execute(pixels, theirs, extra_pixels="crop").args
    assert "Exact" in text and distance(found["samples"], cropped) < 5e-4
    assert distance(tiling(theirs).encode(pixels), cropped) < 5e-4
    padded, text = TiledSpatialEncode.execute(pixels, theirs, extra_pixels="pad").args
    assert "Exact" in text and padded["samples"].shape[2:] == (2, 3, 4)


def select_vae_device_moves_only_its_own_branch():
    """The meta device stands in for a second GPU."""
    select, meta = nodes.NODE_CLASS_MAPPINGS["SelectVAEDevice"], torch.device("meta")
    for vae in tiling(nodes.VAELoader().load_vae("wan2.1.safetensors")[0]), ours("wan2.1.safetensors"):
        z = z_for(vae)
        with mock.patch.object(management, "resolve_gpu_device_option", return_value=meta):
            moved = select.execute(vae, "gpu:1").args[0]
        with watching() as (plans, _):
            moved.first_stage_model.decode(z.to(meta))
            assert torch.equal(select.execute(vae, "default").args[0].decode(z), vae.decode(z))
        assert [plan.device for plan in plans] == [meta, CPU, CPU]
