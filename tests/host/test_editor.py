"""What a newcomer sees and does, in a real browser."""

import itertools
import json
import re
import time

import numpy
import pytest
from PIL import Image

from support import ROOT, examples
from support.editor import (
    badges_on,
    error_shown,
    faults_in_layout,
    open_and_export,
    open_prompt,
    press_run,
    run_in_editor,
    set_style,
    text_on,
    wait_for_end,
)
from support.examples import EXAMPLES, api_twin
from support.server import PACK_NAME
from tiled_video_vae.demo import DEMO_VAE

RELEASED = ROOT / "tests" / "released"
VAE = {"class_type": "TiledVideoVAELoader", "inputs": {"vae_name": DEMO_VAE.name}}


@pytest.fixture(scope="module", autouse=True)
def placeholders(server):
    examples.add_placeholders(server.base)


def test_the_demo_from_the_template_browser(server, page):
    page.set_viewport_size({"width": 1600, "height": 950})
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_role("dialog").get_by_text(PACK_NAME).first.click()
    page.get_by_test_id("template-workflow-1_demo").click()
    page.wait_for_function("app.graph.nodes.some(node => node.type == 'VideoVAEDemoClip')")
    page.get_by_role("dialog").wait_for(state="hidden")
    page.wait_for_timeout(500)
    zoom = page.evaluate("app.canvas.ds.scale")
    page.set_viewport_size({"width": 1600, "height": 1000})
    assert zoom > 8 / 14, "by default, the editor draws its text of 14 pixels only where it comes to 8"
    before = page.evaluate("app.graph.serialize().nodes.map(node => node.widgets_values)")
    events = run_in_editor(page)
    assert events[-1]["type"] == "execution_success"
    assert sum(0 < event["value"] < event["max"] for event in events if event["type"] == "progress") > 5

    page.wait_for_function("[...document.querySelectorAll('video')].some(video => video.videoWidth == 512)")
    plans = page.locator(".tiled_video_vae_plan").all_text_contents()
    assert sum("Exact: " in plan and "Working memory" in plan and " s\n" in plan for plan in plans) == 3
    saved = page.evaluate("app.graph.serialize().nodes.map(node => node.widgets_values)")
    assert saved[:-1] == before[:-1]  # the plans stay out of the workflow; the last node is the host's SaveVideo


def test_the_templates_are_in_order_and_each_has_a_picture_and_opens_readably(server, page):
    page.set_viewport_size({"width": 1600, "height": 950})
    names = page.evaluate("app.api.getWorkflowTemplates()")[PACK_NAME]
    assert names == sorted(EXAMPLES, key=examples.number) and names[0] == "0_one_switch"
    for name in names:
        assert numpy.asarray(Image.open(examples.FOLDER / f"{name}.jpg").convert("L"))[:, 600:].std() > 10, name
        zoom = page.evaluate(
            """async workflow => {
                await app.loadGraphData(workflow, true, true, null, {openSource: "template"});
                return app.canvas.ds.scale;
            }""",
            examples.workflow(name),
        )
        assert zoom > 8 / 14, name
    page.set_viewport_size({"width": 1600, "height": 1000})


def assert_exports_to(server, prompt, twin):
    """An input that the twin leaves out, as one that a later version added, must have its default. Some editors also
    export their preview and upload widgets."""
    assert prompt.keys() == twin.keys()
    for key, entry in twin.items():
        kind, exported = entry["class_type"], prompt[key]["inputs"]
        assert prompt[key]["class_type"] == kind
        declared = server.request(f"/object_info/{kind}")[kind]["input"]
        optional = declared.get("optional", {})
        defaults = {name: spec[-1].get("default") for name, spec in optional.items() if len(spec) > 1}
        known = entry["inputs"].keys() & {*declared.get("required", {}), *optional}  # an older stock node has fewer
        for name in exported.keys() | (entry["inputs"].keys() if "Tiled" in kind else known):
            if not name.startswith(("preview", "video-preview", "upload")):
                assert exported[name] == (defaults | entry["inputs"])[name], (kind, name)


