"""`differentiable=True`: the gradient is the whole clip's own, in any tiling and within the budgets."""

import functools
import random
import re
from dataclasses import replace

import pytest
import torch

from support import ROOT
from support.models import CORE_FAMILIES, clip, distance, image_to_video, latent, small_vae
from support.plans import pretend
from support.references import reference
from tiled_video_vae import BudgetError, InputError, TiledVAEWarning, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.planning import policy
from tiled_video_vae.tiling.planning.backward import search
from tiled_video_vae.tiling.running.backward.layers import SegmentLayers
from tiled_video_vae.tiling.running.backward.overlap_add import OverlapAdd
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.synthetic import random_vae

GIB = 2**30
FAMILIES = [*(family for family in CORE_FAMILIES if not RELEASED[family].takes_noise), "ltx0.9.0"]
INPUTS = {"decode": latent, "encode": clip}


def noise_like(tensor, seed=1):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor)


def gradient_of(call, data, weights=noise_like):
    """Return a call's result, and the gradient of its sum under these weights."""
    data = data.detach().requires_grad_()
    result = call(data)
    return result.detach(), torch.autograd.grad(result, data, weights(result))[0]


def differentiable(vae, kind, tiling=None, **options):
    return functools.partial(getattr(vae, kind), tiling=tiling, differentiable=True, **options)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_slope_is_that_of_the_plain_call(vae, kind, data, tiling=None, **options):
    """Finite differences through the executor, which shares no code with the backward pass but the kernels."""
    plain = functools.partial(getattr(vae, kind), **options)
    result, gradient = gradient_of(differentiable(vae, kind, tiling, **options), data)
    assert gradient.shape == data.shape and distance(result, plain(data)) < 1e-9
    step = 1e-7 * noise_like(data, seed=2)
    slope = ((plain(data + step) - plain(data - step)) * noise_like(result)).sum() / 2
    assert float((gradient * step).sum()) == pytest.approx(float(slope), rel=1e-5)
    return gradient


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_any_cuts_tiles_and_parking_give_the_gradient_of_one_tile(family, kind, device, monkeypatch):
    vae, rng = small_vae(family, device=device), random.Random(family + kind)
    data = INPUTS[kind](vae, 3, 3, 2)
    expected = assert_slope_is_that_of_the_plain_call(vae, kind, data, ONE_TILE)
    plan_within = policy.within

    def random_plan(*arguments):
        found = plan_within(*arguments)
        graph, segments = found.graph, []
        whole_frames = {value for value, op in graph.ops.items() if op.whole_frames}
        required = {graph.last, *whole_frames, *(value - 1 for value in whole_frames)}
        for end in graph.section_bounds()[1:]:
            if end in required or rng.random() < 0.25:
                sides = (99, 99) if end in whole_frames else (rng.randint(1, 3), rng.randint(1, 2))
                values = range(segments[-1].values.stop if segments else 1, end + 1)
                segments.append(replace(found.segments[0], values=values, tile=(rng.randint(1, 3), *sides)))
        return replace(found, segments=tuple(segments), backward=replace(found.backward, parked=rng.random() < 0.5))

    monkeypatch.setattr(policy, "within", random_plan)
    for _ in range(2 if family.startswith("wan") else 1):  # Wan has the most rules that depend on a tile's place
        assert distance(gradient_of(differentiable(vae, kind, ONE_TILE), data)[1], expected) < 1e-9


@pytest.mark.parametrize(("family", "kind"), [("wan2.2", "decode"), ("ltx0.9.1", "decode"), ("wan2.1", "encode")])
def test_gradcheck(family, kind, device):
    vae = small_vae(family, device=device)
    call = differentiable(vae, kind, Tiling(tile_frames=1))
    data = INPUTS[kind](vae, 2, 2, 2).requires_grad_()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(call, data, fast_mode=True)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("family", ["wan2.1", "wan2.2", "ltx0.9.1", "ltx2.3", "hunyuan1.5"])
