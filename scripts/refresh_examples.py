"""Makes the help pages from the nodes' schemas, and each example and its thumbnail from its API twin and its note.

python scripts/refresh_examples.py [NAME ...]      It finds ComfyUI and Chromium as the tests do.
"""

import functools
import json
import sys
import tempfile
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import examples, help_pages
from support.comfyui import MISSING, installations, version_of
from support.editor import FIT_TO_VIEW, editor, open_and_export, run_in_editor, set_style
from support.server import running

NOTES = examples.FOLDER / "notes"
DOWNLOADS = {url.rsplit("/", 1)[1]: url for url in (NOTES / "downloads.txt").read_text().split()}
WIDTH, TITLE = 340, 30
COLUMN_GAP, ROW_GAP = 26, 38  # the editor of ComfyUI 0.18 hangs a button below some nodes
VIEW_WIDTH, VIEW_HEIGHT = 1150, 680  # what a template is fitted into, in a window of 1600 x 950
RESULT_HEIGHT, PREVIEW_HEIGHT = 54, 180  # for what our nodes, and a decode, show after a run
DECODERS = {
    "TiledTemporalDecode",
    "TimestepConditionedDecode",
    "TiledDecodeToVideo",
    "CompareVideoVAEDecode",
}
LEAST_HEIGHTS = {
    "TileEveryVideoVAE": 220,
    "CompareVideoVAEDecode": 460,
    "SaveVideo": 440,
    "PreviewImage": 440,
    "LoadImage": 380,
    "LoadVideo": 400,
    "CLIPTextEncode": 130,
    "PreviewAny": 300,
}

FROM_TWIN = """async ([prompt, text]) => {
    await app.loadApiJson(prompt, "example");
    const note = LiteGraph.createNode("MarkdownNote", "Read me");
    note.id = 1;
    app.graph.add(note);
    note.widgets[0].value = text;
    for (const node of app.graph.nodes) node.setSize(node.computeSize());
    if (app.graph.nodes.some(node => node.type == "TiledDecodeToVideo"))  // only the same latent resumes
        for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
            if (widget.name == "control_after_generate") widget.value = "fixed";
    const ours = app.graph.nodes.filter(node => node.constructor.nodeData?.category?.endsWith("tiled video VAE"));
    for (const node of ours) Object.assign(node, {color: "#232", bgcolor: "#353"});
    for (const node of ours) {
        const isSet = widget => widget.value !== node.constructor.nodeData.inputs[widget.name].default;
        if (node.widgets.some(widget => widget.options.advanced && isSet(widget))) node.showAdvanced = true;
    }
    return JSON.stringify(app.graph.serialize());
}"""
MODERN_HEIGHTS = """() => Object.fromEntries(
    [...document.querySelectorAll(".lg-node[data-node-id]")].map(node => [node.dataset.nodeId, node.offsetHeight]))"""


def models_of(entry):
    names = {entry["inputs"][key]: folder for key, folder in examples.MODEL_FOLDERS.items() if key in entry["inputs"]}
    return [{"name": n, "url": DOWNLOADS[n], "directory": folder} for n, folder in names.items() if n in DOWNLOADS]


def note_of(name, prompt):
    models = {model["name"]: model for entry in prompt.values() for model in models_of(entry)}
    links = sorted(f"- models/{m['directory']}: [{Path(m['name']).stem}]({m['url']})" for m in models.values())
    return (NOTES / f"{name}.md").read_text() + "\n".join(["\n**Models**\n"] * bool(links) + links)


def lay_out(workflow, prompt, modern_heights):
    """Place the nodes in columns, each after all its inputs, so that the editor opens them as large as it can.

    They get room for both node styles.
    """

    @functools.cache
    def depth(key):
        sources = [value[0] for value in prompt.get(key, {"inputs": {}})["inputs"].values() if isinstance(value, list)]
        return 1 + max(map(depth, sources), default=-1)

    def place_in_the_order(node):
        is_first = node["type"] in ("MarkdownNote", "TileEveryVideoVAE")
        return depth(str(node["id"])), not is_first, node["id"]

    nodes = sorted(workflow["nodes"], key=place_in_the_order)
    for node in nodes:
        key = str(node["id"])
        node["size"] = [WIDTH, height_of(node, modern_heights[key])]
        if key in prompt and (models := models_of(prompt[key])):
            node["properties"]["models"] = models
    best_height = max(range(600, 3000, 20), key=lambda height: fill_columns(nodes, height))
    zoom = fill_columns(nodes, best_height)
    workflow["extra"] = {"ds": {"scale": round(max(zoom, 0.6), 2), "offset": [160, 220]}}


def height_of(node, modern_height):
    height = max(node["size"][1], modern_height - TITLE, LEAST_HEIGHTS.get(node["type"], 0))
    if node["type"] == "MarkdownNote":
        lines = (line.split("](")[0] for line in node["widgets_values"][0].splitlines())
        height = 50 + sum(22 * (1 + len(line) // 40) if line else 12 for line in lines)
    if "color" in node:
        height += RESULT_HEIGHT
    elif node["type"] not in ("MarkdownNote", *LEAST_HEIGHTS):
        height = round(1.2 * height)  # the editor of ComfyUI 0.18 draws its rows taller
    if node["type"] in DECODERS:
        height += PREVIEW_HEIGHT
    return height


def fill_columns(nodes, column_height):
    """Set the nodes' positions, and return the zoom at which the editor would open them."""
    x = y = bottom = 0
    for node in nodes:
        height = node["size"][1] + TITLE
        if y and y + height > column_height:
            x += WIDTH + COLUMN_GAP
            y = 0
        node["pos"] = [x, y]
        bottom = max(bottom, y + height)
        y += height + ROW_GAP
    return min(VIEW_WIDTH / (x + WIDTH), VIEW_HEIGHT / bottom)


def refresh(page, name):
    prompt = examples.api_twin(name)
    workflow = json.loads(page.evaluate(FROM_TWIN, [prompt, note_of(name, prompt)]))
    workflow["id"] = str(uuid.uuid5(uuid.NAMESPACE_OID, name))
    for node in workflow["nodes"]:
        node["size"][0] = WIDTH
    set_style(page, modern=True)
    open_and_export(page, workflow)
    page.wait_for_timeout(500)
    lay_out(workflow, prompt, page.evaluate(MODERN_HEIGHTS))
    set_style(page, modern=False)

    exported, _ = open_and_export(page, workflow)
    for entry in exported.values():
        entry["inputs"].pop("video-preview", None)  # Load Video's player, if it has appeared by now
    for path, content in (f"{name}.json", workflow), (f"api/{name}.json", exported):
        (examples.FOLDER / path).write_text(json.dumps(content, indent=2) + "\n")
    if any(entry["class_type"] == "VideoVAEDemoClip" for entry in prompt.values()):
        run_in_editor(page)
    page.evaluate(FIT_TO_VIEW)
    page.wait_for_timeout(1500)
    area = {"x": 100, "y": 145, "width": 1440, "height": 800}
    page.screenshot(path=examples.FOLDER / f"{name}.jpg", quality=75, clip=area)


def main():
    if not installations():
        raise SystemExit(MISSING)
    newest = max(installations(), key=version_of)
    with tempfile.TemporaryDirectory() as base, running(newest, Path(base), probe=False) as server:
        for key, info in help_pages.our_nodes(server).items():
            help_pages.path_of(key).write_text(help_pages.page_for(key, info))
        examples.add_placeholders(server.base)
        with editor(server) as page:
            for name in sys.argv[1:] or examples.EXAMPLES:
                refresh(page, name)


if __name__ == "__main__":
    main()
