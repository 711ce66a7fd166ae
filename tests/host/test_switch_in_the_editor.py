"""Tile Every Video VAE in a real browser: with subgraphs, and with ComfyUI's own templates."""

import json
import re
import uuid

import pytest
import torch

from support import ROOT
from support.editor import (
    badges_on,
    open_and_export,
    open_prompt,
    reload,
    run_in_editor,
    set_style,
    text_on,
    wait_for_end,
)
from support.models import distance
from support.server import Failed

ADD_THE_SWITCH = """() => {
    const node = Object.assign(LiteGraph.createNode("TileEveryVideoVAE"), {pos: [20, 420]});
    app.graph.add(node);
    app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
    return node.id;
}"""
NEST = """ids => {
    const inner = app.graph.convertToSubgraph(new Set(ids.map(id => app.graph.getNodeById(id)))).node;
    return app.graph.convertToSubgraph(new Set([inner])).node.id;
}"""
EXPORT_H3_TEMPLATES = """async () => {
    const index = await (await fetch("/templates/index.json")).json();
    const prompts = {};
    const names = index.flatMap(group => group.templates).map(each => each.name);
    for (const name of names.filter(each => each.startsWith("video_minimax_h3"))) {
        await app.loadGraphData(await (await fetch(`/templates/${name}.json`)).json());
        app.graph.add(LiteGraph.createNode("TileEveryVideoVAE"));
        prompts[name] = (await app.graphToPrompt()).output;
    }
    app.graph.clear();
    return prompts;
}"""
MODEL_FOLDERS = {"vae_name": "vae", "unet_name": "diffusion_models", "clip_name": "text_encoders", "lora_name": "loras"}
EXPORT_TEMPLATES = """async () => {
    const index = await (await fetch("/templates/index.json")).json();
    const names = index.flatMap(group => group.templates).map(each => each.name);
    const prompts = {};
    app.canvas.stopRendering();
    const texts = await Promise.all(names.map(async name => (await fetch(`/templates/${name}.json`)).text()));
    for (const [number, name] of names.entries()) {
        const text = texts[number];
        if (!/"[^"]*(wan|ltx)[^"]*\\.safetensors"/i.test(text) || !text.includes('"VAE"')) continue;
        app.graph.clear();
        app.graph.configure(JSON.parse(text));
        prompts[name] = (await app.graphToPrompt()).output;
        for (const entry of Object.values(prompts[name])) entry.class_type ??= "FromAPackThatIsNotInstalled";
    }
    app.graph.clear();
    app.canvas.startRendering();
    return prompts;
}"""


def round_trip(frames):
    return {
        "2": {"class_type": "VAELoader", "inputs": {"vae_name": "wan2.1.safetensors"}},
        "3": {"class_type": "VideoVAEDemoClip", "inputs": {"frames": frames, "width": 48, "height": 32}},
        "4": {"class_type": "VAEEncode", "inputs": {"pixels": ["3", 0], "vae": ["2", 0]}},
        "5": {"class_type": "VAEDecode", "inputs": {"samples": ["4", 0], "vae": ["2", 0]}},
        "6": {"class_type": "ProbeSave", "inputs": {"value": ["5", 0], "name": "nested"}},
    }


def test_nested_subgraphs_run_exactly_after_one_node_is_added_and_again_after_a_reload(server, page):
    open_prompt(page, round_trip(frames=10))
    outer = page.evaluate(NEST, [2, 4, 5])

    def result():
        assert run_in_editor(page)[-1]["type"] == "execution_success"
        return torch.load(server.base / "nested.pt")

    switch = page.evaluate(ADD_THE_SWITCH)
    tiled = result()
    summary = r"Warning: VAE Encode \(#\d+:\d+:\d+\): Dropped.*\nVAE Encode .*: encode, exact, .*"
    summary += r"\nVAE Decode .*: decode, exact, .*"
    assert re.fullmatch(summary, text_on(page, switch, "decode, exact"))
    assert badges_on(page, outer)[-1].startswith("Warning inside. VAE Encode: Dropped the last 1")
    set_style(page, modern=True)
    page.locator(f'.lg-node[data-node-id="{outer}"]').get_by_text("Warning inside. VAE Encode").wait_for()
    set_style(page, modern=False)

    exported = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    assert "Dropped" not in json.dumps(exported)
    reload(page)
    prompt, _ = open_and_export(page, exported)
    assert torch.equal(result(), tiled)
    assert re.fullmatch(summary, text_on(page, switch, "earlier run")) and "Dropped" in badges_on(page, outer)[-1]
    assert "decode, exact" in server.run(prompt)[str(switch)]["text"][0]

    page.evaluate("id => { app.graph.getNodeById(id).mode = 4 }", switch)  # bypassed
    assert 0 < distance(result(), tiled) < 5e-4 and text_on(page, switch, "Off")


