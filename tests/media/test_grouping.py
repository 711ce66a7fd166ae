"""A folder is grouped as a person would group it, and its names are text."""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest
import torch
from PIL import Image

import tiled_video_vae as tvv
from support.ffmpeg import ffmpeg, needs_ffmpeg, seen
from tiled_video_vae.cli import main
from tiled_video_vae.conversions.folders import recipe_of, sources_in
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.media.reading.grouping import sequences_among
from tiled_video_vae.media.reading.video_reader import VideoReader
from tiled_video_vae.media.sequences import PictureSequence, sequence_at

SOURCE = "-f lavfi -i testsrc=s=16x16:r=25:d=0.2"  # five frames


@pytest.fixture
def encode(run, capsys):
    """Encode the folder "in", and return the JSON result and the text."""

    def command(status=0):
        assert main(["encode", "in", "--vae", str(DEMO_VAE), "-o", "out", "--json"]) == status
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    Path("in").mkdir()
    return command


def save_pictures(template, numbers):
    for number in numbers:
        path = Path(template.format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (10 * number,) * 3).save(path)


def grouped(names):
    return {each.names.pattern.name: each for each in sequences_among([Path(name) for name in names])}


def test_each_clip_is_told_as_it_was_understood(encode):
    for template in "s_{:04}_v1.png", "s_{:04}_v2.png", "plate.{:04}.32x32.png":
        save_pictures(f"in/{template}", range(1, 10))
    save_pictures("in/IMG_{:04}.jpg", (7, 8))
    for status in "encoded", "skipped":
        result, text = encode()
        assert result[status] == 4
        photos, *clips = result["files"]
        assert [clip["sequence"] for clip in clips] == [
            {"pattern": pattern, "first": 1, "last": 9, "count": 9}
            for pattern in ("plate.%04d.32x32.png", "s_%04d_v1.png", "s_%04d_v2.png")
        ]
        assert [tvv.read_latent(clip["output"]).facts.frames for clip in clips] == [9, 9, 9]
        assert "s_%04d_v2.png: 9 pictures, numbered 1 to 9" in text
        assert "may not be" in photos["warnings"][0] and text.count("may not be") == 1
        assert sum("may not be" in warning for warning in result["warnings"]) == 1


@pytest.mark.parametrize(
    ("template", "most_clips"),
    [
        ("s_{frame:04}_v{clip}.png", 30),
        ("s_{frame}_v{clip:03}.exr", 30),
        ("s_v{clip:03}.{frame:04}.exr", 30),
        ("shot{clip:03}_{frame:04}.png", 30),
        ("{clip}-{frame:05}.jp2", 30),
        ("{frame:06}_cam{clip}.jpg", 30),
        ("scene{clip}_take_{frame:04}.png", 30),
        ("s_{frame:04}_{clip}.png", 4),
        ("plate{clip}.{frame:04}.1920x1080.dpx", 30),
        ("20240131_{frame:03}_50%dark_v{clip}_8bit.TIF", 30),
        ("é [{clip}] %04d ({frame:03}).png", 30),
        ("ComfyUI_{frame:05}_.png", 1),
        ("img_{frame:04}.jpg", 1),
        ("{frame}.png", 1),
    ],
)
def test_naming_schemes(template, most_clips):
    chance = random.Random(template)
    for _ in range(8):
        first = chance.choice([0, 1, 95, 995, 1001])
        clips = [
            [template.format(clip=clip, frame=first + frame) for frame in range(chance.randint(5, 14))]
            for clip in range(1, chance.randint(1, most_clips) + 1)
        ]
        names = [name for clip in clips for name in clip] + ["poster.png", "logo_512.png", "logo_1024.png"]
        chance.shuffle(names)
        found = grouped(names).values()
        assert sorted([file.name for file in each.files()] for each in found) == sorted(clips)
        assert not any(each.ambiguity for each in found)


@pytest.mark.parametrize(
    ("names", "count", "ambiguity"),
    [
        ([f"a_{number}.png" for number in (1, 2, 3)], 1, "only 3"),
        ([f"DSC{number:05}.JPG" for number in range(9)], 1, "photographs"),
        ([f"poster_v{number}.png" for number in range(9)], 1, "versions"),
        ([f"{clip:03}_{frame:03}.png" for clip in range(20) for frame in range(9)], 20, "Another number"),
        ([f"{frame:03}_{clip:03}.png" for clip in range(2) for frame in range(9)], 2, "Another number"),
        ([f"{frame:04}_{clip}.png" for clip in range(6) for frame in range(20)], 6, "Another number"),
    ],
)
def test_a_doubtful_grouping_says_why(names, count, ambiguity):
    found = grouped(names)
    assert len(found) == count and all(ambiguity in each.ambiguity for each in found.values())


def test_paddings_and_gaps():
    two_paddings = [f"a{number:0{digits}}.png" for digits in (1, 4) for number in range(12)]
    assert set(grouped(two_paddings)) == {"a%01d.png", "a%04d.png"}
    assert not grouped(["IMG_0007.jpg", "IMG_0008.jpg", "IMG_0153.jpg", "a_3.png", "a_17.png", "a_90.png"])
    for numbers in (1, 3, 4, 5, 6), (1, 3, 5, 7):
        with pytest.raises(tvv.FileError, match=r"a2\.png is missing"):
            grouped(f"a{number}.png" for number in numbers)["a%01d.png"].files()


