"""The probe finds the speeds of machines whose speeds are known, and keeps nothing that was disturbed."""

import math
import random
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from support.timeline import LARGE_CARD, MIDDLE_CARD, SMALL_CARD, Timeline
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device import abilities, hardware, records
from tiled_video_vae.tiling.device.machine import Machine, Rate
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.tiling.kernels.conv.library_conv import LibraryConv
from tiled_video_vae.tiling.kernels.conv.patch_conv import PatchConv
from tiled_video_vae.tiling.kernels.conv.winograd import Winograd
from tiled_video_vae.tiling.kernels.probing import probe, speeds, timing
from tiled_video_vae.tiling.kernels.programs import trial
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.synthetic import random_vae

CPU = torch.device("cpu")
META = torch.device("meta")

# The speeds of the processor that `probed_rates` simulates.
FLOPS_PER_SECOND = 1e11
WEIGHT_BYTES_PER_SECOND = 2e9
SECONDS_PER_CALL = 1e-3


class FakeClock:
    """A clock that moves only when it is told to, and by a tick at each reading, so that nothing takes no time."""

    def __init__(self):
        self.seconds = 0.0

    def perf_counter(self):
        self.seconds += 2.5e-5
        return self.seconds


def probed_rates(monkeypatch, slowdown=lambda name: 1):
    """Return the rates that the probe finds on a simulated processor, whose convolutions only advance a fake clock.

    Their times follow from the shapes of the window and the weight, not from the kernels' own `cost`. Each time is
    multiplied by `slowdown(kernel.name)`.
    """
    clock = FakeClock()

    def run(kernel, lookup, prepared, box, into, window):
        weight = lookup(kernel.op.weight)
        cells = math.prod(length - taps + 1 for length, taps in zip(window.shape[:3], weight.shape[2:], strict=True))
        flops = 2 * cells * weight.numel()
        if isinstance(kernel, Winograd):
            flops /= 4
        seconds = SECONDS_PER_CALL + weight.nbytes / WEIGHT_BYTES_PER_SECOND + flops / FLOPS_PER_SECOND
        clock.seconds += seconds * slowdown(kernel.name)

    machine = replace(Machine.cpu(torch.float32, 2), library_dims=frozenset({2, 3}))
    with monkeypatch.context() as patch:
        patch.setattr(timing, "time", clock)
        for kind in LibraryConv, PatchConv, Winograd:
            patch.setattr(kind, "run", run)
        return probe.probe(machine)["rates"]


def test_a_probe_finds_the_speeds_at_which_the_library_runs(monkeypatch):
    rate = probed_rates(monkeypatch)["library"]
    assert rate.work_per_second == pytest.approx(FLOPS_PER_SECOND, rel=0.03)
    assert rate.weight_bytes_per_second == pytest.approx(WEIGHT_BYTES_PER_SECOND, rel=0.1)
    assert rate.seconds_per_call == pytest.approx(SECONDS_PER_CALL, rel=0.1)


@pytest.mark.parametrize("slowed", ["library", "patches", "Winograd"])
def test_a_probe_finds_a_kernel_that_takes_twice_as_long_half_as_fast(monkeypatch, slowed):
    before = probed_rates(monkeypatch)
    after = probed_rates(monkeypatch, lambda name: 2 if name == slowed else 1)
    ratios = {name: after[name].work_per_second / before[name].work_per_second for name in before}
    assert ratios.pop(slowed) == pytest.approx(0.5, rel=0.1)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1))


def test_noisy_timings_give_finite_positive_rates(monkeypatch):
    """The noise is so large that a small trial often takes longer than a large one."""
    rng = random.Random(0)
    for _ in range(10):
        for name, rate in probed_rates(monkeypatch, lambda _: rng.lognormvariate(0, 2)).items():
            assert all(0 < figure < math.inf for figure in rate), (name, rate)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dry", [False, True])
def test_a_probe_measures_every_kernel_within_its_own_memory(device, dtype, dry):
    machine = Machine(META, dtype, fused_norm=True, usable_share=0.85)
    if not dry:
        machine = trial.with_programs(abilities.describe(torch.empty(0, device=device).device, dtype))
    with allocator_peak(machine.device) as peak:
        rates = probe.probe(machine)["rates"]
    assert peak.size_bytes <= probe.peak_bytes(machine) * machine.usable_share
    assert len(rates) >= 2 and all(0 < rate.work_per_second < math.inf for rate in rates.values())
    assert ("time Winograd" in rates) == (dtype == torch.bfloat16 and 2 in machine.library_dims)


def probed_card(card, timeline_class=Timeline):
    machine = trial.with_programs(abilities.describe(META, torch.bfloat16))
    with timeline_class(card).running():
        return probe.probe(machine)


@pytest.mark.parametrize("card", [SMALL_CARD, MIDDLE_CARD, LARGE_CARD], ids=lambda card: card.name)
def test_each_figure_of_a_cards_probe_means_what_the_planner_takes_it_for(monkeypatch, card):
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 1)
    found = probed_card(card)
    rates = found.pop("rates")
    assert found == pytest.approx(
        {
            "seconds_per_launch": card.operation_seconds,
            "memory_bytes_per_second": card.memory_bytes_per_second,
            "bus_bytes_per_second": card.bus_bytes_per_second,
        },
        rel=0.02,
    )
    library = Rate(card.flops_per_second, card.memory_bytes_per_second, card.convolution_seconds)
    assert rates["library"] == pytest.approx(library, rel=0.05)
    assert all(rate.work_per_second == pytest.approx(card.flops_per_second, rel=0.1) for rate in rates.values())


