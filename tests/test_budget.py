"""The planner's promises: budgets hold, shortages are survived, and what cannot fit is refused with a figure."""

import gc
import random
import re
from dataclasses import replace

import pytest
import torch

from support.models import FAMILIES, clip, distance, latent, small_vae
from tiled_video_vae import BudgetError, InputError, Tiling
from tiled_video_vae.tiling import devices, executor
from tiled_video_vae.tiling.counter import Counter
from tiled_video_vae.tiling.devices import GIB
from tiled_video_vae.tiling.ops.conv import Conv
from tiled_video_vae.vae import job as job_module
from tiled_video_vae.vae.decoding import DecodeJob
from tiled_video_vae.vae.encoding import EncodeJob
from tiled_video_vae.vae.job import ONE_TILE
from tiled_video_vae.vae.synthetic import RELEASED, random_vae

EXACT = 1e-9


def counted_peak(job, plan):
    plan.prepare()
    with Counter(plan.device) as counter:
        if job.streamed:
            for _ in job.stream(plan):
                pass
        else:
            job.run(plan)
    return counter.peak_bytes - (job.output_bytes if plan.device.type == "cpu" and not job.streamed else 0)


def smallest_gib(planning):
    with pytest.raises(BudgetError, match="smallest that works") as refusal:
        planning(Tiling(memory_gib=1e-9))
    return float(re.search(r"works is ([\d.]+) GiB", str(refusal.value))[1])


