"""New frames after an earlier video, which must not become worse. FFmpeg makes that video, and judges the result."""

import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from support.ffmpeg import ffmpeg, make, needs_ffmpeg, pictures_in, probe, seen
from support.files import beeps, extend, record_frames
from support.models import distance
from tiled_video_vae import ClipFacts
from tiled_video_vae.media.reading.sound import Sound

pytestmark = needs_ffmpeg
COLOURS = torch.rand(54, 1, 1, 3, generator=torch.Generator().manual_seed(0)).expand(-1, 16, 64, -1) * 0.8 + 0.1
TAGS = "color_primaries color_transfer color_space color_range sample_aspect_ratio"
TAG_SETS = [  # primaries, transfer, matrix
    ("bt709", "bt709", "bt709"),
    ("bt2020", "arib-std-b67", "bt2020nc"),
    ("bt2020", "smpte2084", "bt2020nc"),
    ("bt470bg", "smpte170m", "bt470bg"),
]


def tagged(path, frames, tags=TAG_SETS[0], colour_range="tv", aspect="1", codec="libx264 -crf 5 -pix_fmt yuv420p"):
    primaries, transfer, matrix = tags
    filters = f"-vf scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={colour_range},setsar={aspect}"
    labels = f"-color_primaries {primaries} -color_trc {transfer} -colorspace {matrix} -color_range {colour_range}"
    return make(path, frames, f"{filters} -c:v {codec} {labels}", rate="24")


