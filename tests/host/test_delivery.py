"""From a client's file to a delivered one, inside a real ComfyUI."""

import re
import shutil
from fractions import Fraction

import pytest
import torch

import tiled_video_vae as tvv
from support import ROOT
from support.ffmpeg import make_hlg_prores, needs_ffmpeg, pictures_in, probe, seen, track_of
from support.models import distance
from support.server import Failed, Rejected, node, prompt_for
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db

pytestmark = needs_ffmpeg
VAE, PAD = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name), {"extra_frames": "pad", "extra_pixels": "pad"}
PICTURES = (moving_shapes(22, 70, 102, seed=1).movedim(0, 3) + 1) / 2
CLIP = "width height nb_read_frames r_frame_rate color_primaries color_transfer"


@pytest.fixture(scope="module")
def client(server):
    make_hlg_prores(server.base / "input" / "client.mov", PICTURES)
    return node("LoadVideo", file="client.mov")


def saved_by(server, link):
    """The file that one of our nodes says that it saved."""
    return server.base / re.search(r"Saved as (.*)", server.run(prompt_for(link))[link.key]["text"][0])[1]


def through_save_video(server, video):
    save = node("SaveVideo", video=video, filename_prefix="stock", format="auto", codec="auto")
    return server.files({save.key: server.run(prompt_for(save))[save.key]})[0]


@pytest.mark.parametrize(
    ("format", "form"),
    [
        ("h264", "h264 yuv420p"),
        ("h265", "hevc yuv420p10le"),
        ("prores", "prores yuv422p10le"),
        ("ffv1", "ffv1 gbrp16le"),
    ],
)
def test_file_to_latent_to_file(server, client, format, form):
    encoded, source = node("TiledEncodeVideo", video=client, vae=VAE, **PAD), server.base / "input" / "client.mov"
    decode = node("TiledDecodeToVideo", samples=encoded, audio=encoded[1], vae=VAE, frame_rate=0, format=format)
    path = saved_by(server, decode)
    assert seen(path, f"codec_name pix_fmt {CLIP}") == f"{form} {seen(source, CLIP)}"
    assert psnr_db(2 * (pictures_in(path) - PICTURES)) > 24
    assert format.startswith("h26") or track_of(path) == track_of(source)[: 4 * 22 * 2002]
    copy = through_save_video(server, decode)
    assert seen(copy, CLIP) == seen(source, CLIP) and probe(copy)["audio"]
    assert seen(copy, "codec_name") == ("hevc" if format == "h265" else "h264")


def test_pictures_are_saved_and_can_be_encoded_again(server, client):
    encoded = node("TiledEncodeVideo", video=client, vae=VAE, frame_count=5)
    settings = {"format": "exr", "filename_prefix": "shots/50%d é", "first_number": 0, "frame_rate": 12}
    decode = node("TiledDecodeToVideo", samples=encoded, vae=VAE, **settings)
    folder = saved_by(server, decode).parent
    assert folder.name == "50%d é_00001_" and sorted(path.name for path in folder.iterdir())[0] == "frame_0000.exr"
    again = node("TiledEncodeVideo", video=decode, vae=VAE)
    first, second, sound, rate = server.values(encoded, again, again[1], again[2])
    assert (second["samples"].shape, rate) == (first["samples"].shape, 12) and not sound["waveform"].any()
    assert seen(through_save_video(server, decode), "nb_read_frames r_frame_rate") == "5 12/1"


def test_a_latent_passes_between_the_command_line_and_comfyui(server, client, run):
    shutil.copy(server.base / "input" / "client.mov", "client.mov")
    run(f"encode client.mov --vae DEMO --extra-frames pad --extra-pixels pad -o {server.base}/input/cli.latent")
    encoded = node("TiledEncodeVideo", video=client, vae=VAE, **PAD)
    path = saved_by(server, node("SaveVideoLatent", samples=encoded, filename_prefix="latents/node"))
    ours, theirs = tvv.read_latent(path), tvv.read_latent(server.base / "input" / "cli.latent")
    assert ours.facts == theirs.facts and distance(ours.samples, theirs.samples) < 1e-3
    run(f"decode {path} --vae DEMO -o back.mp4")
    assert seen("back.mp4", CLIP) == seen("client.mov", CLIP)
    for loaded in node("LoadVideoLatent", latent="input/cli.latent"), node("LoadLatent", latent="cli.latent"):
        decode = node("TiledDecodeToVideo", samples=loaded, vae=VAE, frame_rate=0)
        assert seen(through_save_video(server, decode), CLIP) == seen("client.mov", CLIP)
    shutil.copy(ROOT / "tests" / "released" / "1.0.0" / "padded.latent", server.base / "input" / "released.latent")
    old = node("LoadVideoLatent", latent="input/released.latent")
    frames, rate = server.values(node("TiledTemporalDecode", samples=old, vae=VAE), old[1])
    assert (len(frames), Fraction(rate).limit_denominator(1001)) == (22, Fraction(24000, 1001))


