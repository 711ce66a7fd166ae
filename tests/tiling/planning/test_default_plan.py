"""With no setting a plan is small, follows the job and the device alone, and keeps the GPU busy.

Times here are those of a modelled card, so they are the same on every machine.
"""

from dataclasses import replace

import pytest
import torch

from support.models import job_for
from support.plans import pretend
from support.timeline import MIDDLE_CARD, probed_on, run_on
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.device.machine import Machine
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.tiling.device.seconds import Seconds
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs import memory_provider
from tiled_video_vae.vae.sources.latents import Latents, placeholder
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

CPU = torch.device("cpu")


def released(family):
    return random_vae(RELEASED[family], "meta", torch.bfloat16)


def bits_of(plan):
    """Return what decides how a plan rounds."""
    return plan.segments, tuple(plan.kernels.values())


def plan_in(memory, tiling=None, family="taew2_1", cells=(9, 135, 240)):
    vae = released(family)
    host = memory_provider.MemoryProvider(vae.device)
    host.offer = lambda: memory
    source = Latents(vae.layout, placeholder((1, vae.latent_channels, *cells)), vae.conditioning())
    plan = vae.job(source, Sink(CPU), tiling, host).plan
    assert plan.working_bytes <= memory.device_bytes and plan.host_bytes <= memory.host_bytes
    return plan


@pytest.mark.parametrize(
    ("family", "cells", "most_gib"),
    [("wan2.1", (21, 90, 160), 2), ("wan2.2", (31, 44, 80), 3), ("ltx2.3", (16, 34, 60), 2)],
)
def test_the_default_is_small_and_a_dry_run_shows_the_plan_that_a_typical_card_gets(family, cells, most_gib):
    dry = plan_in(Memory(), None, family, cells)
    with probed_on(MIDDLE_CARD):
        on_the_card = plan_in(Memory(21 * GIB, 24 * GIB), None, family, cells)
    assert bits_of(dry) == bits_of(on_the_card) and dry.working_bytes == on_the_card.working_bytes <= most_gib * GIB
    assert "compiled by NVRTC; a typical card's speeds" in str(dry)


