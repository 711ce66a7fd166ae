"""Agreeing with ComfyUI on how much of the device a job gets, and giving back what is kept between jobs."""

import time
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import torch
from comfy.cli_args import args

from ....tiling.device.memory import Memory, free_host_bytes
from ....vae.jobs.memory_provider import MemoryProvider
from .. import versions

_SETTLING_SECONDS = 0.5  # unpinned pages take a moment to count as free


class Patcher(comfy.model_patcher.ModelPatcher):
    """A `ModelPatcher` that drops the prepared weights whenever ComfyUI asks its model for memory."""

    def partially_unload(self, *arguments: Any, **options: Any) -> Any:
        self.model.vae.weights.prepared.clear()
        return super().partially_unload(*arguments, **options)

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # else ComfyUI is only about to load it again
            self.model.vae.weights.prepared.clear()
        return super().detach(unpatch_all)


class ComfyMemory(MemoryProvider):
    """Gets a job's memory from ComfyUI, and asks for no more than the plan takes.

    What other models hold is on offer too, so what else is loaded does not change a plan.
    """

    def __init__(self, patcher: Any, device: torch.device, stock_model: Any = None) -> None:
        """Provide for the weights in `patcher`. If they are a copy of `stock_model`, that is moved off the device."""
        super().__init__(device)
        self.patcher = patcher
        self.stock_model = stock_model
        self.will_load_weights = True
        self.allows_pinning = not args.disable_pinned_memory

    def _memory(self, free_bytes: float) -> Memory:
        reserve_bytes = management.extra_reserved_memory()
        return Memory(free_bytes - reserve_bytes, free_host_bytes(), reserve_bytes)

    def offer(self) -> Memory:
        """Return what a job could have if the device held nothing but our weights."""
        return self._memory(float(management.get_total_memory(self.device) - self.patcher.model_size()))

    def release_host_memory(self, wanted_bytes: float) -> bool:
        versions.release_host_memory(self.device, wanted_bytes)
        time.sleep(_SETTLING_SECONDS)
        return True

    def reserve(self, device_bytes: float) -> Memory:
        """Have ComfyUI load the weights and free `device_bytes` beside them. Return the memory that the job has."""
        if self.stock_model is not None:
            unload(self.stock_model)
        management.load_models_gpu([self.patcher], memory_required=device_bytes, force_full_load=True)
        self.will_load_weights = False
        return self._memory(_free_bytes(self.patcher, self.device))


class MemoryForEstimates(ComfyMemory):
    """Plans as a job will, but loads and frees nothing. Callers ask for an estimate to learn what to evict."""

    def reserve(self, device_bytes: float) -> None:  # type: ignore[override]
        return None

    def release_host_memory(self, wanted_bytes: float) -> bool:
        return False


class FreeMemoryOnly(MemoryProvider):
    """Offers what is free, and loads and unloads nothing: a call on `first_stage_model` may come in mid-sampling."""

    def __init__(self, patcher: Any, device: torch.device) -> None:
        """Provide for the weights in `patcher`, or with None for weights that ComfyUI does not manage."""
        super().__init__(device)
        self.patcher = patcher
        self.allows_pinning = not args.disable_pinned_memory

    def offer(self) -> Memory:
        if self.device.type != "cuda":
            return super().offer()
        return Memory(_free_bytes(self.patcher, self.device), free_host_bytes())


def unload(model: Any, even_in_place: bool = False) -> None:
    """Move one model off its device, and leave all others loaded.

    A model that runs on its offload device has nowhere to move to. With `even_in_place` it is unloaded all the same,
    which takes its patches off.
    """
    for loaded in list(management.current_loaded_models):
        patcher = loaded.model
        if patcher and patcher.model is model and (even_in_place or patcher.load_device != patcher.offload_device):
            others = [other for other in management.current_loaded_models if other is not loaded]
            management.free_memory(1e30, loaded.device, keep_loaded=others)


def _free_bytes(patcher: Any, device: torch.device) -> float:
    """Return the device's free memory, including what idle models would give up.

    ComfyUI keeps idle models resident until they are pushed out, and only a patcher counts those as free.
    """
    if device.type == "cuda" and patcher is not None:
        return float(patcher.get_free_memory(device))
    return float(management.get_free_memory(device))
