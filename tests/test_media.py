"""Video and latent files."""

import resource
import signal
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.files import read_video, save_yuv
from support.models import distance
from tiled_video_vae import FileError, InputError
from tiled_video_vae.media.latent_file import read_latent, write_latent
from tiled_video_vae.media.video_reader import VideoReader
from tiled_video_vae.media.video_writer import Sound, write_video

COLOURS = torch.tensor([[0, 0, 0], [1, 1, 1], [0.9, 0.1, 0.1], [0.1, 0.8, 0.2], [0.2, 0.3, 0.9], [0.5, 0.5, 0.5]])


def flat_frames(height=34, width=50):
    return COLOURS[:, None, None].expand(-1, height, width, -1)


def read(path):
    with VideoReader(path, 1000) as reader:
        return (reader.frames(0, reader.shape[0]) + 1) / 2


@pytest.mark.parametrize("matrix", ["bt709", "bt601", "bt2020"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("bits", "steps"), [(8, 1.5), (10, 0.5)])
def test_colours_are_read_rightly(tmp_path, bits, steps, full_range, matrix):
    rgb = flat_frames(33, 51)
    assert distance(read(save_yuv(tmp_path / "clip.mkv", rgb, bits, full_range, matrix)), rgb) < steps / 255


@pytest.mark.parametrize(("width", "matrix"), [(64, "bt601"), (1280, "bt709")])
def test_an_untagged_video_is_read_as_players_read_it(tmp_path, width, matrix):
    rgb = flat_frames(16, width)
    assert distance(read(save_yuv(tmp_path / "clip.mkv", rgb, matrix=matrix, tagged=False)), rgb) < 1.5 / 255


@pytest.mark.parametrize(("degrees", "corner"), [(90, (0, -1)), (180, (-1, -1)), (270, (-1, 0))])
def test_a_phone_clip_is_turned_upright(tmp_path, degrees, corner):
    rgb = torch.zeros(2, 32, 48, 3)
    rgb[:, :8, :8] = 1  # top left, as stored
    frames = read(save_yuv(tmp_path / "phone.mp4", rgb, rotation=degrees, codec="h264"))
    assert frames.shape[1:3] == ((32, 48) if degrees == 180 else (48, 32))
    assert frames[0][corner].min() > 0.99


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [
        ("a.mp4", "h264", "yuv420p"),
        ("a.mp4", "h264", "yuv420p10le"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.mov", "png", "rgba"),
        ("a.mkv", "ffv1", "gray"),
        ("a.mkv", "ffv1", "gbrp10le"),
        ("a.mkv", "ffv1", "yuva420p"),
    ],
)
def test_other_pixel_formats(tmp_path, name, codec, form):
    greys = torch.tensor([0, 64, 200, 255], dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 18, 34, 3)
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=8, width=34, height=18, pix_fmt=form)
        for grey in greys:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(grey.contiguous().numpy(), format="rgb24")))
        container.mux(stream.encode(None))
    assert distance(read(tmp_path / name) * 255, greys) < 3


def test_frames_are_read_in_any_order_under_any_name(tmp_path):
    path = save_yuv(tmp_path / "clip.mkv", flat_frames(), rate=Fraction(30000, 1001)).rename(
        tmp_path / "concat:é %d.mkv"
    )
    with VideoReader(path, 1000) as reader:
        assert (reader.shape, reader.frame_rate) == ((6, 34, 50, 3), Fraction(30000, 1001))
        for lo, hi in (0, 2), (3, 6), (1, 3):
            assert distance(reader.frames(lo, hi)[:, 0, 0], COLOURS[lo:hi] * 2 - 1) < 0.02


