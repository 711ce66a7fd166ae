"""From file to file: choosing frames, padding, folders, other tools' latents, and results as data."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import tiled_video_vae as tvv
from support import CONFIGS, ROOT
from support.files import read_video, save, save_frames, save_yuv
from support.models import distance, latent, small_vae
from tiled_video_vae.cli import main
from tiled_video_vae.conversions.folders import sources_in
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.media.reading.footage import Selection, footage_of
from tiled_video_vae.notices import warning_texts
from tiled_video_vae.vae.sources.source import check_size

NTSC = Fraction(24000, 1001)


def counting(path, frames=30, **options):
    """Each frame's grey tells its number."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    greys = torch.arange(frames).view(-1, 1, 1, 1).expand(-1, 16, 24, 3) / 255
    return save_frames(
        path, greys, "ffv1" if path.suffix == ".mkv" else "png", "bgr0" if path.suffix == ".mkv" else "rgb24", **options
    )


def numbers_in(footage):
    return (footage.frames(0, footage.shape[0])[:, 0, 0, 0] * 127.5 + 127.5).round().int().tolist()


@pytest.mark.parametrize(
    ("selection", "trim", "expected"),
    [
        (Selection(3, 4), (0, float("inf")), [3, 4, 5, 6]),
        (Selection(-2), (0, float("inf")), [28, 29]),
        (Selection(28, 5), (0, float("inf")), [28, 29]),
        (Selection(frame_rate=10), (0, float("inf")), list(range(0, 30, 3))),
        (Selection(1, 5, frame_rate=60), (0, float("inf")), [1, 1, 2, 2, 3]),
        (Selection(frame_count=5, frame_rate=24), (0, float("inf")), [0, 1, 2, 4, 5]),
        (Selection(), (1 / 3, 0.5), [10, 11, 12, 13, 14]),
        (Selection(-2), (1 / 3, 0.5), [13, 14]),
    ],
)
def test_the_frames_that_are_taken(tmp_path, selection, trim, expected):
    with footage_of(counting(tmp_path / "a.mkv", rate=30), selection, check_size, trim=trim) as footage:
        assert numbers_in(footage) == numbers_in(footage) == expected
        assert footage.facts.frame_rate == (selection.frame_rate or 30)
        assert footage.facts.start_seconds == Fraction(expected[0], 30)
        assert bool(warning_texts(footage.notices)) == (selection.frame_count > len(expected))


def test_an_uneven_rate_is_resampled_by_each_frames_time(tmp_path):
    path = counting(tmp_path / "a.mkv", 7, rate=10, times=[0, 1, 2, 5, 8, 9, 10])
    with footage_of(path, Selection(frame_count=11, frame_rate=10), check_size) as footage:
        assert numbers_in(footage) == [0, 1, 2, 2, 2, 3, 3, 3, 4, 5, 6]
    with footage_of(path, Selection(4, 3), check_size) as footage:
        assert footage.facts.frame_rate == 10 and numbers_in(footage) == [2, 3, 3]


@pytest.mark.parametrize(
    ("asked", "size", "left"), [((48, 0), (48, 32), 0), ((0, 32), (48, 32), 0), ((32, 32), (32, 32), 8)]
)
def test_a_target_size_is_pillows_and_never_stretches(tmp_path, asked, size, left):
    picture = Image.fromarray(
        (moving_shapes(1, 64, 96, seed=2)[:, 0].movedim(0, 2) * 127 + 128).byte().contiguous().numpy()
    )
    picture.save(tmp_path / "a.png")
    expected = picture.resize((48, 32), Image.Resampling.BICUBIC).crop((left, 0, left + size[0], 32))
    with footage_of(tmp_path / "a.png", Selection(width=asked[0], height=asked[1]), check_size) as footage:
        found = footage.frames(0, 1)[0] * 127.5 + 127.5
    assert distance(found, torch.frombuffer(bytearray(expected.tobytes()), dtype=torch.uint8).view(32, -1, 3)) < 2
    assert bool(warning_texts(footage.notices)) == bool(left)


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3", "taew2_2"])
@pytest.mark.parametrize("size", [(37, 70), (3, 64)])
def test_padding_repeats_the_edges_in_any_tiling(family, size):
    vae = small_vae(family)
    x, ratio = torch.rand(1, 3, 6, *size, dtype=torch.float64) * 2 - 1, vae.space_ratio
    filled = torch.nn.functional.pad(x, (0, -size[1] % ratio, 0, -size[0] % ratio, 0, 3), "replicate")
    for tiling in None, tvv.Tiling(tile_frames=1, tile_size=ratio):
        assert distance(vae.encode(x, tiling, extra_frames="pad", extra_pixels="pad"), vae.encode(filled)) < 1e-9


