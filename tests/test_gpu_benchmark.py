"""The one command for a GPU must work on the first machine that has one."""

import subprocess
import sys

import pytest

from support import ROOT

SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys({missing}))
sys.argv[1:] = "--device {device} --divisor 16 --size 5 48 64 --budgets 0.000001 0.1".split()
runpy.run_path("gpu.py", run_name="__main__")
"""


@pytest.mark.parametrize("reference", ["diffusers", "one tile"])
def test_it_runs_without_comfyui_gguf_and_pyav(device, reference):
    missing = ["comfy", "gguf", "av"] + ["diffusers"] * (reference != "diffusers")
    command = [sys.executable, "-c", SCRIPT.format(missing=missing, device=device)]
    finished = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for text in (
        f"The reference is {reference}",
        "RMS error / the reference's",
        "smallest that works",
        "Ours in 0.1 GiB",
    ):
        assert text in finished.stdout
