"""Footage keeps its time and its colour. The system's FFmpeg makes the files and judges the results."""

import math
import random
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import tiled_video_vae as tvv
from support.ffmpeg import ffmpeg, make, needs_ffmpeg, probe, seen
from support.files import save_frames
from tiled_video_vae.media.reading.footage import Selection, footage_of
from tiled_video_vae.media.reading.sound import read_sound

pytestmark = needs_ffmpeg
LEVELS = 60


def counting(frames):
    """Each picture's grey tells its number, up to whole rounds of `LEVELS`."""
    return ((torch.arange(frames) % LEVELS + 2) / (LEVELS + 4)).view(-1, 1, 1, 1).expand(-1, 16, 16, 3)


def numbers_and_rate(path, trim=(0, math.inf), **selection):
    with footage_of(path, Selection(**selection), lambda *_: None, trim=trim) as footage:
        greys = (footage.frames(0, footage.shape[0]).mean((1, 2, 3)) + 1) / 2
        return (greys * (LEVELS + 4) - 2).round().int().tolist(), footage.facts.frame_rate


@pytest.mark.parametrize("seed", range(12))
def test_at_a_varying_rate_each_picture_shows_at_its_time(tmp_path, seed):
    rng = random.Random(seed)
    gaps = []  # in 600ths of a second: as a phone slows down in the dark, drops frames, or stands still
    while len(gaps) < 45:
        gaps += [rng.choice([20, 20, 20, 25, 40])] * rng.randrange(4, 15) + [rng.choice([20, 40, 600])]
    times = [sum(gaps[:number]) for number in range(45)]
    path = tmp_path / rng.choice(["a.mp4", "a.mkv", "a.mov", "a.ts"])
    save_frames(path, counting(45), "h264", "yuv420p", rate=600, times=times)
    numbers, rate = numbers_and_rate(path)
    assert rate in (15, 24, 30) and abs(len(numbers) - times[-1] / 600 * rate) < 2.5
    for frame, number in enumerate(numbers):
        start, end = times[number] / 600, ([*times, 10**6][number + 1]) / 600
        assert start - 1 / rate < frame / rate < end + 1 / rate
    for count in 2, 17:
        first = rng.randrange(len(numbers) - count)
        assert numbers_and_rate(path, frame_count=count) == (numbers[:count], rate)
        part = numbers[first : first + count], rate
        assert numbers_and_rate(path, first_frame=first, frame_count=count) == part
        assert numbers_and_rate(path, trim=(float(first / rate), float((first + count) / rate))) == part


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_slow_start_does_not_decide_the_rate_of_a_part(tmp_path, name):
    save_frames(tmp_path / name, counting(55), "h264", "yuv420p", rate=60, times=[*range(0, 40, 4), *range(40, 85)])
    assert numbers_and_rate(tmp_path / name, frame_count=5) == ([0, 0, 0, 0, 1], 60)


@pytest.mark.parametrize("cut", ["-ss 1.1 -i PATH -t 1", "-i PATH -t 1.3", "-i PATH -ss 0.7 -t 1.5"])
def test_a_clip_that_was_cut_by_copying_keeps_its_rate_and_its_sound(tmp_path, monkeypatch, cut):
    monkeypatch.chdir(tmp_path)
    beep = "-f lavfi -i aevalsrc=between(t\\,1.25\\,1.29):s=8000:d=2.5"  # with picture 30
    make("whole.mov", counting(LEVELS), "-g 12 -bf 3 -b_strategy 0 -qp 1 -c:a pcm_s16le", rate=24, more_inputs=beep)
    ffmpeg(f"{cut} -c copy cut.mov", path="whole.mov")
    numbers, rate = numbers_and_rate(Path("cut.mov"))
    sound = read_sound(Path("cut.mov"), Fraction(0), len(numbers) / rate)
    beep_frame = int(sound.waveform[0].gt(0.5).nonzero()[0]) / sound.sample_rate * 24
    assert rate == 24 and all(abs(number - numbers[0] - frame) <= 3 for frame, number in enumerate(numbers))
    assert abs(30 - numbers[0] - beep_frame) <= 1


@pytest.mark.parametrize(
    ("coding", "output"),
    [
        ("prores_ks -profile:v 4444 -pix_fmt yuva444p10le a.mov", "b.mov"),
        ("prores_ks -profile:v hq -pix_fmt yuv422p10le a.mov", "b.h265.mp4"),
        ("ffv1 -pix_fmt yuva420p a.mkv", "b.mp4"),
        ("ffv1 -pix_fmt gbrap16le a.mkv", "b.mov"),
        ("libvpx-vp9 -pix_fmt yuva420p a.webm", "b.mp4"),
    ],
)
@pytest.mark.parametrize("alpha", ["1", "0.5"])
def test_tags_survive_whatever_the_pixel_format(run, coding, output, alpha):
    tags = "color_primaries=bt2020:color_trc=smpte2084:colorspace=bt2020nc"
    flags = "-color_primaries bt2020 -color_trc smpte2084 -colorspace bt2020nc"
    ffmpeg(f"-f lavfi -i color=red@{alpha}:64x16:5:1,format=rgba -vf setparams={tags} {flags} -c:v {coding}")
    run(f"encode {coding.split()[-1]} --vae DEMO")
    facts = tvv.read_latent("a.latent").facts
    assert (facts.colour_primaries, facts.colour_transfer) == ("bt2020", "smpte2084")
    run(f"decode a.latent --vae DEMO -o {output}")
    assert seen(output, "color_primaries color_transfer color_space") == "bt2020 smpte2084 bt2020nc"


@pytest.mark.parametrize(("flag", "size"), [("--width 44", (44, 24)), ("--height 22", (40, 22))])
def test_a_side_that_follows_from_the_other_is_even_where_all_of_it_is_kept(run, flag, size):
    ffmpeg("-f lavfi -i testsrc=64x36:5:1 -pix_fmt yuv420p a.mp4")
    run(f"encode a.mp4 --vae DEMO --extra-pixels pad {flag}")
    run("decode a.latent --vae DEMO -o b.mp4")
    (video,) = probe("b.mp4")["video"]
    assert (video["width"], video["height"], video["pix_fmt"]) == (*size, "yuv420p")
