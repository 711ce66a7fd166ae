"""Bad input is refused before work starts, and nothing is dropped silently."""

from dataclasses import FrozenInstanceError

import pytest
import torch

from support.models import clip, distance, latent, small_vae
from support.plans import pretend
from tiled_video_vae import InputError, PrecisionError, Tiling, load
from tiled_video_vae.vae.synthetic import random_vae


def no_work(done, total):
    pytest.fail("work started")


def test_a_wan_14b_latent_in_the_5b_vae():
    with pytest.raises(InputError, match=r"16 channels.*Wan 2.2\) takes 48.*14B models use it too.*only the 5B"):
        small_vae("wan2.2").decode(torch.zeros(1, 16, 2, 2, 2), progress=no_work)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_bad_numbers_in_the_input_are_blamed_on_it(value):
    vae = small_vae("wan2.1")
    z, x = latent(vae, 5, 2, 2, batch=2), clip(vae, 3, 2, 2)
    z[1, 3, 2, 1, 0] = z[0, 0, 4, 0, 0] = x[0, 1, 6, 3, 3] = value
    with pytest.raises(InputError, match=r"input latent.*latent frame 2 "):
        vae.decode_stream(z, progress=no_work)
    with pytest.raises(InputError, match=r"input pixels.*frame 6 "):
        vae.encode(x, progress=no_work)


@pytest.mark.parametrize(("has_bfloat16", "advice"), [(True, "bfloat16 or float32"), (False, "float32")])
def test_bad_numbers_made_inside_are_blamed_on_the_precision(monkeypatch, has_bfloat16, advice):
    pretend(monkeypatch, has_bfloat16=has_bfloat16)
    vae = random_vae(small_vae("wan2.1").layout, "cpu", torch.float16)
    vae.weights.tensor("decoder.conv1.weight").mul_(1000)
    z = latent(vae, 3, 2, 2)
    z[:, :, 2] *= 1000
    with pytest.raises(PrecisionError, match=rf"input is finite.*float16.*frame 5 .*Try the precision {advice}\."):
        vae.decode(z)


@pytest.mark.parametrize(("family", "dropped"), [("wan2.1", 3), ("ltx2.3", 7), ("taew2_1", 3)])
def test_extra_frames(family, dropped):
    vae = small_vae(family, torch.float32)
    x = clip(vae, 40, 2, 2)[:, :, :120]
    with pytest.warns(UserWarning, match=f"Dropped the last {dropped} of 120 frames"):
        trimmed = vae.encode(x)
    assert vae.decode(trimmed).shape[2] == 120 - dropped
    assert f"Dropped the last {dropped}" in str(vae.plan_encode(x.shape))

    padded = vae.encode(x, Tiling(tile_frames=5), extra_frames="pad")
    assert distance(padded, vae.encode(torch.cat([x, x[:, :, -1:]], dim=2))) < 1e-4
    assert vae.decode(padded, frames=120).shape == x.shape
    assert sum(slab.shape[2] for slab in vae.decode_stream(padded, Tiling(tile_frames=5), frames=120)) == 120
    with pytest.raises(InputError, match=f"Give it {120 - dropped} or 121"):
        vae.encode(x, extra_frames="error", progress=no_work)


def test_cropping_is_centred_and_reported():
    vae = small_vae("wan2.2")
    x = clip(vae, 2, 3, 3)[..., :37, :47]
    with pytest.warns(UserWarning, match="Cropped from 47 x 37 to 32 x 32"):
        assert torch.equal(vae.encode(x), vae.encode(x[..., 2:34, 7:39]))


def test_a_clip_that_is_read_in_pieces():
    vae, asked = small_vae("ltx2.3"), []
    x = clip(vae, 6, 2, 3)

    class Reader:
        shape = (41, 64, 96, 3)

        def frames(self, lo, hi):
            asked.append((lo, hi))
            return x[0, :, lo:hi].movedim(0, 3)

    slabs = list(vae.encode_stream(Reader(), Tiling(tile_frames=2, tile_size=64)))
    assert asked == [(0, 16), (16, 32), (32, 41)]
    assert distance(torch.cat(slabs, dim=2), vae.encode(x).float()) < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda vae: vae.decode(torch.zeros(128, 2, 2)), "must be a float tensor"),
        (lambda vae: vae.decode({"samples": 1}), "not dict"),
        (lambda vae: vae.decode(torch.zeros(1, 128, 0, 2, 2)), "is empty"),
        (lambda vae: vae.decode(torch.zeros(1, 128, 2, 1, 2)), "at least 2 latent cells"),
        (lambda vae: vae.decode(torch.zeros(1, 128, 2, 2, 2), seed=-1), "seed is -1"),
        (lambda vae: vae.decode(torch.zeros(1, 128, 2, 2, 2), timestep=50), "from 0 to 1"),
        (lambda vae: vae.decode(torch.zeros(1, 128, 2, 2, 2), frames=10), "holds 1 to 9"),
        (lambda vae: vae.encode(torch.zeros(1, 3, 1, 31, 64)), "at least one of 32 x 32"),
        (lambda vae: vae.encode(torch.zeros(1, 9, 64, 64, 3)), "has 9 channels"),
        (lambda vae: vae.encode(torch.zeros(1, 3, 1, 64, 64, dtype=torch.uint8)), "must be a float tensor"),
        (lambda vae: vae.encode(torch.zeros(1, 3, 1, 64, 64), extra_frames="keep"), "trim, pad, error"),
        (lambda vae: vae.plan_decode((1, 128, -1, 2, 2)), "above 0"),
        (lambda vae: vae.with_scaling("scaled"), "auto, raw, normalised"),
        (lambda _: load("any.safetensors", kernels="fast"), "auto, plain"),
        (lambda _: Tiling(memory_gib=float("nan")), "memory_gib is nan"),
        (lambda _: Tiling(tile_frames=0), "tile_frames is 0"),
        (lambda _: Tiling(tile_size=2.5), "tile_size is 2.5"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(small_vae("ltx2"))


def test_tiling_is_frozen():
    with pytest.raises(FrozenInstanceError):
        Tiling().tile_size = 64