def test_file_to_latent_to_file_in_python(tmp_path):
    vae, source = tvv.load(DEMO_VAE, "cpu"), moving_shapes(22, 35, 50, seed=1)
    video = save_yuv(tmp_path / "a.mkv", (source.movedim(0, 3) + 1) / 2, 10, matrix="bt601", rate=NTSC)
    with pytest.warns(tvv.TiledVAEWarning, match="Dropped|Cropped"):
        assert (
            tvv.encode_file(vae, video, tmp_path / "a.latent").facts.known().items()
            >= {"frames": 21, "width": 48}.items()
        )
    encoded = tvv.encode_file(vae, str(video), tmp_path / "a.latent", extra_frames="pad", extra_pixels="pad")
    stored = tvv.read_latent(tmp_path / "a.latent")
    assert stored.facts.as_metadata() == encoded.facts.as_metadata() and stored.samples.shape == encoded.latent_shape
    assert (stored.facts.frame_rate, stored.facts.colour_matrix, stored.facts.family) == (NTSC, "smpte170m", "Wan 2.1")
    result = tvv.decode_file(
        vae, tmp_path / "a.latent", tmp_path / "b.mkv", frames=slice(-9, None), crop=(10, 5, 40, 30)
    )
    assert (result.facts.frames, result.facts.frame_rate, result.plan.warnings) == (9, NTSC, ())
    assert psnr_db(read_video(result.path) / 127.5 - 1 - source.movedim(0, 3)[-9:, 5:, 10:]) > 24
    with pytest.warns(tvv.TiledVAEWarning, match="changes its speed"):
        tvv.decode_file(vae, tmp_path / "a.latent", tmp_path / "b.mp4", frame_rate=24)
    assert tvv.decode_file(vae, tmp_path / "a.latent", tmp_path / "b.mp4", frame_rate=23.976).facts.frame_rate == NTSC


def test_a_latent_of_the_first_release_opens_as_before(run):
    shutil.copy(ROOT / "tests" / "released" / "1.0.0" / "padded.latent", "old.latent")
    stored = tvv.read_latent("old.latent")
    assert stored.facts == tvv.ClipFacts(frames=22, frame_rate=NTSC)
    assert torch.equal(stored.samples, load_file("old.latent")["latent_tensor"])
    assert "22 frames at 23.976" in run("decode old.latent --vae DEMO")
    assert psnr_db(read_video("old.decoded.mp4") / 127.5 - 1 - moving_shapes(22, 32, 48, seed=1).movedim(0, 3)) > 24
    assert "Frames: 22\nFrame rate: 24000/1001 (23.976)" in run("inspect old.latent")


@pytest.mark.parametrize("frames", [5, 14])
def test_facts_of_another_length_cut_nothing(run, frames):
    tvv.write_latent("z.latent", torch.zeros(1, 16, 3, 2, 2), tvv.ClipFacts(frames=frames, width=8))
    run("decode z.latent --vae DEMO")
    assert read_video("z.decoded.mp4").shape == (9, 16, 16, 3) and "is replaced" in run("decode z.latent --vae DEMO")


