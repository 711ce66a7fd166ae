"""Sources whose size changes or is misjudged, and latents whose axes are in doubt."""

from pathlib import Path

import pytest
import torch

import tiled_video_vae as tvv
from support.ffmpeg import ffmpeg, needs_ffmpeg
from support.files import flat_frames, save_frames, set_display_matrix
from tiled_video_vae.media.reading.video_reader import VideoReader
from tiled_video_vae.notices import warning_texts


@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "size", "pixel_aspect", "rows", "columns"),
    [
        ("webm", "64x128", 1, slice(0, 64), slice(48, 80)),
        ("webm", "64x32", 1, slice(0, 64), slice(0, 128)),
        ("ts", "256x64", 1, slice(16, 48), slice(0, 128)),
        ("ts", "64x64", 2, slice(0, 64), slice(0, 128)),
    ],
)
def test_a_video_that_changes_size_is_not_distorted(tmp_path, monkeypatch, suffix, size, pixel_aspect, rows, columns):
    monkeypatch.chdir(tmp_path)
    codec = "-c:v libvpx" if suffix == "webm" else "-c:v libx264"
    second = f"-vf scale={size},setsar={pixel_aspect} {codec} b.{suffix}"
    ffmpeg(f"-f lavfi -i color=white:s=128x64:d=0.2 {codec} a.{suffix} {second}")
    Path("list").write_text(f"file a.{suffix}\nfile b.{suffix}\n")
    ffmpeg(f"-f concat -i list -c copy both.{suffix}")
    expected = torch.zeros(10, 64, 128, 3)
    expected[:5] = 1
    expected[5:, rows, columns] = 1
    with VideoReader(Path(f"both.{suffix}")) as reader:
        assert (torch.stack(list(reader.pictures())) - expected).abs().max() < 2 / 255
    (told,) = [text for text in warning_texts(reader.notices) if "changes size" in text]
    assert f"from 128 x 64 to {size.replace('x', ' x ')}" in told and ("bars" in told) == (expected.min() == 0)


def test_too_large_a_size_is_refused_with_the_true_size(run):
    save_frames(Path("wide.mp4"), flat_frames(16, 32), "h264", "yuv420p")
    set_display_matrix(save_frames(Path("tall.mp4"), flat_frames(16, 32), "h264", "yuv420p"), 0, 1, -1, 0)
    for arguments, size in {
        "wide.mp4 --width 100000": "100000 x 50000",
        "wide.mp4 --height 100000": "200000 x 100000",
        "tall.mp4 --width 100000": "100000 x 200000",
        "wide.mp4 --width 100000 --frame-count 5": "100000 x 50000",
    }.items():
        assert f"{size} pixels" in run(f"encode {arguments} --vae DEMO", status=1)


def test_stills_that_may_be_one_clip_are_told(run):
    torch.save(torch.zeros(3, 16, 4, 8), "z.pt")
    for command in "inspect z.pt", "decode z.pt --vae DEMO --latent-values raw":
        assert "is read as 3 still images. If it is one clip" in run(command)
    torch.save(torch.zeros(3, 16, 4, 8).movedim(0, 1)[None], "mended.pt")
    torch.save(torch.zeros(1, 16, 4, 8), "still.pt")
    tvv.write_latent("stills.latent", torch.zeros(3, 16, 4, 8))
    for name in "mended.pt", "still.pt", "stills.latent":
        assert not tvv.read_latent(name).assumptions(values_given=True)
