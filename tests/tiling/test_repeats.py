"""Runs of equal frames are computed once, and the result is that of the whole graph."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from support import ffmpeg
from support.models import FAMILIES, clip, distance, small_vae
from support.plans import LateCopier, fail_layers, first_call_peak, random_plan, smallest_gib
from tiled_video_vae import Tiling, encode_file, read_latent
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.media.reading.footage import Selection, footage_of
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.tiling.graph.graph import Graph
from tiled_video_vae.tiling.graph.ops.noise import PixelNoise
from tiled_video_vae.tiling.graph.ops.resample import DepthToSpace
from tiled_video_vae.tiling.graph.repeats import without_repeats
from tiled_video_vae.tiling.graph.span import POINT, Span
from tiled_video_vae.tiling.planning import request
from tiled_video_vae.tiling.running import executor
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.sources.pixels import Pixels
from tiled_video_vae.vae.sources.repeated_frames import repeated_frames_in
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

pytestmark = pytest.mark.filterwarnings("ignore:Dropped the last")
EXACT = 1e-9
LIKE_ANOTHER = "ltx0.9.1", "ltx2", "ltx2.3-pruned", "ltx2.5-diffusion", "taehv", "taehv1_5"  # in their encoders' layers
ENCODERS = [family for family in FAMILIES if family not in LIKE_ANOTHER]


def with_runs(x, *runs):
    """Each (start, stop) of [B, C, F, H, W] becomes a run of its first frame."""
    x = x.clone()
    for start, stop in runs:
        x[:, :, start:stop] = x[:, :, start : start + 1]
    return x


def random_runs(frames, rng):
    """Some start or end with the clip, and some touch each other."""
    cuts = [0, *sorted(rng.sample(range(1, frames), rng.randint(0, 5))), frames]
    runs = list(itertools.pairwise(cuts))
    longest = max(runs, key=lambda run: run[1] - run[0])
    return [run for run in runs if run == longest or rng.random() < 0.6]


def by_the_whole_graph(vae, x, **fitting):
    source = Pixels(vae.layout, x.movedim(1, 4), **fitting)
    source.repeated_frames = lambda item: frozenset()
    job = vae.job(source, tiling=ONE_TILE)
    assert not job.plan.graph.frame_times
    return job.run().movedim(4, 1)


def counted_flops(call):
    with Counter("cpu") as counter:
        call()
    return counter.flops


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ENCODERS)
def test_any_runs_under_any_plan_equal_the_whole_graph(monkeypatch, forgetful_planner, device, family, seed):
    if device == "cpu":
        monkeypatch.setattr(executor, "copier_for", LateCopier)
    monkeypatch.setattr(request, "_WORTH_LEAVING_OUT", 0)
    rng, vae = random.Random(f"runs {family} {seed}"), small_vae(family, device=device)
    frames = rng.randint(20, 130 if seed == 0 else 60)
    x = clip(vae, 34, 2, 2)[:, :, :frames]
    x, fitting = with_runs(x, *random_runs(frames, rng)), {"extra_frames": rng.choice(["pad", "trim"])}
    expected = by_the_whole_graph(vae, x, **fitting).movedim(1, 4)

    job = vae.job(Pixels(vae.layout, x.movedim(1, 4), **fitting))
    assert job.plan.saved_share > 0 and distance(job.run(), expected) < EXACT
    part = slice(*sorted(rng.sample(range(expected.shape[1] + 1), 2))) if seed % 2 else slice(0, expected.shape[1])
    job = vae.job(job.source.part(0, part))
    job.plan = random_plan(job.plan, rng)
    assert distance(job.run(), expected[:, part]) < EXACT


@pytest.mark.parametrize("family", ["wan2.1", "wan2.2", "ltx2.3", "taew2_1"])
def test_the_plan_says_how_much_is_saved(family):
    vae, plans = replace(small_vae(family, torch.float32), kernels="plain"), []
    moving = clip(vae, 80 // vae.time_ratio + 1, 2, 2)
    whole = counted_flops(lambda: vae.encode(moving, on_plan=plans.append))
    short = counted_flops(lambda: vae.encode(with_runs(moving, (1, 81)), on_plan=plans.append))
    assert plans[0].saved_share == 0 and "Repeated" not in str(plans[0])
    assert short == plans[1].flops < 0.5 * whole and plans[1].saved_share == pytest.approx(1 - short / whole, abs=0.02)
    assert f"saves {plans[1].saved_share:.0%} of the work" in str(plans[1])


@pytest.mark.parametrize(("grey", "most"), [(range(1, 81), 0.30), (range(1, 80), 0.32)])
def test_image_to_video_at_720p_takes_a_third_of_the_work_within_its_budget(grey, most):
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    source = Pixels(vae.layout, torch.empty(1, 81, 720, 1280, 3, device="meta"))
    moving_flops = vae.job(source, tiling=Tiling(1.25)).plan.flops
    source.repeated_frames = lambda item: frozenset(grey[1:])
    job = vae.job(source, tiling=Tiling(1.25))
    with Counter("meta") as counter:
        job.run()
    assert counter.flops <= most * moving_flops and counter.peak_bytes <= job.plan.working_bytes <= 1.25 * GIB


def test_frames_that_differ_in_one_value_are_different_frames():
    rng, frames = random.Random(0), torch.full((40, 33, 47, 3), 0.5)
    assert repeated_frames_in(frames) == set(range(1, 40))
    for number in range(1, 40, 3):
        frames[number, rng.randrange(33), rng.randrange(47), rng.randrange(3)] += 2**-23
    assert repeated_frames_in(frames) == set(range(3, 40, 3))


def test_a_moving_clip_is_hardly_read(monkeypatch):
    monkeypatch.setattr(torch, "equal", None)
    frames = torch.rand(20, 256, 256, 3)
    with Counter("cpu") as counter:
        assert not repeated_frames_in(frames)
    assert counter.most_elements < frames.numel() / 500


def test_each_item_of_a_batch_saves_its_own_share():
    vae, plans = replace(small_vae("wan2.1"), kernels="plain"), []
    items = clip(vae, 11, 2, 2, batch=3).split(1)
    items = [items[0], with_runs(items[1], (1, 41)), with_runs(items[2], (0, 25))]
    alone = [counted_flops(lambda x=x: vae.encode(x)) for x in items]
    x = torch.cat(items)
    assert counted_flops(lambda: vae.encode(x, on_plan=plans.append)) == sum(alone) < 2.3 * alone[0]
    assert plans[0].saved_share == pytest.approx(1 - sum(alone) / 3 / alone[0], abs=0.02)
    assert distance(vae.encode(x, Tiling(tile_frames=2, tile_size=8)), by_the_whole_graph(vae, x)) < EXACT


@pytest.mark.parametrize("point", [0.1, 0.6, 0.95])
def test_a_retry_after_a_shortage_still_saves(monkeypatch, point):
    vae = small_vae("wan2.1")
    x = with_runs(clip(vae, 40, 4, 4), (3, 150))
    expected = by_the_whole_graph(vae, x).movedim(1, 4)
    job = vae.job(Pixels(vae.layout, x.movedim(1, 4)), Sink(stream=True), Tiling(tile_frames=4))
    with monkeypatch.context() as patch:
        calls = fail_layers(patch, ())
        list(job.stream())
    fail_layers(monkeypatch, {round(point * len(calls))})
    assert distance(torch.cat(list(job.stream()), dim=1), expected) < EXACT
    assert "Memory ran out" in str(job.plan) and job.plan.saved_share > 0.5


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3"])
def test_every_budget_that_takes_a_moving_clip_takes_one_with_runs(family):
    vae = small_vae(family, torch.float32, divisor=16)
    moving = clip(vae, 48 // vae.time_ratio + 1, 3, 3)
    x = with_runs(moving, (1, 22), (24, 48))
    least_gib, shares = smallest_gib(lambda tiling: vae.plan_encode(moving.shape, tiling)), []
    for factor in 1, 1.5, 4:
        job = vae.job(Pixels(vae.layout, x.movedim(1, 4)), tiling=Tiling(least_gib * factor))
        assert job.plan.working_bytes <= least_gib * factor * GIB
        assert factor == 1 or first_call_peak(job) <= job.plan.working_bytes
        shares.append(job.plan.saved_share)
    assert shares[-1] > 0.2


def test_a_long_run_comes_in_slabs_and_takes_no_more_memory():
    vae, peaks = small_vae("taew2_1", torch.float32), []
    for frames in 100, 1000:
        grey = torch.zeros(1, frames, 16, 16, 3)
        job = vae.job(Pixels(vae.layout, grey, "pad"), Sink(stream=True), Tiling(tile_frames=4))
        assert max(slab.shape[1] for slab in job.stream()) == 4
        peaks.append(first_call_peak(job))
    assert peaks[1] <= peaks[0]


def test_a_reader_that_knows_its_runs_is_not_asked_for_them():
    vae, asked = small_vae("wan2.1"), []
    x = with_runs(clip(vae, 16, 2, 4), (2, 50))

    class Reader:
        shape, repeated_frames = (61, 16, 32, 3), range(3, 50)

        def frames(self, lo, hi):
            asked.extend(range(lo, hi))
            return x[0, :, lo:hi].movedim(0, 3)

    slabs = list(vae.encode_stream(Reader(), Tiling(tile_frames=16, tile_size=8)))
    assert distance(torch.cat(slabs, dim=2).double(), by_the_whole_graph(vae, x)) < 1e-6  # slabs are float32
    assert asked == [0, 1, 2, 3, 4, *range(50, 61)]


@ffmpeg.needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options", "frame_rate"),
    [
        ("held.mkv", "-c:v ffv1", 0),
        ("held.mp4", "-qp 0 -pix_fmt yuv444p -colorspace bt470bg -color_range tv", 48),
        ("held_%03d.png", "", 0),
    ],
)
def test_a_file_that_stands_still_is_computed_once(tmp_path, name, options, frame_rate):
    vae = small_vae("wan2.1", torch.float32)
    pictures = with_runs(clip(vae, 11, 3, 5), (2, 38))[0].movedim(0, 3).add(1).div(2)
    pictures[20, 5, 7] = 1 - pictures[20, 5, 7]
    path = ffmpeg.make(tmp_path / name, pictures, options, rate=24)
    result = encode_file(vae, path, tmp_path / "held.latent", frame_rate=frame_rate, extra_frames="pad")
    with footage_of(path, Selection(frame_rate=frame_rate), lambda *size: None) as footage:
        frames = footage.frames(0, footage.shape[0])
        assert set(footage.repeated_frames) == repeated_frames_in(frames)
    expected = by_the_whole_graph(vae, frames.movedim(3, 0)[None], extra_frames="pad")
    assert result.plan.saved_share > 0.1 and distance(read_latent(result.path).samples, expected) < 1e-4


def test_what_depends_on_its_place_in_the_clip_is_never_left_out():
    for op in PixelNoise(3, (POINT,) * 3, 1), DepthToSpace(3, (Span(up=2), POINT, POINT), "dt dy dx c"):
        graph = Graph([(9, 2, 2)], [6], (1, 1, 1))
        graph.add(op, 0)
        assert without_repeats(graph, range(1, 9)).sizes == graph.sizes
