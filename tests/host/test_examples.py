"""The example workflows, through the API and in the editor."""

import json
import subprocess
from contextlib import suppress

import pytest
import torch

from support import ROOT, examples
from support.comfyui import NEWER
from support.editor import CHROMIUM, editor, open_and_export, run_in_editor
from support.examples import EXAMPLES, api_twin
from support.files import read_video
from support.models import distance
from support.server import PACK_NAME, Failed, Link, node, prompt_for
from tiled_video_vae.demo.shapes import moving_shapes
from tiled_video_vae.media.video_writer import write_video

# By example number:
SMALL_VAES = {2: "wan2.1", 3: "wan2.2", 4: "ltx2.3", 5: "ltx0.9.5", 6: "wan2.1", 8: "ltx2.5-diffusion", 10: "wan2.2"}


def number(name):
    return int(name.split("_")[0])


@pytest.fixture(scope="module", autouse=True)
def placeholders(server):
    examples.add_placeholders(server.base)


def runs_on(server, name):
    return server.version >= NEWER or "ltx2" not in name


def vae_part(server, name):
    """The twin at a small size, with a narrow VAE, and with every sampler passing its latent straight on."""
    prompt, stand_ins = api_twin(name), {}
    small = node("TiledVideoVAELoader", vae_name=f"{SMALL_VAES[number(name)]}.safetensors")
    for key, entry in prompt.items():
        kind, inputs = entry["class_type"], entry["inputs"]
        inputs |= {side: size for side, size in {"width": 64, "height": 64, "length": 9}.items() if side in inputs}
        if "latent_image" in inputs:
            stand_ins[key] = inputs["latent_image"]
        elif kind in ("VAELoader", "TiledVideoVAELoader", "CheckpointLoaderSimple"):
            stand_ins[key] = small
        elif kind == "CLIPTextEncode":
            stand_ins[key] = server.given([[torch.zeros(1, 4, 8), {}]])
        elif kind == "LTXVEmptyLatentAudio":
            stand_ins[key] = server.given({"samples": torch.zeros(1, 8, 9, 16)})
        elif kind == "LTXVAudioVAEDecode":
            stand_ins[key] = server.given({"waveform": torch.zeros(1, 2, 9000), "sample_rate": 24000})
    for entry in prompt.values():
        for input_name, value in entry["inputs"].items():
            while isinstance(value, list) and value[0] in stand_ins:
                value = stand_ins[value[0]]
            entry["inputs"][input_name] = [value.key, 0] if isinstance(value, Link) else value
    return prompt | prompt_for(*(link for link in stand_ins.values() if isinstance(link, Link)))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if number(name) in SMALL_VAES])
def test_a_twin_is_valid_and_its_vae_part_runs(server, name):
    if not runs_on(server, name):
        pytest.skip("this ComfyUI has no LTX-2")
    job = server.queue(api_twin(name))
    with suppress(Failed):  # on the empty model files
        server.wait(job)
    (video,) = server.files(server.run(vae_part(server, name)))
    assert read_video(video).shape == {6: (14, 96, 128, 3), 10: (17, 64, 64, 3)}.get(number(name), (9, 64, 64, 3))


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
    assert read_video(video).shape[:2] == (5, 64)


@pytest.fixture(scope="module")
def page(server):
    if CHROMIUM is None:
        pytest.skip("no Chromium on the PATH")
    with editor(server) as opened:
        yield opened


def test_the_demo_from_the_template_browser(server, page):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_role("dialog").get_by_text(PACK_NAME).first.click()
    page.get_by_test_id("template-workflow-1_demo").click()
    page.wait_for_function("app.graph.nodes.some(node => node.type == 'VideoVAEDemoClip')")
    page.get_by_role("dialog").wait_for(state="hidden")
    before = page.evaluate("app.graph.serialize().nodes.map(node => node.widgets_values)")
    events = run_in_editor(page)
    assert events[-1]["type"] == "execution_success"
    assert sum(0 < event["value"] < event["max"] for event in events if event["type"] == "progress") > 5

    page.wait_for_function("[...document.querySelectorAll('video')].some(video => video.videoWidth == 512)")
    plans = page.locator(".tiled_video_vae_plan").all_text_contents()
    assert sum("Exact: " in plan and "Working memory" in plan and " s\n" in plan for plan in plans) == 3
    saved = page.evaluate("app.graph.serialize().nodes.map(node => node.widgets_values)")
    assert saved[:-1] == before[:-1]  # the plans stay out of the workflow; the last node is the host's SaveVideo


def test_each_example_opens_whole_and_exports_to_its_twin(server, page):
    def graph(prompt):
        """Without the titles, and the preview widgets that some editors export."""
        previews = ("preview", "video-preview", "upload")
        return {
            key: (
                entry["class_type"],
                {name: value for name, value in entry["inputs"].items() if not name.startswith(previews)},
            )
            for key, entry in prompt.items()
        }

    for name in EXAMPLES:
        if runs_on(server, name):
            prompt, missing = open_and_export(page, examples.workflow(name))
            assert (missing, graph(prompt)) == ([], graph(api_twin(name))), name
