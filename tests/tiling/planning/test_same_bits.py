"""The same job gets the same plan, and so the same bits, after a restart too."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from support import python_command
from support.models import job_for, small_vae
from support.plans import first_call_peak
from tiled_video_vae import Tiling
from tiled_video_vae.disk import locks
from tiled_video_vae.tiling.device import abilities, records
from tiled_video_vae.tiling.device.machine import Rate
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.tiling.kernels.probing import probe, speeds
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs import memory_provider
from tiled_video_vae.vae.sources.latents import Latents, placeholder
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

pytestmark = [pytest.mark.probing, pytest.mark.usefixtures("forgetful_planner")]
CPU = torch.device("cpu")
SMALL, LARGE = (1, 16, 1, 4, 4), (1, 16, 5, 16, 24)


@pytest.fixture
def vae():
    """For planning alone."""
    return replace(random_vae(RELEASED["wan2.1"], "meta", torch.float32), device=CPU)


@pytest.fixture
def timings(monkeypatch):
    """A probe that finds another speed each time. Returns those that it has found."""
    found = []

    def erratic(machine):
        found.append(1e11 * (len(found) + 1))
        return {"rates": {"library": Rate(found[-1])}}

    monkeypatch.setattr(probe, "probe", erratic)
    return found


def library_rate(plan):
    return plan.machine.rates["library"].work_per_second if plan.machine.rates else None


def test_speeds_are_measured_once_and_serve_only_jobs_that_could_have_measured_them(vae, timings):
    def unprobed():
        plans = [vae.plan_decode(SMALL), vae.plan_decode(LARGE, Tiling(0.05))]
        plans += [replace(vae, kernels="plain").plan_decode(LARGE)]
        return all("nominal speeds" in str(plan) for plan in plans)

    assert unprobed() and not timings
    assert all("measured speeds" in str(vae.plan_decode(LARGE, tiling)) for tiling in (None, Tiling(1)))
    assert unprobed() and len(timings) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff\x00" * 50,
        lambda data: b"[]",
        lambda data: b'{"value": {"rates": 3}}',
        lambda data: data.replace(b"100000000000.0", b"-10000000000.0"),
    ],
    ids=["empty", "cut", "binary", "a list", "no digest", "another figure"],
)
def test_damaged_speeds_are_measured_again(vae, timings, damage):
    vae.plan_decode(LARGE)
    (path,) = records.folder().glob("speeds-*")
    path.write_bytes(damage(path.read_bytes()))
    assert [library_rate(vae.plan_decode(LARGE)) for _ in range(2)] == [2e11, 2e11]


def test_a_cache_that_cannot_be_written_is_read_and_else_speeds_are_nominal(vae, timings, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(locks, "FileLock", refuse)  # root may write anywhere, whatever a folder's mode
        assert library_rate(vae.plan_decode(LARGE)) is None and not timings
    vae.plan_decode(LARGE)
    monkeypatch.setattr(locks, "FileLock", refuse)
    assert library_rate(vae.plan_decode(LARGE)) == 1e11


def test_a_file_in_the_place_of_the_cache_does_no_harm(vae, timings, tmp_path, monkeypatch):
    (tmp_path / "hub").touch()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(memory_provider, "free_bytes", lambda _: 0.3 * GIB)
    assert vae.plan_decode(LARGE).working_bytes < 0.3 * GIB and not timings


def test_callers_that_start_together_share_one_measurement(vae, timings):
    with ThreadPoolExecutor(4) as pool:
        assert {library_rate(plan) for plan in pool.map(vae.plan_decode, [LARGE] * 4)} == {1e11}


def test_each_precision_and_thread_count_has_its_own_speeds(vae, timings):
    graph, machine = vae.plan_decode(LARGE).graph, abilities.describe(CPU, torch.float32)
    for other in replace(machine, dtype=torch.bfloat16), replace(machine, threads=99), machine:
        speeds.measured_for(graph, other, GIB, lambda _: True)
    assert len(timings) == 3


def test_check_measures_afresh(vae, timings, run):
    vae.plan_decode(LARGE)
    assert f"kept in {records.folder()}" in run("check --device cpu --family taew2_1")
    assert library_rate(vae.plan_decode(LARGE)) == 2e11


@pytest.mark.parametrize("freed_gib", [0, 0.8])
def test_the_probe_runs_only_in_memory_that_has_really_been_freed(vae, timings, monkeypatch, freed_gib):
    free = [0]
    monkeypatch.setattr(memory_provider, "free_bytes", lambda _: free[-1])
    host = memory_provider.MemoryProvider(CPU)
    host.offer = lambda: Memory(0.8 * GIB)  # counting what it could unload
    host.reserve = lambda _: free.append(freed_gib * GIB)
    vae.job(Latents(vae.layout, placeholder(LARGE), vae.conditioning()), Sink(CPU), provider=host)
    assert bool(timings) == bool(freed_gib)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_plan_with_measured_speeds_holds_its_budget_from_the_first_call(monkeypatch, dtype):
    monkeypatch.setattr(speeds, "_WORTH_CPU_FLOPS", 0)
    job = job_for(small_vae("wan2.1", dtype, divisor=4), "decode", (3, 8, 8), Tiling(0.07))
    assert job.plan.machine.rates and first_call_peak(job) <= job.plan.working_bytes <= 0.07 * GIB


ENCODE = """
import hashlib, json, torch, support.models
vae, plans = support.models.small_vae("wan2.1", torch.float32, divisor=4), []
z = vae.encode(support.models.clip(vae, 4, 28, 28), on_plan=plans.append)
print(json.dumps([str(plans[0]), hashlib.sha256(z.numpy().tobytes()).hexdigest(), repr(plans[0].machine.rates)]))
"""


def test_processes_that_start_together_and_one_that_starts_later_give_the_same_bits(capsys):
    command = python_command("import support.plans; support.plans.with_hasty_timing()" + ENCODE)
    together = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(each.communicate()[0]) for each in together)
    exec(ENCODE)
    assert "measured speeds" in first[0] and first == second == json.loads(capsys.readouterr().out)
