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
    """The peak memory of an `allocator_peak` block, which is known once that block has ended."""

    size_bytes = 0


def timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """Return a call's result, and the seconds until the device had finished it."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def measure(call: Callable[[], Tensor], device: torch.device) -> Measured:
    """Return a call's result, with its seconds and its working memory."""
    with allocator_peak(device) as peak:
        result, seconds = timed(call, device)
    result_bytes = result.untyped_storage().nbytes() if result.device.type == device.type else 0
    return Measured(result, seconds, peak.size_bytes - result_bytes)


@contextmanager
def allocator_peak(device: torch.device) -> Iterator[Peak]:
    """Measure the most memory that the `with` block holds at once, copies inside library kernels included.

    An Apple GPU keeps no peak and a dry run has no allocator, so there the tensors are counted instead.
    """
    peak = Peak()
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        yield peak
        peak.size_bytes = backend.max_memory_allocated(device) - before
    elif device.type == "cpu":
        # This is torch's older profiler, because the newer one writes to the terminal. Its names are private.
        from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

        config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
        torch.autograd._enable_profiler_legacy(config)
        torch.autograd._enable_record_function(False)  # record allocations alone, not every operation
        try:
            yield peak
        finally:
            torch.autograd._enable_record_function(True)
            threads = torch.autograd._disable_profiler_legacy()
        for events in threads:  # the peaks of the threads are added up
            changes_bytes = (event.cpu_memory_usage() for event in events)
            peak.size_bytes += max(itertools.accumulate(changes_bytes, initial=0))
    else:
        from .counter import Counter  # it too uses private names, so it is not imported when the nodes load

        with Counter(device) as counter:
            yield peak
        peak.size_bytes = counter.peak_bytes
