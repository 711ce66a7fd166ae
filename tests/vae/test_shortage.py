"""Running out of memory, and being cancelled."""

import gc
from unittest import mock

import pytest
import torch

from support.models import clip, distance, job_for, latent, result_of, small_vae
from support.plans import fail_layers
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.kernels.conv.filters import ConvKernel
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs import memory_provider
from tiled_video_vae.vae.jobs.job import ONE_TILE, Job
from tiled_video_vae.vae.synthetic import random_vae

EXACT = 1e-9


def stream_failing_at(monkeypatch, point, *arguments):
    """The job, its calls from the failure on, and its distance from an unbroken run."""
    job, plans = job_for(*arguments), []
    with monkeypatch.context() as patch:
        calls = fail_layers(patch, ())
        expected = result_of(job)
    failing = max(1, round(point * len(calls)))
    calls = fail_layers(monkeypatch, {failing})
    result = torch.cat(list(job.stream(on_plan=plans.append)), dim=1)
    assert len(plans) == 2 and plans[1] is job.plan and plans[1].working_bytes < plans[0].working_bytes
    return job, calls[failing:], distance(result, expected)


@pytest.mark.parametrize("point", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(
    ("family", "overlap"), [("wan2.2", None), ("ltx0.9.1", None), ("ltx2.3", 1), ("taew2_1", None)]
)
def test_running_out_of_memory_shrinks_the_tiles_and_carries_on(monkeypatch, device, family, overlap, point):
    vae, tiling = small_vae(family, device=device), Tiling(tile_frames=3, temporal_overlap=overlap)
    job, _, error = stream_failing_at(monkeypatch, point, vae, "stream", (7, 2, 6), tiling)
    assert error < EXACT and "Memory ran out" in str(job.plan)


@pytest.mark.parametrize(("family", "reach"), [("wan2.1", 40), ("ltx2.3", 20)])
def test_a_resumed_stream_reads_only_what_it_needs_and_is_exact(monkeypatch, device, family, reach):
    arguments = small_vae(family, device=device), "stream", (64, 2, 2), Tiling(tile_frames=8)
    _, calls, error = stream_failing_at(monkeypatch, 0.97, *arguments)
    assert error < EXACT and min(box[0].start for value, box in calls if value == 0) >= 56 - reach


def test_a_retry_does_not_count_the_output_a_second_time(monkeypatch):
    job = job_for(small_vae("wan2.1"), "decode", (3, 6, 6), ONE_TILE)
    expected = job.run()
    monkeypatch.setattr(memory_provider, "free_bytes", lambda _: job.output_bytes / 2)  # the output has taken the rest
    fail_layers(monkeypatch, {5})
    assert distance(job.run(), expected) < EXACT


def test_repeated_shortages_in_a_batch_encode(monkeypatch, device):
    vae = small_vae("wan2.1", device=device)
    x = clip(vae, 3, 6, 6, batch=2)
    expected = vae.encode(x)
    fail_layers(monkeypatch, {3, 100}, RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    assert distance(vae.encode(x), expected) < EXACT


def test_a_device_that_stays_full_ends_in_a_clear_error(monkeypatch):
    vae = small_vae("wan2.1")
    fail_layers(monkeypatch, range(10**6))
    with pytest.raises(BudgetError, match="even with the smallest tiles") as caught:
        vae.decode(latent(vae, 2, 3, 3))
    assert isinstance(caught.value, torch.cuda.OutOfMemoryError)


@pytest.mark.parametrize(
    "text",
    [
        "GET was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "miopenStatusInternalError",
    ],
)
def test_a_library_that_gives_up_gets_one_more_try(monkeypatch, text):
    vae, plans = small_vae("wan2.1"), []
    z = latent(vae, 2, 6, 6)
    expected = vae.decode(z)
    with monkeypatch.context() as patch:
        fail_layers(patch, {9}, RuntimeError(text))
        assert distance(vae.decode(z, on_plan=plans.append), expected) < EXACT
    assert plans[1].working_bytes < plans[0].working_bytes
    calls = fail_layers(monkeypatch, range(10**6), RuntimeError(text))
    with pytest.raises(RuntimeError, match=text):
        vae.decode(z)
    assert len(calls) == 2


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: not enough memory")])
def test_when_host_memory_runs_out_less_is_parked(monkeypatch, error):
    vae, plans = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16), []

    def note(plan):
        plans.append(plan)
        if len(plans) == 2:
            raise KeyboardInterrupt

    fail_layers(monkeypatch, {1}, error)
    with pytest.raises(KeyboardInterrupt):
        vae.decode(torch.zeros(1, 16, 21, 90, 160), Tiling(0.5), on_plan=note)
    assert plans[1].host_bytes < plans[0].host_bytes and plans[1].working_bytes <= 0.5 * 2**30
    assert "Host memory ran out" in str(plans[1])


def test_running_out_while_preparing_weights(monkeypatch):
    vae, plans, make = small_vae("wan2.1", torch.float32, divisor=4), [], ConvKernel.prepare
    z = latent(vae, 3, 8, 8)
    expected, most_bytes = vae.decode(z, on_plan=plans.append), plans[0].prepared_bytes / 3

    def prepare(kernel, lookup, machine):
        if vae.weights.prepared.held_bytes > most_bytes:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return make(kernel, lookup, machine)

    vae.weights.prepared.clear()
    monkeypatch.setattr(ConvKernel, "prepare", prepare)
    assert distance(vae.decode(z, on_plan=plans.append), expected) < 1e-4
    assert most_bytes > 0 and plans[-1].prepared_bytes < plans[0].prepared_bytes / 2


def test_no_room_for_the_result(monkeypatch):
    job, empty = job_for(small_vae("wan2.1"), "decode", (2, 2, 2)), Job._empty
    expected, full = job.run(), RuntimeError("DefaultCPUAllocator: can't allocate memory")
    monkeypatch.setattr(job, "_empty", mock.Mock(side_effect=[full, empty(job, 1, 5), full, full]))
    assert torch.equal(job.run(), expected)
    with pytest.raises(BudgetError, match="result takes.*host memory.*Tiled Decode to Video"):
        job.run()


def test_progress_never_runs_backwards(monkeypatch):
    vae, seen, plans = small_vae("wan2.1"), [], []
    fail_layers(monkeypatch, {300, 2000})
    tiling, z = Tiling(tile_frames=1, tile_size=32), latent(vae, 3, 8, 8, batch=3)
    vae.decode(z, tiling, progress=lambda *pair: seen.append(pair), on_plan=plans.append)
    assert len(plans) == 3 and seen == sorted(seen) and {total for _, total in seen} == {seen[-1][0]}


def test_other_errors_are_not_retried(monkeypatch):
    vae = small_vae("wan2.1")
    calls = fail_layers(monkeypatch, {2}, RuntimeError("device-side assert"))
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
    vae.weights.prepared.clear()  # a CPU keeps those on purpose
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
