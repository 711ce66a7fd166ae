"""Agreeing with ComfyUI on how much of the device a job gets."""

from contextlib import suppress
from typing import Any

import comfy.model_management as management
import torch

from ..tiling.errors import BudgetError
from ..tiling.plan import Plan, Tiling
from ..vae.job import Job
from . import host

_WORTH_EVICTING = 1.1  # a plan may be this much slower than the fastest, if it asks the host for less
_ASKED_ALLOWANCE = 1.01  # so that rounding cannot rule out the very plan that was asked for
_WEIGHT_ALLOWANCE = 1.1  # the host frees this multiple of the weights it loads


def load_and_plan(job: Job, tiling: Tiling, patcher: Any, at_most: bool = False) -> Plan:
    """Ask the host for what the preferred plan needs, load the weights, measure again, then plan."""
    device = job.vae.device

    def within(free_bytes: float) -> Plan:
        with suppress(BudgetError):
            return job.plan(tiling, free_bytes - management.extra_reserved_memory(), at_most)
        return job.plan(tiling, free_bytes, at_most)  # rather use the host's reserve than refuse

    def good_enough(free_bytes: float) -> Plan | None:
        with suppress(BudgetError):
            plan = job.plan(tiling, free_bytes, at_most)
            return plan if plan.seconds <= _WORTH_EVICTING * fastest.seconds else None
        return None

    try:
        fastest = within(empty_card_bytes(patcher, device))
    except BudgetError:  # perhaps for want of host memory, much of which the host can give back
        host.release_pinned_weights(device)
        fastest = within(empty_card_bytes(patcher, device))
    unloaded_bytes = _WEIGHT_ALLOWANCE * (patcher.model_size() - patcher.loaded_size())
    reserve = management.extra_reserved_memory()
    wanted = good_enough(host.free_bytes(patcher, device) - unloaded_bytes - reserve) or fastest
    while leaner := good_enough(job.device_bytes(wanted) / 2):
        wanted = leaner
    asked = job.device_bytes(wanted)
    management.load_models_gpu([patcher], memory_required=asked, force_full_load=True)
    job.weights_resident = job.vae.weights.are_on(device)
    # Use all that is really free, but push idle models out only as far as was asked for.
    unclaimed = max(management.get_free_memory(device), _ASKED_ALLOWANCE * asked + reserve)
    return within(min(host.free_bytes(patcher, device), unclaimed))


def empty_card_bytes(patcher: Any, device: torch.device) -> float:
    return float(management.get_total_memory(device) - patcher.model_size())


def unload(patcher: Any) -> None:
    """Move one model off its device, and no other."""
    others = [loaded for loaded in management.current_loaded_models if loaded.model is not patcher]
    if len(others) < len(management.current_loaded_models) and patcher.load_device != patcher.offload_device:
        management.free_memory(1e30, patcher.load_device, keep_loaded=others)
