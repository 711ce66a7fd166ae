"""The planner is pure and follows the machine that it is given; the probe and torch describe that machine."""

import collections
import functools
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from support.models import job_for, latent, small_vae
from support.plans import first_call_peak, pretend
from tiled_video_vae import InputError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.machine import Machine, Rate
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.tiling.graph.ops.conv import Conv
from tiled_video_vae.tiling.kernels import compilers, probe
from tiled_video_vae.tiling.kernels.library_conv import LibraryConv
from tiled_video_vae.tiling.kernels.patch_conv import PatchConv
from tiled_video_vae.tiling.kernels.winograd import Winograd
from tiled_video_vae.tiling.planning import policy
from tiled_video_vae.vae import memory_provider
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.job import ONE_TILE
from tiled_video_vae.vae.synthetic import random_vae

CPU = torch.device("cpu")
META = torch.device("meta")
CUDA = torch.device("cuda")
DRY = Machine(META, torch.bfloat16)


def released(family="wan2.1", dtype=torch.bfloat16):
    """Return a VAE of a released model's size on the meta device, where its weights take no memory."""
    return random_vae(RELEASED[family], "meta", dtype)


def request_for(size, tiling=None, family="wan2.1"):
    """Return the planner's request for decoding a latent of this size."""
    vae = released(family)
    return vae.plan_decode((1, vae.latent_channels, *size), tiling).request


def share_of(name, plan):
    """Return the share of the plan's multiplies, counted as in direct convolutions, that goes to this kernel."""
    multiplies = collections.Counter()
    for value, kernel in plan.kernels.items():
        if isinstance(kernel.op, Conv):
            multiplies[kernel.name] += (
                kernel.op.products_per_output * kernel.op.channels * math.prod(plan.graph.sizes[value])
            )
    return multiplies[name] / multiplies.total()


def test_a_plan_depends_on_nothing_but_its_arguments(forgetful_planner):
    vae = small_vae("wan2.2", torch.float32, divisor=8)
    plans = []
    vae.weights.prepared.clear()
    for _ in range(2):
        vae.decode(latent(vae, 2, 3, 3), on_plan=plans.append)
    with Counter("cpu") as counter:
        again = policy.within(plans[0].request, plans[0].machine, Memory())
    assert plans[0].prepared_bytes and counter.launches == counter.peak_bytes == 0
    assert len({(plan.segments, tuple(plan.kernels.values()), plan.working_bytes) for plan in (*plans, again)}) == 1


@pytest.mark.parametrize(
    ("rates", "winner"),
    [
        ({"Winograd": 170e9, "oneDNN Winograd": 100e9, "library": 170e9}, "Winograd"),
        ({"Winograd": 30e9, "oneDNN Winograd": 140e9, "library": 170e9, "patches": 30e9}, "oneDNN Winograd"),
        ({"Winograd": 30e9, "oneDNN Winograd": 30e9, "library": 170e9, "patches": 30e9}, "library"),
    ],
)
def test_each_layers_kernel_follows_the_measured_rates(rates, winner):
    rates = {name: Rate(rate, 1e10, 1e-4) for name, rate in rates.items()}
    machine = replace(Machine.cpu(torch.float32, 2), onednn=True, library_dims=frozenset({2, 3}), rates=rates)
    assert share_of(winner, policy.within(request_for((5, 16, 24)), machine, Memory())) > 0.8


def test_the_kernel_depends_on_the_tile():
    machine = replace(Machine.cpu(torch.float32, 2), onednn=True, library_dims=frozenset({2, 3}))
    large = policy.within(request_for((3, 8, 8), ONE_TILE, "wan2.2"), machine, Memory())
    small = policy.within(request_for((3, 8, 8), Tiling(None, 1, 16), "wan2.2"), machine, Memory())
    assert share_of("patches", large) < 0.3 < share_of("patches", small)


@pytest.mark.parametrize(("family", "size", "most"), [("wan2.1", (21, 90, 160), 1), ("ltx2.3", (16, 22, 40), 0.5)])
def test_time_winograd_is_used_only_where_tolerated_and_measured_faster(family, size, most):
    request = request_for(size, Tiling(2), family)
    others = {"library": Rate(3e13), "patches": Rate(1e13)}
    rates = [{}, *(others | {"time Winograd": Rate(share * 3e13)} for share in (0.6, 1))]
    unmeasured, slower, faster = (policy.within(request, replace(DRY, rates=each), Memory()) for each in rates)
    assert share_of("time Winograd", unmeasured) == share_of("time Winograd", slower) == 0
    assert 0.7 * most < share_of("time Winograd", faster) < most and faster.flops < 0.9 * slower.flops
    assert all(kernel.op.tolerant for kernel in faster.kernels.values() if kernel.name == "time Winograd")


