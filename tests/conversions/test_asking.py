"""What the VAE, the file or the sound can tell is not guessed, and a guess is called one."""

import random
import warnings
import wave
from fractions import Fraction
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tiled_video_vae as tvv
from support.files import read_video, save
from support.models import small_vae
from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.to_video import VideoConversion, VideoOutput
from tiled_video_vae.media.reading.sound import Sound
from tiled_video_vae.notices import warning_texts
from tiled_video_vae.vae.families.registry import RELEASED

pytestmark = pytest.mark.filterwarnings("ignore::tiled_video_vae.TiledVAEWarning")


@pytest.mark.parametrize("family", ["wan2.1", "hunyuan1.5"])
@pytest.mark.parametrize("key", ["latent_tensor", "latents"])
@pytest.mark.parametrize("axes", [(16, 32), (32, 16)])
def test_the_vae_in_hand_says_which_of_four_axes_holds_the_channels(tmp_path, family, key, axes):
    vae = small_vae(family, torch.float32)
    values = {key: torch.randn(*axes, 1, 1), "latent_format_version_0": torch.zeros(0)}
    safetensors.torch.save_file(values, tmp_path / "z.latent")
    is_a_clip = axes[0] == vae.latent_channels
    for latent in tmp_path / "z.latent", tvv.read_latent(tmp_path / "z.latent"), values[key]:
        result = tvv.decode_file(vae, latent, tmp_path / "a.mkv")
        assert len(read_video(result.path)) == (4 * axes[1] - 3 if is_a_clip else axes[0])
    # With no VAE at hand, they are read as they were before there was a family of 32 channels.
    assert tvv.read_latent(tmp_path / "z.latent").samples.ndim == (5 if axes[0] == 16 else 4)


@pytest.mark.parametrize(
    ("fps", "expected"), [(25, 25), (23.976, Fraction(24000, 1001)), (torch.tensor([30.0]), 30), (0, 16), ("x", 16)]
)
def test_a_trainers_frame_rate_is_used(run, fps, expected):
    torch.save({"latents": torch.zeros(16, 2, 2, 2), "fps": fps}, "z.pt")
    assert f"at {float(expected):g} per second" in run("decode z.pt --vae DEMO")


def test_an_audio_part_gives_the_frame_rate(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        rate, latent_frames = rng.choice([24, 25, 30, 48, 50]), rng.randrange(13, 60)
        audio = torch.zeros(1, 8, round((8 * latent_frames - 7) / rate * 25), 16)  # as ComfyUI makes it
        tvv.write_latent(tmp_path / "z.latent", torch.zeros(1, 128, latent_frames, 1, 1), audio=audio)
        assert tvv.read_latent(tmp_path / "z.latent").facts.frame_rate == rate


@pytest.mark.parametrize(
    ("family", "asked", "seconds", "rate", "told"),
    [
        ("ltx2.3", 0, 10, 25, []),
        ("ltx2.3", 24, 10, 24, ["10.4 s, but the sound 10.0 s. They agree with frame_rate at 25"]),
        ("ltx2.3", 24, 10.4, 24, []),
        ("ltx2.3", 0, 60, 24, ["24 is assumed"]),
        ("wan2.1", 0, 10, 16, ["16 is assumed", "They agree with frame_rate at 25"]),  # its sound is from elsewhere
    ],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_sound_that_was_made_with_the_clip_gives_the_frame_rate(
    tmp_path, family, asked, seconds, rate, told, in_a_file
):
    frames = HeldFrames(torch.zeros(249, 16, 16, 3), latent_format=RELEASED[family].latent_format)
    sound = Sound(torch.zeros(1, int(8000 * seconds)), 8000)
    if in_a_file:
        sound = tmp_path / "sound.wav"
        with wave.open(str(sound), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(2 * int(8000 * seconds)))
    places = {"path": tmp_path / "a.mp4", "parts_parent": tmp_path}
    conversion = VideoConversion(
        frames, VideoOutput(**places, format="h264", quality="low", frame_rate=asked, audio=sound)
    )
    texts = [text for text in warning_texts(frames.notices) if "before the video" not in text]
    assert conversion.encoding.rate == rate and all(words in text for words, text in zip(told, texts, strict=True))


@pytest.mark.parametrize(("name", "is_a_guess"), [("taew2_1", False), ("lighttaew2_1", False), ("preview", True)])
def test_a_tiny_vae_whose_name_says_nothing_is_called_a_guess(tmp_path, name, is_a_guess):
    path = tmp_path / f"{name}.safetensors"
    save(path, small_vae("taew2_1", torch.float32).weights.plain_tensors())
    for scaling, expected in ("auto", is_a_guess), ("raw", False):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tvv.load(path, "cpu", latent_scaling=scaling).decode(torch.zeros(1, 16, 1, 1, 1))
        assert any("It is a guess" in str(each.message) for each in caught) == expected


@pytest.mark.parametrize(
    ("frames", "words"), [("61:", "The last of 62 frames"), ("3:4", "Frame 3 of 62, counting from 0")]
)
def test_one_frame_is_named_in_plain_words(run, frames, words):
    tvv.write_latent(Path("z.latent"), torch.zeros(1, 16, 17, 2, 2), tvv.ClipFacts(frames=62))
    assert words in run(f"decode z.latent --vae DEMO --frames {frames}")


def test_a_latent_of_minimax_h3_is_named_and_no_file_is_read_otherwise_for_it(run):
    tvv.write_latent("z.latent", torch.zeros(1, 24, 7, 2, 2))
    assert "by its channels: MiniMax H3" in run("inspect z.latent")
    assert "It comes from MiniMax H3" in run("decode z.latent --vae DEMO", status=1)
    for shape, axes in ((24, 32, 1, 1), 4), ((24, 7, 1, 1), 4), ((32, 24, 1, 1), 5):
        torch.save({"latents": torch.zeros(shape)}, "z.pt")
        assert tvv.read_latent("z.pt").samples.ndim == axes
