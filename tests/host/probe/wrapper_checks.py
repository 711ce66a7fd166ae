"""Checks of the calls of WanVideoWrapper's own classes, made narrow, which no node of its makes cheaply."""

import functools
import sys

import torch

from support.models import distance, small_vae

from .checks import CPU, raises, switched_on
from .use_checks import make_circular, watching


def narrow_vaes():
    module = next(each for name, each in sys.modules.items() if name.endswith("wanvideo.wan_video_vae"))
    for family, outer, inner, more in (
        ("wan2.1", module.WanVideoVAE, module.VideoVAE_, {}),
        ("wan2.2", module.WanVideoVAE38, module.VideoVAE38_, {"dec_dim": 16}),
    ):
        ours = small_vae(family, torch.float32, divisor=16)
        with torch.device("meta"):
            vae = outer()
        shape = 1, ours.latent_channels, 1, 1, 1
        statistics = {"mean": torch.randn(shape), "inv_std": torch.rand(shape) + 0.5}
        vae.model = inner(dim=ours.layout.encoder_widths[0], z_dim=ours.latent_channels, **statistics, **more)
        vae.model.load_state_dict(ours.weights.plain_tensors())
        yield vae


def the_wrappers_calls_give_its_own_untiled_results():
    for vae in narrow_vaes():
        side = 2 * vae.upsampling_factor
        z = torch.randn(2, vae.z_dim, 3, 2, 2)
        calls = [
            functools.partial(vae.decode, z, CPU),
            functools.partial(vae.encode, torch.rand(2, 3, 7, side, side), CPU),
        ]
        calls.append(functools.partial(vae.encode, [torch.rand(3, 5, side, side)], device=CPU, sample=True, pbar=False))
        if vae.z_dim == 16:  # its own code for an end picture fails on Wan 2.2
            calls += [functools.partial(vae.decode, z[:, :, :frames], CPU, end_=True) for frames in (2, 3)]
            clips = ([torch.rand(3, frames, side, side)] for frames in (2, 5, 6, 9))
            calls += [functools.partial(vae.encode, clip, CPU, end_=True) for clip in clips]
        for call in calls:
            torch.manual_seed(0)
            expected = call()
            torch.manual_seed(0)
            with switched_on(), watching() as (plans, _):
                found = call()
            assert plans and type(found) is type(expected)
            for ours, theirs in zip(found, expected, strict=True):
                assert ours.dtype == theirs.dtype and distance(ours, theirs) < 5e-4, call
        make_circular(vae.model)
        with switched_on(), raises(ValueError, "cannot be tiled, because another node changed padding_mode"):
            vae.decode(z, CPU)