@pytest.mark.timing
def test_one_delay_changes_nothing_although_the_libraries_took_long_to_load(monkeypatch):
    monkeypatch.setattr(probe, "_MACHINE_SECONDS", 0)
    monkeypatch.setattr(probe, "_KERNEL_SECONDS", 0)
    slow_to_load = replace(MIDDLE_CARD, new_shape_seconds=1)
    waits = []

    def delayed_at(delayed_wait):
        class Delayed(Timeline):
            def synchronize(self, _=None):
                super().synchronize()
                waits.append(None)
                if len(waits) == delayed_wait:
                    self.thread.seconds += 1e-3

        waits.clear()
        found = probed_card(slow_to_load, Delayed)
        return [*(figure for rate in found.pop("rates").values() for figure in rate), *found.values()]

    undisturbed = delayed_at(None)
    last_round = range(len(waits) - 10, len(waits) + 1, 4)  # the end of each kernel's smallest trial
    for wait in 8, *last_round, len(waits):
        assert delayed_at(wait) == pytest.approx(undisturbed, rel=1e-6), wait


@pytest.mark.timing
def test_timings_that_scatter_are_refused(monkeypatch):
    rng = random.Random(0)
    with pytest.raises(timing.DisturbedError, match="scatter"):
        probed_rates(monkeypatch, lambda _: rng.choice([1, 10, 20, 22]))


@pytest.mark.timing
def test_other_programs_on_every_core_are_noticed():
    busy = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(busy, stdout=subprocess.PIPE) for _ in range(psutil.cpu_count())]
    try:
        for other in others:
            other.stdout.readline()
        with pytest.raises(timing.DisturbedError, match="other programs"), timing.having_cores(len(others) + 1):
            timing.time.sleep(0.2)
    finally:
        for other in others:
            other.kill()
            other.communicate()


@pytest.mark.timing
@pytest.mark.parametrize(("own_cores", "idle_cores"), [(4, 0), (1, 2.8), (0.2, 7)])
def test_cores_that_were_ours_or_idle_count_as_free(monkeypatch, own_cores, idle_cores):
    clock = FakeClock()
    clock.process_time = lambda: own_cores * clock.seconds
    times = psutil.cpu_times()
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing.os, "cpu_count", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_times", lambda: times._replace(idle=idle_cores * clock.seconds))
    with timing.having_cores(4):
        clock.seconds += 1
    with pytest.raises(timing.DisturbedError), timing.having_cores(8):
        clock.seconds += 1


@pytest.fixture
def large_job():
    """Return a function that gives a large job's rates on a CPU."""
    graph = random_vae(RELEASED["wan2.1"], "meta", torch.float32).plan_decode((1, 16, 5, 16, 24)).graph
    return lambda: speeds.measured_for(graph, abilities.describe(CPU, torch.float32), GIB, lambda _: True).rates


@pytest.mark.probing
def test_a_disturbed_probe_is_neither_used_nor_kept_and_is_tried_again_later(monkeypatch, large_job, run):
    tries = []

    def disturbed(_):
        tries.append(None)
        raise timing.DisturbedError("other programs are using the processor")

    monkeypatch.setattr(probe, "probe", disturbed)
    assert large_job() == large_job() == {} and len(tries) == 1
    assert "No speeds were measured, because other programs" in run("check --device cpu --family taew2_1")
    assert not any(path.read_bytes() for path in records.folder().glob("speeds-*"))

    monkeypatch.setattr(probe, "probe", lambda _: {"rates": {"library": Rate(1e11)}})
    monkeypatch.setattr(speeds, "_next_try", {path: moment - 61 for path, moment in speeds._next_try.items()})
    assert large_job() == {"library": Rate(1e11)}


@pytest.mark.probing
def test_a_record_serves_only_its_own_processor(monkeypatch, large_job):
    found = []
    for name, rate in ("Zen 3", 1e11), ("Zen 5", 3e11), ("Zen 3", 9e11):
        monkeypatch.setattr(hardware, "processor", lambda name=name: name)
        monkeypatch.setattr(probe, "probe", lambda _, rate=rate: {"rates": {"library": Rate(rate)}})
        found.append(large_job()["library"].work_per_second)
    assert found == [1e11, 3e11, 1e11]


def test_processors_that_a_cloud_gives_one_name_are_told_apart_and_their_clock_is_ignored(monkeypatch):
    def described(family, megahertz):
        text = f"processor\t: 0\ncpu family\t: {family}\nmodel name\t: AMD EPYC\ncpu MHz\t\t: {megahertz}\n"
        monkeypatch.setattr(hardware.Path, "read_text", lambda *_: text)
        return hardware.processor()

    assert hardware.processor()
    monkeypatch.setattr(sys, "platform", "linux")
    assert described(25, 2600) == described(25, 3700) != described(26, 2600)
