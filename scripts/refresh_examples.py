"""After editing an example workflow: export its API twin and take its thumbnail, in a real ComfyUI.

python scripts/refresh_examples.py      It finds ComfyUI and Chromium as the tests do.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import examples
from support.comfyui import MISSING, installations, version_of
from support.editor import editor, open_and_export, run_in_editor
from support.server import running

FIT_TO_VIEW = """() => {
    const boxes = app.graph.nodes.map(node => node.getBounding());
    const [left, top] = [0, 1].map(axis => Math.min(...boxes.map(box => box[axis])));
    const [right, bottom] = [0, 1].map(axis => Math.max(...boxes.map(box => box[axis] + box[axis + 2])));
    const scale = Math.min(1400 / (right - left), 770 / (bottom - top));
    app.canvas.ds.scale = scale;
    app.canvas.ds.offset = [820 / scale - (left + right) / 2, 545 / scale - (top + bottom) / 2];
    app.canvas.setDirty(true, true);
}"""


def main() -> None:
    if not installations():
        raise SystemExit(MISSING)
    with (
        tempfile.TemporaryDirectory() as base,
        running(max(installations(), key=version_of), Path(base), probe=False) as server,
    ):
        examples.add_placeholders(server.base)
        with editor(server) as page:
            for name in examples.EXAMPLES:
                prompt, _ = open_and_export(page, examples.workflow(name))
                (examples.FOLDER / "api" / f"{name}.json").write_text(json.dumps(prompt, indent=2) + "\n")
                if any(entry["class_type"] == "VideoVAEDemoClip" for entry in prompt.values()):
                    run_in_editor(page)
                page.evaluate(FIT_TO_VIEW)
                page.wait_for_timeout(2000)
                area = {"x": 100, "y": 145, "width": 1440, "height": 800}
                page.screenshot(path=examples.FOLDER / f"{name}.jpg", quality=75, clip=area)


if __name__ == "__main__":
    main()