def test_in_every_official_template_the_switch_leaves_each_sampler_cached(server, page):
    open_prompt(page, {})
    prompts = page.evaluate(EXPORT_TEMPLATES)
    nested = [name for name, prompt in prompts.items() if any(":" in key for key in prompt)]
    assert len(prompts) >= (57 if server.version >= (0, 32) else 20) and len(nested) >= len(prompts) / 4
    (server.base / "templates.json").write_text(json.dumps(prompts))
    server.run({"switch": {"class_type": "TileEveryVideoVAE", "inputs": {}}})
    server.check("the_switch_changes_no_samplers_key_and_every_decodes", "templates.json", 0.9 * len(prompts))


def test_each_official_template_of_minimax_h3_is_accepted_with_the_switch(server, page):
    if server.version < (0, 32):
        pytest.skip("this ComfyUI has no MiniMax H3")
    open_prompt(page, {})
    prompts = page.evaluate(EXPORT_H3_TEMPLATES)
    assert len(prompts) >= 3
    for name, prompt in prompts.items():
        (switch,) = (key for key, entry in prompt.items() if entry["class_type"] == "TileEveryVideoVAE")
        for entry in prompt.values():
            for key, value in entry["inputs"].items():
                if key in MODEL_FOLDERS:
                    (server.base / "models" / MODEL_FOLDERS[key]).mkdir(exist_ok=True)
                    (server.base / "models" / MODEL_FOLDERS[key] / value).touch()
                elif entry["class_type"].startswith("Load") and key in ("image", "file", "audio"):
                    (server.base / "input" / value).touch()
        job = server.queue(prompt)
        with pytest.raises(Failed) as failure:  # on the empty files
            server.wait(job)
        assert "TiledVideoVAE" not in str(failure.value).partition("\n")[0], name
        del prompt[switch]
    (server.base / "h3.json").write_text(json.dumps(prompts))
    server.check("the_switch_changes_no_samplers_key_and_every_decodes", "h3.json", len(prompts))


def image_to_video(name):
    """A workflow whose seed the editor draws anew after each run. The VAE is used before the sampler too."""
    size = {"width": 64, "height": 64, "length": 9, "batch_size": 1}
    conditioning = {"positive": ["8", 0], "negative": ["8", 0], "vae": ["2", 0], "start_image": ["3", 0]}
    return {
        "2": {"class_type": "VAELoader", "inputs": {"vae_name": "wan2.1.safetensors"}},
        "3": {"class_type": "VideoVAEDemoClip", "inputs": {"frames": 1, "width": 64, "height": 64}},
        "8": {"class_type": "ProbeLoad", "inputs": {"name": "text"}},
        "4": {"class_type": "WanImageToVideo", "inputs": size | conditioning},
        "7": {"class_type": "ProbeSampler", "inputs": {"latent": ["4", 2], "seed": uuid.uuid4().int % 2**40}},
        "5": {"class_type": "VAEDecode", "inputs": {"samples": ["7", 0], "vae": ["2", 0]}},
        "6": {"class_type": "ProbeSave", "inputs": {"value": ["5", 0], "name": name}},
    }


