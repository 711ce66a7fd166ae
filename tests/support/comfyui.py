"""Finding a real ComfyUI. Nothing here imports it."""

import os
import re
import sys
from pathlib import Path

from support import ROOT

MISSING = "no ComfyUI found: set COMFYUI_PATH, put the pack in its custom_nodes, or install it at ~/comfy/ComfyUI"


def installations():
    """COMFYUI_PATH (which may list several), else the one around the pack, else ~/comfy/ComfyUI."""
    if listed := os.environ.get("COMFYUI_PATH"):
        return [Path(path).absolute() for path in listed.split(os.pathsep)]
    for candidates in [ROOT.parent.parent], [Path.home() / "comfy" / "ComfyUI"]:
        if found := [path for path in candidates if (path / "comfy" / "sd.py").exists()]:
            return found
    return []


def python_of(folder):
    """COMFYUI_PYTHON, else the environment inside that ComfyUI, else the portable Python beside it, else this one."""
    own = [folder / name / tail for name in (".venv", "venv") for tail in ("bin/python", "Scripts/python.exe")]
    own.append(folder.parent / "python_embeded" / "python.exe")  # as ComfyUI spells it
    return os.environ.get("COMFYUI_PYTHON") or str(next((path for path in own if path.exists()), sys.executable))


def version_of(folder):
    text = (folder / "comfyui_version.py").read_text("utf-8")
    return tuple(map(int, re.search(r'"(\d+)\.(\d+)\.(\d+)', text).groups()))
