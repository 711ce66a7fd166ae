"""The switch beside the real packs that people use, in a ComfyUI of their own that no job has run on yet."""

import pytest
import torch

from support.comfyui import MISSING, installations
from support.files import read_video, save
from support.models import distance
from support.server import link_folder, node, prompt_for, running
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.synthetic import random_vae

WRAPPER, LTXVIDEO, KJNODES = "ComfyUI-WanVideoWrapper", "ComfyUI-LTXVideo", "ComfyUI-KJNodes"
PACKS = {WRAPPER: "WanVideoDecode", LTXVIDEO: "LTXVTiledVAEDecode", KJNODES: "DecodeAndSaveVideo"}  # a node of each
SWITCH = {"switch": {"class_type": "TileEveryVideoVAE", "inputs": {"when_not_tiled": "stop", "tile_frames": 1}}}
WRAPPERS_TILES = {"tile_x": 64, "tile_y": 64, "tile_stride_x": 32, "tile_stride_y": 32}

pytestmark = pytest.mark.xdist_group("other packs")


@pytest.fixture(scope="module", params=installations() or [None], ids=lambda folder: folder.name if folder else "none")
def host(request, tmp_path_factory):
    if request.param is None:
        pytest.skip(MISSING)
    base = tmp_path_factory.mktemp("packs")
    (base / "custom_nodes").mkdir()
    for pack in PACKS:
        if (request.param / "custom_nodes" / pack).is_dir():
            link_folder(base / "custom_nodes" / pack, request.param / "custom_nodes" / pack)
    # Of the widths that the wrapper builds, a quarter is the least.
    wan = random_vae(RELEASED["wan2.1"].narrowed(4), "cpu", torch.float32)
    save(base / "models" / "vae" / "wan.safetensors", wan.weights.plain_tensors())
    with running(request.param, base) as started:
        yield started


def needs(host, pack):
    if not host.request(f"/object_info/{PACKS[pack]}"):
        pytest.skip(f"{pack} is not in this ComfyUI's custom_nodes, or does not load there")


def served(host, *links, switch=SWITCH):
    """The outputs under the switch, and then its summary."""
    saves = [node("ProbeSave", value=link, name=f"{link.key}-served") for link in links]
    summary = host.run(prompt_for(*saves) | switch)["switch"]["text"][0]
    return *(torch.load(host.base / f"{link.key}-served.pt") for link in links), summary


def stock_vae():
    return node("VAELoader", vae_name="wan.safetensors")


def wrappers_vae():
    return node("WanVideoVAELoader", model_name="wan.safetensors", precision="fp32")


def wrappers_decode(samples, tiled=False):
    return node("WanVideoDecode", vae=wrappers_vae(), samples=samples, enable_vae_tiling=tiled, **WRAPPERS_TILES)


def test_nothing_is_wrapped_until_a_job_asks_and_other_packs_wrappers_still_apply(host):
    def decode(vae):
        return node("VAEDecode", samples=host.given({"samples": torch.ones(1, 16, 2, 2, 2)}), vae=vae)

    (stock,) = host.values(decode(stock_vae()))
    host.check("the_pack_has_wrapped", [])
    host.values(decode(node("VideoVAETiling", vae=stock_vae())))
    host.check("the_pack_has_wrapped", ["execution"])
    with host.changed("another_pack_wraps_decode"):
        inner, first_summary = served(host, decode(stock_vae()))
        host.check("another_pack_wraps_decode")
        both, second_summary = served(host, decode(stock_vae()))
    host.check("the_pack_has_wrapped", ["execution", "vae"])
    unwrapped, last_summary = served(host, decode(stock_vae()))
    assert [distance(found, stock + added) < 5e-4 for added, found in enumerate([unwrapped, inner, both])] == [True] * 3
    assert all("decode, exact" in text for text in (first_summary, second_summary, last_summary))


SAMPLERS_KEYS = {
    "plain": {},
    "a reference": {"has_ref": True, "drop_last": True},
    "an end picture": {"end_image": torch.zeros(1)},
    "a loop": {"looped": True, "has_ref": True},
    "a loop with an end picture": {"looped": True, "end_image": torch.zeros(1)},
}


@pytest.mark.parametrize("kind", [*SAMPLERS_KEYS, "decoded already"])
def test_the_wrappers_latents_give_its_own_untiled_frames(host, kind):
    """On its node under the switch, with its tiles on, and on our node."""
    needs(host, WRAPPER)
    latent = {"video": torch.randn(3, 16, 16, 3)}
    if kind in SAMPLERS_KEYS:
        latent = {"looped": False, "end_image": None, "has_ref": False, "drop_last": False} | SAMPLERS_KEYS[kind]
        latent["samples"] = torch.randn(1, 16, 5, 1, 10)
    (expected,) = host.values(wrappers_decode(host.given(latent)))
    ours = node("TiledTemporalDecode", samples=host.given(latent), vae=stock_vae())
    theirs, ours, summary = served(host, wrappers_decode(host.given(latent), tiled=True), ours)
    assert expected.std() > 0.05 and distance(theirs, expected) < 5e-4 and distance(ours, expected) < 5e-4
    assert "Warning" not in summary and summary.count("decode, exact") == (2 if kind in SAMPLERS_KEYS else 0)