def test_float32_agrees_with_autograd_through_diffusers(family, kind, device):
    theirs = reference(family)
    vae = theirs.ours(device=device)
    data = INPUTS[kind](vae, 2, 2, 3)
    ours = differentiable(vae, kind, Tiling(tile_frames=1, tile_size=2 * vae.space_ratio))
    clamps = kind == "decode" and vae.layout.diffusers_clamps
    _, found = gradient_of(lambda values: ours(values).clamp_(-1, 1) if clamps else ours(values), data)
    assert relative_error(found, gradient_of(getattr(theirs, kind), data)[1]) < 1e-4


@pytest.mark.filterwarnings("ignore::tiled_video_vae.errors.TiledVAEWarning")
@pytest.mark.parametrize(
    ("family", "kind", "shape", "options"),
    [
        ("wan2.1", "decode", (2, 16, 2, 2, 2), {"latent_values": "normalised"}),
        ("wan2.1", "decode", (2, 16, 3, 2), {}),
        ("wan2.1", "decode", (1, 16, 3, 2, 24), {"frames": slice(2, 4), "crop": (3, 5, 7, 4)}),
        ("ltx0.9.1", "decode", (2, 128, 1, 2, 2), {"timestep": 0.3, "noise_scale": 0.4, "seed": 7}),
        ("wan2.1", "encode", (2, 4, 7, 19, 21), {"latent_values": "normalised"}),
        ("wan2.1", "encode", (1, 3, 7, 13, 10), {"extra_frames": "pad", "extra_pixels": "pad"}),
        ("taew2_1", "encode", (1, 3, 6, 9, 8), {}),
    ],
)
def test_each_option_has_the_slope_of_the_plain_call(family, kind, shape, options, device):
    data = noise_like(torch.empty(shape, dtype=torch.float64), seed=3) / 2
    assert_slope_is_that_of_the_plain_call(
        small_vae(family, device=device), kind, data, Tiling(tile_frames=1), **options
    )


def test_each_repeated_frame_has_its_own_gradient(device):
    vae = small_vae("wan2.1", device=device)
    gradient = assert_slope_is_that_of_the_plain_call(vae, "encode", image_to_video(clip(vae, 8, 1, 1)))
    assert (gradient.abs().amax((0, 1, 3, 4)) > 0).all()


def test_a_part_costs_its_share():
    vae = small_vae("taew2_1", torch.float32)
    z = latent(vae, 12, 16, 16)

    def flops(**part):
        loss = vae.decode(z.requires_grad_(), differentiable=True, **part).sum()
        with Counter("cpu") as counter:
            loss.backward()
        return counter.flops

    everything = flops()
    assert flops(frames=4) < everything / 4 and flops(crop=(0, 0, 8, 8)) < everything / 4


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_half_precision_keeps_small_gradients_and_sums_tiles_in_float32(dtype, limit, device, monkeypatch):
    wide = small_vae("wan2.1", torch.float32, device, 8)
    z, summed_dtypes, add = latent(wide, 2, 2, 2), set(), OverlapAdd.add

    def found(model, tiling):
        return gradient_of(differentiable(model, "decode", tiling), z, lambda result: 1e-9 * noise_like(result))[1]

    def noting(sums, steps, block):
        summed_dtypes.add(block.dtype)
        return add(sums, steps, block)

    monkeypatch.setattr(OverlapAdd, "add", noting)
    tiled = found(small_vae("wan2.1", dtype, device, 8), Tiling(tile_frames=1))
    assert relative_error(tiled, found(wide, ONE_TILE)) < limit and summed_dtypes == {torch.float32}


def advised_gib(call, data):
    with pytest.raises(BudgetError, match="backward pass.* works is ") as refusal:
        call(data.detach().requires_grad_())
    return [float(number) for number in re.findall(r"works is ([\d.]+) GiB", str(refusal.value))]


