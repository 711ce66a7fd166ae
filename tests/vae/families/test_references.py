"""Every full VAE against diffusers. The tiny ones, which diffusers lacks, meet ComfyUI's in the host tests."""

import copy
import functools
import json
from unittest import mock

import pytest
import torch
from torch.nn import functional

from support import CONFIGS
from support.models import clip, distance, latent, usual_tilings
from support.plans import pretend, with_half_convolutions
from support.references import REFERENCES, diffusers_model, from_tensors, reference
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.device.machine import Rate
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE

pytestmark = pytest.mark.xdist_group("references")  # so that each reference is computed once
EXACT = 5e-4


def decoded(vae, *args, **kwargs):
    pixels = vae.decode(*args, **kwargs)
    return pixels.clamp(-1, 1) if vae.name.startswith("Wan") else pixels


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize("family", REFERENCES)
def test_decode_and_encode(device, family, frames):
    theirs = reference(family)
    vae = theirs.ours(device=device)
    z, x = latent(vae, frames, 2, 3), clip(vae, frames, 3, 2)
    pixels, encoded = theirs.decode(z, 0.08, 0.1, seed=7), theirs.encode(x)
    assert min(pixels.std(), encoded.std()) > 0.1
    for tiling in usual_tilings(vae, frames):
        assert distance(decoded(vae, z, tiling, timestep=0.08, noise_scale=0.1, seed=7), pixels) < EXACT
        assert distance(vae.encode(x, tiling), encoded) < EXACT


@pytest.mark.parametrize(("family", "divisor", "size"), [("wan2.1", 3, (3, 5, 6)), ("ltx2.3", 4, (2, 2, 3))])
def test_wide_enough_for_winograd(family, divisor, size):
    theirs = reference(family, divisor)
    vae = theirs.ours()
    z, x = latent(vae, *size), clip(vae, *size)
    assert "Winograd" in str(vae.plan_decode(z.shape))
    pixels, encoded = theirs.decode(z), theirs.encode(x)
    for tiling in (ONE_TILE, Tiling(tile_frames=2, tile_size=2 * vae.space_ratio)):
        assert distance(decoded(vae, z, tiling), pixels) < EXACT
        assert distance(vae.encode(x, tiling), encoded) < EXACT


def as_a_library_convolves(convolve, x, weight, bias, *options):
    """It sums in float32 and rounds once, like cuDNN. torch's own loop for half precision is ten times slower."""
    return convolve(x.float(), weight.float(), None if bias is None else bias.float(), *options).to(x.dtype)


@functools.cache
def pooled_clips(family, dtype):
    """Six latents and six clips, and what diffusers makes of them in this dtype."""
    theirs = copy.deepcopy(reference(family))
    theirs.model.to(dtype)
    vae = reference(family).ours()
    z, x = latent(vae, 2, 2, 2, 6, dtype=torch.float32), clip(vae, 3, 2, 3, 6, dtype=torch.float32)
    with mock.patch.object(functional, "conv3d", functools.partial(as_a_library_convolves, functional.conv3d)):
        return (z, x), (theirs.decode(z.to(dtype)), theirs.encode(x.to(dtype)))


def assert_no_worse_in(dtype, family, device, tiling):
    """Returns the plans that ran. One clip's ratio scatters from 0.75 to 1.4 with any kernel, so six are pooled."""
    vae, plans = reference(family).ours(dtype, device), []
    (z, x), truths = pooled_clips(family, torch.float32)
    results = decoded(vae, z, tiling, on_plan=plans.append), vae.encode(x, tiling, on_plan=plans.append)
    for ours, theirs, truth in zip(results, pooled_clips(family, dtype)[1], truths, strict=True):
        assert (ours - truth).norm() <= 1.25 * (theirs - truth).norm()
    return plans


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["wan2.1", "wan2.2", "ltx0.9.1", "ltx2.3", "hunyuan1.5"])
def test_half_precision_is_no_worse(device, family, dtype):
    assert_no_worse_in(dtype, family, device, Tiling(tile_frames=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["wan2.1", "wan2.2", "ltx0.9.1", "ltx2.3", "hunyuan1.5"])
def test_winograd_along_time_is_no_worse_in_every_layer_that_allows_it(monkeypatch, device, family, dtype):
    with_half_convolutions(monkeypatch)
    pretend(monkeypatch, rates={"time Winograd": Rate(1e30), "library": Rate(1e10)}, memory_bytes_per_second=1e30)
    pretend(monkeypatch, seconds_per_shape=0, seconds_per_launch=0, ram_bytes_per_second=1e30)
    for plan in assert_no_worse_in(dtype, family, device, ONE_TILE):
        tolerant = [kernel for kernel in plan.kernels.values() if getattr(kernel.op, "tolerant", False)]
        assert {kernel.name for kernel in tolerant} == {"time Winograd"}


@pytest.mark.parametrize("tile_frames", [16, 4, 1])
def test_wan_does_not_blink_at_joins(tile_frames):
    theirs = reference("wan2.1")
    z = latent(theirs.ours(), 21, 3, 3)
    assert distance(decoded(theirs.ours(), z, Tiling(tile_frames=tile_frames)), theirs.decode(z)) < EXACT


def test_ltx_does_not_stutter_with_tiles_of_one_frame():
    theirs = reference("ltx2")
    z = latent(theirs.ours(), 17, 2, 2)
    assert distance(theirs.ours().decode(z, Tiling(tile_frames=1)), theirs.decode(z)) < EXACT


def test_a_causal_ltx_decoder():
    theirs = copy.deepcopy(reference("ltx2"))
    theirs.model.decoder.is_causal = theirs.config["decoder_causal"] = True
    z = latent(theirs.ours(), 3, 2, 2)
    assert distance(theirs.ours().decode(z, Tiling(tile_frames=1)), theirs.decode(z)) < EXACT


@pytest.mark.parametrize("family", [family for family in REFERENCES if family in RELEASED])
def test_the_released_layouts_are_recognised_from_shapes_alone(family):
    with torch.device("meta"):
        tensors = diffusers_model(family).state_dict()
    layout = from_tensors(tensors, device="meta").layout
    assert {**vars(layout), "assumptions": ()} == vars(RELEASED[family])


@pytest.mark.parametrize(("family", "config"), [("wan2.1", "wan-2.1"), ("wan2.2", "wan-2.2")])
def test_wan_statistics_are_the_published_ones(family, config):
    published = json.loads((CONFIGS / f"{config}.diffusers.json").read_text("utf-8"))
    assert list(RELEASED[family].latent_format.means) == published["latents_mean"]
    assert list(RELEASED[family].latent_format.deviations) == published["latents_std"]
