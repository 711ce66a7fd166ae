"""Timestep conditioning, and stable-diffusion.cpp's overlapping windows."""

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as ltx2

from support.models import distance, latent, small_vae
from support.references import from_tensors, reference
from tiled_video_vae import InputError, Tiling
from tiled_video_vae.vae.noise import block_noise, latent_noise


@pytest.mark.parametrize("family", ["ltx0.9.1", "ltx0.9.5"])
def test_noise_depends_on_the_seed_and_on_nothing_else(family):
    vae = small_vae(family)
    z, seed = latent(vae, 3, 2, 3), 2**63 + 5
    unseeded, states = vae.decode(z), (torch.get_rng_state(), np.random.get_state()[1].copy())
    seeded = vae.decode(z, seed=seed)
    streamed = vae.decode_stream(z, Tiling(tile_frames=1, tile_size=64), seed=seed)
    assert distance(torch.cat(list(streamed), dim=2), seeded) < 1e-9
    assert distance(vae.decode(z, seed=5), seeded) > 1e-3  # the high bits count
    assert distance(vae.decode(z, seed=seed, timestep=0.1), seeded) > 1e-3
    assert torch.equal(vae.decode(z), unseeded)
    assert torch.equal(torch.get_rng_state(), states[0]) and (np.random.get_state()[1] == states[1]).all()


def test_the_noise_is_normal_and_its_streams_are_independent():
    planes = [latent_noise(1, item, frame, 100, 100, 1) for item, frame in ((0, 0), (0, 1), (1, 0))]
    planes += [block_noise(1, name, 100, 100) for name in ("scale1", "scale2")]
    samples = torch.stack([plane.flatten() for plane in planes])
    assert distance(samples.cov(), torch.eye(5)) < 0.05 and samples.mean().abs() < 0.02


def test_a_vae_without_conditioning_ignores_it():
    vae = small_vae("ltx2")
    z = latent(vae, 2, 2, 2)
    assert not vae.timestep_conditioned
    assert torch.equal(vae.decode(z, timestep=0.5, noise_scale=0.5, seed=3), vae.decode(z))


def test_defaults_come_from_the_config():
    theirs = reference("ltx0.9.5")
    vae = from_tensors(theirs.tensors, {**theirs.config, "decode_timestep": 0.2, "decode_noise_scale": 0})
    z = latent(vae, 2, 2, 2)
    assert distance(vae.decode(z), theirs.decode(z, 0.2, 0)) < 5e-4


def test_a_lost_timestep_multiplier_is_1000():
    theirs = reference("ltx0.9.1")
    vae = from_tensors({name: t for name, t in theirs.tensors.items() if "multiplier" not in name})
    z = latent(vae, 2, 2, 2)
    assert distance(vae.decode(z), theirs.decode(z)) < 5e-4


def windowed_reference(monkeypatch, theirs, z, window, overlap):
    """The scheme on diffusers' decoder: each convolution takes its left context from the window before."""
    length, kept, pieces = z.shape[2], {}, []

    def conv(self, frames, causal):
        rate = (frames.shape[2] - (start == 0)) // (end - start - (start == 0))  # frames for each latent frame
        padded = torch.cat([kept.get(self, frames[:, :, :1]), frames, frames[:, :, -1:]], dim=2)
        kept[self] = frames[:, :, frames.shape[2] - overlap * rate - 1, None]
        return self.conv(padded)

    def upsample(self, frames, causal):
        dt, dy, dx = self.stride
        deep = self.conv(frames, causal=causal).unflatten(1, (-1, dt, dy, dx))
        spread = deep.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(6, 7).flatten(4, 5).flatten(2, 3)
        return spread[:, :, dt - 1 :] if start == 0 else spread  # only the clip's first frame is dropped

    monkeypatch.setattr(ltx2.LTX2VideoCausalConv3d, "forward", conv)
    monkeypatch.setattr(ltx2.LTX2VideoUpsampler3d, "forward", upsample)
    for start in range(0, length - overlap, window - overlap):
        end = min(start + window, length)
        frames = theirs.decode(z[:, :, start:end])
        pieces.append(frames if end == length else frames[:, :, : frames.shape[2] - 8 * overlap])
    return pieces


@pytest.mark.parametrize(("window", "overlap"), [(4, 1), (2, 0), (4, 3), (3, 1)])
def test_overlap_follows_stable_diffusion_cpp(monkeypatch, window, overlap):
    theirs = reference("ltx2.3")
    vae = theirs.ours()
    z = latent(vae, 9, 2, 3)
    exact = theirs.decode(z)
    expected = windowed_reference(monkeypatch, theirs, z, window, overlap)
    for tile_size in None, 64:
        slabs = list(vae.decode_stream(z, Tiling(None, window, tile_size, overlap)))
        assert max(distance(ours, piece) for ours, piece in zip(slabs, expected, strict=True)) < 5e-4
    assert distance(vae.decode(z, Tiling(None, window, None, overlap)), torch.cat(expected, dim=2)) < 5e-4
    assert distance(torch.cat(expected, dim=2), exact) > 0.01


def test_the_default_window_gives_17_frames_then_24_and_is_called_approximate():
    vae, tiling = small_vae("ltx2"), Tiling(temporal_overlap=1)
    z = latent(vae, 10, 2, 2)
    assert [slab.shape[2] for slab in vae.decode_stream(z, tiling)] == [17, 24, 32]
    assert str(vae.plan_decode(z.shape, tiling)).startswith("Approximate")
    assert distance(vae.decode(z[:, :, :1], tiling), vae.decode(z[:, :, :1])) < 1e-9


def test_a_causal_vae_ignores_the_overlap_and_says_so():
    vae, tiling = small_vae("wan2.1"), Tiling(tile_frames=2, temporal_overlap=1)
    z = latent(vae, 5, 2, 2)
    plan = vae.plan_decode(z.shape, tiling)
    assert plan.exact and "temporal_overlap is ignored" in str(plan)
    assert distance(vae.decode(z, tiling), vae.decode(z)) < 1e-9


@pytest.mark.parametrize(("tile_frames", "overlap"), [(4, 4), (1, 1), (2, 9)])
def test_an_overlap_must_be_smaller_than_the_tile(tile_frames, overlap):
    with pytest.raises(InputError, match="must be smaller than tile_frames"):
        Tiling(tile_frames=tile_frames, temporal_overlap=overlap)