def test_another_model_is_evicted_only_for_a_much_faster_plan():
    request = request_for((21, 90, 160))
    fastest = policy.within(request, DRY, Memory(24 * GIB))
    spared, evicting = (policy.within(request, DRY, Memory(free * GIB, math.inf, 20 * GIB)) for free in (1, 0.05))
    assert spared.working_bytes <= GIB < fastest.working_bytes and spared.seconds <= 1.1 * fastest.seconds
    assert 0.05 * GIB < evicting.working_bytes <= fastest.working_bytes and evicting.seconds <= 1.1 * fastest.seconds


def test_the_reserve_is_used_only_rather_than_refuse():
    request = request_for((21, 90, 160))
    assert policy.within(request, DRY, Memory(0.2 * GIB, reserve_bytes=GIB)).working_bytes <= 0.2 * GIB
    assert policy.within(request, DRY, Memory(0, reserve_bytes=GIB)).working_bytes <= GIB
    assert policy.within(request, DRY, Memory(0)) is None


def test_the_flops_of_the_largest_clips_do_not_overflow():
    vae = released("wan2.2")
    shorter, longer = (vae.plan_decode((1, 48, frames, 1024, 1024), stream=True).flops for frames in (22, 2200))
    assert longer > 2**63 and longer == pytest.approx(100 * shorter, rel=0.03)


def test_the_flops_of_a_plan_are_the_counted_ones():
    job = job_for(released("ltx2.3"), "decode", (4, 6, 7), Tiling(None, 2, 128))
    with Counter("meta") as counter:
        job.run()
    assert job.plan.flops == counter.flops


# The speeds of the processor that `probed_rates` simulates.
FLOPS_PER_SECOND = 1e11
WEIGHT_BYTES_PER_SECOND = 2e9
SECONDS_PER_CALL = 1e-3


class FakeClock:
    """A clock that moves only when it is told to, and by a tick at each reading, so that nothing takes no time."""

    def __init__(self):
        self.seconds = 0.0

    def perf_counter(self):
        self.seconds += 5e-5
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
        patch.setattr(probe, "time", clock)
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
    machine = Machine(META, dtype, fused_norm=True)
    if not dry:
        machine = compilers.with_compiler(abilities.describe(torch.empty(0, device=device).device, dtype))
    with allocator_peak(machine.device) as peak:
        rates = probe.probe(machine)["rates"]
    assert peak.size_bytes <= probe.peak_bytes(machine)
    assert len(rates) >= 2 and all(0 < rate.work_per_second < math.inf for rate in rates.values())
    assert ("time Winograd" in rates) == (dtype == torch.bfloat16 and 2 in machine.library_dims)


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3"])
def test_a_first_call_repays_the_weights_that_it_prepares(family):
    """The processor's library is fast, as in bfloat16, so that Winograd gains little for its large filters."""
    rates = {"library": Rate(8e11, 3e10), "patches": Rate(3e11), "Winograd": Rate(4e11, 4e10)}
    machine = replace(Machine.cpu(torch.bfloat16, 2), rates=rates, library_dims=frozenset({2, 3}))

    def first_call_seconds(plan):
        kept = [kernel for kernel in plan.kernels.values() if kernel.prepared_bytes(machine)]
        return plan.seconds + sum(kernel.preparing_seconds(machine) for kernel in kept)

    small, large = (request_for(size, None, family) for size in ((3, 8, 8), (16, 40, 40)))
    plain = policy.within(small, replace(machine, optional_kernels=False), Memory())
    assert first_call_seconds(policy.within(small, machine, Memory())) <= first_call_seconds(plain)
    assert share_of("Winograd", policy.within(large, machine, Memory())) > 0.5


