"""The example workflows, through the API and in the editor."""

import json
import subprocess
from contextlib import suppress

import pytest

from support import ROOT, examples
from support.comfyui import NEWER
from support.examples import EXAMPLES, SMALL_VAES, api_twin, number, runs_on, vae_part
from support.files import read_video, write_video
from support.models import distance
from support.server import Failed, Link, node
from tiled_video_vae.demo.shapes import moving_shapes


@pytest.fixture(scope="module", autouse=True)
def placeholders(server):
    examples.add_placeholders(server.base)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if number(name) in SMALL_VAES])
def test_a_twin_is_valid_and_its_vae_part_runs(server, name):
    if not runs_on(server, name):
        pytest.skip("this ComfyUI has no LTX-2")
    job = server.queue(api_twin(name))
    with suppress(Failed):  # on the empty model files
        server.wait(job)
    (video,) = server.files(server.run(vae_part(server, name)))
    assert read_video(video).shape == {6: (14, 96, 128, 3), 11: (14, 96, 128, 3), 10: (17, 64, 64, 3)}.get(
        number(name), (9, 64, 64, 3)
    )


def test_the_preview_shows_the_last_frames(server):
    assert len(server.files(server.run(api_twin("9_preview_the_end")))) == 9


def test_the_round_trip_of_a_video_file_is_within_one_step_of_the_stock_nodes(server):
    name = "wan2.1.safetensors" if server.version >= NEWER else "wan2.1-wide.safetensors"
    prompt = api_twin("6_video_round_trip")
    keys = {entry["class_type"]: key for key, entry in prompt.items()}
    del prompt[keys["SaveVideo"]]
    prompt[keys["TiledVideoVAELoader"]]["inputs"]["vae_name"] = name
    prompt[keys["TiledSpatialEncode"]]["inputs"] |= {"tile_size": 64, "tile_frames": 2, "extra_frames": "trim"}
    prompt[keys["TiledTemporalDecode"]]["inputs"] |= {"tile_size": 64, "tile_frames": 2}
    if "wide" in name:
        write_video(server.base / "input" / "small.mp4", [moving_shapes(14, 16, 80, seed=8).movedim(0, 3)], 16)
        prompt[keys["LoadVideo"]]["inputs"]["file"] = "small.mp4"
    vae = node("VAELoader", vae_name=name)
    encoded = node("VAEEncode", pixels=Link(keys["GetVideoComponents"], prompt), vae=vae)
    ours, stock = server.values(Link(keys["TiledTemporalDecode"], prompt), node("VAEDecode", samples=encoded, vae=vae))
    assert len(ours) == 13 and stock.std() > 0.05 and distance(ours, stock) < 1 / 255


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
