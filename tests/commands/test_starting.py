"""Commands and scripts start from any copy of the pack, also in an isolated Python such as Windows' portable one."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT

REPORTING_CLI = """
import importlib.util
def main():
    print(__file__, importlib.util.find_spec("media"))
    return 7
"""
IMPORT_EACH_SCRIPT = """
import runpy, sys
from pathlib import Path
from unittest.mock import MagicMock

sys.modules.update(aiohttp=MagicMock(), diffusers=MagicMock())  # one is not installed, and the other is slow
root, path = Path(sys.argv[1]), sys.path[:]
scripts = [*root.glob("benchmarks/*.py"), *root.glob("scripts/*.py")]
for script in scripts:
    if "__main__" not in script.read_text("utf-8"):
        continue
    sys.path[:] = path
    for name in list(sys.modules):
        if name.partition(".")[0] in ("support", "tiled_video_vae", *(each.stem for each in scripts)):
            del sys.modules[name]
    sys.modules["tiled_video_vae"] = None  # as if it were not installed
    runpy.run_path(str(script))
    print(script.name)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def pack_that_reports(folder):
    """Make a pack with our way of starting, whose command says where it is and whether its `media` hides others."""
    (folder / "media").mkdir(parents=True)
    for name in "__init__.py", "__main__.py", "media/__init__.py":
        shutil.copy(ROOT / name, folder / name)
    (folder / "cli.py").write_text(REPORTING_CLI)
    return folder


@pytest.mark.parametrize("flags", [[], ["-I"]], ids=["plain", "isolated"])
@pytest.mark.parametrize("form", ["folder", "file", "dot"])
def test_a_folder_of_any_name_runs_its_own_code_and_hides_no_module(tmp_path, flags, form):
    pack = pack_that_reports(tmp_path / "Tiled VAE-1.2")
    cwd, argument = {"folder": (tmp_path, pack.name), "file": (ROOT, pack / "__main__.py"), "dot": (pack, ".")}[form]
    finished = python(*flags, argument, cwd=cwd)
    assert (finished.returncode, finished.stdout) == (7, f"{pack / 'cli.py'} None\n"), finished.stderr


@pytest.mark.skipif(sys.flags.isolated, reason="an isolated Python looks for no module in the current folder")
@pytest.mark.parametrize("name", ["ComfyUI-TiledVideoVAE", "tiled_video_vae"])
def test_it_runs_as_a_module(tmp_path, name):
    pack = pack_that_reports(tmp_path / name)
    finished = python("-m", name, cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (7, f"{pack / 'cli.py'} None\n"), finished.stderr


def test_a_real_command_in_an_isolated_python(tmp_path):
    finished = python("-I", ROOT, "inspect", ROOT / "demo" / "demo_wan21_narrow.safetensors", cwd=tmp_path)
    assert finished.returncode == 0 and "VAE: Wan 2.1" in finished.stdout, finished.stderr


def test_each_benchmark_and_script_finds_its_modules_in_an_isolated_python(tmp_path):
    finished = python("-I", "-c", IMPORT_EACH_SCRIPT, ROOT, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert {"gpu.py", "overlap.py", "train_demo_vae.py", "refresh_examples.py"} <= set(finished.stdout.split())