@pytest.mark.parametrize(
    ("family", "kind", "dtype", "size"),
    [
        ("wan2.1", "decode", torch.float32, (2, 6, 6)),
        ("wan2.2", "encode", torch.bfloat16, (2, 4, 6)),
        ("ltx2.3", "decode", torch.float64, (2, 3, 4)),
        ("taew2_2", "encode", torch.float16, (2, 6, 8)),
    ],
)
def test_a_real_backward_pass_stays_within_the_budget_that_the_refusal_advises(family, kind, dtype, size, device):
    vae, plans = small_vae(family, dtype, device, 16), []
    data = INPUTS[kind](vae, *size)
    (budget_gib,) = advised_gib(differentiable(vae, kind, Tiling(1e-5, tile_frames=1), progress=pytest.fail), data)
    call = differentiable(vae, kind, Tiling(budget_gib, tile_frames=1), on_plan=plans.append)
    weights = noise_like(getattr(vae, kind)(data))
    if device == "cuda":
        gradient_of(call, data)  # cuBLAS takes a workspace in each thread, and keeps it
    with allocator_peak(vae.device) as peak:
        result, gradient = gradient_of(call, data, lambda _: weights)
    results_bytes = result.nbytes + gradient.untyped_storage().nbytes() if device == "cpu" else 0
    assert plans[0].tiles > 1 and peak.size_bytes - results_bytes <= plans[0].working_bytes <= budget_gib * GIB


class Cancelled(BaseException):
    pass


def test_the_advised_host_budget_works_and_keeps_one_item_of_a_large_batch():
    vae, plans = random_vae(RELEASED["taew2_1"], "meta", torch.bfloat16), []
    z = torch.zeros(4, 16, 41, 90, 160)

    def plan_only(plan):
        plans.append(plan)
        raise Cancelled

    (host_gib,) = advised_gib(differentiable(vae, "decode", Tiling(1, host_gib=1)), z)
    for tiling in Tiling(1, host_gib=host_gib), Tiling(1):
        with pytest.raises(Cancelled):
            vae.decode(z.requires_grad_(), tiling, on_plan=plan_only, differentiable=True)
    assert plans[0].host_bytes <= host_gib * GIB and 0 < plans[0].parked_bytes < plans[1].parked_bytes / 2


def test_a_parked_dry_run_stays_within_its_plan_on_the_device_and_on_the_host(monkeypatch, forgetful_planner):
    vae, plans = small_vae("taew2_1", torch.bfloat16, "meta"), []
    z, weights = torch.zeros(1, 16, 2, 8, 16), torch.empty(1, 3, 5, 64, 128)
    pretend(monkeypatch, pinned_copies=False)  # a dry run allocates no pinned buffers
    divisions = search._Search._divisions
    monkeypatch.setattr(search._Search, "_divisions", lambda self: (each for each in divisions(self) if each.parked))
    with Counter("cpu") as host, Counter("meta") as counter:
        gradient_of(differentiable(vae, "decode", Tiling(tile_size=64), on_plan=plans.append), z, lambda _: weights)
    (plan,) = plans
    assert counter.peak_bytes <= plan.working_bytes
    assert plan.host_bytes - plan.parked_bytes / 2 < host.peak_bytes <= plan.host_bytes


def test_batch_items_whose_values_were_not_kept_get_the_same_gradient(monkeypatch):
    vae = small_vae("ltx0.9.1")
    call, z = differentiable(vae, "decode"), latent(vae, 1, 2, 2, batch=3)
    _, expected = gradient_of(call, z)
    plan_within = policy.within

    def keeping_one(*arguments):
        found = plan_within(*arguments)
        return replace(found, backward=replace(found.backward, kept_items=1))

    monkeypatch.setattr(policy, "within", keeping_one)
    assert torch.equal(gradient_of(call, z)[1], expected)


def test_a_gpu_without_a_convolution_library_gets_the_same_gradient(monkeypatch):
    vae = small_vae("wan2.2", torch.float32)
    call, z = differentiable(vae, "decode"), latent(vae, 2, 2, 2)
    _, expected = gradient_of(call, z)
    pretend(monkeypatch, library_dims=frozenset(), onednn=False, separate_memory=True, usable_share=0.85)
    assert relative_error(gradient_of(call, z)[1], expected) < 1e-4


