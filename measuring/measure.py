"""Time and peak memory of a call, as the device's own allocator sees it."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..tiling.device.memory import synchronize


class Measured(NamedTuple):
    result: Tensor
    seconds: float
    working_bytes: int  # the peak of what the call allocated on the device, without its result


class Peak:
    """Known once its `with` block has ended."""

    size_bytes = 0


def timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def measure(call: Callable[[], Tensor], device: torch.device) -> Measured:
    with allocator_peak(device) as peak:
        result, seconds = timed(call, device)
    held = result.untyped_storage().nbytes() if result.device.type == device.type else 0
    return Measured(result, seconds, peak.size_bytes - held)


@contextmanager
def allocator_peak(device: torch.device) -> Iterator[Peak]:
    """The most that the block held at once, copies inside library kernels included. An Apple GPU keeps no peak and a
    dry run has no allocator, so there tensors are counted."""
    peak = Peak()
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        yield peak
        peak.size_bytes = backend.max_memory_allocated(device) - before
    elif device.type == "cpu":
        # torch's older profiler, because the newer one writes to the terminal. Its names are private.
        from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

        config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
        torch.autograd._enable_profiler_legacy(config)
        torch.autograd._enable_record_function(False)  # allocations alone, not every operation
        try:
            yield peak
        finally:
            torch.autograd._enable_record_function(True)
            threads = torch.autograd._disable_profiler_legacy()
        changes = ((event.cpu_memory_usage() for event in events) for events in threads)
        peak.size_bytes = sum(max(itertools.accumulate(each, initial=0)) for each in changes)
    else:
        from .counter import Counter  # it too uses private names, so not when the nodes load

        with Counter(device) as counter:
            yield peak
        peak.size_bytes = counter.peak_bytes
