"""Frames and crops of a clip, and a limit on host memory."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from support.models import CORE_FAMILIES, FAMILIES, distance, latent, small_vae
from tiled_video_vae import BudgetError, InputError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

EXACT = 1e-9


@pytest.mark.parametrize("family", FAMILIES)
def test_any_part_equals_that_of_the_whole(device, family):
    rng, vae = random.Random(family), small_vae(family, device=device)
    z = latent(vae, rng.randint(3, 5), rng.randint(2, 3), rng.randint(2, 3), batch=rng.randint(1, 2))
    whole = vae.decode(z, ONE_TILE, seed=5)
    for _ in range(3 if family in CORE_FAMILIES else 1):
        (lo, hi), (top, bottom), (left, right) = (sorted(rng.sample(range(n + 1), 2)) for n in whole.shape[2:])
        frames = slice(lo - whole.shape[2] * rng.randint(0, 1), hi)
        tiling = Tiling(None, rng.choice([None, 1, 2]), rng.choice([None, 2 * vae.space_ratio]))
        options = {"seed": 5, "frames": frames, "crop": (left, top, right - left, bottom - top)}
        streamed = rng.random() < 0.5
        part = (
            torch.cat([*vae.decode_stream(z, tiling, **options)], 2) if streamed else vae.decode(z, tiling, **options)
        )
        assert distance(part, whole[:, :, lo:hi, top:bottom, left:right]) < EXACT


@pytest.mark.parametrize("x", [0, 700, 1584])
def test_a_small_crop_of_a_wide_frame_behind_attention(x):
    vae = small_vae("wan2.1")
    z = latent(vae, 1, 1, 200)
    assert distance(vae.decode(z, Tiling(tile_size=16), crop=(x, 0, 16, 8)), vae.decode(z)[..., x : x + 16]) < EXACT


def test_a_part_takes_the_whole_clips_given_noise():
    vae = small_vae("ltx2.5-diffusion")
    z, noise = latent(vae, 2, 2, 2), torch.randn(1, 3, 9, 64, 64, generator=torch.Generator().manual_seed(0))
    part = vae.decode(z, noise=noise, frames=slice(-2, None), crop=(3, 5, 7, 9))
    assert distance(part, vae.decode(z, noise=noise)[:, :, -2:, 5:14, 3:10]) < EXACT


@pytest.mark.parametrize(
    ("family", "shape", "shares"),
    [
        ("wan2.1", (1, 16, 21, 90, 160), (0.016, 0.28, 0.37, 0.11)),
        ("ltx2.3", (1, 128, 61, 34, 60), (0.050, 0.049, 0.12, 0.13)),
    ],
)
def test_a_part_takes_only_its_share_of_the_work(family, shape, shares):
    """The shares are the least that the layers' reach allows."""
    vae, tiling = replace(random_vae(RELEASED[family], "meta", torch.bfloat16), kernels="plain"), Tiling(4)
    middle = [(side * vae.space_ratio - 256) // 2 for side in shape[:2:-1]]
    parts = {"frames": 1}, {"frames": slice(-1, None)}, {"frames": slice(40, 51)}, {"crop": (*middle, 256, 256)}
    whole = vae.plan_decode(shape, tiling).flops
    for part, share in zip(parts, shares, strict=True):
        assert vae.plan_decode(shape, tiling, **part).flops / whole == pytest.approx(share, rel=0.1), part


@pytest.mark.parametrize(
    ("part", "message"),
    [
        *(
            ({"frames": frames}, "9 frames of 24 x 16")
            for frames in (slice(0, 10), slice(-10, None), slice(4, 4), slice(9, None), slice(5, 2))
        ),
        *(({"crop": crop}, "9 frames of 24 x 16") for crop in [(0, 0, 25, 1), (-1, 0, 2, 2), (0, 16, 1, 1), (0,) * 4]),
        *(({"frames": frames}, "whole numbers, with no step") for frames in (slice(0, 8, 2), slice(0.5, 3))),
        *(({"crop": crop}, "four whole numbers") for crop in [(0, 0, 2), (0, 0, 2.5, 2), "0088"]),
        ({"frames": slice(2, 5), "tiling": Tiling(temporal_overlap=1)}, "temporal_overlap"),
        ({"crop": (0, 0, 8, 8), "tiling": Tiling(temporal_overlap=1)}, "temporal_overlap"),
    ],
)
def test_a_bad_part_is_refused_before_any_work(part, message):
    vae = small_vae("wan2.1")
    for decode in vae.decode, vae.decode_stream:
        with pytest.raises(InputError, match=message):
            decode(latent(vae, 3, 2, 3), **part)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", ["wan2.1", "ltx0.9.1", "ltx2.5-diffusion"])
def test_stretches_give_the_same_frames_with_steady_progress(device, family, stream):
    vae, steps = small_vae(family, device=device), []
    z = latent(vae, 4, 2, 2, batch=2)
    job = vae.job(Latents(vae.layout, z, vae.conditioning()), Sink(stream=stream))
    job.plan = replace(job.plan, stretch_frames=10)

    def progress(done, total):
        steps.append(done / total)

    result = torch.cat([*job.stream(progress)], 1) if stream else job.run(progress)
    assert distance(result, vae.decode(z).movedim(1, 4)) < EXACT and steps == sorted(steps) and steps[-1] == 1


def test_a_long_1080p_stream_fits_a_small_host_at_little_more_work():
    vae, shape = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16), (1, 16, 361, 135, 240)
    free, limited = (vae.plan_decode(shape, Tiling(2, host_gib=host_gib), stream=True) for host_gib in (None, 4))
    assert limited.host_bytes <= 4 * GIB < free.host_bytes and limited.working_bytes <= 2 * GIB
    assert limited.flops <= 1.35 * free.flops and "stretches" in str(limited)


