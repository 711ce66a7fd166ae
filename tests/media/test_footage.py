"""A video is read as a player shows it. FFmpeg's own filters, or the standards' formulas, say what that is."""

import os
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from support.files import COLOURS, flat_frames, save_frames, save_yuv, set_display_matrix
from support.models import distance
from support.system import NOT_UNICODE, needs_any_name, needs_colons
from tiled_video_vae import FileError
from tiled_video_vae.media.reading.colour import Colour
from tiled_video_vae.media.reading.footage import Selection, footage_of
from tiled_video_vae.media.reading.video_reader import VideoReader
from tiled_video_vae.notices import warning_texts


def noise(frames):
    return torch.rand(frames, 32, 48, 3, generator=torch.Generator().manual_seed(0))


def read(path, colour=None):
    """The frames in [0, 1], and the reader."""
    with VideoReader(path, 1000, colour) as reader:
        return (reader.frames(0, reader.shape[0]) + 1) / 2, reader


@pytest.mark.parametrize("matrix", ["bt709", "bt601", "bt2020"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("bits", "steps"), [(8, 1.5), (10, 0.5)])
def test_colours_are_read_rightly(tmp_path, bits, steps, full_range, matrix):
    rgb = flat_frames(33, 51)
    frames, reader = read(save_yuv(tmp_path / "clip.mkv", rgb, bits, full_range, matrix))
    assert distance(frames, rgb) < steps / 255 and not warning_texts(reader.notices)


@pytest.mark.parametrize(
    ("size", "matrix"), [((832, 480), "bt601"), ((480, 832), "bt601"), ((16, 1280), "bt709"), ((720, 720), "bt709")]
)
def test_an_untagged_video_is_read_as_players_read_it_and_the_guess_is_told(tmp_path, size, matrix):
    rgb = flat_frames(*size)[2:4]
    frames, reader = read(save_yuv(tmp_path / "clip.mkv", rgb, matrix=matrix, tags=(2, 0)))
    assert distance(frames, rgb) < 1.5 / 255 and f"{matrix} is assumed" in warning_texts(reader.notices)[0]


@pytest.mark.parametrize("tags", [(2, 0), (1, 1), (8, 1)], ids=["none", "wrong", "YCgCo"])
def test_the_users_word_overrides_guesses_and_tags(tmp_path, tags):
    path = save_yuv(tmp_path / "clip.mkv", flat_frames(), full_range=True, matrix="bt2020", tags=tags)
    frames, reader = read(path, Colour("bt2020", "full"))
    assert distance(frames, flat_frames()) < 1.5 / 255 and not warning_texts(reader.notices)
    if tags[0] == 8:
        with pytest.raises(FileError, match="YCgCo.*colour_matrix"):
            read(path)


@pytest.mark.parametrize(
    ("name", "codec", "form", "full_range"),
    [
        ("a.mp4", "h264", "yuv420p", False),
        ("a.mp4", "h264", "yuv420p", True),
        ("a.ts", "h264", "yuv420p10le", True),
        ("a.webm", "vp9", "yuv420p", True),
        ("a.avi", "mjpeg", "yuvj420p", True),
        ("a.mov", "mjpeg", "yuvj422p", True),
        ("a.mov", "prores", "yuv422p10le", False),
        ("a.mov", "png", "rgba", True),
        ("a.mkv", "ffv1", "gray", True),
        ("a.mkv", "ffv1", "gbrp10le", True),
        ("a.mkv", "ffv1", "yuva420p", False),
    ],
)
def test_other_codecs_and_pixel_formats(tmp_path, name, codec, form, full_range):
    greys = torch.tensor([0, 64, 200, 255]).view(-1, 1, 1, 1).expand(-1, 18, 34, 3) / 255
    frames, reader = read(save_frames(tmp_path / name, greys, codec, form, full_range=full_range))
    assert distance(frames, greys) < 3 / 255 and reader.frame_rate == 25
    assert not any("cut short" in note or "varies" in note for note in warning_texts(reader.notices))


@pytest.mark.parametrize(
    ("matrix", "filters"),
    [
        ((0, 1, -1, 0), ["transpose=clock"]),
        ((-1, 0, 0, -1), ["hflip", "vflip"]),
        ((0, -1, 1, 0), ["transpose=cclock"]),
        ((-1, 0, 0, 1), ["hflip"]),
        ((1, 0, 0, -1), ["vflip"]),
        ((0, 1, 1, 0), ["transpose=cclock_flip"]),
        ((0, -1, -1, 0), ["transpose=clock_flip"]),
    ],
)
def test_every_orientation(tmp_path, matrix, filters):
    """The filters are those that the ffmpeg program inserts for each matrix."""
    path = save_frames(tmp_path / "phone.mp4", noise(1), "h264", "yuv444p", pixel_aspect=Fraction(2))
    stored = av.VideoFrame.from_ndarray((read(path)[0][0] * 255).round().byte().numpy(), format="rgb24")
    graph = av.filter.Graph()
    source = graph.add_buffer(width=48, height=32, format="rgb24", time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*each.split("=")) for each in filters), graph.add("buffersink")).configure()
    graph.push(stored)
    frames, reader = read(set_display_matrix(path, *matrix))
    assert (
        distance(frames[0] * 255, torch.tensor(graph.pull().reformat(format="gbrp").to_ndarray(format="rgb24"))) < 0.51
    )
    assert reader.pixel_aspect == (2 if matrix[0] else Fraction(1, 2))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "vp9"), ("a.mkv", "h264"), ("a.mp4", "h264"), ("a.ts", "h264"), ("a.mov", "mjpeg")]
)
def test_a_variable_rate_keeps_its_duration(tmp_path, name, codec):
    times = [*range(15), *range(15, 58, 3)]  # in thirtieths
    form = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    path = save_frames(tmp_path / name, noise(30), codec, form, rate=30, times=times)
    with footage_of(path, Selection(), lambda *_: None) as footage:
        assert footage.facts.frame_rate == 30 and footage.shape[0] == pytest.approx(58, abs=2)
        assert any("frame rate varies" in notice.text() for notice in footage.notices)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi", "a.flv", "a.ts"])
