"""Choosing a compiler: the user learns why there is none, and a trial that stops the GPU costs one run."""

from contextlib import nullcontext

import pytest
import torch

from support.models import small_vae
from support.plans import pretend
from tiled_video_vae import TiledVAEError
from tiled_video_vae.commands import check
from tiled_video_vae.tiling.device import nvrtc, records
from tiled_video_vae.tiling.device.machine import Machine
from tiled_video_vae.tiling.kernels import compilers

CARD = Machine(torch.device("cuda", 1), torch.bfloat16)
FAULT = "CUDA error: an illegal memory access was encountered"


class Process:
    """A process on a card, in which each trial does `outcome`. After a fault, every wait for the card fails."""

    def __init__(self, monkeypatch, outcome=lambda: True):
        self.trials = 0
        self.is_stopped = False
        self.outcome = outcome
        compilers._recorded_choice.cache_clear()
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 4090")
        monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(compilers, "_may_try", lambda *_: True)
        monkeypatch.setattr(compilers, "programs_of", lambda _: None)
        monkeypatch.setattr(compilers, "_agrees", self.trial)

    def synchronize(self, _):
        if self.is_stopped:
            raise RuntimeError(f"{FAULT}\nCUDA kernel errors might be asynchronously reported")

    def trial(self, *_):
        self.trials += 1
        return self.outcome()

    def fault(self):
        self.is_stopped = True
        raise RuntimeError(FAULT)


@pytest.fixture(autouse=True)
def no_remembered_choice():
    yield
    compilers._recorded_choice.cache_clear()


def test_a_trial_that_faults_costs_one_run_which_says_why(monkeypatch):
    first = Process(monkeypatch, lambda: first.fault())
    with pytest.raises(TiledVAEError, match="compiled norms has stopped cuda:1.*illegal memory access.*Restart"):
        compilers.with_compiler(CARD)

    second = Process(monkeypatch)
    machine = compilers.with_compiler(CARD)
    (path,) = records.folder().glob("trial-*")
    assert second.trials == 0 and machine.compiler is None and f"delete {path}" in machine.why_no_compiler
    path.unlink()
    Process(monkeypatch)
    assert compilers.with_compiler(CARD).compiler == "NVRTC"


def test_a_trial_that_ends_the_process_is_not_repeated(monkeypatch):
    left_on_disk = {}

    def die():
        left_on_disk.update({path: path.read_bytes() for path in records.folder().glob("trial-*")})
        return True

    Process(monkeypatch, die)
    compilers.with_compiler(CARD)
    for path, data in left_on_disk.items():
        path.write_bytes(data)
    second = Process(monkeypatch)
    assert "once stopped this GPU" in compilers.with_compiler(CARD).why_no_compiler and second.trials == 0


def test_once_a_trial_has_passed_only_a_fault_is_recorded(monkeypatch):
    """A process that is killed at this point has left what the trial sees."""
    Process(monkeypatch)
    compilers.with_compiler(CARD)
    (path,) = records.folder().glob("trial-*")
    passed = path.read_bytes()
    Process(monkeypatch, lambda: path.read_bytes() == passed)
    assert compilers.with_compiler(CARD).compiler == "NVRTC"

    faulting = Process(monkeypatch, lambda: faulting.fault())
    with pytest.raises(TiledVAEError, match="has stopped"):
        compilers.with_compiler(CARD)
    assert Process(monkeypatch) and "once stopped this GPU" in compilers.with_compiler(CARD).why_no_compiler


@pytest.mark.parametrize("error", [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory.")])
def test_a_trial_that_is_cancelled_or_short_of_memory_is_tried_again(monkeypatch, error):
    def fail():
        raise error

    Process(monkeypatch, fail)
    with pytest.raises(type(error)):
        compilers.with_compiler(CARD)
    Process(monkeypatch)
    assert compilers.with_compiler(CARD).compiler == "NVRTC"


def test_another_programs_fault_is_not_blamed_on_the_trial(monkeypatch):
    Process(monkeypatch).is_stopped = True
    with pytest.raises(RuntimeError, match=FAULT):
        compilers.with_compiler(CARD)
    Process(monkeypatch)
    assert compilers.with_compiler(CARD).compiler == "NVRTC"


@pytest.mark.parametrize("error", [PermissionError, NotImplementedError])
@pytest.mark.parametrize("has_passed_before", [False, True])
def test_where_nothing_can_be_written_only_a_trial_that_has_passed_is_run(monkeypatch, has_passed_before, error):
    def refuse(*_, **__):
        raise error

    if has_passed_before:
        Process(monkeypatch)
        compilers.with_compiler(CARD)
    monkeypatch.setattr(records, "FileLock", refuse)
    Process(monkeypatch)
    machine = compilers.with_compiler(CARD)
    assert bool(machine.compiler) == has_passed_before != ("TORCH_HOME" in machine.why_no_compiler)


def test_check_and_the_plan_say_why_there_is_no_compiler(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "99.0")
        Process(patch, nvrtc._compiler.__wrapped__)
        why = compilers.with_compiler(CARD).why_no_compiler
    assert why.startswith("NVRTC failed") and nvrtc.library_names("99.0", nvrtc.sys.platform)[0] in why
    pretend(monkeypatch, why_no_compiler=why, optional_kernels=False)
    plan = small_vae("wan2.1").plan_decode((1, 16, 1, 2, 2))
    assert why in plan.description()[-1] and why in "\n".join(check._machine_report(plan.machine))