def test_on_the_cpu_the_limit_holds_for_a_long_clip():
    vae = replace(random_vae(RELEASED["wan2.1"], "meta", torch.float32), device=torch.device("cpu"))
    plan = vae.plan_decode((1, 16, 201, 90, 160), Tiling(host_gib=2), stream=True)
    assert max(plan.working_bytes, plan.host_bytes) <= 2 * GIB
    with pytest.raises(BudgetError, match="smallest that works.*set host_gib") as refusal:
        vae.plan_decode((1, 16, 201, 90, 160), Tiling(2), stream=True)
    assert "stream" not in str(refusal.value)


@pytest.mark.parametrize("stream", [False, True])
def test_the_allocator_stays_within_host_gib(stream):
    vae, plans = replace(small_vae("wan2.1", torch.float32), kernels="plain"), []
    z = latent(vae, 10, 8, 8)
    expected = vae.decode(z)
    host_gib = (expected.nbytes * (not stream) + 1.8 * 2**20) / GIB
    with allocator_peak(vae.device) as peak:
        decode, done = vae.decode_stream if stream else vae.decode, 0
        results = decode(z, Tiling(host_gib=host_gib), on_plan=plans.append)
        for frames in results if stream else [results]:
            assert all(distance(frames[:, :, n], expected[:, :, done + n]) < 1e-4 for n in range(frames.shape[2]))
            done += frames.shape[2]
    assert done == 37 and peak.size_bytes <= host_gib * GIB and (plans[0].stretch_frames or not stream)


def test_a_limit_that_nothing_fits_names_what_takes_it():
    vae = small_vae("wan2.1", torch.float32)
    with pytest.raises(BudgetError, match=r"host_gib = 0.001, of which the result takes 0.0\d+ GiB.*decode_stream"):
        vae.decode(latent(vae, 100, 8, 8), Tiling(host_gib=0.001))
    with pytest.raises(InputError, match="host_gib is -1"):
        Tiling(host_gib=-1)


def test_after_a_shortage_only_what_is_missing_is_computed():
    vae = replace(small_vae("wan2.1"), kernels="plain")
    z, tiling, failures = latent(vae, 60, 1, 1), Tiling(tile_frames=4), [torch.cuda.OutOfMemoryError("out of memory")]

    def fail_once(done, total):
        if done > 0.75 * total and failures:
            raise failures.pop()

    with Counter("cpu") as whole:
        expected = torch.cat([*vae.decode_stream(z, tiling)], 2)
    with Counter("cpu") as broken:
        result = torch.cat([*vae.decode_stream(z, tiling, progress=fail_once)], 2)
    assert not failures and distance(result, expected) < EXACT and broken.flops < 1.25 * whole.flops


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_frame_is_reported_as_soon_as_it_is_finished_and_no_sooner(order):
    vae, seen = small_vae("ltx2.3"), []
    job = vae.job(Latents(vae.layout, latent(vae, 4, 3, 3), vae.conditioning()), tiling=Tiling(None, 1, 32))
    job.plan = replace(
        job.plan, chained=False, segments=tuple(replace(each, order=order) for each in job.plan.segments)
    )
    frames = job.run(on_frame=lambda fetch: seen.append(fetch().clone()))[0]
    numbers = [next(number for number, frame in enumerate(frames) if torch.equal(frame, each)) for each in seen]
    assert len(numbers) > 2 and numbers == sorted(numbers) and numbers[-1] == len(frames) - 1
