"""MiniMax H3, which ComfyUI's own model runs in chunks, and batches of stills."""

import re
import uuid

import pytest
import torch

from support.ffmpeg import needs_ffmpeg, probe
from support.models import distance
from support.server import Failed, node, prompt_for

H3 = "MiniMax H3's VAE"


@pytest.fixture
def h3(server):
    if server.version < (0, 32):
        pytest.skip("this ComfyUI has no MiniMax H3")
    return node("ProbeNarrowVAE", name=H3)


@pytest.mark.parametrize(
    "check",
    [
        "h3_decodes_and_ranges_equal_the_hosts",
        "h3_streams_to_a_file_and_resumes",
        "h3_encodes_equal_the_hosts",
        "h3_under_the_switch_and_through_video_vae_tiling",
        "h3_makes_room_when_the_gpu_is_full",
        "h3_does_not_pass_on_its_own_nan",
        "h3_in_int8",
    ],
)
def test_against_the_hosts_own_results(server, h3, check):
    server.check(check)


def test_the_summary_says_what_was_done_and_warns_of_nothing(server, h3):
    encode = node("VAEEncode", pixels=server.given(torch.rand(22, 32, 32, 3)), vae=h3)
    saved = node("ProbeSave", value=node("VAEDecode", samples=encode, vae=h3), name=uuid.uuid4().hex)
    switch = {"switch": {"class_type": "TileEveryVideoVAE", "inputs": {"when_not_tiled": "stop"}}}
    encoded, decoded = server.run(prompt_for(saved) | switch)["switch"]["text"][0].splitlines()
    assert (
        re.search("encode, its own result, .* by ComfyUI's estimate", encoded) and "decode, its own result" in decoded
    )


@needs_ffmpeg
def test_its_own_latent_is_streamed_with_sound(server, h3):
    latent = node("EmptyMiniMaxH3LatentAV", width=32, height=32, length=39)
    audio = server.given({"waveform": torch.rand(1, 2, 52_000) - 0.5, "sample_rate": 32_000})
    decode = node("TiledDecodeToVideo", samples=latent, vae=h3, audio=audio, frame_rate=0)
    outputs = server.run(prompt_for(decode))
    found = probe(*server.files(outputs))
    assert (found["video"][0]["nb_frames"], found["video"][0]["r_frame_rate"], len(found["audio"])) == ("39", "24/1", 1)
    assert "Warning" not in outputs[decode.key]["text"][0]


@pytest.mark.parametrize("name", ["wan2.1", "ltx2.3", "qwen-image-2d", "handed over", H3])
def test_each_still_is_encoded_alone_and_comes_back_as_itself(server, request, name):
    if name == H3:
        vae = request.getfixturevalue("h3")
    elif name == "handed over":
        vae = node("ProbeNarrowVAE", name="HunyuanVideo 1.0's VAE")
    else:
        vae = node("TiledVideoVAELoader", vae_name=f"{name}.safetensors")
    pictures = torch.rand(3, 64, 64, 3)
    stills = node("TiledSpatialEncode", pixels=server.given(pictures), vae=vae, images_are="stills", tile_size=32)
    alone = [node("VAEEncode", pixels=server.given(picture[None]), vae=vae) for picture in pictures]
    latent, text, images, *singles = server.values(
        stills, stills[1], node("VAEDecode", samples=stills, vae=vae), *alone
    )
    expected = torch.cat([single["samples"] for single in singles])
    assert images.shape == pictures.shape and "Dropped" not in text and expected.std() > 0.01
    assert distance(latent["samples"], expected) < 1e-4


def test_a_still_with_nan_is_named(server):
    vae = node("TiledVideoVAELoader", vae_name="wan2.1.safetensors")
    pictures = torch.rand(4, 8, 8, 3).index_fill(0, torch.tensor([2]), float("nan"))
    with pytest.raises(Failed, match="of batch item 2"):
        server.values(node("TiledSpatialEncode", pixels=server.given(pictures), vae=vae, images_are="stills"))


def test_a_batch_that_is_mostly_dropped_is_told_of_stills(server):
    vae = node("TiledVideoVAELoader", vae_name="wan2.1.safetensors")
    few, many = (node("TiledSpatialEncode", pixels=server.given(torch.rand(n, 8, 8, 3)), vae=vae) for n in (4, 18))
    assert ["images_are" in text for text in server.values(few[1], many[1])] == [True, False]
