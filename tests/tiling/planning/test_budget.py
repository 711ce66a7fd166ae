"""Budgets hold against the allocator's own peak, and what cannot fit is refused with a figure."""

import gc
import json
import random
import tracemalloc
import weakref
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from support import CONFIGS
from support.models import CORE_FAMILIES, distance, job_for, latent, preparing_for_free, result_of, small_vae
from support.plans import first_call_peak, pretend, smallest_gib
from tiled_video_vae import BudgetError, InputError, Tiling, load
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.tiling.planning import optimiser
from tiled_video_vae.tiling.running import executor
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.synthetic import random_vae

EXACT = 1e-9
KINDS = ["decode", "stream", "encode"]


def job_in_a_random_budget(vae, kind, size, rng):
    least = smallest_gib(lambda tiling: job_for(vae, kind, size, tiling))
    most = job_for(vae, kind, size, ONE_TILE).plan.working_bytes / GIB
    budget_gib = least * max(1, most / least) ** rng.uniform(0.4, 0.9)
    job = job_for(vae, kind, size, Tiling(budget_gib))
    assert job.plan.working_bytes <= budget_gib * GIB
    return job


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", CORE_FAMILIES)
@preparing_for_free()
def test_the_allocators_peak_is_within_the_budget(device, family, kind, dtype):
    rng, vae = random.Random(f"{family} {kind} {dtype}"), small_vae(family, dtype, device, divisor=16)
    size = rng.randint(1, 4), rng.randint(2, 4), rng.randint(2, 4)
    if device != "cpu":
        result_of(job_for(vae, kind, size))  # cuBLAS takes a workspace at its first use, and keeps it
    job = job_in_a_random_budget(vae, kind, size, rng)
    assert first_call_peak(job) <= job.plan.working_bytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", CORE_FAMILIES)
def test_a_dry_run_is_within_its_budget_and_its_plan_is_exact(monkeypatch, family, kind):
    pretend(monkeypatch, pinned_copies=False)  # their buffers would leave so small a plan room for any mistake
    rng = random.Random(f"{family} {kind}")
    size = rng.randint(2, 4), rng.randint(2, 3), rng.randint(2, 4)
    dry = job_in_a_random_budget(small_vae(family, device="meta"), kind, size, rng)
    assert first_call_peak(dry) <= dry.plan.working_bytes * dry.plan.machine.usable_share + 1
    real = job_for(small_vae(family), kind, size, ONE_TILE)
    expected = result_of(real)
    real.plan = replace(real.plan, segments=dry.plan.segments, chained=dry.plan.chained)
    assert distance(result_of(real), expected) < EXACT


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("budget_gib", [None, 0.05, 0.012])
@preparing_for_free()
def test_prepared_weights_and_their_making_are_in_the_plan(monkeypatch, dtype, budget_gib):
    if dtype == torch.bfloat16:  # a processor that has instructions for it would need to prepare nothing
        pretend(monkeypatch, native=False, library_dims=frozenset())
    job = job_for(small_vae("wan2.2", dtype, divisor=8), "decode", (3, 3, 3), Tiling(budget_gib))
    assert 0.4 * job.plan.working_bytes < first_call_peak(job) <= job.plan.working_bytes <= (budget_gib or 1) * GIB
    assert job.plan.prepared_bytes == job.compute.weights.prepared.held_bytes
    assert budget_gib or (job.plan.prepared_bytes and "of prepared weights" in str(job.plan))


def test_short_tiles_do_not_fall_to_torchs_convolution_that_copies_all_patches():
    job = job_for(load(DEMO_VAE, "cpu"), "decode", (5, 16, 16), Tiling(0.05))
    assert first_call_peak(job) <= job.plan.working_bytes <= 0.05 * GIB


@pytest.mark.parametrize(
    "case", json.loads((CONFIGS / "tiny-budgets.json").read_text("utf-8")), ids=lambda case: str([*case.values()])
)
def test_a_tiny_budget_is_kept_or_refused_with_a_value_that_works(case):
    dry = random_vae(RELEASED[case["family"]].narrowed(case["divisor"]), "meta", getattr(torch, case["dtype"]))
    vae, (frames, height, width) = replace(dry, device=torch.device("cpu")), case["size"]

    def planning(tiling):
        if case["kind"] == "encode":
            size = vae.layout.pixel_frames(frames), height * vae.space_ratio, width * vae.space_ratio
            return vae.plan_encode((1, 3, *size), tiling)
        return vae.plan_decode((1, vae.latent_channels, *case["size"]), tiling, stream=case["kind"] == "stream")

    least_gib = smallest_gib(planning)
    assert (least_gib - case["gib"]) * GIB < 4 * 2**20
    for budget_gib in least_gib, least_gib * 1.1:
        assert planning(Tiling(budget_gib)).working_bytes <= budget_gib * GIB
    for budget_gib in case["gib"], least_gib * 0.9, least_gib * 0.7:
        with suppress(BudgetError):
            assert planning(Tiling(budget_gib)).working_bytes <= budget_gib * GIB


