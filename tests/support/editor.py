"""ComfyUI's graph editor in a headless Chromium."""

import shutil
import uuid
from contextlib import ExitStack, contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_LISTEN = """() => {
    window.seen = [];
    const ends = ["execution_success", "execution_error", "execution_interrupted"];
    for (const type of ["progress", ...ends])
        app.api.addEventListener(type, event => seen.push({...event.detail, type}));
}"""
FIT_TO_VIEW = """() => {
    app.canvas.draw(true, true);  // a node's bounds are worked out only when it is drawn
    const boxes = app.graph.nodes.map(node => node.getBounding());
    const [left, top] = [0, 1].map(axis => Math.min(...boxes.map(box => box[axis])));
    const [right, bottom] = [0, 1].map(axis => Math.max(...boxes.map(box => box[axis] + box[axis + 2])));
    const scale = Math.min(1400 / (right - left), 770 / (bottom - top));
    app.canvas.ds.scale = scale;
    app.canvas.ds.offset = [820 / scale - (left + right) / 2, 545 / scale - (top + bottom) / 2];
    app.canvas.draw(true, true);
}"""


@contextmanager
def editor(server, width=1600, height=1000, browser=None):
    from playwright.sync_api import sync_playwright

    settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
    server.request("/settings", settings | {"LiteGraph.Canvas.MinFontSizeForLOD": 0})
    server.request("/settings", {"LiteGraph.Canvas.MaximumFps": 5})  # with no GPU, drawing takes a whole core
    with ExitStack() as stack:
        if browser is None:
            arguments = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
            browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=arguments)
            stack.callback(browser.close)
        page = browser.new_page(viewport={"width": width, "height": height})
        stack.callback(page.close)
        page.route(lambda url: not url.startswith((server.url, "blob:", "data:")), lambda route: route.abort())
        page.goto(server.url)
        _wait_for_the_editor(page)
        yield page


def _wait_for_the_editor(page):
    page.wait_for_function(
        "window.app?.graph && window.app.extensionManager?.workflow?.activeWorkflow", timeout=120_000
    )
    page.evaluate(_LISTEN)


def reload(page):
    page.once("dialog", lambda dialog: dialog.accept())  # about unsaved workflows
    page.reload()
    _wait_for_the_editor(page)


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


def open_prompt(page, prompt):
    """In a new tab, whose path it returns. Inputs that it leaves out keep their defaults."""
    return page.evaluate(
        """async ([prompt, name]) => {
            await app.loadGraphData({nodes: [], links: [], version: 0.4}, true, true, name);
            for (const [id, entry] of Object.entries(prompt)) {
                const place = {id: +id, pos: [20 + 290 * (id - 2), 100]};
                app.graph.add(Object.assign(LiteGraph.createNode(entry.class_type), place));
            }
            for (const [id, entry] of Object.entries(prompt))
                for (const [name, value] of Object.entries(entry.inputs)) {
                    const node = app.graph.getNodeById(id);
                    if (Array.isArray(value)) app.graph.getNodeById(value[0]).connect(value[1], node, name);
                    else node.widgets.find(each => each.name == name).value = value;
                }
            Object.assign(app.canvas.ds, {scale: 1, offset: [100, 100]});
            const workflow = app.extensionManager.workflow.activeWorkflow;
            workflow.changeTracker.checkState();
            return workflow.path;
        }""",
        [prompt, uuid.uuid4().hex[:6]],
    )


def press_run(page):
    page.evaluate("seen.length = 0; app.extensionManager.toast.removeAll()")  # a message may lie over a button
    page.get_by_test_id("queue-button").get_by_text("Run").or_(
        page.get_by_role("button", name="Run", exact=True)
    ).first.click()


def wait_for_end(page):
    """Returns the events that the editor received."""
    page.wait_for_function("seen.some(event => event.type.startsWith('execution'))", timeout=240_000)
    return page.evaluate("seen")


def run_in_editor(page):
    press_run(page)
    return wait_for_end(page)


def text_on(page, key, expected=""):
    """What a node shows of its result, once that holds `expected`."""
    read = (
        f"app.graph.getNodeById('{key}').widgets?.find(each => each.name == 'tiled_video_vae_plan')?.element.innerText"
    )
    page.wait_for_timeout(200)
    page.wait_for_function(f"text => ({read} ?? '').includes(text)", arg=expected)
    return page.evaluate(f"{read} ?? ''").strip()


def badges_on(page, key):
    page.wait_for_timeout(200)
    return page.evaluate("id => app.graph.getNodeById(id).badges.map(each => (each.text ?? each().text))", key)


def error_shown(page, words):
    """The text of an error that has these words. Newer editors show it only under View details. It is then closed."""
    details, dismiss = (page.get_by_role("button", name=name) for name in ("View details", "Dismiss"))
    details.or_(dismiss).first.wait_for()
    in_a_panel = details.count() > 0
    if in_a_panel:
        details.click()
    text = page.get_by_text(words).filter(has_not_text="Warning:").first.inner_text()  # a node may show them sooner
    (page.get_by_role("button", name="Toggle properties panel") if in_a_panel else dismiss).first.click()
    return text


def faults_in_layout(page, modern):
    """Nodes that overlap, and notes that need scrolling."""
    page.evaluate(FIT_TO_VIEW)
    page.wait_for_timeout(400)
    return page.evaluate(
        """modern => {
            const boxes = app.graph.nodes.map(node => {
                const drawn = modern && document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
                const [x, y, ...size] = node.getBounding();
                const [width, height] = drawn ? [drawn.offsetWidth, drawn.scrollHeight] : size;
                return {title: node.title, x, y, right: x + width, bottom: y + height};
            });
            const meets = (a, b) => a.x < b.right && b.x < a.right && a.y < b.bottom && b.y < a.bottom;
            const overlaps = boxes.flatMap(
                (a, n) => boxes.slice(n + 1).filter(b => meets(a, b)).map(b => `${a.title} meets ${b.title}`));
            const note = document.querySelector(modern ? ".comfy-markdown-content" : ".comfy-markdown .tiptap");
            const isCut = note.scrollHeight > Math.min(note.clientHeight, note.parentElement.clientHeight) + 2;
            return isCut ? [...overlaps, "the note is cut"] : overlaps;
        }""",
        modern,
    )
