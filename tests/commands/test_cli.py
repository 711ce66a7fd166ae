"""The command line, as a user runs it."""

import re
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiled_video_vae as tvv
from support.files import read_video, save, save_frames, save_yuv
from support.models import distance, latent, small_vae
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.media.latent_files.latent_file import write_slabs
from tiled_video_vae.media.reading.video_file import VideoFile
from tiled_video_vae.tiling.device.copier import Copier
from tiled_video_vae.vae.synthetic import random_vae


def shapes_video(frames, height, width):
    source = moving_shapes(frames, height, width, seed=1)
    save_yuv(Path("clip.mkv"), (source.movedim(0, 3) + 1) / 2, bits=10)
    return source


def test_demo(run):
    text = run("demo --frames 5 --device cpu")
    assert all(float(figure) < 5e-4 for figure in re.search(r"two: (\S+) in the latent, (\S+) in", text).groups())
    one, many = (float(figure) for figure in re.findall(r"decode, .* ([\d.]+) MiB", text))
    assert many < one / 3
    video = read_video("demo.mp4") / 127.5
    assert all(label.max() > 1.5 for label in video[:, 192:].chunk(3, dim=2))
    source, *results = video[:, :192].chunk(3, dim=2)
    assert source.shape == (5, 192, 256, 3) and all(psnr_db(result - source) > 25 for result in results)
    assert DEMO_VAE.stat().st_size < 4e6


def test_demo_on_the_users_own_files(run):
    shapes_video(12, 70, 99)
    save(Path("ltx.safetensors"), small_vae("ltx2.3", torch.float32).weights.plain_tensors())
    assert "Dropped the last 3" in run("demo --vae ltx.safetensors --video clip.mkv -o out/own.mp4")
    assert read_video("out/own.mp4").shape == (9, 64 + 16, 3 * 96, 3)


def test_a_video_to_a_latent_and_back(run):
    source = shapes_video(14, 51, 67)
    text = run("encode clip.mkv --vae DEMO --extra-frames pad --tile-frames 2 --tile-size 32 --device cpu")
    assert "Cropped from 67 x 51 to 64 x 48" in text
    source = source[None, :, :, 1:49, 1:65]
    expected = tvv.load(DEMO_VAE, "cpu").encode(source, extra_frames="pad")
    assert distance(load_file("clip.latent")["latent_tensor"], expected) < 0.02 * expected.abs().max()
    assert "14 frames at 25 per second" in run("decode clip.latent --vae DEMO --tile-frames 2")
    assert psnr_db(read_video("clip.decoded.mp4") / 127.5 - 1 - source[0].movedim(0, 3)) > 24


def test_decode_takes_conditioning_overlap_and_batches(run):
    vae = small_vae("ltx0.9.5", torch.float32)
    save(Path("ltx.safetensors"), vae.weights.plain_tensors())
    z = latent(vae, 5, 2, 2, batch=2)
    write_slabs(Path("z.latent"), z.shape, [z])
    text = run("decode z.latent --vae ltx.safetensors --timestep 0.1 --noise-scale 0.2 --seed 7 --temporal-overlap 1")
    assert "Approximate" in text and "Timestep 0.1, noise scale 0.2, seed 7" in text
    assert len(read_video("z.decoded.mp4")) == 66
    assert "Timestep conditioned: yes" in run("inspect ltx.safetensors")


def test_duration_and_pixel_shape_survive_a_round_trip(run):
    frames, times = torch.rand(13, 16, 16, 3), [*range(7), *range(10, 40, 5)]
    save_frames(Path("clip.mp4"), frames, "h264", "yuv420p", rate=30, times=times, pixel_aspect=Fraction(2))
    assert "bt601 is assumed" in run("encode clip.mp4 --vae DEMO")
    assert "assumed" not in run("encode clip.mp4 --vae DEMO --colour-matrix bt709 --colour-range limited")
    run("encode clip.mp4 --vae DEMO --extra-frames pad")
    run("decode clip.latent --vae DEMO")
    with av.open("clip.mp4") as source, av.open("clip.decoded.mp4") as result:
        assert result.streams.video[0].display_aspect_ratio == source.streams.video[0].display_aspect_ratio == 2
        assert result.duration == pytest.approx(36 / 30 * av.time_base, rel=0.001)


def test_alpha_reaches_an_rgba_vae_and_its_loss_is_told(run):
    layout = replace(small_vae("wan2.1").layout, input_channels=4, output_channels=4)
    vae, rgba = random_vae(layout, "cpu", torch.float32), (torch.rand(5, 16, 16, 4) * 255).round() / 255
    save(Path("rgba.safetensors"), vae.weights.plain_tensors())
    save_frames(Path("clip.mov"), rgba, "png", "rgba")
    assert "alpha channel is left out" in run("encode clip.mov --vae DEMO")
    assert "alpha" not in run("encode clip.mov --vae rgba.safetensors")
    assert distance(load_file("clip.latent")["latent_tensor"], vae.encode(rgba.movedim(3, 0)[None] * 2 - 1)) < 1e-3
    assert "alpha channel is left out" in run("decode clip.latent --vae rgba.safetensors")