@pytest.mark.parametrize("kind", ["decode", "stream", "encode"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_counted_peak_is_within_the_budget_and_the_result_exact(family, kind):
    """On the CPU, and in a dry run, where tails can be parked. The dry run's plan is then run for real."""
    rng = random.Random(f"{family} {kind}")
    size = rng.randint(2, 5), rng.randint(2, 4), rng.randint(2, 4)
    real = small_vae(family)

    def job_on(vae):
        if kind == "encode":
            return EncodeJob(vae, clip(vae, *size).movedim(1, 4))
        return DecodeJob(vae, latent(vae, *size), vae.conditioning(), stream=kind == "stream")

    real_job = job_on(real)
    whole = real_job.plan(ONE_TILE)
    expected = real_job.run(whole)
    for job in real_job, job_on(small_vae(family, device="meta")):
        least, most = smallest_gib(job.plan), job.plan(ONE_TILE).working_bytes / GIB
        budget_gib = least * max(1, most / least) ** rng.uniform(0.4, 0.9)
        plan = job.plan(Tiling(budget_gib))
        assert counted_peak(job, plan) <= plan.working_bytes <= budget_gib * GIB
        assert distance(real_job.run(replace(plan, graph=whole.graph, device=real.device)), expected) < EXACT


def test_the_prediction_covers_winograd_and_half_precision():
    for vae in small_vae("wan2.2", torch.float32, divisor=8), small_vae("ltx0.9.0", torch.bfloat16, "meta", divisor=4):
        job = DecodeJob(vae, latent(vae, 3, 5, 3), vae.conditioning())
        for tiling in ONE_TILE, Tiling(tile_frames=2, tile_size=2 * vae.space_ratio):
            plan = job.plan(tiling)
            assert 0.4 * plan.working_bytes < counted_peak(job, plan) <= plan.working_bytes


def test_parking_keeps_tails_off_the_device():
    vae = small_vae("wan2.1", device="meta")
    job = DecodeJob(vae, latent(vae, 4, 12, 12), vae.conditioning(), stream=True)
    resident = job.plan(Tiling(tile_frames=1, tile_size=48))
    parked = job.plan(Tiling(resident.working_bytes / 2 / GIB, tile_frames=1, tile_size=48))
    assert parked.parked_bytes > resident.parked_bytes == 0
    assert counted_peak(job, parked) <= parked.working_bytes < counted_peak(job, resident)


def test_memory_does_not_grow_with_the_length_of_a_stream():
    vae, peaks = small_vae("wan2.1", torch.float32), {}
    for frames in 81, 801, 1601:
        job = DecodeJob(vae, latent(vae, frames // 4 + 1, 2, 2), vae.conditioning(), stream=True)
        peaks[frames] = counted_peak(job, job.plan(Tiling(memory_gib=0.002)))
        assert peaks[frames] <= 0.002 * GIB
    assert peaks[1601] == pytest.approx(peaks[801], rel=0.1)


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


def test_a_real_accelerator_gets_a_margin():
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    dry = DecodeJob(vae, latent(vae, 2, 30, 30), vae.conditioning())
    real = DecodeJob(replace(vae, device=torch.device("cuda")), dry.latent, vae.conditioning())
    assert real.plan(ONE_TILE, 8 * GIB).working_bytes > dry.plan(ONE_TILE).working_bytes / 0.85


def one_tile_on(device, weights_resident=True):
    vae = replace(random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16), device=torch.device(device))
    job = DecodeJob(vae, latent(vae, 2, 8, 8), vae.conditioning())
    job.weights_resident = weights_resident
    return job.plan(ONE_TILE, 8 * GIB)


def test_the_plan_covers_the_patches_that_torch_copies_out_without_cudnn(monkeypatch):
    with_cudnn = one_tile_on("cuda").working_bytes
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert with_cudnn < 27 * 96 * 5 * 64 * 64 * 2 < one_tile_on("cuda").working_bytes


def test_the_plan_covers_weights_that_the_host_left_behind():
    assert one_tile_on("meta", False).working_bytes > one_tile_on("meta").working_bytes
    assert one_tile_on("meta", False).seconds > one_tile_on("meta").seconds


def test_apple_gpus_share_the_hosts_memory_and_need_a_recent_torch(monkeypatch):
    vae = replace(random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16), device=torch.device("mps"))
    job = DecodeJob(vae, latent(vae, 21, 60, 104), vae.conditioning())
    plan = job.plan(Tiling(), 1.5 * GIB)
    assert plan.parked_bytes == 0 and plan.working_bytes + job.output_bytes <= 1.5 * GIB
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(InputError, match="Update to torch 2.6"):
        one_tile_on("mps")


@pytest.mark.parametrize(("limit", "free"), [("3000", 1500), ("max", None)])
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, limit, free):
    for name, text in {"max": limit, "current": "2000", "stat": "anon 1500\ninactive_file 500"}.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    assert devices.free_host_bytes() == free if free else devices.free_host_bytes() > 1e6


def test_a_retry_does_not_count_the_output_a_second_time(monkeypatch):
    vae = small_vae("wan2.1")
    job = DecodeJob(vae, latent(vae, 3, 6, 6), vae.conditioning())
    plan, expected = job.plan(ONE_TILE), vae.decode(job.latent)
    monkeypatch.setattr(job_module, "free_bytes", lambda _: job.output_bytes / 2)  # the output has taken the rest
    fail_conv_calls(monkeypatch, {5})
    assert distance(job.run(plan).movedim(4, 1), expected) < EXACT


def test_an_output_too_large_for_the_host_points_to_streaming(monkeypatch):
    monkeypatch.setattr(job_module, "free_host_bytes", lambda: 0.02 * GIB)
    vae = small_vae("wan2.1", torch.float32)
    with pytest.raises(BudgetError, match="host memory.*TiledDecodeToVideo"):
        vae.decode(latent(vae, 200, 8, 8))
    assert vae.plan_decode((1, 16, 200, 8, 8), stream=True).host_bytes < 0.02 * GIB


@pytest.mark.parametrize("shape", [(1, 16, 25_002, 2, 2), (1, 16, 2, 2, 2049), (1, 16, 10**12, 10**3, 10**3)])
def test_sizes_past_the_limits_are_refused(shape):
    with pytest.raises(InputError, match="limits|too large"):
        small_vae("wan2.1").plan_decode(shape)


def fail_conv_calls(monkeypatch, failing, error=None):
    """Makes the convolution calls with these numbers run out of memory. Returns the list of all calls."""
    calls, run = [], Conv.run

    def faulty(self, box, *windows):
        calls.append(box)
        if len(calls) in failing:
            raise error or torch.OutOfMemoryError("CUDA out of memory.")
        return run(self, box, *windows)

    monkeypatch.setattr(Conv, "run", faulty)
    return calls


@pytest.mark.parametrize("point", [0.0, 0.3, 0.7, 1.0])
@pytest.mark.parametrize(
    ("family", "overlap"), [("wan2.2", None), ("ltx0.9.1", None), ("ltx2.3", 1), ("taew2_1", None)]
)
def test_running_out_of_memory_shrinks_the_tiles_and_carries_on(monkeypatch, family, overlap, point):
    vae, tiling = small_vae(family), Tiling(tile_frames=3, temporal_overlap=overlap)
    z = latent(vae, 7, 2, 6)
    with monkeypatch.context() as patch:
        calls = fail_conv_calls(patch, ())
        expected = torch.cat(list(vae.decode_stream(z, tiling)), dim=2)
    fail_conv_calls(monkeypatch, {max(1, round(point * len(calls)))})
    job = DecodeJob(vae, z, vae.conditioning(), stream=True)
    plan = job.plan(tiling)
    assert distance(torch.cat(list(job.stream(plan)), dim=1).movedim(4, 1), expected) < EXACT
    assert job.plan_used.working_bytes < plan.working_bytes and "Memory ran out" in str(job.plan_used)


def test_a_resumed_stream_does_not_start_again():
    vae = small_vae("wan2.1")
    job = DecodeJob(vae, latent(vae, 60, 2, 2), vae.conditioning(), stream=True)
    plan, flops = job.plan(Tiling(tile_frames=8)), []
    for start in 0, 229:
        with Counter("cpu") as counter:
            list(executor.run(plan, job.source(0), lambda lo, hi: torch.empty(hi - lo, 16, 16, 3), start=start))
        flops.append(counter.flops)
    assert flops[1] < flops[0] / 2


def test_repeated_shortages_in_a_batch_encode(monkeypatch):
    vae = small_vae("wan2.1")
    x = clip(vae, 3, 6, 6, batch=2)
    expected = vae.encode(x)
    fail_conv_calls(monkeypatch, {3, 40}, RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    assert distance(vae.encode(x), expected) < EXACT


def test_a_device_that_stays_full_ends_in_a_clear_error(monkeypatch):
    vae = small_vae("wan2.1")
    fail_conv_calls(monkeypatch, range(10**6))
    with pytest.raises(BudgetError, match="even with the smallest tiles"):
        vae.decode(latent(vae, 2, 3, 3))


def test_other_errors_are_not_retried(monkeypatch):
    vae = small_vae("wan2.1")
    calls = fail_conv_calls(monkeypatch, {2}, RuntimeError("device-side assert"))
    with pytest.raises(RuntimeError, match="device-side"):
        vae.decode(latent(vae, 2, 3, 3))
    assert len(calls) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_cancel_stops_within_a_tile_and_holds_no_memory(stream):
    class Cancelled(BaseException):
        pass

    def cancel(done, total):
        seen.append(done)
        if done >= total // 2:
            raise Cancelled

    vae, tiling, seen = small_vae("wan2.1"), Tiling(tile_frames=1, tile_size=32), []
    z = latent(vae, 3, 6, 6)
    expected = vae.decode(z)
    gc.disable()
    try:
        with Counter("cpu") as counter, pytest.raises(Cancelled) as held:
            sum(1 for _ in vae.decode_stream(z, tiling, progress=cancel)) if stream else vae.decode(
                z, tiling, progress=cancel
            )
    finally:
        gc.enable()
    slab_bytes = expected[:, :, :4].nbytes if stream else 0  # the one that the caller was given last
    assert held.tb and counter.live_bytes <= slab_bytes < counter.peak_bytes
    assert seen == sorted(seen) and len(seen) > 10
    assert distance(vae.decode(z, tiling), expected) < EXACT


def test_progress_ends_at_its_total():
    vae, seen = small_vae("ltx2.3"), []
    vae.decode(
        latent(vae, 2, 2, 3, batch=2), Tiling(tile_frames=1, tile_size=64), progress=lambda *pair: seen.append(pair)
    )
    assert seen == sorted(seen) and seen[0][0] == 0 and seen[-1][0] == seen[-1][1] > 10
