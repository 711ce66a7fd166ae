"""Writing videos, and latent files."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.files import COLOURS, disk_full_after, flat_frames, read_video, record_frames, write_video
from support.models import distance
from support.system import needs_size_limit
from tiled_video_vae import ClipFacts, FileError, InputError
from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.latents import read_latent
from tiled_video_vae.conversions.recording import Recording
from tiled_video_vae.demo.shapes import moving_shapes
from tiled_video_vae.media.formats import Encoding
from tiled_video_vae.media.latent_files.latent_file import write_slabs
from tiled_video_vae.media.reading.sound import Sound


def test_a_written_video_is_bt709_and_says_so(tmp_path):
    write_video(tmp_path / "out.mp4", (flat_frames() * 2 - 1).split(4), 29.97, "best")
    with av.open(str(tmp_path / "out.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        assert container.streams.video[0].average_rate == Fraction(30000, 1001)
        luma = torch.tensor([float(frame.to_ndarray()[8, 8]) for frame in container.decode(video=0)])
    assert distance(luma, 16 + 219 * COLOURS @ torch.tensor([0.2126, 0.7152, 0.0722])) < 1.5
    assert distance(read_video(tmp_path / "out.mp4"), flat_frames() * 255) <= 3


def test_the_same_frames_make_the_same_file(tmp_path):
    frames = moving_shapes(9, 480, 832, seed=0).movedim(0, 3)
    for number in range(3):
        write_video(tmp_path / f"{number}.mp4", [frames], 16)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(("rate", "channels"), [(48000, 2), (24000, 1), (37000, 6)])
def test_sound_is_in_sync_and_cut_to_the_picture(tmp_path, rate, channels):
    waveform, frames = torch.zeros(channels, 5 * rate), -torch.ones(48, 16, 16, 3)
    waveform[:, 3 * rate // 2 : 8 * rate // 5] = torch.sin(torch.arange(8 * rate // 5 - 3 * rate // 2) * 0.2) / 2
    frames[36:] = 1  # the beep and the flash start at 1.5 s
    record_frames(tmp_path / "out.mp4", (frames + 1) / 2, 24, Sound(waveform, rate))
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.streams.audio[0].channels == channels
        assert container.duration / av.time_base == pytest.approx(2, abs=0.05)
        loud = next(frame for frame in container.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.2)
        assert loud.time + np.argmax(np.abs(loud.to_ndarray()[0]) > 0.2) / loud.sample_rate == pytest.approx(
            1.5, abs=0.003
        )
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert next(frame.time for frame in container.decode(video=0) if frame.to_ndarray()[0, 0] > 128) == 1.5


@pytest.mark.parametrize("after", [torch.nan, torch.inf, 1e30])
def test_only_the_sound_that_is_heard_has_to_be_sound(tmp_path, after):
    waveform = torch.cat([torch.randn(2, 8000).clamp(-1, 1) * 3e4, torch.full((2, 9), after)], dim=1)
    record_frames(tmp_path / "out.mp4", flat_frames(), 6, Sound(waveform, 8000))
    assert len(read_video(tmp_path / "out.mp4")) == 6


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"frame_rate": rate}, "frame rate") for rate in (0, torch.nan)),
        ({"quality": "ultra"}, "quality"),
    ],
)
def test_bad_settings_are_refused_before_any_frame_is_made(tmp_path, settings, named):
    with pytest.raises(InputError, match=named):
        write_video(
            tmp_path / "out.mp4", iter(lambda: pytest.fail("work started"), None), **{"frame_rate": 24, **settings}
        )


@pytest.mark.parametrize("bad", [torch.nan, -1e20, 1e6])
def test_bad_sound_is_refused_before_any_frame_is_made(tmp_path, bad):
    frames = HeldFrames(torch.zeros(9, 16, 16, 3))
    frames.read = pytest.fail
    with pytest.raises(InputError, match="audio"):
        sound = Sound(torch.full((1, 9), bad), 8000)
        Recording(tmp_path / "out.mp4", frames, Encoding.checked(24), tmp_path, sound).run()


@pytest.mark.parametrize(
    "write",
    [
        lambda path, slabs: write_video(path, slabs, 24),
        lambda path, slabs: write_slabs(path, (8, 128, 1280, 3), slabs),
    ],
)
@pytest.mark.parametrize(
    "cancel", [pytest.param(False, marks=needs_size_limit, id="full"), pytest.param(True, id="cancel")]
)
def test_a_full_disk_or_a_cancel_leaves_the_earlier_file_and_no_other(tmp_path, write, cancel):
    def slabs():
        yield from torch.rand(10, 8, 128, 128, 3, generator=torch.Generator().manual_seed(0))
        if cancel:
            raise KeyboardInterrupt

    path = tmp_path / "result"
    path.write_bytes(b"earlier")
    if cancel:
        with pytest.raises(KeyboardInterrupt):
            write(path, slabs())
    else:
        with pytest.raises(FileError, match="cannot be written.*disk space"), disk_full_after(20_000):
            write(path, slabs())
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_a_latent_written_in_pieces_is_plain_safetensors(tmp_path):
    samples = torch.randn(2, 3, 7, 4, 5, generator=torch.Generator().manual_seed(0))
    facts = ClipFacts(frames=24, frame_rate=Fraction(30000, 1001))
    write_slabs(tmp_path / "a.latent", samples.shape, samples.split(3, dim=2), facts.as_metadata())
    stored = load_file(tmp_path / "a.latent")
    assert torch.equal(stored["latent_tensor"], samples) and stored["latent_format_version_0"].numel() == 0
    assert read_latent(tmp_path / "a.latent").facts == facts


@pytest.mark.parametrize(("rescale", "expected"), [(True, 1), (False, 0.18215)])
def test_an_unmarked_latent_is_scaled_as_comfyui_scales_it(tmp_path, rescale, expected):
    save_file({"latent_tensor": torch.full((1, 4, 2, 2), 0.18215)}, tmp_path / "old.latent")
    assert distance(read_latent(tmp_path / "old.latent", rescale=rescale)[0], torch.full((1, 4, 2, 2), expected)) < 1e-6


@pytest.mark.parametrize("notes", [{"frames": "9" * 5000}, {"frame_rate": "1e999999999"}, {"pixel_aspect": "1/0"}])
def test_a_latent_with_absurd_metadata(tmp_path, notes):
    save_file({"latent_tensor": torch.zeros(1, 4, 2, 2)}, tmp_path / "a.latent", notes)
    with pytest.raises(FileError, match=rf"damaged \(its {next(iter(notes))} is .{{1,30}}\)"):
        read_latent(tmp_path / "a.latent")