def test_writers_in_one_folder_leave_each_other_alone(tmp_path):
    def write(name):
        for _ in range(300):
            tvv.write_latent(tmp_path / name, torch.zeros(1, 16, 1, 1, 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert len(list(tmp_path.iterdir())) == 4


def test_every_source_of_a_folder_gets_a_name_of_its_own(tmp_path):
    for name in "1.mp4", "1.mov", "1.mp4.mp4", "s_1_v2.png", "s_2_v2.png", "poster.png":
        (tmp_path / name).touch()
    latents, others = sources_in(tmp_path, Path())
    assert {path.stem for path in latents.values()} == {"1.mp4", "1.mov", "1.mp4.mp4", "s"} and len(others) == 1


def test_padding_is_cut_off_with_an_overlap_too_and_another_family_is_told(run):
    save(Path("ltx.safetensors"), small_vae("ltx2", torch.float32).weights.plain_tensors())
    facts = tvv.ClipFacts(frames=30, width=70, height=40, family="LTX-2.3 or 2.5")
    tvv.write_latent("z.latent", latent(small_vae("ltx2"), 5, 2, 3), facts, audio=torch.ones(1, 8, 5, 16))
    assert tvv.read_latent("z.latent").audio.sum() == 640
    text = run("decode z.latent --vae ltx.safetensors --temporal-overlap 1")
    assert "but this one is of LTX-2." in text and "audio part is left out" in text
    assert read_video("z.decoded.mp4").shape == (30, 40, 70, 3)


@pytest.mark.parametrize(("family", "config"), [("wan2.1", "wan-2.1"), ("taew2_2", "wan-2.2"), ("ltx2", None)])
def test_normalised_values_are_the_diffusion_models(family, config):
    vae, x = small_vae(family), torch.rand(1, 3, 9, 64, 64, dtype=torch.float64)
    raw = expected = vae.encode(x)
    if config:
        published = json.loads((CONFIGS / f"{config}.diffusers.json").read_text("utf-8"))
        mean, deviation = (raw.new_tensor(published[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        expected = (raw - mean) / deviation
    assert distance(vae.encode(x, latent_values="normalised"), expected) < 1e-9
    assert distance(vae.decode(expected, latent_values="normalised"), vae.decode(raw)) < 1e-9
    with pytest.raises(tvv.InputError, match="raw, normalised"):
        vae.decode(raw, latent_values="normalized")


def test_a_file_says_which_values_it_holds(run):
    counting("a.mkv", 5)
    for values in "raw", "normalised":
        run(f"encode a.mkv --vae DEMO --latent-values {values} -o {values}.latent")
        run(f"decode {values}.latent --vae DEMO -o {values}.mkv")
    assert distance(tvv.read_latent("raw.latent").samples, tvv.read_latent("normalised.latent").samples) > 0.5
    assert distance(read_video("raw.mkv"), read_video("normalised.mkv")) <= 1
    assert "but is decoded as raw" in run("decode normalised.latent --vae DEMO --latent-values raw")


def test_other_tools_files(run):
    z = torch.randn(1, 16, 2, 2, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    text = torch.zeros(1, 9, 8)
    torch.save(z, "bare.pt")
    torch.save({"latents": z[0], "text": text, "frames": 5, "mask": torch.ones(1, 1, 2, 2).bool()}, "trainer.pth")
    torch.save([z[0]], "list.pt", _use_new_zipfile_serialization=False)
    save_file({"latents_2x2x3_bfloat16": z[0], "text": text}, "cache.safetensors", {"frames": "all", "width": "9"})
    for name in "bare.pt", "trainer.pth", "list.pt", "cache.safetensors":
        assert torch.equal(tvv.read_latent(name).samples, z) and "[1, 16, 2, 2, 3]" in run(f"inspect {name}")
        assert "another tool's file" in run(f"decode {name} --vae DEMO -o out.mp4")
        assert read_video("out.mp4").shape == (5, 16, 24, 3)
    torch.save({"video": z, "first": {"frame": z[:, :, :1]}}, "two.pt")
    assert "video [1, 16, 2, 2, 3], first.frame [1, 16, 1, 2, 3]. Choose one" in run(
        "decode two.pt --vae DEMO", status=1
    )
    assert "Choose one" in run("inspect two.pt", status=1)
    assert "has no latent 'z'" in run("decode two.pt --vae DEMO --key z", status=1)
    assert "1 frames" in run("decode two.pt --vae DEMO --key first.frame --latent-values normalised")
    torch.save({"latents": z, "where": Path("a")}, "object.pt")
    assert "could run code" in run("decode object.pt --vae DEMO", status=1)


def pictures(pattern, numbers):
    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    for place, number in enumerate(numbers):
        Image.new("RGB", (24, 16), (place,) * 3).save(pattern % number)


def test_numbered_pictures(run):
    pictures("shot/é 1.%d.png", range(98, 103))
    pictures("shot/s_%04d.png", range(1001, 1006))
    counting("same.mkv", 5)
    with footage_of(Path("shot/é 1.%d.png"), Selection(1), check_size) as footage:
        assert numbers_in(footage) == [1, 2, 3, 4]
    run("encode shot/s_%04d.png --vae DEMO --frame-rate 23.976"), run("encode same.mkv --vae DEMO")
    stored = tvv.read_latent("s.latent")
    assert torch.equal(stored.samples, tvv.read_latent("same.latent").samples)
    assert stored.facts.frame_rate == NTSC
    assert "names no file" in run("encode shot/s_%05d.png --vae DEMO", status=1)
    Image.new("RGB", (8, 8)).save("shot/s_1003.png")
    assert "s_1003.png is 8 x 8" in run("encode shot/s_%04d.png --vae DEMO", status=1)
    Path("shot/s_1003.png").unlink()
    assert "s_1003.png is missing" in run("encode shot/s_%04d.png --vae DEMO", status=1)


def test_two_videos_of_one_name_keep_both_latents(run):
    counting("a/001.mov", 5), counting("b/001.mov", 9)
    run("encode a/001.mov --vae DEMO"), run("encode a/001.mov --vae DEMO")
    first = Path("001.latent").read_bytes()
    run("encode b/001.mov --vae DEMO --memory-gib 1e-9", status=1)
    assert {path.name: path.read_bytes() for path in Path().glob("*.latent")} == {"001.latent": first}
    assert "is kept as 001.1.latent" in run("encode b/001.mov --vae DEMO")
    assert Path("001.1.latent").read_bytes() == first and tvv.read_latent("001.latent").facts.frames == 9


@pytest.fixture
def data(run, capsys):
    def command(line, status=0):
        assert main([str(DEMO_VAE) if word == "DEMO" else word for word in line.split()] + ["--json"]) == status
        return json.loads(capsys.readouterr().out)

    return command


def test_a_folder(data, monkeypatch):
    for name in "a/001.mov", "b/001.mov", "b/001.mkv", ".trash/x.mov":
        counting(f"in/{name}", 5)
    pictures("in/c/%03d.png", range(6))
    Path("in/a/000.mp4").write_text("no video"), Path("in/a/001.txt").write_text("a caption")
    result = data("encode in --vae DEMO", status=1)
    made = {path.as_posix() for path in Path("in.latents").rglob("*.*")}
    assert made == {f"in.latents/{name}.latent" for name in ("a/001", "b/001.mov", "b/001.mkv", "c/c")}
    assert [Path(each["source"]) for each in result["files"] if each["status"] == "failed"] == [Path("in/a/000.mp4")]
    assert "Dropped the last 1" in str(result["warnings"]) and "001.txt" in result["notes"][0]

    def counts(flags=""):
        result = data(f"encode in --vae DEMO {flags}")
        return result["encoded"], result["skipped"]

    Path("in/a/000.mp4").unlink()
    assert counts("--tile-frames 1") == (0, 4)
    os.utime(counting("in/a/001.mov", 9), (1, 1))
    assert counts() == (1, 3) and counts("--extra-frames pad") == (4, 0)
    assert {path.as_posix() for path in Path("in.latents").rglob("*.*")} == made


def test_every_command_gives_data(data):
    counting("a.mkv", 6)
    encoded = data("encode a.mkv --vae DEMO")
    assert encoded["latent_shape"] == [1, 16, 2, 2, 3] and encoded["clip"]["frame_rate"] == "25"
    assert encoded["plan"]["exact"] and encoded["plan"]["working_bytes"] > 0 and "Dropped" in encoded["warnings"][0]
    assert data("inspect a.latent")["clip"].items() <= encoded["clip"].items()
    assert data("inspect DEMO")["latent_channels"] == 16
    assert data("decode a.latent --vae DEMO")["output"] == "a.decoded.mp4"
    assert data("plan --vae DEMO --frames 9 --width 64 --height 64")["plan"]["flops"] > 0
    assert data("demo --video a.mkv")["largest_difference"]["picture"] < 1e-3
    assert all(check["error"] < 1e-4 for check in data("check --family taew2_1 --device cpu --kernels plain")["checks"])
    failed = data("decode a.mkv --vae DEMO", status=1)
    assert (failed["ok"], failed["error_class"]) == (False, "FileError") and "not a latent" in failed["error"]
