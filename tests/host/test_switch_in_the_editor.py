"""Tile Every Video VAE in a real browser: with subgraphs, and with ComfyUI's own templates."""

import json
import re

import pytest
import torch

from support.comfyui import NEWER
from support.editor import open_and_export, open_prompt, reload, run_in_editor, set_style, text_on
from support.models import distance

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
        app.graph.add(LiteGraph.createNode("TileEveryVideoVAE"));
        prompts[name] = (await app.graphToPrompt()).output;
        for (const entry of Object.values(prompts[name])) entry.class_type ??= "FromAPackThatIsNotInstalled";
    }
    app.graph.clear();
    app.canvas.startRendering();
    return prompts;
}"""


def badges_on(page, key):
    page.wait_for_timeout(200)
    return page.evaluate("id => app.graph.getNodeById(id).badges.map(each => (each.text ?? each().text))", key)


@pytest.fixture(autouse=True)
def newer(server):
    if server.version < NEWER:
        pytest.skip("this editor's subgraphs and templates are too old")


def test_nested_subgraphs_run_exactly_after_one_node_is_added_and_again_after_a_reload(server, page):
    open_prompt(
        page,
        {
            "2": {"class_type": "VAELoader", "inputs": {"vae_name": "wan2.1.safetensors"}},
            "3": {"class_type": "VideoVAEDemoClip", "inputs": {"frames": 10, "width": 48, "height": 32}},
            "4": {"class_type": "VAEEncode", "inputs": {"pixels": ["3", 0], "vae": ["2", 0]}},
            "5": {"class_type": "VAEDecode", "inputs": {"samples": ["4", 0], "vae": ["2", 0]}},
            "6": {"class_type": "ProbeSave", "inputs": {"value": ["5", 0], "name": "nested"}},
        },
    )
    outer = page.evaluate(NEST, [2, 4, 5])

    def result():
        assert run_in_editor(page)[-1]["type"] == "execution_success"
        return torch.load(server.base / "nested.pt")

    stock = result()
    switch = page.evaluate(ADD_THE_SWITCH)
    tiled = result()
    assert 0 < distance(tiled, stock) < 5e-4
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
    assert torch.equal(result(), stock)
    assert not any("Warning" in text for text in badges_on(page, outer))


def test_every_official_wan_and_ltx_template_gets_every_vae_tiled_and_nothing_else_changed(server, page):
    open_prompt(page, {})
    prompts = page.evaluate(EXPORT_TEMPLATES)
    nested = [name for name, prompt in prompts.items() if any(":" in key for key in prompt)]
    assert len(prompts) >= (57 if server.version >= (0, 32) else 20) and len(nested) >= len(prompts) / 4
    (server.base / "templates.json").write_text(json.dumps(prompts))
    server.check(
        "the_switch_reaches_every_vae_of_these_jobs_and_changes_nothing_else", "templates.json", 2 * len(prompts)
    )