def test_each_example_opens_whole_and_exports_to_its_twin(server, page):
    for name in EXAMPLES:
        prompt, missing = open_and_export(page, examples.workflow(name))
        assert not missing, name
        assert_exports_to(server, prompt, api_twin(name))


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.json")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_workflow_keeps_every_value_and_its_twin_is_valid(server, page, path):
    workflow, twin = (json.loads((path.parent / folder / path.name).read_text()) for folder in ("", "api"))
    prompt, missing = open_and_export(page, workflow)
    assert not missing
    assert_exports_to(server, prompt, twin)
    job = server.queue(twin)
    while not server.request(f"/history/{job}"):
        server.request("/interrupt", {})
        time.sleep(0.05)


def round_trip(frames=10, width=68, encoder="TiledSpatialEncode", **decode):
    """With ids that an editor keeps: 2 the VAE, 3 the clip, 4 the encode, 5 the decode."""
    return {
        "2": VAE,
        "3": {"class_type": "VideoVAEDemoClip", "inputs": {"frames": frames, "width": width, "height": 64}},
        "4": {"class_type": encoder, "inputs": {"pixels": ["3", 0], "vae": ["2", 0]}},
        "5": {"class_type": "TiledTemporalDecode", "inputs": {"samples": ["4", 0], "vae": ["2", 0], **decode}},
        "6": {"class_type": "PreviewAny", "inputs": {"source": ["5", 1]}},
    }


def set_widget(page, key, name, value):
    """As typing does."""
    page.evaluate(
        """([key, name, value]) => {
            const node = app.graph.getNodeById(key), widget = node.widgets.find(each => each.name == name);
            widget.setValue(value, {node, canvas: app.canvas});
            app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
        }""",
        [key, name, value],
    )


def switch_to(page, path):
    page.evaluate(
        """path => {
            const workflow = app.extensionManager.workflow.getWorkflowByPath(path);
            return app.loadGraphData(workflow.activeState, true, true, workflow);
        }""",
        path,
    )


def test_a_result_shows_whole_and_stays_until_its_node_runs_again(server, page):
    path = open_prompt(page, round_trip())
    run_in_editor(page)
    text = text_on(page, 4, "Exact")
    assert re.fullmatch(
        r"Warning: Dropped the last 1.*\nWarning: Cropped.*\nExact: [\d.]+ GiB of RAM, [\d.]+ s\nDetails", text
    )
    page.wait_for_function(
        """() => [...document.querySelectorAll(".tiled_video_vae_plan")].every(
            box => box.firstChild.offsetHeight <= box.offsetHeight)"""
    )
    set_widget(page, 5, "tile_size", 32)
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    page.wait_for_function("app.graph.getNodeById(5).widgets.find(each => each.name == 'tile_size').value == 0")
    assert text_on(page, 4, "Exact") == text
    open_prompt(page, round_trip(frames=5))
    assert text_on(page, 4) == ""
    switch_to(page, path)
    assert text_on(page, 4, "Exact") == text
    run_in_editor(page)
    assert text_on(page, 4, "Exact") == text and text_on(page, 5, "Exact")
    set_widget(page, 5, "first_frame", 99)
    assert run_in_editor(page)[-1]["type"] == "execution_error"
    failure = "Warning: The decode failed. first_frame is 99.*\nWarning: The latent was saved as .*"
    assert re.fullmatch(failure, text_on(page, 5)) and text_on(page, 4) == text
    page.keyboard.press("Escape")


SIZE_AND_TEXT = """() => {
    const drawn = document.querySelector('.lg-node[data-node-id="5"]');
    return [[...app.graph.getNodeById(5).size], drawn?.offsetHeight, /Exact/.test(drawn?.innerText)];
}"""


@pytest.mark.parametrize("modern", [True, False])
def test_a_result_goes_only_to_the_workflow_that_was_run(server, page, modern):
    set_style(page, modern)
    other = open_prompt(page, round_trip())
    page.wait_for_timeout(300)
    untouched = page.evaluate(SIZE_AND_TEXT)
    path = open_prompt(page, round_trip(frames=41 - 4 * modern, width=128, tile_frames=1, tile_size=32))
    press_run(page)
    page.wait_for_function("seen.some(event => event.type == 'progress')")
    switch_to(page, other)
    assert page.evaluate("!seen.some(event => event.type.startsWith('execution'))")
    wait_for_end(page)
    server.run(round_trip(frames=5))  # as another program does, through the API
    assert text_on(page, 5) == "" and page.evaluate(SIZE_AND_TEXT) == untouched
    switch_to(page, path)
    assert text_on(page, 5, "Exact")
    switch_to(page, other)
    assert text_on(page, 5) == "" and page.evaluate(SIZE_AND_TEXT) == untouched


