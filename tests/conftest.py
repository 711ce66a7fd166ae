import gc
import os
import uuid
import zlib

import pytest
import torch

from support.plans import with_hasty_timing
from tiled_video_vae.cli import main
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.tiling.kernels.probing import speeds
from tiled_video_vae.tiling.planning import policy

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the processes that they start
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def pytest_collection_finish():
    """The libraries' millions of objects live to the end, so the garbage collector need not visit them.

    The planner makes many small objects and few cycles, so it also collects less often.
    """
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all that need ComfyUI, so that it starts once."""
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("host"))


def pytest_runtest_setup(item):
    """The tests that need ComfyUI run one after another and often wait, so the other workers take what they leave."""
    if "PYTEST_XDIST_WORKER" in os.environ and "server" not in item.fixturenames and hasattr(os, "setpriority"):
        os.setpriority(os.PRIO_PROCESS, 0, max(5, os.getpriority(os.PRIO_PROCESS, 0)))


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request, monkeypatch):
    """The engine's tests run on a GPU too, where there is one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(scope="session", autouse=True)
def records_apart_from_the_users(tmp_path_factory):
    """For fixtures that outlive a test."""
    os.environ["TORCH_HOME"] = str(tmp_path_factory.mktemp("torch"))


@pytest.fixture(autouse=True)
def no_earlier_records(tmp_path_factory, monkeypatch):
    """Each test, with the processes that it starts, is on a machine where nothing has been planned yet."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.getbasetemp() / "records" / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test draws numbers of its own, and the same ones in every run."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def nominal_speeds(request, monkeypatch):
    """So that a test gets the same plan on every machine."""
    if "probing" not in request.keywords:
        measured_for = speeds.measured_for  # a dry run's speeds are the same everywhere
        monkeypatch.setattr(
            speeds,
            "measured_for",
            lambda graph, machine, *rest: measured_for(graph, machine, *rest) if machine.is_dry else machine,
        )
    if "timing" not in request.keywords:
        with_hasty_timing(monkeypatch.setattr)


@pytest.fixture
def forgetful_planner(monkeypatch):
    """For a test that changes one of the planner's constants, which a remembered plan would not follow."""
    monkeypatch.setattr(policy, "within", policy.within.__wrapped__)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command line, in a scratch folder. It returns all that was printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert main([str(DEMO_VAE) if word == "DEMO" else word for word in line.split()]) == status
        output = capsys.readouterr()
        return output.out + output.err

    return command
