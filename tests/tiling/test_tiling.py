"""Any tiling equals one tile."""

import pickle
import random
from dataclasses import replace

import pytest
import torch

from support.models import CORE_FAMILIES, FAMILIES, clip, distance, job_for, latent, small_vae
from support.plans import LateCopier, random_plan
from tiled_video_vae import Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.graph.graph import Graph
from tiled_video_vae.tiling.graph.ops.pointwise import Add, Pointwise, relu
from tiled_video_vae.tiling.graph.ops.resample import SpaceToDepth
from tiled_video_vae.tiling.graph.span import POINT, Span, size_of
from tiled_video_vae.tiling.running import executor, views
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.synthetic import random_vae

EXACT = 1e-9


@pytest.mark.parametrize(
    ("family", "seed"), [*((family, 0) for family in FAMILIES), *((family, 2) for family in CORE_FAMILIES)]
)
def test_any_plan_equals_one_tile(monkeypatch, device, family, seed):
    if device == "cpu":
        monkeypatch.setattr(executor, "copier_for", LateCopier)
    rng, vae = random.Random(f"{family} {seed}"), small_vae(family, device=device)
    size = rng.randint(1, 4), rng.randint(2, 4), rng.randint(2, 4)
    for kind in "decode", "encode":
        job = job_for(vae, kind, size, ONE_TILE)
        expected = job.run()
        job.plan = random_plan(job.plan, rng)
        assert distance(job.run(), expected) < EXACT


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", CORE_FAMILIES)
def test_any_box_equals_that_part_of_the_whole(device, family, seed):
    rng, vae = random.Random(f"box {family} {seed}"), small_vae(family, device=device)
    job = job_for(vae, "encode" if seed else "decode", (5, 3, 4), ONE_TILE)
    expected = job.run()
    box = tuple(slice(*sorted(rng.sample(range(length + 1), 2))) for length in expected.shape[1:4])
    plan = random_plan(replace(job.plan, request=replace(job.plan.request, box=box)), rng)
    bindings = executor.Bindings(vae.weights.tensor, vars(vae.conditioning()), vae.weights.prepared, job.source.noises)

    def allocate(lo, hi):
        return expected.new_empty(1, hi - lo, *size_of(box)[1:], expected.shape[4])

    slabs = [slab for _, slab, _ in executor.run(plan, bindings, [job.source.reader(0, vae.dtype)], allocate)]
    assert distance(torch.cat(slabs, dim=1)[0], expected[0][box]) < EXACT


def test_the_first_frames_alone_cost_less_and_keep_no_more():
    vae = replace(small_vae("wan2.1"), kernels="plain")
    z = latent(vae, 20, 2, 2)
    with Counter("cpu") as whole:
        expected = vae.decode(z)
    with Counter("cpu") as part:
        first = vae.decode(z, frames=2)
    assert distance(first, expected[:, :, :2]) < EXACT
    assert part.flops < whole.flops / 10 and first.untyped_storage().nbytes() == first.nbytes


@pytest.mark.parametrize("family", [family for family in CORE_FAMILIES if "diffusion" not in family])
def test_tiles_of_one_cell_multiply_nothing_twice(family):
    vae = replace(small_vae(family), kernels="plain")
    z = latent(vae, 2, 2, 2)
    with Counter("cpu") as whole:
        expected = vae.decode(z, ONE_TILE)
    with Counter("cpu") as tiled:
        result = vae.decode(z, Tiling(tile_frames=1, tile_size=1))
    assert distance(result, expected) < EXACT
    assert tiled.launches > 4 * whole.launches
    assert tiled.flops == pytest.approx(whole.flops, rel=0.02)


def test_tiles_that_are_alike_are_worked_out_once(monkeypatch):
    vae, worked_out, work_out = small_vae("taew2_1"), [], views.Buffers.tile_views
    monkeypatch.setattr(views.Buffers, "tile_views", lambda *arguments: worked_out.append(1) or work_out(*arguments))
    counts = []
    for frames in 4, 12:
        list(vae.decode_stream(latent(vae, frames, 2, 2), Tiling(tile_frames=1, tile_size=8)))
        counts.append(len(worked_out) - sum(counts))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("family", CORE_FAMILIES)
def test_a_graph_and_its_plan_are_plain_data(family):
    job = job_for(small_vae(family), "decode", (2, 2, 2), Tiling(tile_frames=1))
    expected, stored = job.run(), pickle.dumps(job.plan)
    assert b"torch._utils" not in stored  # which would rebuild a tensor
    job.plan = pickle.loads(stored)
    assert torch.equal(job.run(), expected)


