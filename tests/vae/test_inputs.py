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


@pytest.mark.parametrize(
    ("shape", "axis", "mend"),
    [
        ((16, 21, 2, 2), 0, lambda z: z[None]),
        ((16, 48, 2, 2), 0, lambda z: z[None]),
        ((1, 21, 16, 2, 2), 2, lambda z: z.movedim(2, 1)),
        ((1, 3, 2, 2, 16), 4, lambda z: z.movedim(4, 1)),
    ],
)
def test_a_latent_with_its_channels_elsewhere_names_the_axis(shape, axis, mend):
    vae = small_vae("wan2.1")
    with pytest.raises(InputError, match=f"If axis {axis} holds the channels"):
        vae.decode(torch.zeros(shape))
    assert vae.plan_decode(mend(torch.zeros(shape)).shape).exact


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda vae: vae.decode(torch.zeros(16, 16, 2, 2)), "read as 16 still images"),
        (lambda vae: vae.decode(latent(vae, 1, 2, 2).requires_grad_()), "requires a gradient"),
        (lambda vae: vae.decode_stream(latent(vae, 1, 2, 2).requires_grad_()), "requires a gradient"),
        (lambda vae: vae.encode(clip(vae, 1, 2, 2).requires_grad_()), "requires a gradient"),
        (lambda vae: vae.encode(torch.full((1, 3, 1, 8, 8), 255.0)), r"to 255, but the range is \[-1, 1\]"),
        (lambda vae: list(vae.encode_stream(Bytes())), r"to 40, but the range is \[-1, 1\]"),
        (lambda vae: vae.encode(torch.zeros(1, 4, 1, 8, 8)), "alpha channel is left out"),
    ],
)
def test_doubtful_input_is_warned_of(call, message):
    with pytest.warns(UserWarning, match=message):
        call(small_vae("wan2.1"))


class Bytes:
    shape = (1, 8, 8, 3)

    def frames(self, lo, hi):
        return torch.full(self.shape, 40.0)


@pytest.mark.filterwarnings("error")
def test_ordinary_input_is_not_warned_of():
    vae = small_vae("wan2.1")
    with torch.no_grad():
        vae.decode(vae.encode(clip(vae, 1, 2, 2, batch=3) * 1.3)[:, :, 0].requires_grad_())


@pytest.mark.parametrize("family", ["wan2.1", "ltx0.9.1", "taew2_1"])
def test_the_callers_autocast_changes_nothing(family):
    vae = small_vae(family, torch.float32)
    z, x = latent(vae, 2, 2, 2), clip(vae, 2, 2, 2)

    def results():
        return vae.decode(z), next(vae.decode_stream(z)), vae.encode(x)

    with torch.autocast("cpu", torch.bfloat16):
        vae.weights.prepared.clear()
        inside = results()
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
    assert all(map(torch.equal, inside, results()))


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3"])
def test_the_longest_clip_that_is_encoded_can_be_decoded(family):
    vae = random_vae(small_vae(family).layout, "meta", torch.bfloat16)
    side, longest = 2 * vae.space_ratio, 100_000
    latent_frames = vae.plan_encode((1, 3, longest, side, side), extra_frames="pad").graph.sizes[-1][0]
    assert vae.plan_decode((1, vae.latent_channels, latent_frames, 2, 2)).graph.sizes[-1][0] == longest + 1


def test_tiling_is_frozen():
    with pytest.raises(FrozenInstanceError):
        Tiling().tile_size = 64
