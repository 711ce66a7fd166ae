"""Agreeing with ComfyUI on how much of the device a job gets, and giving back what is kept between jobs."""

import time
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import torch

from ...tiling.device.memory import Memory, free_host_bytes
from ...vae.memory_provider import MemoryProvider
from . import versions

_WEIGHT_ALLOWANCE = 1.1  # ComfyUI frees this multiple of the weights it loads
_SETTLING_SECONDS = 0.5  # unpinned pages take a moment to count as free


class Patcher(comfy.model_patcher.ModelPatcher):
    """Drops the prepared weights whenever ComfyUI asks this model for memory."""

    def partially_unload(self, *arguments: Any, **options: Any) -> Any:
        self.model.vae.weights.prepared.clear()
        return super().partially_unload(*arguments, **options)

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # else ComfyUI is only about to load it again
            self.model.vae.weights.prepared.clear()
        return super().detach(unpatch_all)


class ComfyMemory(MemoryProvider):
    """What other models hold is reclaimable, and ComfyUI is asked for no more than the plan takes."""

    def __init__(self, patcher: Any, device: torch.device, stock_model: Any = None) -> None:
        super().__init__(device)
        self.patcher, self.stock_model = patcher, stock_model
        self.allows_pinning = versions.allows_pinning()

    def _memory(self, free_bytes: float, most_bytes: float) -> Memory:
        reserve = management.extra_reserved_memory()
        return Memory(free_bytes - reserve, free_host_bytes(), max(0, most_bytes - free_bytes), reserve)

    def offer(self) -> Memory:
        if self.stock_model is not None:
            unload(self.stock_model)
        unloaded_bytes = _WEIGHT_ALLOWANCE * (self.patcher.model_size() - self.patcher.loaded_size())
        free_bytes, most_bytes = management.get_free_memory(self.device) - unloaded_bytes, self._empty_card_bytes()
        if self.device.type != "cpu":  # ComfyUI clears this much for any model, so a leaner plan would spare nothing
            free_bytes = max(free_bytes, min(management.minimum_inference_memory(), most_bytes))
        return self._memory(free_bytes, most_bytes)

    def _empty_card_bytes(self) -> float:
        return float(management.get_total_memory(self.device) - self.patcher.model_size())

    def release_host_memory(self, wanted_bytes: float) -> bool:
        versions.release_host_memory(self.device, wanted_bytes)
        time.sleep(_SETTLING_SECONDS)
        return True

    def reserve(self, device_bytes: float) -> Memory:
        management.load_models_gpu([self.patcher], memory_required=device_bytes, force_full_load=True)
        self.weights_resident = self.patcher.model.vae.weights.are_on(self.device)
        # Newer versions leave idle models where they are until pushed out: push no further than was asked for.
        asked = max(management.get_free_memory(self.device), device_bytes + 1 + management.extra_reserved_memory())
        free_bytes = versions.free_bytes(self.patcher, self.device)
        return self._memory(min(asked, free_bytes), free_bytes)


class MemoryForEstimates(ComfyMemory):
    """For callers who ask before they load, to learn what to evict: what is free now does not count."""

    def offer(self) -> Memory:
        return self._memory(-_WEIGHT_ALLOWANCE * self.patcher.model_size(), self._empty_card_bytes())

    def reserve(self, device_bytes: float) -> None:  # type: ignore[override]
        return None

    def release_host_memory(self, wanted_bytes: float) -> bool:
        return False


class MemoryAsItIs(MemoryProvider):
    """For a call on `first_stage_model`. It may come in mid-sampling, so nothing is loaded or unloaded."""

    def __init__(self, patcher: Any, device: torch.device) -> None:
        super().__init__(device)
        self.patcher, self.weights_resident = patcher, patcher.model.vae.weights.are_on(device)
        self.allows_pinning = versions.allows_pinning()

    def offer(self) -> Memory:
        if self.device.type != "cuda":
            return super().offer()
        return Memory(versions.free_bytes(self.patcher, self.device), free_host_bytes())


def unload(model: Any, everywhere: bool = False) -> None:
    """Move one model off its device, and no other. With `everywhere`, also where that only takes its patches off."""
    for loaded in list(management.current_loaded_models):
        patcher = loaded.model
        if patcher and patcher.model is model and (everywhere or patcher.load_device != patcher.offload_device):
            others = [other for other in management.current_loaded_models if other is not loaded]
            management.free_memory(1e30, loaded.device, keep_loaded=others)