@pytest.mark.parametrize("rate", [Fraction(24000, 1001), Fraction(120)])
def test_a_whole_file_with_longer_sound_keeps_its_rate_and_gets_no_warning(tmp_path, name, rate):
    frames, reader = read(save_frames(tmp_path / name, noise(40), "h264", "yuv420p", rate=rate, sound_seconds=3))
    assert len(frames) == 40 and reader.frame_rate == pytest.approx(rate, rel=1e-3)
    assert all(" tag" in note for note in warning_texts(reader.notices)), warning_texts(reader.notices)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "h264"), ("a.webm", "vp9"), ("a.mp4", "h264"), ("a.avi", "mpeg4"), ("a.flv", "h264")]
)
@pytest.mark.parametrize("share", [0.3, 0.7, 0.9])
def test_a_file_that_is_cut_short_says_so(tmp_path, name, codec, share):
    path = save_frames(tmp_path / name, noise(60), codec, "yuv420p")
    os.truncate(path, int(share * path.stat().st_size))
    try:
        said = " ".join(warning_texts(read(path)[1].notices))
    except FileError as error:
        said = str(error)
    assert "cut short" in said


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [
        ("a.mov", "png", "rgba"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_alpha_is_read(tmp_path, name, codec, form):
    rgba = torch.cat([flat_frames(), torch.linspace(1, 0, 6).view(-1, 1, 1, 1).expand(-1, 34, 50, 1)], dim=3)
    assert distance(read(save_frames(tmp_path / name, rgba, codec, form))[0], rgba) < 4 / 255


@pytest.mark.parametrize(
    "name",
    [
        "é %d.mkv",
        pytest.param("concat:é %d.mkv", marks=needs_colons),
        pytest.param(f"{NOT_UNICODE}.mkv", marks=needs_any_name),
    ],
)
def test_frames_are_read_in_any_order_under_any_name(tmp_path, name):
    path = save_yuv(tmp_path / "clip.mkv", flat_frames(), rate=Fraction(30000, 1001)).rename(tmp_path / name)
    with VideoReader(path, 1000) as reader:
        assert (reader.shape, reader.frame_rate) == ((6, 34, 50, 3), Fraction(30000, 1001))
        for lo, hi in (0, 2), (3, 6), (1, 3):
            assert distance(reader.frames(lo, hi)[:, 0, 0], COLOURS[lo:hi] * 2 - 1) < 0.02


def test_only_the_given_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_frames(tmp_path / "other.ts", noise(3), "h264", "yuv420p")
    lists = {
        "list.mp4": "ffconcat version 1.0\nfile other.ts\n",
        "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    }
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(FileError, match="is a playlist"):
            read(tmp_path / name)
    for name, grey in ("%d.png", 255), ("1.png", 0), ("2.png", 0):
        Image.new("RGB", (16, 16), (grey,) * 3).save(tmp_path / name)
    assert torch.equal(read(tmp_path / "%d.png")[0], torch.ones(1, 16, 16, 3))


def test_animated_pictures_are_read_or_named(tmp_path):
    first, *rest = (Image.fromarray(np.full((16, 16, 3), grey, np.uint8)) for grey in (0, 128, 255))
    for name in "a.gif", "a.png", "a.webp":
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=100, lossless=True)
        try:
            frames, reader = read(tmp_path / name)
        except FileError as error:
            assert name == "a.webp" and "is an animated" in str(error) and "Save it as MP4" in str(error)
        else:
            assert (frames[:, 0, 0] * 255).round().tolist() == [
                [0] * 3,
                [128] * 3,
                [255] * 3,
            ] and reader.frame_rate == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("clip.mp4", None, "cannot be read .(No such file|File not found|The system cannot find)"),
        ("clip.mp4", b"", "is empty"),
        ("clip.mp4", b"not a video" * 50, "is text"),
        ("notes.txt", b"A line of prose.\n" * 200, "is text"),
        ("notes.nfo", b"A line of prose.\n" * 200, "is text"),
        ("clip.mp4", b"\x10\0\0\0\0\0\0\0{" + b" " * 99, "is a safetensors file"),
        ("clip.mp4", b"\1\2\3" * 999, "damaged, cut short or of another kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_video(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message):
        VideoReader(tmp_path / name, 10)