def card(monkeypatch, dtype, capability, backend, efficient_attention, optional_kernels=True):
    """Return the `Machine` of a CUDA card about which torch gives these answers."""
    asked = []
    empty = torch.empty

    def select(x, *_):
        asked.append(x)
        return getattr(torch._C._ConvBackend, backend)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *shape, device, dtype: empty(*shape, dtype=dtype))
        patch.setattr(torch.version, "cuda", "12.8")
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch._C, "_select_conv_backend", select)
        patch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: efficient_attention)
        patch.setattr(compilers, "works", lambda *_: capability >= (8, 0))
        machine = compilers.with_compiler(abilities.describe(CUDA, dtype, optional_kernels))
    assert all(x.dtype == dtype and x.stride(1) == 1 for x in asked) and len(asked) == 2
    return machine


def test_an_old_card_in_bfloat16_gets_kernels_whose_memory_is_planned(monkeypatch):
    machine = card(monkeypatch, torch.bfloat16, (7, 5), "Slow3d", efficient_attention=False)
    assert not machine.has_bfloat16 and not machine.native
    pretend(monkeypatch, **vars(machine) | {"device": META, "pinned_copies": False, "fused_norm": False})
    job = job_for(released(), "decode", (3, 30, 52), Tiling(0.25))
    with Counter("meta") as counter:
        job.run()
    assert not counter.conv_shapes and counter.peak_bytes <= 0.85 * 0.25 * GIB
    assert "fused attention" not in {kernel.name for kernel in job.plan.kernels.values()}


def test_a_new_card_gets_the_library_a_compiler_and_a_margin_unless_plain(monkeypatch):
    request = request_for((2, 30, 30), ONE_TILE)
    machines = (card(monkeypatch, torch.bfloat16, (8, 9), "Cudnn", True, optional) for optional in (True, False))
    auto, plain = (policy.within(request, machine, Memory()) for machine in machines)
    assert {kernel.name for kernel in auto.kernels.values()} >= {"library", "compiled", "fused attention"}
    assert not any(kernel.optional for kernel in plain.kernels.values()) and not plain.machine.pinned_copies
    assert plain.working_bytes > policy.within(request, DRY, Memory()).working_bytes / 0.9


def test_torch_answers_the_questions_that_describe_a_card():
    """The calls are private or have changed between releases, so they are made for real, on a CPU."""
    assert not abilities._library_convolves(CPU, torch.float32, 3) and not abilities._attends_fused(CPU, torch.float32)


def test_a_norm_counts_as_fused_only_where_it_is_one_operation(monkeypatch):
    """A CPU has the name `_fused_rms_norm` and runs a composite behind it, as CUDA does in torch 2.8."""
    assert not card(monkeypatch, torch.bfloat16, (7, 5), "Cudnn", True).fused_norm
    monkeypatch.setattr(functional, "rms_norm", lambda x, shape, gain, eps: functional.layer_norm(x, shape, gain))
    with torch.inference_mode():
        assert card(monkeypatch, torch.bfloat16, (7, 5), "Cudnn", True).fused_norm


def test_a_still_is_within_its_budget_on_a_card_whose_norm_is_a_composite(monkeypatch):
    machine = replace(card(monkeypatch, torch.bfloat16, (8, 9), "Cudnn", True), compiler=None, fused_attention=False)
    pretend(monkeypatch, **vars(machine) | {"device": META, "pinned_copies": False})
    job = job_for(released(), "decode", (1, 166, 166), Tiling(1))
    assert first_call_peak(job) <= GIB


def test_apple_gpus_share_the_hosts_memory_and_need_a_recent_torch(monkeypatch):
    vae = replace(released(), device=torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", "2.6.0")
    monkeypatch.setattr(memory_provider, "free_bytes", lambda _: 1.5 * GIB)
    plan = vae.plan_decode((1, 16, 21, 60, 104))
    assert plan.parked_bytes == 0 and plan.working_bytes + 81 * 480 * 832 * 12 <= 1.5 * GIB
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(InputError, match="Update to torch 2.6"):
        vae.plan_decode((1, 16, 2, 8, 8))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    ],
    ids=["autotuning", "fp16 accumulation", "bf16 reduction"],
)
def test_what_trades_memory_or_precision_for_speed_is_off_inside_our_work_and_nowhere_else(request, owner, name):
    request.addfinalizer(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, True)
    vae = small_vae("wan2.1")
    inside = []
    outside = []

    def record_setting(done, total):
        inside.append(getattr(owner, name))
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for _ in vae.decode_stream(latent(vae, 3, 2, 2), Tiling(tile_frames=1), progress=record_setting):
            outside.append(getattr(owner, name))
    assert set(inside) == {False} and outside == [True, True] and getattr(owner, name)
