"""Checks of the tiny VAEs that the stock loader takes for HunyuanVideo's."""

import re

import comfy.latent_formats
import torch

from support.models import clip, distance, latent
from tiled_video_vae import Tiling, load
from tiled_video_vae.nodes.compare import CompareVideoVAEDecode
from tiled_video_vae.nodes.host.vaes import adoption

from . import stock
from .checks import CPU, path_of
from .use_checks import assert_same, switched_on, tiling, watching, z_for


def a_tiny_vae_behind_the_switch_gives_stocks_result(name, family):
    theirs = stock(name)
    z, x = z_for(theirs), torch.rand(7, 32, 32, 3, generator=torch.Generator().manual_seed(0))
    frames_first = z[0].movedim(0, 1)

    def results(vae):
        network = vae.first_stage_model
        return vae.decode(z), vae.encode(x), network.decode(frames_first), network.encode(x.movedim(3, 0)[None])

    expected = results(theirs)
    assert min(result.std() for result in expected) > 0.02
    with switched_on(), watching() as (plans, _):
        assert_same(results(theirs), expected, "behind the switch")
    assert len(plans) == 4
    assert_same(tiling(theirs).decode(z), expected[0], "behind Video VAE Tiling")
    assert tiling(theirs).layout.family == family
    assert "as ComfyUI takes it" in str(adoption.described(tiling(theirs)))


def compare_has_a_stock_plain_decode_of_lighttaehy(name):
    vae = stock(name)
    _, report = CompareVideoVAEDecode.execute({"samples": z_for(vae)}, vae, include_plain=True).args
    assert re.search(r"Stock plain: .* difference 0\.0/255", report), report


def latent_scaling_takes_a_float16_tiny_vae_for_wans(name):
    theirs = stock(name)
    z = z_for(theirs)
    unscaled = comfy.latent_formats.HunyuanVideo().process_out  # undoes what the stock network does first
    for scaling, seen in ("normalised", comfy.latent_formats.Wan21().process_in(z)), ("raw", z):
        vae = tiling(theirs, latent_scaling=scaling)
        assert vae.layout.family == "Wan 2.1"
        assert_same(vae.decode(z), theirs.decode(unscaled(seen)), scaling)


def the_gradients_of_a_leaky_tiny_vae_are_autograds(name):
    """In float64, so that no rounding changes a sign in front of a ReLU."""
    from comfy.taesd.taehv import TAEHV

    with torch.inference_mode(False), torch.enable_grad():
        vae = load(path_of(name), CPU, torch.float64)
        model = TAEHV(32, parallel=True).double().requires_grad_(False)  # frame by frame, it detaches earlier frames
        model.load_state_dict(vae.weights.plain_tensors())
        for verb, values in ("decode", latent(vae, 2, 1, 2)), ("encode", clip(vae, 2, 1, 2)):
            theirs = getattr(model, verb)(values.requires_grad_())
            ours = getattr(vae, verb)(values, Tiling(tile_frames=1), differentiable=True)
            expected, found = (torch.autograd.grad(result.square().sum(), values)[0] for result in (theirs, ours))
            assert distance(found, expected) < 1e-9 * expected.abs().max()
