"""No output replaces what it was made from, and what the pack keeps for itself is bounded."""

import os
import random
from pathlib import Path

import pytest
import torch

import tiled_video_vae as tvv
from support.ffmpeg import ffmpeg, needs_ffmpeg
from support.files import save_frames
from support.models import small_vae
from tiled_video_vae import InputError
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.disk import atomic
from tiled_video_vae.media.latent_files.latent_file import read_header, write_slabs


def by_another_name(kind, path):
    """Return a name that leads to the footage, after whatever moving or linking that takes."""
    other = Path(f"other{path.suffix}")
    if kind == "relative":
        return Path("shots", "..", path)
    if kind == "through a link to its folder":
        Path("linked").symlink_to("shots", target_is_directory=True)
        return Path("linked", path.name)
    if kind == "in a folder that has moved":
        return Path("shots").rename("moved") / path.name
    if kind != "as it is":
        {"a link": lambda a, b: b.symlink_to(a), "a hard link": os.link, "renamed": os.rename}[kind](path, other)
        return other
    return path


NAMES = ["as it is", "relative", "through a link to its folder", "in a folder that has moved"]
FILE_NAMES = [*NAMES, "a link", "a hard link", "renamed"]


@needs_ffmpeg
@pytest.mark.parametrize(
    ("source", "kind"), [*(("clip.mp4", kind) for kind in FILE_NAMES), *(("f_%04d.png", kind) for kind in NAMES)]
)
def test_a_decode_never_replaces_the_footage_behind_its_latent(run, source, kind):
    if os.name == "nt" and "link" in kind:
        pytest.skip("links take a privilege")
    source = Path("shots", source)
    source.parent.mkdir()
    ffmpeg(f"-f lavfi -i testsrc=16x16:5:1 {source}")
    run(f"encode {source} --vae DEMO -o z.latent")
    output = by_another_name(kind, source)
    before = {path: path.read_bytes() for path in output.parent.glob(f"*{source.suffix}")}
    vae = tvv.load(DEMO_VAE, "cpu")
    stored = tvv.read_latent("z.latent")
    tvv.write_latent("sampled.latent", stored.samples + 1, stored.facts)
    assert "is the footage that this latent was made from" in run(f"decode z.latent --vae DEMO -o {output}", status=1)
    for latent in "z.latent", stored, "sampled.latent":
        with pytest.raises(InputError, match="is the footage"):
            tvv.decode_file(vae, latent, output)
    assert before and all(path.read_bytes() == data for path, data in before.items())
    for _ in range(2):  # any other video is replaced
        run("decode z.latent --vae DEMO -o result.mp4")


@needs_ffmpeg
def test_a_still_is_not_replaced_by_numbered_pictures_that_it_lies_among(run):
    ffmpeg("-f lavfi -i testsrc=16x16:9:1 f_%04d.png")
    run("encode f_0005.png --vae DEMO -o z.latent")
    assert "is the footage" in run("decode z.latent --vae DEMO -o f_%04d.png --first-number 5", status=1)
    run("decode z.latent --vae DEMO -o f_%04d.png --first-number 4")


def test_the_footage_behind_a_latent_of_an_earlier_release_is_kept_too(run):
    save_frames(Path("clip.mp4"), torch.rand(5, 16, 16, 3), "h264", "yuv420p")
    run("encode clip.mp4 --vae DEMO")
    metadata = {key: value for key, value in read_header(Path("clip.latent")).metadata.items() if key != "made_from"}
    samples = tvv.read_latent("clip.latent").samples
    write_slabs(Path("clip.latent"), samples.shape, [samples], metadata)
    assert "is the footage" in run("decode clip.latent --vae DEMO -o clip.mp4", status=1)


def test_filling_a_folder_lists_a_bounded_number_of_names_for_each_file(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(len(names := listdir(folder))) or names)
    abandoned = tmp_path / ".tiled-video-vae-killed.partial"
    for number in range(1000):
        if number == 900:
            abandoned.touch()
        with atomic.replacing(tmp_path / str(number)):
            pass
    assert 1000 < sum(listed) < 40 * 1000 and not abandoned.exists()


def test_the_frame_limit_counts_a_whole_batch():
    vae, rng = small_vae("wan2.1", torch.float32), random.Random(0)
    for batch in 10**6, *(rng.randrange(50_001, 10**5) for _ in range(3)):
        frames = 1 if batch == 10**6 else 2
        with pytest.raises(InputError, match="past the limits"):
            vae.decode(torch.zeros(()).expand(batch, 16, frames, 1, 1))
        with pytest.raises(InputError, match="past the limits"):
            vae.encode(torch.zeros(()).expand(batch, 3, 4 * frames - 3, 8, 8))