@pytest.mark.parametrize("content", [None, b"", b"not a video" * 50])
def test_what_is_no_video(tmp_path, content):
    if content is not None:
        (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(FileError, match=r"clip\.mp4 (cannot be read as a video|holds no video)"):
        VideoReader(tmp_path / "clip.mp4", 10)


def test_a_written_video_is_bt709_and_says_so(tmp_path):
    write_video(tmp_path / "out.mp4", (flat_frames() * 2 - 1).split(4), 29.97, "best")
    with av.open(str(tmp_path / "out.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        assert container.streams.video[0].average_rate == Fraction(2997, 100)
        luma = torch.tensor([float(frame.to_ndarray()[8, 8]) for frame in container.decode(video=0)])
    assert distance(luma, 16 + 219 * COLOURS @ torch.tensor([0.2126, 0.7152, 0.0722])) < 1.5
    assert distance(read(tmp_path / "out.mp4"), flat_frames()) < 3 / 255


@pytest.mark.parametrize(("rate", "channels"), [(48000, 2), (24000, 1), (37000, 6)])
def test_sound_is_in_sync_and_cut_to_the_picture(tmp_path, rate, channels):
    waveform, frames = torch.zeros(channels, 5 * rate), -torch.ones(48, 16, 16, 3)
    waveform[:, 3 * rate // 2 : 8 * rate // 5] = torch.sin(torch.arange(8 * rate // 5 - 3 * rate // 2) * 0.2) / 2
    frames[36:] = 1  # the beep and the flash start at 1.5 s
    write_video(tmp_path / "out.mp4", frames.split(7), 24, sound=Sound(waveform, rate))
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.streams.audio[0].channels == channels
        assert container.duration / av.time_base == pytest.approx(2, abs=0.05)
        loud = next(frame for frame in container.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.2)
        assert loud.time + np.argmax(np.abs(loud.to_ndarray()[0]) > 0.2) / loud.sample_rate == pytest.approx(
            1.5, abs=0.003
        )
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert next(frame.time for frame in container.decode(video=0) if frame.to_ndarray()[0, 0] > 128) == 1.5


@pytest.mark.parametrize(
    "settings", [{"frame_rate": 0}, {"quality": "ultra"}, {"sound": Sound(torch.full((1, 9), torch.nan), 8000)}]
)
def test_bad_settings_are_refused_before_any_frame_is_made(tmp_path, settings):
    with pytest.raises(InputError):
        write_video(
            tmp_path / "out.mp4", iter(lambda: pytest.fail("work started"), None), **{"frame_rate": 24, **settings}
        )


@contextmanager
def disk_full_after(size_bytes):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, slabs: write_video(path, slabs, 24),
        lambda path, slabs: write_latent(path, (8, 128, 1280, 3), slabs),
    ],
)
def test_a_full_disk_or_a_cancel_leaves_the_earlier_file_and_no_other(tmp_path, write):
    def slabs(cancel):
        yield from torch.rand(10, 8, 128, 128, 3, generator=torch.Generator().manual_seed(0))
        if cancel:
            raise KeyboardInterrupt

    path = tmp_path / "result"
    path.write_bytes(b"earlier")
    with pytest.raises(FileError, match="cannot be written.*disk space"), disk_full_after(20_000):
        write(path, slabs(cancel=False))
    with pytest.raises(KeyboardInterrupt):
        write(path, slabs(cancel=True))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_a_latent_written_in_pieces_is_plain_safetensors(tmp_path):
    samples = torch.randn(2, 3, 7, 4, 5, generator=torch.Generator().manual_seed(0))
    write_latent(tmp_path / "a.latent", samples.shape, samples.split(3, dim=2), 24, Fraction(30000, 1001))
    stored = load_file(tmp_path / "a.latent")
    assert torch.equal(stored["latent_tensor"], samples) and stored["latent_format_version_0"].numel() == 0
    assert read_latent(tmp_path / "a.latent")[1:] == (24, Fraction(30000, 1001))


def test_an_unmarked_latent_is_scaled_as_comfyui_scales_it(tmp_path):
    save_file({"latent_tensor": torch.full((1, 4, 2, 2), 0.18215)}, tmp_path / "old.latent")
    assert distance(read_latent(tmp_path / "old.latent").samples, torch.ones(1, 4, 2, 2)) < 1e-6


def test_rgb_survives_a_round_trip_through_pyav(tmp_path):
    write_video(tmp_path / "out.mp4", [flat_frames() * 2 - 1], 24)
    assert distance(read_video(tmp_path / "out.mp4"), flat_frames() * 255) <= 4