@pytest.mark.parametrize("text", ["50%dark", "100%", "%", "%%", "%d", "%04d", "%5d", "%s", "a%20dog"])
def test_a_percent_sign_in_a_source_is_text(tmp_path, text):
    for case, template in enumerate([f"{{:04}}_{text}.png", f"{text}{{:04}}.jpg", f"{text}_{{}}_{text}.tga"]):
        folder = tmp_path / f"{case}{text}"
        save_pictures(f"{folder}/{template}", (1, 2, 3))
        (source,), others = sources_in(folder, tmp_path)
        assert not others and sequence_at(Path(source)) == source.names
        with VideoReader(Path(source)) as reader:
            assert [round(picture.mean().item() * 25.5) for picture in reader.pictures()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("pattern", "seventh"),
    [
        ("p_%04d_50%dark.png", "p_0007_50%dark.png"),
        ("50%dark_%d.png", "50%dark_7.png"),
        ("p_%d_5%dB.png", "p_7_5%dB.png"),
        ("p_%03d_%d.png", "p_007_%d.png"),
        ("50%%04d.png", "50%0007.png"),
        ("s_%04d.png.decoded_%04d.exr", "s_%04d.png.decoded_0007.exr"),
        ("%dL.png", "7L.png"),
    ],
)
def test_a_percent_sign_in_an_output_is_text(pattern, seventh):
    assert PictureSequence.of(Path("%04d", pattern)).path(7) == Path("%04d", seventh)


@needs_ffmpeg
def test_names_with_a_percent_sign_make_the_round_trip(run):
    save_pictures("5%d/{:04}_50%dark.png", range(1, 6))
    run("encode 5%d --vae DEMO -o out")
    run("decode out/5%d.latent --vae DEMO -o 9%d/p_%04d_50%dark.png")
    assert sorted(os.listdir("9%d")) == [f"p_{number:04}_50%dark.png" for number in range(1, 6)]
    assert len(ffmpeg("-i 9%%d/p_%04d_50%%dark.png -f rawvideo -pix_fmt gray -")) == 5 * 16 * 16
    assert "needs a place" in run("decode out/5%d.latent --vae DEMO -o 50%dark.png", status=1)


@needs_ffmpeg
def test_what_encodes_when_named_encodes_in_a_folder(encode):
    videos = {"a.m2t": "mpegts", "b.m2v": "mpeg2video", "c.asf": "asf", "d": "mp4", "e_1.png": "apng"}
    outputs = " ".join(f"-f {form} in/{name}" for name, form in videos.items())
    ffmpeg(f"{SOURCE} {outputs} -frames:v 1 -f mjpeg in/still.jfif -frames:v 1 in/e_2.png")
    Path("in/a.txt").write_text("A caption.\n" * 200)
    Path("in/noise.bin").write_bytes(random.Random(0).randbytes(4096))
    result, _ = encode()
    assert {Path(each["source"]).name: each["clip"]["frames"] for each in result["files"]} == dict.fromkeys(videos, 5)
    assert seen("in/b.m2v", "nb_read_frames") == "5"
    assert [Path(path).name for path in result["left_out"]] == ["a.txt", "e_2.png", "noise.bin", "still.jfif"]


def test_a_folder_is_listed_once(encode, monkeypatch):
    for shot in "abc":
        save_pictures(f"in/{shot}_{{}}.png", range(5))
    listings = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(str(path)) or scandir(path))
    monkeypatch.setattr(PictureSequence, "present", lambda sequence: listings.append(str(sequence.folder)))
    assert encode()[0]["encoded"] == 3 and listings.count("in") == 1


@needs_ffmpeg
def test_a_namesake_leaves_no_spare_latent_and_an_obsolete_one_is_named(encode):
    ffmpeg(f"{SOURCE} in/a.mp4 a.mov")
    encode()
    tvv.write_latent("out/mine.latent", torch.zeros(1, 16, 1, 1, 1))
    os.rename("a.mov", "in/a.mov")
    result, _ = encode()
    assert (result["encoded"], result["skipped"], result["obsolete"]) == (1, 1, [])
    assert sorted(os.listdir("out")) == ["a.latent", "a.mov.latent", "mine.latent"]
    os.remove("in/a.mp4")
    result, text = encode()
    obsolete = str(Path("out/a.latent"))
    assert (result["encoded"], result["skipped"], result["obsolete"]) == (0, 1, [obsolete])
    assert obsolete in text and obsolete in result["warnings"][0] and os.path.exists(obsolete)


@pytest.mark.parametrize(
    ("template", "pattern"),
    [("s_{:04}_v2.png", "s_%04d_v2.png"), ("s.{}.png", "s.%02d.png"), ("s{:03}.png", "s%03d.png")],
)
def test_names_and_recipes_are_those_that_releases_stored(tmp_path, template, pattern):
    for number in range(98, 103):
        (tmp_path / template.format(number)).write_bytes(b"x")
        os.utime(tmp_path / template.format(number), (2, 2))
    ((source, latent),) = sources_in(tmp_path, Path())[0].items()
    stored = hashlib.sha256(repr((pattern, [(1, 2 * 10**9)] * 5, "settings")).encode()).hexdigest()[:16]
    assert (Path(source), latent, recipe_of(source, "settings")) == (tmp_path / pattern, Path("s.latent"), stored)