def test_the_wrappers_encode_is_untiled_and_its_values_are_followed_through_the_job(host):
    needs(host, WRAPPER)
    clip = torch.rand(6, 16, 96, 3)

    def encode(tiled):
        inputs = {"image": host.given(clip), "enable_vae_tiling": tiled, **WRAPPERS_TILES}
        return node("WanVideoEncode", vae=wrappers_vae(), **inputs)

    expected, pictures = host.values(encode(False), wrappers_decode(encode(False)))
    encoded = encode(True)
    rescaled = node("WanVideoLatentReScale", samples=encoded, direction="wrapper_to_comfy")
    decodes = [node("TiledTemporalDecode", samples=each, vae=stock_vae()) for each in (encoded, rescaled)]
    latent, *decoded, summary = served(host, encoded, *decodes)
    assert 0 < distance(latent["samples"], expected["samples"]) < 5e-4 and "encode, exact" in summary
    assert [distance(each, pictures) < 5e-4 for each in decoded] == [True, True]


def test_frames_that_the_wrappers_sampler_decoded_stay_as_they_are_when_the_switch_comes_and_goes(host):
    needs(host, WRAPPER)
    decode = wrappers_decode(host.given({"video": torch.randn(3, 16, 16, 3)}))
    (expected,) = host.values(decode)
    changed = {"switch": {"class_type": "TileEveryVideoVAE", "inputs": {"memory_gib": 1}}}
    found = [served(host, decode, switch=switch)[0] for switch in (SWITCH, changed)] + host.values(decode)
    assert max(distance(each, expected) for each in found) < 1e-6


def test_a_latent_of_the_wrapper_that_is_saved_and_loaded_gives_its_frames(host):
    needs(host, WRAPPER)
    latent = host.given({"samples": torch.randn(1, 16, 3, 1, 2), "has_ref": True, "drop_last": False})
    saving = node("SaveVideoLatent", samples=latent, filename_prefix="wrapper")
    name = host.run(saving.nodes)[saving.key]["latents"][0]["filename"]
    ours = node("TiledTemporalDecode", samples=node("LoadVideoLatent", latent=f"output/{name}"), vae=stock_vae())
    found, expected, text = host.values(ours, wrappers_decode(latent), ours[1])
    assert distance(found, expected) < 5e-4 and "Warning" not in text


def test_the_roles_of_nodes_that_look_like_others(host):
    needs(host, WRAPPER)
    host.check("these_nodes_have_these_roles")


def test_every_call_of_the_wrappers_vaes(host):
    needs(host, WRAPPER)
    host.check("the_wrappers_calls_give_its_own_untiled_results")


LTXVIDEOS_TILERS = {
    "LTXVTiledVAEDecode": (
        {"horizontal_tiles": 2, "vertical_tiles": 2, "overlap": 1},
        {"horizontal_tiles": 1, "vertical_tiles": 1},
    ),
    "LTXVSpatioTemporalTiledVAEDecode": (
        {"spatial_tiles": 2, "spatial_overlap": 1, "temporal_tile_length": 3, "temporal_overlap": 1}
        | {"working_device": "auto", "working_dtype": "auto"},
        {"spatial_tiles": 1, "temporal_tile_length": 99},
    ),
}


@pytest.mark.parametrize(("tiler", "fix"), list(zip(LTXVIDEOS_TILERS, [True, False], strict=True)))
def test_ltxvideos_tilers_give_the_untiled_picture_under_the_switch_and_are_never_exact_otherwise(host, tiler, fix):
    needs(host, LTXVIDEO)
    tiles, no_tiles = LTXVIDEOS_TILERS[tiler]
    inputs = {"latents": host.given({"samples": torch.randn(1, 16, 4, 5, 5)}), "last_frame_fix": fix, **tiles}
    seamed = node(tiler, vae=stock_vae(), **inputs)
    with_seams, expected = host.values(seamed, node(tiler, vae=stock_vae(), **inputs | no_tiles))
    found, summary = served(host, seamed)
    assert distance(found, expected) < 5e-4 < 0.05 < distance(with_seams, expected) and "decode, exact" in summary

    in_pieces = node(tiler, vae=node("VideoVAETiling", vae=stock_vae()), **inputs)
    summary = host.run(prompt_for(node("PreviewAny", source=in_pieces)))["tiled_video_vae"]["text"][0]
    assert "decode, in pieces" in summary and "exact" not in summary


def test_kjnodes_tiler_gives_the_untiled_picture_under_the_switch(host):
    needs(host, KJNODES)
    inputs = {"video_latent": host.given({"samples": torch.randn(1, 16, 2, 2, 12)}), "video_vae": stock_vae()}
    inputs |= {"fps": 8, "filename_prefix": "kj", "format": "auto", "codec": "auto"}
    tiles = {"tiling": "enabled", "tiling.tile_size": 64, "tiling.overlap": 0}
    tiles |= {"tiling.temporal_size": 8, "tiling.temporal_overlap": 4}

    def video(tiling, more):
        outputs = host.run(node("DecodeAndSaveVideo", **inputs, **tiling).nodes | more)
        assert not more or "decode, exact" in outputs["switch"]["text"][0]
        return read_video(*host.files(outputs))

    plain = {"tiling": "disabled"}
    expected, seamed = video(plain, {}), video(tiles, {})
    assert torch.equal(found := video(tiles, SWITCH), video(plain, SWITCH))
    assert (found - expected).abs().mean() < (seamed - expected).abs().mean() / 2  # H.264 loses some
