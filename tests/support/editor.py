"""ComfyUI's graph editor in a headless Chromium."""

import shutil
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FIT_TO_VIEW = """() => {
    const boxes = app.graph.nodes.map(node => node.getBounding());
    const [left, top] = [0, 1].map(axis => Math.min(...boxes.map(box => box[axis])));
    const [right, bottom] = [0, 1].map(axis => Math.max(...boxes.map(box => box[axis] + box[axis + 2])));
    const scale = Math.min(1400 / (right - left), 770 / (bottom - top));
    app.canvas.ds.scale = scale;
    app.canvas.ds.offset = [820 / scale - (left + right) / 2, 545 / scale - (top + bottom) / 2];
    app.canvas.setDirty(true, true);
}"""


@contextmanager
def editor(server, width=1600, height=1000):
    from playwright.sync_api import sync_playwright

    server.request(
        "/settings",
        {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "LiteGraph.Canvas.MinFontSizeForLOD": 0},
    )
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: not url.startswith((server.url, "blob:", "data:")), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.graph && window.app.extensionManager?.workflow?.activeWorkflow", timeout=120_000
        )
        yield page
        browser.close()


def set_style(page, modern):
    """`modern` is Nodes 2.0, which draws nodes as HTML."""
    page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", modern)
    page.wait_for_timeout(300)


def open_and_export(page, workflow):
    """The API form of a workflow, as Export (API) gives it, and the node types that the editor lacks."""
    return page.evaluate(
        """async workflow => {
            await app.loadGraphData(workflow);
            const types = workflow.nodes.map(node => node.type);
            const missing = types.filter(type => !(type in LiteGraph.registered_node_types));
            return [(await app.graphToPrompt()).output, missing];
        }""",
        workflow,
    )


def run_in_editor(page):
    """Presses Run, waits for the end, and returns the events that the editor received."""
    page.evaluate(
        """() => {
            window.seen = [];
            for (const type of ["progress", "execution_success", "execution_error"])
                app.api.addEventListener(type, event => seen.push({...event.detail, type}));
        }"""
    )
    page.get_by_test_id("queue-button").get_by_text("Run").or_(
        page.get_by_role("button", name="Run", exact=True)
    ).first.click()
    page.wait_for_function("seen.some(event => event.type.startsWith('execution'))", timeout=240_000)
    return page.evaluate("seen")
