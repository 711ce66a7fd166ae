"""Any tiling equals one tile."""

import random
from dataclasses import replace

import pytest
import torch

from support.models import FAMILIES, ORDERS, clip, distance, latent, small_vae
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.counter import Counter
from tiled_video_vae.tiling.plan import Segment
from tiled_video_vae.vae.decoding import DecodeJob
from tiled_video_vae.vae.encoding import EncodeJob
from tiled_video_vae.vae.job import ONE_TILE
from tiled_video_vae.vae.synthetic import RELEASED, narrowed, random_vae

EXACT = 1e-9


def random_plan(job, rng):
    """Any grouping of stages, tile, loop order and parking, whether or not the planner would choose it."""
    plan = job.plan(ONE_TILE)
    chained, frames = rng.random() < 0.4, rng.randint(1, 3)
    groups = []
    for stage in plan.graph.stages():
        alone = plan.graph.ops[stage[0]].whole_frames or (groups and plan.graph.ops[groups[-1][0]].whole_frames)
        if groups and not alone and rng.random() < 0.6:
            groups[-1] = range(groups[-1].start, stage.stop)
        else:
            groups.append(stage)
    segments = [
        Segment(
            values,
            (frames if chained else rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 3)),
            rng.choice(ORDERS[:2] if chained else ORDERS),
            rng.randint(0, 2),
        )
        for values in groups
    ]
    return replace(plan, segments=tuple(segments), chained=chained)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_plan_equals_one_tile(family, seed):
    rng, vae = random.Random(f"{family} {seed}"), small_vae(family)
    size = rng.randint(1, 4), rng.randint(2, 4), rng.randint(2, 4)
    for job in DecodeJob(vae, latent(vae, *size), vae.conditioning()), EncodeJob(vae, clip(vae, *size).movedim(1, 4)):
        assert distance(job.run(random_plan(job, rng)), job.run(job.plan(ONE_TILE))) < EXACT


@pytest.mark.parametrize("family", ["wan2.1", "wan2.2", "ltx0.9.1", "ltx2.3", "taew2_2"])
def test_tiles_of_one_cell_compute_nothing_twice(family):
    vae = small_vae(family)
    z = latent(vae, 2, 2, 2)
    vae.decode(z)
    with Counter("cpu") as whole:
        expected = vae.decode(z, ONE_TILE)
    with Counter("cpu") as tiled:
        result = vae.decode(z, Tiling(tile_frames=1, tile_size=1))
    assert distance(result, expected) < EXACT
    assert tiled.launches > 5 * whole.launches
    assert tiled.flops == pytest.approx(whole.flops, rel=0.02)


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3", "taeltx"])
@pytest.mark.parametrize("frames", [1, 2, 3])
def test_short_clips_batches_and_oversized_tiles(family, frames):
    vae = small_vae(family)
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
def test_a_stream_comes_in_pieces_and_equals_the_whole(family):
    vae = small_vae(family)
    z = latent(vae, 9, 2, 3, batch=2)
    slabs = list(vae.decode_stream(z, Tiling(tile_frames=2, tile_size=2 * vae.space_ratio)))
    assert len(slabs) >= 5
    assert distance(torch.cat(slabs, dim=2), vae.decode(z, ONE_TILE)) < EXACT


@pytest.mark.parametrize(("family", "divisor"), [("wan2.1", 48), ("taew2_1", 32)])
def test_a_portrait_clip_at_full_size(family, divisor):
    """In float32, for time's sake, so at float32's bound for exactness."""
    vae = random_vae(narrowed(RELEASED[family], divisor), "cpu", torch.float32)
    x = clip(vae, 21, 104, 60)
    long, untiled = vae.encode(x, Tiling(tile_frames=7, tile_size=256)), vae.encode(x[:, :, :33], ONE_TILE)
    assert (long.shape, untiled.shape) == ((1, 16, 21, 104, 60), (1, 16, 9, 104, 60))
    assert distance(vae.encode(x[:, :, :33], Tiling(tile_size=320)), untiled) < 5e-4
    # Both are causal, so the short clip starts the long one. A tiny VAE's last latent covers three later frames.
    shared = 8 if family == "taew2_1" else 9
    assert distance(long[:, :, :shared], untiled[:, :, :shared]) < 5e-4


def test_the_input_is_left_as_it_was_and_sets_the_results_type():
    vae = small_vae("ltx0.9.5", torch.float32)
    z = latent(vae, 2, 2, 2, dtype=torch.float16).requires_grad_()
    x = clip(vae, 2, 2, 2)
    before = z.clone(), x.clone()
    assert vae.decode(z).dtype == torch.float16
    assert vae.encode(x).dtype == torch.float32
    assert torch.equal(z, before[0]) and torch.equal(x, before[1])


def test_two_calls_with_other_settings_do_not_affect_each_other():
    vae = small_vae("wan2.1")
    a, b = latent(vae, 4, 2, 2), latent(vae, 4, 3, 3, seed=1)
    streams = vae.decode_stream(a, Tiling(tile_frames=1)), vae.decode_stream(b, Tiling(tile_frames=1, tile_size=16))
    for z, slabs in zip((a, b), zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert distance(torch.cat(slabs, dim=2), vae.decode(z)) < EXACT