def test_a_trimmed_video_and_one_of_images(server, client):
    for start in 0.3, -2.7:
        trimmed = node("Video Slice", video=client, start_time=start, duration=0.4, strict_duration=False)
        encoded, parts = (
            node("TiledEncodeVideo", video=trimmed, vae=VAE, **PAD),
            node("GetVideoComponents", video=trimmed),
        )
        frames, sound, expected = server.values(
            node("TiledTemporalDecode", samples=encoded, vae=VAE), encoded[1], parts
        )
        assert len(frames) == len(expected) == 9 and psnr_db(2 * (frames - PICTURES[8:17])) > 24
        beep = int((sound["waveform"].abs() > 0.01).nonzero()[0, 2]) / 48000
        assert beep == pytest.approx(0.5 - 8 * 1001 / 24000, abs=0.001)
    images = server.given(PICTURES)
    held = node("TiledEncodeVideo", video=node("CreateVideo", images=images, fps=12), vae=VAE, first_frame=1)
    expected = node("TiledSpatialEncode", pixels=server.given(PICTURES[1:]), vae=VAE)
    found, rate, expected = server.values(held, held[2], expected)
    assert rate == 12 and distance(found["samples"], expected["samples"]) < 1e-3


def test_padding_is_cut_off_after_a_sampler_and_after_scaling(server):
    encoded = node("TiledSpatialEncode", pixels=server.given(PICTURES[:6]), vae=VAE, latent_values="normalised", **PAD)
    sampled = node("ProbeSampled", latent=encoded)
    scaled = node("LatentUpscaleBy", samples=encoded, upscale_method="nearest-exact", scale_by=2)
    decodes = [
        node("TiledTemporalDecode", samples=each, vae=VAE, latent_values="normalised") for each in (sampled, scaled)
    ]
    compare = node("CompareVideoVAEDecode", samples=sampled, vae=VAE, latent_values="normalised")
    frames, larger, panels = server.values(*decodes, compare)
    assert frames.shape == (6, 70, 102, 3) and larger.shape == (6, 140, 204, 3) and panels.shape[2] == 3 * 102
    assert psnr_db(2 * (frames - PICTURES[:6])) > 24


def test_an_audio_part_is_saved_and_rescued_with_its_video(server):
    video, audio = torch.randn(1, 128, 2, 2, 2), torch.randn(1, 8, 9, 16)
    both = node(
        "LTXVConcatAVLatent",
        video_latent=server.given({"samples": video}),
        audio_latent=server.given({"samples": audio}),
    )
    names = [saved_by(server, node("SaveVideoLatent", samples=both, filename_prefix="av")).relative_to(server.base)]
    with pytest.raises(Failed, match="128 channels") as failure:
        server.values(node("TiledTemporalDecode", samples=both, vae=VAE))
    for name in [*names, re.search(r"saved as (\S+\.latent)", str(failure.value))[1]]:
        parts = node("LTXVSeparateAVLatent", av_latent=node("LoadVideoLatent", latent=str(name)))
        torch.testing.assert_close([each["samples"] for each in server.values(parts, parts[1])], [video, audio])
    shutil.copy(server.base / names[0], server.base / "input" / "av.latent")
    assert torch.equal(server.values(node("LoadLatent", latent="av.latent"))[0]["samples"], video)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "ABSOLUTE/outside", "a\0b"])
def test_a_name_never_leaves_comfyuis_folders(server, name):
    name, samples = name.replace("ABSOLUTE", str(server.base)), server.given({"samples": torch.zeros(1, 16, 1, 2, 2)})
    for saver in (
        node("SaveVideoLatent", samples=samples, filename_prefix=name),
        node("TiledDecodeToVideo", samples=samples, vae=VAE, format="png", filename_prefix=name),
    ):
        with pytest.raises(Rejected, match="no name inside the output folder"):
            server.run(prompt_for(saver))
    with pytest.raises(Failed, match="no name inside the output folder"):
        server.run(prompt_for(node("SaveVideoLatent", samples=samples, filename_prefix=server.given(name))))
    assert not any(server.base.glob("outside*"))
    tvv.write_latent(server.base / "secret.latent", torch.zeros(1, 16, 1, 2, 2))
    with pytest.raises(Failed, match="is not among"):
        server.values(node("LoadVideoLatent", latent=server.given(f"input/{name}".replace("outside", "secret.latent"))))