@pytest.mark.parametrize(
    ("family", "size", "stocks_gib"),
    [("wan2.1", (17, 256, 256), 0.42), ("wan2.1", (1, 1328, 1328), 1.28), ("hunyuan1.5", (121, 720, 1280), 12.07)],
)
def test_other_sizes_and_directions_take_less_than_comfyui_does(family, size, stocks_gib):
    """ComfyUI's figures are from benchmarks/modelled.py and memory.py: a decode for Wan, and else an encode."""
    vae = released(family)
    frames, height, width = size
    if family == "wan2.1":
        plan = vae.plan_decode((1, 16, frames // 4 + 1, height // 8, width // 8))
    else:
        plan = vae.plan_encode((1, 3, *size))
    assert plan.working_bytes < min(stocks_gib, 3.2) * GIB


def test_a_higher_budget_buys_speed():
    default, roomy = (plan_in(Memory(), tiling, "wan2.2", (31, 44, 80)) for tiling in (None, Tiling(12)))
    assert roomy.working_bytes > default.working_bytes and roomy.seconds < 0.9 * default.seconds


@pytest.mark.parametrize("tiling", [None, Tiling(1)])
def test_free_memory_changes_a_plan_only_where_it_does_not_fit(tiling):
    default = plan_in(Memory(), tiling)
    just_enough = Memory(default.working_bytes, default.host_bytes)
    for memory in just_enough, Memory(8 * GIB, 8 * GIB), Memory(80 * GIB, 500 * GIB):
        assert bits_of(plan_in(memory, tiling)) == bits_of(default)
    smaller = plan_in(replace(just_enough, device_bytes=default.working_bytes - 1), tiling)
    assert 0.4 * default.working_bytes < smaller.working_bytes < default.working_bytes


@pytest.mark.parametrize("free_gib", [0.09, 0.125, 0.25])
def test_where_it_does_not_fit_a_small_change_in_free_memory_changes_no_plan(free_gib):
    shares = 0.95, 1 - 2**-10, 1, 1.05
    plans = [plan_in(Memory(free_gib * GIB * share, 4 * GIB * share)) for share in shares]
    assert len(set(map(bits_of, plans))) == 1 and bits_of(plans[0]) != bits_of(plan_in(Memory()))


def test_a_plan_parks_less_if_making_room_on_the_card_has_filled_the_ram():
    vae = released("wan2.2")
    host = memory_provider.MemoryProvider(vae.device)
    host.offer = lambda: Memory(21 * GIB, 20 * GIB)
    host.reserve = lambda _: Memory(21 * GIB, 2 * GIB)
    source = Latents(vae.layout, placeholder((1, 48, 31, 44, 80)), vae.conditioning())
    assert (
        vae.job(source, Sink(CPU), provider=host).plan.host_bytes
        <= 2 * GIB
        < vae.job(source, Sink(CPU)).plan.host_bytes
    )


class Planned(Exception):
    """It carries a plan out of a call, before any work."""


@pytest.mark.parametrize(("device", "cells"), [("meta", (21, 60, 104)), ("meta", (3, 16, 24)), ("cpu", (5, 32, 32))])
@pytest.mark.parametrize("free_gib", [2, 8])
def test_a_gradients_plan_is_the_same_with_a_mebibyte_less(monkeypatch, device, cells, free_gib):
    def stop(plan):
        raise Planned(plan)

    vae = replace(released("wan2.1"), device=torch.device(device))
    z = torch.zeros(1, 16, *cells, requires_grad=True)
    plans = []
    for free_bytes in free_gib * GIB, free_gib * GIB - 2**20:
        monkeypatch.setattr(memory_provider.MemoryProvider, "offer", lambda _, size=free_bytes: Memory(size, 4 * size))
        with pytest.raises(Planned) as planned:
            vae.decode(z, on_plan=stop, differentiable=True)
        plans += planned.value.args
    assert bits_of(plans[0]) == bits_of(plans[1]) and plans[0].working_bytes < free_gib * GIB


def test_launches_overlap_a_gpus_work_but_not_a_cpus():
    gpu, cpu = Machine(torch.device("meta"), torch.bfloat16), Machine.cpu(torch.float32, 2)
    for seconds in Seconds(host=3, device=10), Seconds(host=10, device=3):
        assert seconds.elapsed(gpu) == pytest.approx(10, rel=0.01) and seconds.elapsed(cpu) == 13


def test_the_gpu_does_not_wait_while_finished_frames_are_copied():
    """Writing this result to fresh RAM takes more than a quarter as long as computing it."""
    job = job_for(released("ltx2"), "decode", (8, 17, 30), Tiling(1), torch.float32)
    modelled = run_on(replace(MIDDLE_CARD, new_shape_seconds=0), job).result()
    writing_seconds = job.output_bytes / MIDDLE_CARD.fresh_ram_bytes_per_second
    assert writing_seconds > modelled.seconds / 4
    assert (1 - modelled.busy_share) * modelled.seconds < writing_seconds / 3


def test_a_card_without_a_convolution_library_keeps_its_budget_and_asks_for_no_shapes(monkeypatch):
    """This is every AMD card, whose library searches for seconds at each new shape."""
    pretend(monkeypatch, library_dims=frozenset(), fused_attention=False)
    job = job_for(released("wan2.1"), "decode", (3, 30, 52), Tiling(0.5), torch.float32)
    timeline = run_on(replace(MIDDLE_CARD, new_shape_seconds=7.6), job)
    assert not timeline.conv_shapes and timeline.peak_bytes <= 0.85 * 0.5 * GIB and timeline.result().seconds < 1