NOTE_THE_FRAMES = """() => {
    window.shownFrames = [];
    const note = () => shownFrames.push(...document.querySelectorAll(".tiled_video_vae_plan img"));
    new MutationObserver(note).observe(document.body, {childList: true, subtree: true});
}"""


def test_frames_show_during_each_run_and_then_go(server, page):
    open_prompt(page, round_trip(frames=21, width=128, tile_frames=1))
    for tile_size in 32, 40:
        set_widget(page, 5, "tile_size", tile_size)
        page.evaluate(NOTE_THE_FRAMES)
        run_in_editor(page)
        text_on(page, 5, "Exact")
        page.wait_for_function("shownFrames.some(frame => frame.naturalWidth == 128)")
        assert page.locator(".tiled_video_vae_plan img").count() == 0


def test_a_stock_node_keeps_our_warning(server, page):
    open_prompt(page, round_trip(frames=11, encoder="VAEEncode"))
    run_in_editor(page)
    page.get_by_text("encode with Tiled Spatial Encode and set its extra_frames").first.wait_for()
    assert badges_on(page, 4)[-1].startswith("2 warnings. Dropped the last 2")


def test_an_error_opens_with_its_cause_and_the_quoted_budget_can_be_typed(server, page):
    open_prompt(page, round_trip(frames=13, memory_gib=0.0001))
    run_in_editor(page)
    shown = error_shown(page, "smallest that works")
    assert (
        "Your latent is saved. No plan for this decode fits in memory_gib = 0.0001. The smallest that works is" in shown
    )
    set_widget(page, 5, "memory_gib", float(re.search(r"works is ([\d.]+)", shown)[1]))
    assert run_in_editor(page)[-1]["type"] == "execution_success"


@pytest.mark.parametrize("modern", [False, True])
def test_what_is_typed_is_kept(server, page, modern):
    typed = [
        ("VideoVAETiling", "memory_gib", 0.193),
        ("VideoVAETiling", "memory_gib", 0.004),
        ("TiledDecodeToVideo", "frame_rate", 23.976),
        ("TimestepConditionedDecode", "decode_noise_scale", 0.0125),
    ]
    if modern:
        set_style(page, modern=True)
    for kind, name, value in typed:
        open_prompt(page, {"2": {"class_type": kind, "inputs": {}}})
        if modern:
            field = page.locator(".lg-node-widget", has_text=name).locator("input")
            field.fill(str(value))
            field.press("Enter")
            assert page.get_by_text("tile_frames", exact=True).count() == 0  # it is advanced
        else:
            set_widget(page, 2, name, value)
        assert page.evaluate("app.graphToPrompt()")["output"]["2"]["inputs"][name] == value
    set_style(page, modern=False)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("vae decode", ["Tiled Temporal Decode", "Tiled Decode to Video"]),
        ("tiled vae", ["Video VAE Tiling", "Tiled Temporal Decode"]),
        ("wan", ["Video VAE Tiling"]),
    ],
)
def test_search(server, page, words, names):
    """The search box lists 64 nodes."""
    found = page.evaluate(
        """words => document.querySelector("#vue-app").__vue_app__.config.globalProperties.$pinia._s.get("nodeDef")
            .nodeSearchService.searchNode(words, [], {limit: 64}).map(node => node.display_name)""",
        words,
    )
    assert set(names) <= set(found)


def test_no_template_overlaps_or_cuts_its_note_in_either_style(server, page):
    for modern, name in itertools.product([True, False], EXAMPLES):
        if name == EXAMPLES[0]:
            set_style(page, modern)
        open_and_export(page, examples.workflow(name))
        assert faults_in_layout(page, modern) == [], (name, modern)


