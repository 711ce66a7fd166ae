"""The user learns why our GPU programs are not used, and a trial that stops the GPU costs one run."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from support.models import small_vae
from support.plans import pretend
from tiled_video_vae import TiledVAEError
from tiled_video_vae.commands import check
from tiled_video_vae.disk import locks
from tiled_video_vae.tiling.device import nvrtc, records
from tiled_video_vae.tiling.device.machine import Machine
from tiled_video_vae.tiling.kernels.probing import attention_probe
from tiled_video_vae.tiling.kernels.programs import cuda_programs, trial

CARD = Machine(torch.device("cuda", 1), torch.bfloat16)
FAULT = "CUDA error: an illegal memory access was encountered"


class Process:
    """A process on a card, in which each trial does `outcome`. After a fault, every wait for the card fails."""

    def __init__(self, monkeypatch, outcome=lambda: True):
        self.trials = 0
        self.is_stopped = False
        self.outcome = outcome
        trial._recorded_trial.cache_clear()
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 4090")
        monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
        monkeypatch.setattr(trial, "_agrees", self.trial)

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
    trial._recorded_trial.cache_clear()


def test_a_trial_that_faults_costs_one_run_which_says_why(monkeypatch):
    first = Process(monkeypatch, lambda: first.fault())
    with pytest.raises(TiledVAEError, match="compiled norms has stopped cuda:1.*illegal memory access.*Restart"):
        trial.with_programs(CARD)

    second = Process(monkeypatch)
    machine = trial.with_programs(CARD)
    (path,) = records.folder().glob("trial-*")
    assert second.trials == 0 and not machine.has_programs and f"delete {path}" in machine.why_no_programs
    path.unlink()
    Process(monkeypatch)
    assert trial.with_programs(CARD).has_programs


def test_a_trial_that_ends_the_process_is_not_repeated(monkeypatch):
    left_on_disk = {}

    def die():
        left_on_disk.update({path: path.read_bytes() for path in records.folder().glob("trial-*")})
        return True

    Process(monkeypatch, die)
    trial.with_programs(CARD)
    for path, data in left_on_disk.items():
        path.write_bytes(data)
    second = Process(monkeypatch)
    assert "once stopped this GPU" in trial.with_programs(CARD).why_no_programs and second.trials == 0


def test_once_a_trial_has_passed_only_a_fault_is_recorded(monkeypatch):
    """A process that is killed at this point has left what the trial sees."""
    Process(monkeypatch)
    trial.with_programs(CARD)
    (path,) = records.folder().glob("trial-*")
    passed = path.read_bytes()
    Process(monkeypatch, lambda: path.read_bytes() == passed)
    assert trial.with_programs(CARD).has_programs

    faulting = Process(monkeypatch, lambda: faulting.fault())
    with pytest.raises(TiledVAEError, match="has stopped"):
        trial.with_programs(CARD)
    assert Process(monkeypatch) and "once stopped this GPU" in trial.with_programs(CARD).why_no_programs


@pytest.mark.parametrize("error", [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory.")])
def test_a_trial_that_is_cancelled_or_short_of_memory_is_tried_again(monkeypatch, error):
    def fail():
        raise error

    Process(monkeypatch, fail)
    with pytest.raises(type(error)):
        trial.with_programs(CARD)
    Process(monkeypatch)
    assert trial.with_programs(CARD).has_programs


def test_another_programs_fault_is_not_blamed_on_the_trial(monkeypatch):
    Process(monkeypatch).is_stopped = True
    with pytest.raises(RuntimeError, match=FAULT):
        trial.with_programs(CARD)
    Process(monkeypatch)
    assert trial.with_programs(CARD).has_programs


@pytest.mark.parametrize("error", [PermissionError, NotImplementedError])
@pytest.mark.parametrize("has_passed_before", [False, True])
def test_where_nothing_can_be_written_only_a_trial_that_has_passed_is_run(monkeypatch, has_passed_before, error):
    def refuse(*_, **__):
        raise error

    if has_passed_before:
        Process(monkeypatch)
        trial.with_programs(CARD)
    monkeypatch.setattr(locks, "FileLock", refuse)
    Process(monkeypatch)
    machine = trial.with_programs(CARD)
    assert machine.has_programs == has_passed_before != ("TORCH_HOME" in machine.why_no_programs)


def test_check_and_the_plan_say_why_there_is_no_compiler(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "99.0")
        Process(patch, nvrtc._compiler.__wrapped__)
        why = trial.with_programs(CARD).why_no_programs
    assert why.startswith("NVRTC failed") and nvrtc.library_names("99.0", nvrtc.sys.platform)[0] in why
    pretend(monkeypatch, why_no_programs=why, optional_kernels=False)
    plan = small_vae("wan2.1").plan_decode((1, 16, 1, 2, 2))
    assert why in plan.description()[-1] and why in "\n".join(check._machine_report(plan.machine))


@pytest.mark.parametrize(
    ("version", "capability", "tried"),
    [
        ("3.2.0", (12, 0), False),  # an RTX 50 card, which aborts that compiler
        ("3.2.0", (10, 0), False),
        ("3.3.1.post19", (12, 0), True),
        ("3.2.0", (8, 9), True),
        ("3.5.1", (12, 1), False),
        ("3.10.0", (12, 1), True),
        ("3.9.0", (13, 0), False),
        ("3.9.0", (7, 5), False),
        ("2.1.0", (8, 6), False),
    ],
)
def test_comfy_kitchen_is_not_tried_on_a_card_that_this_triton_does_not_know(monkeypatch, version, capability, tried):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert attention_probe.may_try(CARD) == tried


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda *_: None, "gave wrong results"), (lambda *_: 1 / 0, "failed (division by zero)")]
)
def test_a_wrong_or_broken_program_is_not_used(monkeypatch, fault, reason):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 4090")
    monkeypatch.setattr(cuda_programs, "add", fault)
    monkeypatch.setattr(cuda_programs, "norm_silu", fault)
    assert trial.why_not(torch.device("cpu"), torch.float32) == f"NVRTC {reason}"
