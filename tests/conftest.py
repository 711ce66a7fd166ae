import pytest
import torch

import support  # noqa: F401
from tiled_video_vae.tiling.device import probe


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