def test_a_missing_model_has_a_download_button(server, page):
    for name in EXAMPLES:
        wanted = {
            entry["inputs"][key]
            for entry in api_twin(name).values()
            for key in entry["inputs"].keys() & examples.MODEL_FOLDERS.keys()
        }
        linked = [model for each in examples.workflow(name)["nodes"] for model in each["properties"].get("models", [])]
        assert {model["name"] for model in linked if model["url"].endswith(model["name"])} == wanted - {DEMO_VAE.name}
    workflow = json.dumps(examples.workflow("3_wan22_5b_small_card")).replace(".safetensors", "_absent.safetensors")
    page.evaluate(
        "workflow => app.loadGraphData(JSON.parse(workflow), true, true, 'absent', {showMissingModels: true})", workflow
    )
    page.get_by_role("button", name=re.compile("see errors|show missing|view details", re.I)).click()
    page.wait_for_function(
        "[...document.querySelectorAll('button')].filter(each => /^Download(?! all)/.test(each.innerText)).length == 3"
    )


def test_the_demo_clip_shows_progress_and_can_be_cancelled(server, page):
    prompt = round_trip(frames=241, width=512)
    prompt["3"]["inputs"]["height"] = 512
    open_prompt(page, prompt)
    press_run(page)
    page.wait_for_function("seen.some(event => event.type == 'progress' && event.node == 3)", timeout=120_000)
    server.request("/interrupt", {})
    events = wait_for_end(page)
    assert (events[-1]["type"], events[-1]["node_id"]) == ("execution_interrupted", "3")
    assert all(event["value"] < event["max"] / 4 for event in events if event["type"] == "progress")


def test_compare_moves_its_bar_through_the_stock_decode_too(server, page):
    prompt = round_trip(frames=17, width=256, stock_tile_size=64)
    prompt["5"]["class_type"] = "CompareVideoVAEDecode"
    open_prompt(page, prompt)
    shares = [
        event["value"] / event["max"]
        for event in run_in_editor(page)
        if event["type"] == "progress" and event["node"] == "5"
    ]
    assert shares == sorted(shares) and any(0.5 < share < 1 for share in shares) and shares[-1] == 1
    assert text_on(page, 5, "Ours").count("The stock tiles change the picture") == 1
    page.wait_for_function("app.graph.getNodeById(5).imgs?.[0].naturalWidth == 3 * 256")  # its three panels


def test_a_cached_node_shows_its_report_in_a_workflow_that_is_opened_again(server, page):
    texts = []
    for _ in range(2):
        open_prompt(page, round_trip(frames=14, encoder="VAEEncode"))
        assert text_on(page, 5) == ""
        run_in_editor(page)
        texts.append([text_on(page, 5, "Exact"), badges_on(page, 4)[-1]])
    assert texts[0] == texts[1] and "Dropped the last 1" in texts[0][1]


PLAYS = "width => [...document.querySelectorAll('.lg-node video, .dom-widget video')].some(v => v.videoWidth == width)"


@pytest.mark.parametrize("modern", [True, False])
def test_a_saved_video_plays_on_its_node_under_a_name_with_todays_date(server, page, modern):
    name = "modern" if modern else "classic"
    prompt = round_trip(frames=9, width=72, format="prores", filename_prefix=f"video/%date:yyyy%/{name}")
    prompt["5"]["class_type"] = "TiledDecodeToVideo"
    del prompt["6"]
    set_style(page, modern)
    open_prompt(page, prompt)
    run_in_editor(page)
    assert f"output/video/{time.strftime('%Y')}/{name}_00001_.mov" in text_on(page, 5, "Saved as")
    page.wait_for_function(PLAYS, arg=72)
    with page.expect_download() as download:
        page.locator(".tiled_video_vae_plan a").last.dispatch_event("click")
    assert download.value.suggested_filename == f"{name}_00001_.mov"
    assets = page.get_by_role("button", name=re.compile("^Assets")).first
    assets.click()
    page.locator(".side-bar-panel").get_by_text(f"{name}_00001_.mov").first.wait_for()
    page.wait_for_function("document.querySelector('.side-bar-panel video')?.videoWidth == 72")
    assets.click()
    assert server.request("/api/jobs?limit=1")["jobs"][0]["outputs_count"] == 1

    job = run_in_editor(page)[-1]["prompt_id"]
    assert "5" in dict(server.request(f"/history/{job}")[job]["status"]["messages"])["execution_cached"]["nodes"]
    set_widget(page, 3, "width", 80)
    run_in_editor(page)
    page.wait_for_function(PLAYS, arg=80)