def test_progress_and_cancel_in_both_directions_and_backward_again(device):
    vae, reports, cancel_at = small_vae("wan2.1", device=device), [], [2]
    z = latent(vae, 2, 2, 2, batch=2).requires_grad_()

    def progress(done, total):
        reports.append((done, total))
        if done in cancel_at:
            raise Cancelled

    call = differentiable(vae, "decode", Tiling(tile_frames=1), progress=progress)
    with pytest.raises(Cancelled):
        call(z)
    cancel_at.clear()
    reports.clear()
    loss = call(z).sum()  # its gradient has a stride of 0
    (first,) = torch.autograd.grad(loss, z, retain_graph=True)
    total = reports[0][1]
    assert reports == 2 * [(done, total) for done in range(total + 1)]
    cancel_at.append(total)
    with pytest.raises(Cancelled):
        loss.backward(retain_graph=True)
    cancel_at.clear()
    loss.backward()
    assert torch.equal(z.grad, first) and reports[-1][0] == reports[-1][1] > total
    assert distance(first, gradient_of(call, z, torch.ones_like)[1]) == 0
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_backward_pass_that_runs_out_of_memory_starts_again_with_less(device, monkeypatch):
    vae, plans, calls = small_vae("wan2.1", device=device), [], []
    z = latent(vae, 2, 8, 8)
    _, expected = gradient_of(differentiable(vae, "decode"), z)
    backward = SegmentLayers.backward

    def short_of_memory(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return backward(*arguments)

    monkeypatch.setattr(SegmentLayers, "backward", short_of_memory)
    pretend(monkeypatch, pinned_copies=False)  # their buffers alone would be most of so small a plan
    _, found = gradient_of(differentiable(vae, "decode", Tiling(1, 2, 64), on_plan=plans.append), z)
    assert len(plans) == 2 and plans[1].working_bytes < plans[0].working_bytes and distance(found, expected) < 1e-9


def test_the_callers_modes_change_nothing(device):
    with torch.inference_mode():
        vae = random_vae(RELEASED["wan2.2"].narrowed(32), device, torch.float32)
    call, z = differentiable(vae, "decode"), latent(vae, 1, 2, 2).requires_grad_()
    _, expected = gradient_of(call, z, torch.ones_like)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(gradient_of(call, z, torch.ones_like)[1], expected)
    loss = call(z).sum()
    with torch.inference_mode():
        loss.backward()
    assert torch.equal(z.grad, expected) and not call(z.detach()).requires_grad
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(call(z), vae.decode(z))
    on_device = gradient_of(call, z.to(device), torch.ones_like)
    assert all(each.device.type == device for each in on_device) and relative_error(on_device[1].cpu(), expected) < 1e-4


def test_what_has_no_gradient_is_refused():
    vae = random_vae(RELEASED["wan2.1"].narrowed(32), "cpu", torch.float32)
    z = latent(vae, 1, 2, 2).requires_grad_()
    with pytest.raises(InputError, match="second derivative"):
        torch.autograd.grad(vae.decode(z, differentiable=True).sum(), z, create_graph=True)
    changed = z * 1
    loss = vae.decode(changed, differentiable=True).sum()
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.warns(TiledVAEWarning, match="differentiable=True"):
        assert not vae.decode(z).requires_grad
    next(vae.weights.parameters()).requires_grad_()
    with pytest.raises(InputError, match="weights require a gradient"):
        vae.decode(z.detach(), differentiable=True)

    z = latent(small_vae("ltx2.3"), 2, 2, 2).requires_grad_()
    with pytest.raises(InputError, match="temporal_overlap cannot be used"):
        small_vae("ltx2.3").decode(z, Tiling(temporal_overlap=1), differentiable=True)
    diffusion = small_vae("ltx2.5-diffusion")
    with pytest.raises(InputError, match="No gradient flows through a diffusion decoder"):
        diffusion.decode(z, differentiable=True)
    with pytest.raises(InputError, match="noise requires a gradient"):
        diffusion.decode(z.detach(), noise=torch.zeros(1, 3, 9, 64, 64, requires_grad=True), differentiable=True)


def test_the_manuals_example_fits_a_latent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL)
    (example,) = (block for block in blocks if "differentiable=True" in block)
    exec(example, {})
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 4
