"""The example workflows, through the API and in the editor."""

import json
import subprocess
from contextlib import suppress

import pytest

from support import ROOT, examples
from support.examples import EXAMPLES, SMALL_VAES, api_twin, number, vae_part
from support.ffmpeg import ffmpeg, needs_ffmpeg, probe
from support.files import read_video, set_display_matrix
from support.models import distance
from support.server import Failed, node


@pytest.fixture(scope="module", autouse=True)
def placeholders(server):
    examples.add_placeholders(server.base)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if number(name) in SMALL_VAES])
def test_a_twin_is_valid_and_its_vae_part_runs(server, name):
    job = server.queue(api_twin(name))
    with suppress(Failed):  # on the empty model files
        server.wait(job)
    video = max(server.files(server.run(vae_part(server, name))), key=lambda path: len(read_video(path)))
    assert read_video(video).shape == {6: (14, 96, 128, 3), 11: (14, 96, 128, 3), 10: (17, 64, 64, 3)}.get(
        number(name), (9, 64, 64, 3)
    )


def test_the_preview_shows_the_last_frames(server):
    assert len(server.files(server.run(api_twin("9_preview_the_end")))) == 9


def test_the_round_trip_of_a_video_file_is_within_one_step_of_the_stock_nodes(server):
    name, clip = "wan2.1.safetensors", "clip.mp4"
    pixels = node("GetVideoComponents", video=node("LoadVideo", file=clip))
    small_tiles = {"vae": node("TiledVideoVAELoader", vae_name=name), "tile_size": 64, "tile_frames": 2}
    ours = node("TiledTemporalDecode", samples=node("TiledSpatialEncode", pixels=pixels, **small_tiles), **small_tiles)
    vae = node("VAELoader", vae_name=name)
    ours, stock = server.values(ours, node("VAEDecode", samples=node("VAEEncode", pixels=pixels, vae=vae), vae=vae))
    assert len(ours) == 13 and stock.std() > 0.05 and distance(ours, stock) < 1 / 255


# FFmpeg's arguments for a clip of 97 x 65 with a second of sound, and what must come back: width, height, pixel shape.
AWKWARD_CLIPS = {
    "odd_sides": ("-pix_fmt yuv444p", (97, 65, "1:1")),
    "wide_pixels": ("-vf scale=96:64,setsar=4/3", (96, 64, "4:3")),
    "variable_rate": ("-vf scale=96:64,setsar=1,select='not(eq(mod(n,4),1))' -fps_mode vfr", (96, 64, "1:1")),
    "portrait": ("-vf scale=96:64,setsar=1", (64, 96, "1:1")),
}


@needs_ffmpeg
@pytest.mark.parametrize("kind", AWKWARD_CLIPS)
def test_the_round_trip_keeps_the_shape_and_the_sound_of_an_awkward_clip(server, kind):
    options, expected = AWKWARD_CLIPS[kind]
    path = server.base / "input" / f"{kind}.mp4"
    ffmpeg(f"-f lavfi -i testsrc=97x65:12:1 -f lavfi -i sine=d=1 {options} {path}")
    if kind == "portrait":
        set_display_matrix(path, 0, 1, -1, 0)
    prompt = vae_part(server, "6_video_round_trip")
    (loader,) = (entry for entry in prompt.values() if entry["class_type"] == "LoadVideo")
    loader["inputs"]["file"] = path.name
    (video,) = server.files(server.run(prompt))
    streams = probe(video)
    picture, sound = streams["video"][0], streams["audio"][0]
    assert (picture["width"], picture["height"], picture.get("sample_aspect_ratio", "1:1")) == expected
    assert float(picture["duration"]) == pytest.approx(1, abs=0.09)  # one frame
    assert float(sound["duration"]) == pytest.approx(1, abs=0.09)


@pytest.mark.parametrize("name", ["1_demo", "7_compare_with_stock"])
def test_the_script_posts_a_workflow_and_saves_the_result(server, tmp_path, name):
    prompt = api_twin(name)
    (clip,) = (entry for entry in prompt.values() if entry["class_type"] == "VideoVAEDemoClip")
    clip["inputs"] |= {"frames": 5, "height": 64}
    (tmp_path / "job.json").write_text(json.dumps(prompt), encoding="utf-8-sig")
    command = [server.python, ROOT / "scripts" / "run_workflow.py", "job.json", "--server", server.url]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=200).stdout
    assert " / " in output and "Exact" in output
    (video,) = tmp_path.glob("*.mp4")
    assert len(read_video(video)) == 5
