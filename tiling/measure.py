"""Time and peak memory of a call, by the best means that the device has."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .counter import Counter


class Measured(NamedTuple):
    result: Tensor
    seconds: float
    working_bytes: int  # the peak of what the call allocated on the device, without its result


def timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    def wait() -> None:
        if device.type in ("cuda", "xpu"):
            getattr(torch, device.type).synchronize(device)

    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def measure(call: Callable[[], Tensor], device: torch.device) -> Measured:
    """CUDA and XPU report their allocator's peak, library workspace included. Elsewhere tensors are counted,
    which slows a call made of many small operations."""
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        result, seconds = timed(call, device)
        peak = backend.max_memory_allocated(device) - before
    else:
        with Counter(device) as counter:
            result, seconds = timed(call, device)
        peak = counter.peak_bytes
    held = result.untyped_storage().nbytes() if result.device.type == device.type else 0
    return Measured(result, seconds, peak - held)