@pytest.mark.parametrize("way", ["Run", "its button", "its play button"])
def test_after_a_decode_has_run_out_of_memory_the_switch_finishes_that_very_latent(server, page, way):
    torch.save([[torch.zeros(1, 1, 8), {}]], server.base / "text.pt")
    prompt = image_to_video("finished")
    open_prompt(page, prompt)
    with server.changed("stocks_wan_decoder_runs_out_of_memory"):
        end = run_in_editor(page)[-1]
        assert (end["type"], end["node_id"]) == ("execution_error", "5") and "out of memory" in end["exception_message"]
        page.keyboard.press("Escape")
        posted = page.evaluate("app.graphToPrompt()")["output"]
        assert posted["7"]["inputs"]["seed"] != prompt["7"]["inputs"]["seed"]
        switch = page.evaluate(ADD_THE_SWITCH)
        assert text_on(page, switch, "The last run stopped in VAE Decode (#5)").startswith("On: ")
        if way == "Run":  # what follows the decode may change too
            page.evaluate("app.graph.getNodeById(6).widgets[0].value = 'renamed'")
            end = run_in_editor(page)[-1]
        elif way == "its play button":
            page.evaluate("id => { seen.length = 0; return app.queuePrompt(0, 1, [String(id)]) }", switch)
            end = wait_for_end(page)[-1]
        else:
            page.evaluate("app.graph.getNodeById(4).widgets[0].value = 512; seen.length = 0")
            page.get_by_role("button", name="Finish that run").click()
            end = wait_for_end(page)[-1]
        assert end["type"] == "execution_success" and "Finish" not in text_on(page, switch, "decode, exact")
        (job,) = server.request(f"/history/{end['prompt_id']}").values()
        assert {"4", "7"} <= set(dict(job["status"]["messages"])["execution_cached"]["nodes"])
    saved_as = job["prompt"][2]["6"]["inputs"]["name"]
    assert saved_as == ("renamed" if way == "Run" else "finished")
    assert str(prompt["7"]["inputs"]["seed"]) in json.dumps(job["prompt"][3]["extra_pnginfo"])
    prompt["6"]["inputs"]["name"] = "by stock"
    prompt["7"]["inputs"]["steps"] = 0
    server.run(prompt)
    assert distance(*(torch.load(server.base / f"{name}.pt") for name in (saved_as, "by stock"))) < 5e-4


def test_a_change_before_the_node_that_failed_is_not_undone(server, page):
    prompt = image_to_video("changed") | {"9": {"class_type": "PrimitiveInt", "inputs": {"value": 5}}}
    prompt["4"]["inputs"]["length"] = ["9", 0]
    open_prompt(page, prompt)
    page.evaluate("app.graph.getNodeById(9).widgets[1].value = 'fixed'")
    torch.save([[torch.zeros(1, 1, 8), {}]], server.base / "text.pt")
    with server.changed("stocks_wan_decoder_runs_out_of_memory"):
        assert run_in_editor(page)[-1]["type"] == "execution_error"
        page.keyboard.press("Escape")
        page.evaluate("app.graph.getNodeById(9).widgets[0].value = 1")
        page.evaluate(ADD_THE_SWITCH)
        assert run_in_editor(page)[-1]["type"] == "execution_success"
    assert len(torch.load(server.base / "changed.pt")) == 1


SIZES = """() => Object.fromEntries(app.graph.nodes.filter(node => !/^(Tile|VideoVAE)/.test(node.type)).map(node => {
    const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
    return [node.id, drawn ? [drawn.offsetWidth, drawn.offsetHeight] : [...node.size]];
}))"""


@pytest.mark.parametrize("modern", [True, False])
def test_nodes_that_are_not_ours_keep_their_size_and_the_switch_says_that_it_is_on(server, page, modern):
    set_style(page, modern)
    open_prompt(page, round_trip(frames=14 + modern))
    switch = page.evaluate(ADD_THE_SWITCH)
    text_on(page, switch, "On: every video VAE")
    before = page.evaluate(SIZES)
    assert run_in_editor(page)[-1]["type"] == "execution_success"
    text_on(page, switch, "decode, exact")
    assert page.evaluate(SIZES) == before and badges_on(page, 4)[-1].startswith("Warning. Dropped the last")


def test_a_job_that_release_1_2_stored_opens_with_its_wires(server, page):
    stored = json.loads((ROOT / "tests" / "released" / "1.2.0" / "saved" / "job_with_the_switch.json").read_text())
    page.evaluate("job => app.loadApiJson(job, 'stored')", stored)
    prompt = page.evaluate("app.graphToPrompt()")["output"]
    assert len(prompt) == len(stored) - 1 and prompt["4"]["inputs"]["vae"] == prompt["5"]["inputs"]["vae"] == ["2", 0]