def test_a_graph_refuses_a_skip_across_a_break_and_a_window_of_padding_alone():
    graph = Graph([(4, 4, 4)], [3], (1, 1, 1))
    first = graph.add(Pointwise(3, relu), 0)
    graph.allow_break()
    with pytest.raises(ValueError, match="across a break"):
        graph.add(Add(3), first, 0)
    with pytest.raises(ValueError, match="all padding"):
        graph.add(SpaceToDepth(3, (Span(before=1), POINT, POINT), "c dt dy dx"), first)


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3", "taeltx"])
@pytest.mark.parametrize("frames", [1, 2, 3])
def test_short_clips_batches_and_oversized_tiles(device, family, frames):
    vae = small_vae(family, device=device)
    z = latent(vae, frames, 2, 3, batch=2)
    both = vae.decode(z, Tiling(tile_frames=50, tile_size=4096))
    assert both.shape == (2, 3, (frames - 1) * vae.time_ratio + 1, 2 * vae.space_ratio, 3 * vae.space_ratio)
    assert distance(both[1:], vae.decode(z[1:], Tiling(tile_frames=1))) < EXACT
    assert distance(vae.encode(both)[1:], vae.encode(both[1:], Tiling(tile_frames=1))) < EXACT


def test_a_4d_latent_is_one_frame():
    vae = small_vae("wan2.1")
    z = latent(vae, 1, 3, 3, batch=2)
    assert torch.equal(vae.decode(z[:, :, 0]), vae.decode(z))


@pytest.mark.parametrize("family", ["wan2.1", "ltx2", "taew2_1"])
def test_a_stream_comes_in_pieces_and_equals_the_whole(device, family):
    vae = small_vae(family, device=device)
    z = latent(vae, 9, 2, 3, batch=2)
    slabs = list(vae.decode_stream(z, Tiling(tile_frames=2, tile_size=2 * vae.space_ratio)))
    assert len(slabs) >= 5
    assert distance(torch.cat(slabs, dim=2), vae.decode(z, ONE_TILE)) < EXACT


def test_a_long_stream_is_exact_between_the_batches_in_which_its_steps_are_worked_out():
    vae = small_vae("taew2_1")
    z = latent(vae, 140, 1, 1)
    assert (
        distance(torch.cat(list(vae.decode_stream(z, Tiling(tile_frames=1))), dim=2), vae.decode(z, ONE_TILE)) < EXACT
    )


def test_a_stream_may_leave_inference_mode():
    vae = small_vae("wan2.1")
    z = latent(vae, 3, 2, 2)
    with torch.inference_mode():
        stream = vae.decode_stream(z, Tiling(tile_frames=1))
        first = next(stream)
    assert not torch.is_inference_mode_enabled()
    assert distance(torch.cat([first, *stream], dim=2), vae.decode(z)) < EXACT


@pytest.mark.parametrize(("family", "divisor"), [("wan2.1", 48), ("taew2_1", 32)])
def test_a_portrait_clip_at_full_size(device, family, divisor):
    """In float32, for time's sake, so at float32's bound for exactness."""
    vae = random_vae(RELEASED[family].narrowed(divisor), device, torch.float32)
    x = clip(vae, 3, 104, 60)
    untiled = vae.encode(x, ONE_TILE)
    assert untiled.shape == (1, 16, 3, 104, 60)
    assert distance(vae.encode(x, Tiling(tile_frames=2, tile_size=320)), untiled) < 5e-4


def test_the_input_is_left_as_it_was_and_sets_the_results_type():
    vae = small_vae("ltx0.9.5", torch.float32)
    z = latent(vae, 2, 2, 2, dtype=torch.float16).requires_grad_()
    x = clip(vae, 2, 2, 2)
    before = z.clone(), x.clone()
    with pytest.warns(UserWarning, match="gradient"):
        assert vae.decode(z).dtype == torch.float16
    assert vae.encode(x).dtype == torch.float32
    assert torch.equal(z, before[0]) and torch.equal(x, before[1])


def test_two_calls_with_other_settings_do_not_affect_each_other():
    vae = small_vae("wan2.1")
    a, b = latent(vae, 4, 2, 2), latent(vae, 4, 3, 3, seed=1)
    streams = vae.decode_stream(a, Tiling(tile_frames=1)), vae.decode_stream(b, Tiling(tile_frames=1, tile_size=16))
    for z, slabs in zip((a, b), zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert distance(torch.cat(slabs, dim=2), vae.decode(z)) < EXACT
