"""The one command for a GPU must work on the first machine that has one."""

import subprocess
import sys

import pytest
import torch

from support import ROOT
from support.comfyui import MISSING, installations, python_of

SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys({missing}))
sys.argv[1:] = "--device {device} --divisor 16 --size 9 16 24 --budgets 0.000001 0.1".split()
{preparation}
runpy.run_path("gpu.py", run_name="__main__")
"""
FULL_AT_WHOLE_SIZE = """
sys.path.insert(0, ".")
import common, torch
common.import_comfyui(torch.device("{device}"))
from comfy.ldm.wan.vae import WanVAE
decode = WanVAE.decode
def short_of_memory(model, z):
    if z.shape[4] > 2:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
    return decode(model, z)
WanVAE.decode = short_of_memory
"""


def output_of(python, device, missing, preparation=""):
    script = SCRIPT.format(missing=missing, device=device, preparation=preparation.format(device=device))
    finished = subprocess.run([python, "-c", script], cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for text in "RMS error / the reference's", "smallest that works", "image-to-video encode", "and backward":
        assert text in finished.stdout
    assert finished.stdout.count("Ours in 0.1 GiB") >= 3
    return finished.stdout


@pytest.mark.parametrize("reference", ["diffusers", "one tile"])
def test_it_runs_without_comfyui_gguf_and_pyav(device, reference):
    missing = ["comfy", "gguf", "av"] + ["diffusers"] * (reference != "diffusers")
    assert f"The reference is {reference}" in output_of(sys.executable, device, missing)


def test_comfyui_is_the_reference_and_is_never_timed_on_its_tiler(device):
    if not installations():
        pytest.skip(MISSING)
    text = output_of(python_of(installations()[0]), device, ["diffusers"], FULL_AT_WHOLE_SIZE)
    decode, encode = text.split(" decode, ")[1].split("image-to-video encode")
    assert "The reference is ComfyUI" in text
    assert "does not fit" in decode and "x |" not in decode and "1.00x |" in encode


def test_diffusers_convolves_channels_last_as_cudnn_needs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setitem(sys.modules, "common", sys)  # it would import the pack a second time
    import contestants
    from support.references import diffusers_model

    model = diffusers_model("wan2.1", 16)
    contestants.with_channels_last(model)
    filters = [each for each in model.parameters() if each.ndim == 5]
    assert filters and all(each.is_contiguous(memory_format=torch.channels_last_3d) for each in filters)
