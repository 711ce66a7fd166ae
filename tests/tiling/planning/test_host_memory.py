"""Little free host memory leads to a leaner plan. Only what cannot fit at all is refused."""

import re
from types import SimpleNamespace

import psutil
import pytest
import torch

from support.models import distance, latent, small_vae
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.tiling.device import memory
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.memory_provider import MemoryProvider
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae


@pytest.fixture
def host(monkeypatch, tmp_path):
    def having(free_gib, total_gib, swap_gib=0):
        monkeypatch.setattr(memory, "_CGROUP", tmp_path)
        ram = SimpleNamespace(available=free_gib * GIB, total=total_gib * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=swap_gib * GIB))

    return having


def plan_on_a_card(device_gib, host_gib, stream=False):
    """Wan 2.1, 81 x 720 x 1280, whose result takes 0.83 GiB."""
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    provider, source = (
        MemoryProvider(vae.device),
        Latents(vae.layout, torch.zeros(1, 16, 21, 90, 160), vae.conditioning()),
    )
    provider.offer = lambda: Memory(device_gib * GIB, host_gib * GIB)
    return vae.job(source, Sink(stream=stream), provider=provider).plan


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("free_gib", [0, 0.001])
def test_a_nearly_full_host_still_decodes_and_says_so(host, free_gib, stream):
    vae, plans = small_vae("wan2.1", torch.float32, divisor=12), []
    z = latent(vae, 4, 12, 12)
    expected = vae.decode(z, on_plan=plans.append)
    host(free_gib, 16)
    result = (
        torch.cat([*vae.decode_stream(z, on_plan=plans.append)], 2) if stream else vae.decode(z, on_plan=plans.append)
    )
    assert distance(result, expected) < 1e-4 and "leanest plan" in str(plans[1]) and "leanest" not in str(plans[0])
    assert plans[1].working_bytes < plans[0].working_bytes


def test_swap_counts_and_only_what_cannot_fit_is_refused(host):
    vae, shape = small_vae("wan2.1", torch.float32), (1, 16, 200, 8, 8)  # the result takes 0.036 GiB
    host(0.01, 0.02, swap_gib=1)
    assert vae.plan_decode(shape).overdrawn
    host(0.02, 0.02)
    with pytest.raises(BudgetError, match="host memory.*swap included.*Tiled Decode to Video"):
        vae.plan_decode(shape)
    assert vae.plan_decode(shape, stream=True).host_bytes < 0.02 * GIB
    host(0, 16)
    with pytest.raises(BudgetError, match="memory_gib.*smallest that works"):
        vae.plan_decode(shape, Tiling(1e-7))


def test_a_budget_that_is_too_small_costs_no_cached_results():
    vae = small_vae("wan2.1")
    provider = MemoryProvider(vae.device)
    provider.release_host_memory = pytest.fail
    with pytest.raises(BudgetError, match="memory_gib"):
        vae.job(Latents(vae.layout, latent(vae, 2, 2, 2), vae.conditioning()), tiling=Tiling(1e-9), provider=provider)


def test_on_a_card_the_memory_that_is_short_is_named(host):
    host(1, 64)
    roomy, squeezed = plan_on_a_card(0.5, 64), plan_on_a_card(0.5, 0.5)
    assert squeezed.host_bytes <= roomy.host_bytes and "0.500 GiB of host memory was free" in str(squeezed)
    with pytest.raises(BudgetError, match="meta has only 0.0100 GiB free"):
        plan_on_a_card(0.01, 1)
    host(1, 1)
    assert plan_on_a_card(1, 1).host_bytes <= GIB
    host(0.01, 0.01)
    for stream in False, True:
        with pytest.raises(BudgetError, match="needs more host memory than the 0.0100 GiB"):
            plan_on_a_card(0.3, 0.01, stream)


@pytest.mark.parametrize(
    ("limit", "swap", "expected"),
    [
        ("3000", "0", (1500, 1700)),
        ("3000", "50", (1500, 1750)),
        ("3000", "max", (1500, 1700 + GIB)),
        ("max", "0", (GIB, 9 * GIB)),
    ],
)
def test_a_containers_memory_limit_counts(host, tmp_path, limit, swap, expected):
    host(1, 8, swap_gib=1)
    files = {"max": limit, "swap.max": swap, "current": "2000", "stat": "anon 1300\ninactive_file 500\nactive_file 200"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    assert (memory.free_host_bytes(), memory.host_limit_bytes()) == expected


@pytest.mark.parametrize("limited", ["", "user", "user/comfy"])
def test_a_limit_on_the_processs_own_cgroup_or_one_above_it_counts(host, tmp_path, monkeypatch, limited):
    host(1, 8)
    (tmp_path / "own").write_text("4:memory:/user/comfy\n0::/\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    for group in "", "user", "user/comfy":
        folder = tmp_path / "memory" / group
        folder.mkdir()
        files = {"limit_in_bytes": 5000 if group == limited else 2**60, "usage_in_bytes": 2000, "stat": "rss 2000"}
        for name, value in files.items():
            (folder / f"memory.{name}").write_text(f"{value}\n")
    assert memory.free_host_bytes() == 3000


def test_an_encode_is_not_told_to_do_what_it_does():
    vae = small_vae("wan2.1", torch.float32)
    with pytest.raises(BudgetError, match=r"host_gib.*raise it, or leave it automatic\.$"):
        vae.plan_encode((1, 3, 9, 64, 64), Tiling(host_gib=1e-6))


@pytest.mark.parametrize(("device", "stream"), [("cpu", False), ("cpu", True), ("meta", False), ("meta", True)])
def test_too_small_a_host_budget_names_one_that_works(device, stream):
    vae, shape = small_vae("taew2_1", torch.float32, device), (1, 16, 12, 8, 8)
    with pytest.raises(BudgetError, match="host_gib = 1e-06") as refusal:
        vae.plan_decode(shape, Tiling(host_gib=1e-6), stream=stream)
    named = float(re.search(r"works is ([\d.]+) GiB", str(refusal.value))[1])
    plan, unlimited = (vae.plan_decode(shape, Tiling(host_gib=gib), stream=stream) for gib in (named, None))
    assert plan.host_bytes <= named * GIB <= 1.1 * (unlimited.host_bytes + unlimited.working_bytes)