def test_prepared_weights_are_capped_and_go_with_the_model(monkeypatch, forgetful_planner):
    vae = random_vae(RELEASED["wan2.1"].narrowed(4), "cpu", torch.float32)
    uncapped = vae.plan_decode((1, 16, 3, 8, 8)).prepared_bytes
    for module in optimiser, executor:
        monkeypatch.setattr(module, "MAX_PREPARED_BYTES", uncapped // 3)
    plans = []
    vae.encode(vae.decode(latent(vae, 3, 8, 8), on_plan=plans.append), on_plan=plans.append)
    assert 0 < vae.weights.prepared.held_bytes <= uncapped // 3 < sum(plan.prepared_bytes for plan in plans)
    store = weakref.ref(vae.weights.prepared)
    del vae
    gc.collect()
    assert store() is None


def test_an_accelerator_holds_nothing_after_a_call():
    job = job_for(small_vae("wan2.1", torch.bfloat16, "meta", divisor=1), "decode", (3, 32, 32), Tiling(tile_size=128))
    with Counter("meta") as counter:
        job.run()
    assert job.plan.prepared_bytes > 0 == counter.live_bytes


@pytest.mark.parametrize("batch", [1, 2])
def test_a_gpu_holds_only_the_running_segments_prepared_weights(monkeypatch, batch):
    pretend(monkeypatch, pinned_copies=False)
    vae = random_vae(RELEASED["wan2.2"], "meta", torch.bfloat16)
    job = vae.job(Latents(vae.layout, latent(vae, 6, 30, 40, batch), vae.conditioning()), tiling=Tiling(3))
    plan = job.plan
    all_prepared_bytes = sum(kernel.prepared_bytes(plan.machine) for kernel in plan.kernels.values())
    assert 0 < plan.prepared_bytes < 0.8 * all_prepared_bytes
    assert first_call_peak(job) <= plan.working_bytes * plan.machine.usable_share


def test_each_parked_axis_takes_memory_off_the_device_and_adds_transfers():
    job, counters = job_for(small_vae("taew2_1", device="meta"), "decode", (3, 6, 6), Tiling(None, 1, 24)), []
    for axes in range(3):
        parked = (replace(segment, order=(0, 1, 2), parked_axes=axes) for segment in job.plan.segments)
        job.plan = replace(job.plan, segments=tuple(parked))
        with Counter("meta") as counter:
            job.run()
        counters.append(counter)
    assert counters[0].peak_bytes > counters[1].peak_bytes > counters[2].peak_bytes
    assert counters[0].transferred_bytes < counters[1].transferred_bytes < counters[2].transferred_bytes


def test_with_room_only_the_input_and_the_output_cross_the_bus():
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    job = job_for(vae, "decode", (21, 90, 160), Tiling(4))
    with Counter("meta") as counter:
        job.run()
    assert len(job.plan.segments) > 1 and counter.peak_bytes <= 4 * GIB
    assert counter.transferred_bytes == job.output_bytes + job.source.latent.nbytes
    assert counter.launches <= 17_000 and len(counter.conv_shapes) <= 100


def test_memory_does_not_grow_with_the_length_of_a_stream():
    vae = small_vae("wan2.1", torch.float32)
    jobs = [job_for(vae, "stream", (frames, 2, 2), Tiling(0.002, tile_frames=4)) for frames in (51, 201)]
    short, long = map(first_call_peak, jobs)
    assert long <= min(1.1 * short, 0.002 * GIB)


def test_a_long_stream_builds_nothing_in_advance():
    vae, peaks = small_vae("wan2.1", torch.float32), []
    for frames in 250, 25_000:
        z = latent(vae, frames, 2, 2)
        tracemalloc.start()
        next(vae.decode_stream(z, Tiling(tile_frames=1)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_long_clips_plan_within_one_budget_at_the_released_width():
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    plans = [vae.plan_decode((1, 16, frames // 4 + 1, 90, 160), Tiling(0.5), stream=True) for frames in (81, 801, 1601)]
    assert all(plan.working_bytes <= 0.5 * GIB for plan in plans)
    assert plans[2].host_bytes == pytest.approx(plans[1].host_bytes, rel=0.1)


def test_the_smallest_budget_named_works_and_is_the_smallest():
    vae = random_vae(RELEASED["wan2.2"], "meta", torch.bfloat16)
    shape = (1, 48, 31, 44, 80)
    least = smallest_gib(lambda tiling: vae.plan_decode(shape, tiling))
    assert vae.plan_decode(shape, Tiling(least)).working_bytes <= least * GIB
    with pytest.raises(BudgetError):
        vae.plan_decode(shape, Tiling(least * 0.95))


def test_given_tiles_are_kept_if_they_fit_and_are_limits_if_not():
    vae = random_vae(RELEASED["ltx2"], "meta", torch.bfloat16)
    shape = (1, 128, 16, 34, 60)
    kept = vae.plan_decode(shape, Tiling(tile_frames=7, tile_size=500))
    assert {segment.tile for segment in kept.segments} == {(7, 15, 15)}
    shrunk = vae.plan_decode(shape, Tiling(0.2, tile_frames=7, tile_size=500))
    assert all(segment.tile[0] <= 7 and max(segment.tile[1:]) <= 15 for segment in shrunk.segments)
    assert shrunk.working_bytes <= 0.2 * GIB and "smaller ones" in str(shrunk)


@pytest.mark.parametrize("family", ["wan2.1", "ltx0.9.5"])
def test_the_plan_covers_weights_that_the_host_left_behind(monkeypatch, family):
    pretend(monkeypatch, pinned_copies=False)  # their buffers alone would be most of so small a plan
    vae = small_vae(family, torch.bfloat16, divisor=4)
    resident = job_for(small_vae(family, torch.bfloat16, "meta", divisor=4), "decode", (2, 2, 2)).plan
    pretend(monkeypatch, weights_resident=False)
    job = job_for(replace(vae, device=torch.device("meta")), "decode", (2, 2, 2))
    assert resident.working_bytes < first_call_peak(job) * 1.5 and job.plan.seconds > resident.seconds
    assert first_call_peak(job) <= job.plan.working_bytes


@pytest.mark.parametrize("shape", [(1, 16, 25_002, 2, 2), (1, 16, 2, 2, 2049), (1, 16, 10**12, 10**3, 10**3)])
def test_sizes_past_the_limits_are_refused(shape):
    with pytest.raises(InputError, match="limits|too large"):
        small_vae("wan2.1").plan_decode(shape)
