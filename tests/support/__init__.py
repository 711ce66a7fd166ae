"""Helpers for the tests and the benchmarks. Importing them makes the checkout importable as `tiled_video_vae`,
whatever its folder is called, installed or not."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "tests" / "configs"

_spec = importlib.util.spec_from_file_location("tiled_video_vae", ROOT / "__init__.py")
sys.modules["tiled_video_vae"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["tiled_video_vae"])


def python_command(script, python=sys.executable):
    """Return the command that runs a script in a new Python, where `support` and the checkout can be imported.

    The script sets its own path, because Windows' portable Python ignores PYTHONPATH and the current folder.
    """
    return [python, "-c", f"import sys\nsys.path.insert(0, {str(ROOT / 'tests')!r})\nimport support\n{script}"]


def shipped(pattern):
    """The files of this pattern that users get."""
    ignored = {line.strip("/\n") for line in (ROOT / ".comfyignore").read_text("utf-8").splitlines()} | {"build"}
    tops = [
        path
        for path in ROOT.iterdir()
        if path.name not in ignored and not path.name.startswith(".") and not (path / "pyvenv.cfg").exists()
    ]
    return [file for top in tops for file in (top.rglob(pattern) if top.is_dir() else [top]) if file.match(pattern)]
