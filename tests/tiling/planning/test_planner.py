"""The planner is pure and follows the machine that it is given; the probe and torch describe that machine."""

import collections
import functools
import math
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from support.models import job_for, latent, preparing_for_free, small_vae
from support.plans import first_call_peak, pretend
from tiled_video_vae import InputError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.machine import Machine, Rate
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.tiling.graph.ops.conv import Conv
from tiled_video_vae.tiling.kernels.probing import speeds
from tiled_video_vae.tiling.kernels.programs import trial
from tiled_video_vae.tiling.planning import policy
from tiled_video_vae.tiling.running import executor
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs import memory_provider
from tiled_video_vae.vae.jobs.job import ONE_TILE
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


@preparing_for_free()
def test_a_plan_depends_on_nothing_but_its_arguments():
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


def test_the_reserve_is_used_only_rather_than_refuse():
    request = request_for((21, 90, 160))
    assert policy.within(request, DRY, Memory(0.2 * GIB, reserve_bytes=GIB)).working_bytes <= 0.2 * GIB
    assert policy.within(request, DRY, Memory(0, reserve_bytes=GIB)).working_bytes <= GIB
    assert policy.within(request, DRY, Memory(0)) is None


def test_the_flops_of_the_largest_clips_do_not_overflow():
    vae = replace(released("wan2.2"), kernels="plain")
    shorter, longer = (vae.plan_decode((1, 48, frames, 1024, 1024), stream=True).flops for frames in (22, 2200))
    assert longer > 2**63 and longer == pytest.approx(100 * shorter, rel=0.03)


def test_the_flops_of_a_plan_are_the_counted_ones():
    job = job_for(released("ltx2.3"), "decode", (4, 6, 7), Tiling(None, 2, 128))
    with Counter("meta") as counter:
        job.run()
    assert job.plan.flops == counter.flops


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3"])
def test_a_first_call_repays_the_weights_that_it_prepares(family):
    """The processor's library is fast, as in bfloat16, so that Winograd gains little for its large filters."""
    rates = {"library": Rate(8e11, 3e10), "patches": Rate(3e11), "Winograd": Rate(4e11, 4e10)}
    machine = replace(Machine.cpu(torch.bfloat16, 2), rates=rates, library_dims=frozenset({2, 3}))

    def first_call_seconds(plan):
        kept = [kernel for kernel in plan.kernels.values() if kernel.prepared_bytes(machine)]
        return plan.seconds + sum(kernel.preparing_seconds(machine).elapsed(machine) for kernel in kept)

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
        patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=28))
        patch.setattr(trial, "_recorded_trial", lambda *_: "" if capability >= (8, 0) else "NVRTC failed")
        machine = trial.with_programs(abilities.describe(CUDA, dtype, optional_kernels))
    assert all(x.dtype == dtype and x.stride(1) == 1 for x in asked) and len(asked) == 2
    return machine


def test_an_old_card_in_bfloat16_gets_kernels_whose_memory_is_planned(monkeypatch):
    machine = card(monkeypatch, torch.bfloat16, (7, 5), "Slow3d", efficient_attention=False)
    assert not machine.has_bfloat16 and not machine.native
    pretend(monkeypatch, **vars(machine) | {"device": META, "optional_kernels": False})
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


def test_miopen_is_never_used(monkeypatch):
    machine = card(monkeypatch, torch.bfloat16, (11, 0), "Miopen", efficient_attention=False)
    plan = policy.within(request_for((21, 90, 160)), machine, Memory())
    assert share_of("patches", plan) == 1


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
    machine = replace(
        card(monkeypatch, torch.bfloat16, (8, 9), "Cudnn", True), has_programs=False, fused_attention=False
    )
    pretend(monkeypatch, **vars(machine) | {"device": META})
    monkeypatch.setattr("tiled_video_vae.vae.jobs.job.with_programs", lambda machine: machine)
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


def test_all_our_work_runs_with_the_vaes_own_gpu_as_the_current_one(monkeypatch):
    """Our programs and comfy_kitchen's all launch on the current device."""
    current = [torch.device("cuda", 0)]

    @contextmanager
    def made_current(device):
        current.append(device)
        yield
        current.pop()

    second = torch.device("cuda", 1)
    own_settings = abilities.own_settings
    monkeypatch.setattr(torch.cuda, "device", made_current)
    for module in abilities, executor, speeds:
        monkeypatch.setattr(module, "own_settings", lambda _: own_settings(second))
    vae = small_vae("ltx2.5-diffusion")
    inside = set()
    for _ in vae.decode_stream(latent(vae, 2, 2, 2), progress=lambda *_: inside.add(current[-1])):
        assert len(current) == 1
    speeds._measure(speeds._Probe("trial", lambda _: inside.add(current[-1]), 0), DRY)
    assert inside == {second}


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