def test_other_tools_latent_files(run):
    z = latent(small_vae("wan2.1"), 2, 2, 2, dtype=torch.float32).to(torch.float8_e4m3fn)
    save_file({"latent_tensor": z}, "unmarked.latent")
    write_slabs(Path("marked.latent"), z.shape, [z])
    text = run("decode unmarked.latent --vae DEMO")
    assert "divided by 0.18215" in text and "--no-rescale" in text and "16 is assumed" in text
    assert "divided" not in run("decode unmarked.latent --vae DEMO --no-rescale") + run(
        "decode marked.latent --vae DEMO"
    )
    assert torch.equal(read_video("unmarked.decoded.mp4"), read_video("marked.decoded.mp4"))
    write_slabs(Path("flat.latent"), (16, 16, 2, 2), [torch.zeros(16, 16, 2, 2)])
    assert "read as 16 still images" in run("decode flat.latent --vae DEMO")


def test_too_long_a_video_is_refused_with_its_true_length_before_it_is_decoded(run, monkeypatch):
    Path("long.y4m").write_bytes(b"YUV4MPEG2 W8 H8 F25:1 Cmono\n" + (b"FRAME\n" + bytes(64)) * 150_000)
    monkeypatch.setattr(VideoFile, "frames", None)
    assert "150000 frames" in run("encode long.y4m --vae DEMO", status=1)


def test_inspect_gives_decimals_for_fractions_only(run):
    facts = tvv.ClipFacts(frame_rate=Fraction(25), pixel_aspect=Fraction(4, 3), family="Wan 2.1/2.2")
    tvv.write_latent("z.latent", torch.zeros(1, 16, 1, 2, 2), facts=facts)
    assert "Frame rate: 25\nPixel aspect: 4/3 (1.3333)\nFamily: Wan 2.1/2.2\n" in run("inspect z.latent")


def test_plan_and_inspect(run):
    text = run("plan --family wan2.1 --frames 81 --height 720 --width 1280 --memory-gib 0.5 --device meta")
    assert "[1, 16, 21, 90, 160]" in text and float(re.search(r"Working memory (\S+)", text)[1]) <= 0.5
    assert "Dropped the last 3" in run("plan --vae DEMO --encode --frames 120 --height 64 --width 64")
    assert "VAE: Wan 2.1" in run("inspect DEMO")
    save(Path("taew2_1.safetensors"), small_vae("taew2_1", torch.float32).weights.plain_tensors())
    assert "normalised (assumed" in run("inspect taew2_1.safetensors")
    assert "raw (as set" in run("inspect taew2_1.safetensors --latent-scaling raw")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("decode z.latent --vae DEMO -o kept.mp4", "48 channels"),
        ("decode kept.mp4 --vae DEMO -o new.mp4", "is text, not a latent file"),
        ("decode clip.mkv --vae DEMO", "is a Matroska or WebM video, not a latent file"),
        ("decode z.pth --vae DEMO", "holds no video latent"),
        ("decode cut.latent --vae DEMO", "cut short"),
        ("decode . --vae DEMO", "is a folder"),
        ("encode . --vae DEMO -o kept.mp4", "is a folder"),
        ("encode z.latent --vae DEMO -o new.latent", "it is a safetensors file"),
        ("decode DEMO --vae DEMO -o kept.mp4", "is a model, not a latent"),
        ("decode z.latent --vae DEMO -o z.latent", "also an input"),
        ("decode z.latent --vae DEMO -o z.webm", "End it in .mp4"),
        ("decode z.latent --vae DEMO --tile-frames 2 --temporal-overlap 2", "must be smaller"),
        ("decode z.latent --vae DEMO --device abacus", "cannot be used"),
        ("encode clip.mkv --vae DEMO -o kept.mp4 --memory-gib 0.000001", "smallest that works"),
        ("encode clip.mkv --vae DEMO -o kept.mp4 --extra-frames error", "4n \\+ 1"),
        ("encode clip.mkv --vae DEMO -o kept.mp4/inside", "cannot be written"),
        ("encode clip.mkv --vae missing.gguf", "missing.gguf cannot be read"),
        ("plan --family ltx2 --frames 200001 --height 64 --width 64", "past the limits"),
    ],
)
def test_a_failed_command_says_why_and_damages_nothing(run, line, message):
    shapes_video(2, 16, 16)
    write_slabs(Path("z.latent"), (1, 48, 1, 2, 2), [torch.zeros(1, 48, 1, 2, 2)])
    torch.save(torch.zeros(1), "z.pth")
    Path("cut.latent").write_bytes(Path("z.latent").read_bytes()[:-9])
    Path("kept.mp4").write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.search(f"error: .*{message}", run(line, status=1))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_check_passes_here_and_fails_on_a_faulty_backend(run, monkeypatch, device):
    text = run(f"check --family taew2_1 --device {device}")
    assert "All checks passed" in text and "Probed" in text
    monkeypatch.setattr(Copier, "download", lambda _, target, source: target.zero_())  # which only parking uses here
    text = run("check --family taew2_1 --device cpu --kernels plain", status=1)
    assert (
        re.findall(r"^(.*?) +\w+code .*FAILED: wrong values", text, re.MULTILINE)
        == ["streamed, parked, short of memory"] * 2
    )
