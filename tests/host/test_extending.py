"""A VIDEO that stock nodes have trimmed or encoded again, and the sound that other packs give."""

import pytest
import torch

from support.ffmpeg import ffmpeg, make, needs_ffmpeg, pictures_in, probe, seen
from support.models import distance
from support.server import node, prompt_for
from tiled_video_vae.demo import DEMO_VAE

pytestmark = needs_ffmpeg
VAE = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
GREEN = torch.tensor([27, 189, 58]).expand(48, 32, 32, 3) / 255
BT709 = "-vf scale=out_color_matrix=bt709 -pix_fmt yuv420p -colorspace bt709 -color_range tv"


@pytest.fixture(scope="module")
def green(server):
    make(server.base / "input" / "green.mp4", GREEN, BT709, rate="24")
    return node("LoadVideo", file="green.mp4")


def green_latent(server, frames=9):
    return node("TiledSpatialEncode", pixels=server.given(GREEN[:frames]), vae=VAE)


def trimmed(server, video, start, seconds):
    return node("Video Slice", video=video, start_time=start, duration=seconds, strict_duration=False)


def result_of(server, saver, told_by=None):
    """The file that a node saves, and the text of `told_by`."""
    outputs = server.run(prompt_for(saver))
    return server.files({saver.key: outputs[saver.key]})[0], outputs[(told_by or saver).key].get("text", [""])[0]


def test_an_earlier_video_that_a_stock_node_has_trimmed_keeps_its_colour_and_its_rate(server, green):
    earlier = trimmed(server, green, 0, 1.3)
    path, text = result_of(
        server, node("TiledDecodeToVideo", samples=green_latent(server), vae=VAE, earlier_video=earlier)
    )
    assert seen(path, "nb_read_frames r_frame_rate color_space") == "41 24/1 bt709" and "41 frames, 1.71 s" in text
    assert distance(pictures_in(path)[:32], GREEN[:32]) < 3 / 255


@pytest.mark.parametrize("format", ["ffv1", "png"])
def test_our_own_result_is_read_from_its_master_when_trimmed(server, format):
    samples = server.given({"samples": torch.randn(1, 16, 5, 4, 4, generator=torch.Generator().manual_seed(0))})
    video = node("TiledDecodeToVideo", samples=samples, vae=VAE, format=format)
    found, expected = server.values(
        node("TiledEncodeVideo", video=trimmed(server, trimmed(server, video, 0.125, 0), 0.125, 0.37), vae=VAE),
        node("TiledEncodeVideo", video=video, vae=VAE, first_frame=6, frame_count=9),
    )
    assert torch.equal(found["samples"], expected["samples"])


def test_the_colour_of_a_small_video_survives_stocks_encoding_or_the_node_warns(server, green):
    if server.version < (0, 32):
        pytest.skip("this ComfyUI's trim goes through 8-bit RGB, which shifts any video's colours")

    def through_stock(samples):
        decode = node("TiledDecodeToVideo", samples=samples, vae=VAE)
        save = node(
            "SaveVideo", video=trimmed(server, decode, 0, 0.2), filename_prefix="a", format="auto", codec="auto"
        )
        return result_of(server, save, decode)

    samples = green_latent(server)
    path, text = through_stock(samples)
    (decoded,) = server.values(node("TiledTemporalDecode", samples=samples, vae=VAE))
    played = pictures_in(path) if seen(path, "color_space") != "None" else as_bt601(path)
    assert distance(played.mean((0, 1, 2)), decoded[:5].mean((0, 1, 2))) < 3 / 255 and "colour tags" not in text
    _, text = through_stock(node("TiledEncodeVideo", video=green, vae=VAE, frame_count=9))  # this clip has its own tag
    assert "Warning: This video needs its colour tags" in text


def as_bt601(path):
    """As players show a small video that has no tags."""
    values = ffmpeg(f"-i {path} -vf scale=in_color_matrix=bt601:flags=accurate_rnd -f rawvideo -pix_fmt rgb24 -")
    return torch.frombuffer(bytearray(values), dtype=torch.uint8).view(-1, 32, 32, 3) / 255


def test_a_sample_rate_may_be_a_float(server):
    audio = server.given({"waveform": torch.zeros(1, 1, 9000), "sample_rate": 24000.0})
    path, _ = result_of(server, node("TiledDecodeToVideo", samples=green_latent(server), vae=VAE, audio=audio))
    assert probe(path)["audio"][0]["sample_rate"] == "24000"


def test_the_audio_of_a_silent_video_can_be_previewed_and_adds_no_track(server, green):
    encoded = node("TiledEncodeVideo", video=green, vae=VAE, frame_count=5)
    preview = node("PreviewAudio", audio=encoded[1])
    assert server.run(prompt_for(preview))[preview.key]["audio"]
    path, _ = result_of(server, node("TiledDecodeToVideo", samples=encoded, vae=VAE, audio=encoded[1]))
    assert "audio" not in probe(path)
