import os

import pytest
import torch

import support  # noqa: F401
from tiled_video_vae.cli import main
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.tiling.device import probe

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the processes that they start
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all that need ComfyUI, so that it starts once."""
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("host"))


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request, monkeypatch):
    """The engine's tests run on a GPU too, where there is one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(autouse=True)
def nominal_speeds(request, monkeypatch):
    """So that a test gets the same plan on every machine."""
    if "probing" not in request.keywords:
        monkeypatch.setattr(probe, "measured_for", lambda graph, machine, free_bytes: machine)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command line, in a scratch folder. It returns all that was printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert main([str(DEMO_VAE) if word == "DEMO" else word for word in line.split()]) == status
        output = capsys.readouterr()
        return output.out + output.err

    return command