def beep(seconds, at, channels=1, rate=48000):
    waveform = torch.zeros(channels, round(seconds * rate))
    waveform[:, round(at * rate) :][:, : rate // 25] = torch.sin(torch.arange(rate // 25) * 6000 / rate) / 2
    return Sound(waveform, rate)


@pytest.mark.parametrize("seed", range(4))
def test_its_tags_and_its_pixel_shape_are_kept(tmp_path, seed):
    rng = random.Random(seed)
    settings = TAG_SETS[seed], rng.choice(["tv", "pc"]), ["4/3", "1", "10/11", "2"][seed]
    first = tagged(tmp_path / "first.mp4", COLOURS[:4], *settings)
    out = tmp_path / rng.choice(["out.mp4", "out.h265.mp4"])
    warnings, said = extend(first, out, COLOURS[4:7], quality="best")
    assert seen(out, TAGS).replace("None", "1:1") == seen(first, TAGS)
    assert distance(pictures_in(out), torch.cat([pictures_in(first), COLOURS[4:7]])) < 6 / 255
    assert "encoded again, which loses a little" in warnings and "7 frames, 0.29 s" in said


def test_what_cannot_be_kept_is_a_warning(tmp_path):
    first = tagged(tmp_path / "a.mov", COLOURS[:3], codec="prores_ks -pix_fmt yuv422p10le -timecode 01:00:00:00")
    ffmpeg(f"-i {first} -f lavfi -i sine=d=1:r=192000 -map 0:v -map 1 -map 1 -c:v copy -c:a pcm_s16le {tmp_path}/b.mov")
    facts = ClipFacts(colour_transfer="arib-std-b67", pixel_aspect=Fraction(2))
    warnings, _ = extend(tmp_path / "b.mov", tmp_path / "out.mp4", COLOURS[:2], facts=facts)
    for words in "10 bits of colour", "2 sound tracks", "timecode", "192000 Hz", "own arib-std-b67", "pixel shape, 1":
        assert words in warnings


@pytest.mark.parametrize("seed", range(5))
def test_a_trim_is_taken_from_the_file_itself(tmp_path, seed):
    rng = random.Random(seed)
    start, end = (0, 1.3) if seed == 0 else sorted(rng.sample([0, 0.25, 0.52, 1.3, 1.9], 2))
    kept = [number for number in range(48) if start <= number / 24 < end]
    first = record_frames(tmp_path / "first.mp4", COLOURS[:48], sound=beep(2, at=start + 0.1))
    warnings, _ = extend(first, tmp_path / "out.mkv", COLOURS[48:], trim=(start, end))
    assert not warnings and seen(tmp_path / "out.mkv", "r_frame_rate") == "24/1"
    assert distance(pictures_in(tmp_path / "out.mkv"), torch.cat([pictures_in(first)[kept], COLOURS[48:]])) < 1 / 255
    assert beeps(tmp_path / "out.mkv") == pytest.approx([start + 0.1 - kept[0] / 24], abs=0.004)


@pytest.mark.parametrize("name", ["a.mov", "a.mkv", "a_%d.png", "a_%d.exr"])
def test_our_own_frames_are_copied_even_when_trimmed(tmp_path, name):
    seed = record_frames(tmp_path / "seed.mp4", COLOURS[:1])
    first, out = tmp_path / name, tmp_path / f"both_{name}"
    extend(seed, first, COLOURS[1:9])
    trim = (2, 6) if "%" in name else (2 / 24, 6 / 24)  # pictures have no rate here, and each lasts a second
    warnings, said = extend(first, out, COLOURS[9:11], trim=trim, frame_rate=24)
    assert not warnings and "encoded" not in said
    assert torch.equal(pictures_in(out)[:4], pictures_in(first)[2:6]) and len(pictures_in(out)) == 6


def samples_of(path):
    channels = probe(path)["audio"][0]["channels"]
    return np.frombuffer(ffmpeg(f"-i {path} -map 0:a -f f32le -"), "<f4").reshape(-1, channels)


@pytest.mark.parametrize(
    ("own", "new"),
    [
        ((2, 48000), (1, 16000)),
        *(random.Random(seed).sample([(1, 22050), (2, 44100), (6, 48000), (4, 96000)], 2) for seed in range(4)),
    ],
    ids=str,
)
def test_its_channels_and_its_sample_rate_are_kept(tmp_path, own, new):
    seed = record_frames(tmp_path / "seed.mp4", COLOURS[:12])
    first, out = tmp_path / "first.mkv", tmp_path / "out.mkv"
    extend(seed, first, COLOURS[:12], audio=beep(0.5, 0.1, *own))
    warnings, _ = extend(first, out, COLOURS[:12], audio=beep(0.5, 0.2, *new))
    (track,) = probe(out)["audio"]
    assert (track["channels"], int(track["sample_rate"])) == tuple(own)
    assert np.array_equal(samples_of(out)[: own[1]], samples_of(first))
    later = np.abs(samples_of(out)[own[1] :]).max(1)
    assert np.argmax(later > 0.05) / own[1] == pytest.approx(0.2, abs=0.002) and later.max() > 0.3
    assert ("is reduced to" in warnings) == (new[0] > own[0] or new[1] > own[1])


@pytest.mark.parametrize(
    ("seconds", "starts_with", "beep_at", "words"),
    [
        (2, "auto", 0.3, "spans the whole film"),
        (1, "auto", 1.3, ""),
        (9, "auto", 1.3, "set audio_starts_with to earlier_video"),
        (9, "earlier_video", 0.3, "spans the whole film"),
        (2, "new_frames", 1.3, ""),
    ],
)
def test_a_sound_track_can_span_the_whole_film(tmp_path, seconds, starts_with, beep_at, words):
    first, out = record_frames(tmp_path / "first.mp4", COLOURS[:24]), tmp_path / "out.mp4"
    _, said = extend(first, out, COLOURS[:24], audio=beep(seconds, 0.3), audio_starts_with=starts_with)
    assert beeps(out) == pytest.approx([beep_at], abs=0.004) and words in said
    assert float(probe(out)["audio"][0]["duration"]) == pytest.approx(2, abs=0.03)


def test_its_sound_is_not_left_out_of_pictures_without_a_warning(tmp_path):
    first = record_frames(tmp_path / "first.mp4", COLOURS[:3], sound=beep(1, 0))
    warnings, said = extend(first, tmp_path / "out_%d.png", COLOURS[:2])
    assert "the earlier video's is left out" in warnings and "in another format" in said
