"""Timing calls on the real device, and noticing when other programs have disturbed that."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from ...device.memory import synchronize

_MIN_ROUNDS = 4  # besides the first
_MAX_ROUNDS = 30
_MOST_SCATTER = 1.5  # the usual times over the best ones, on a machine that counts as undisturbed
_MOST_MISSING_CORES = 0.5

Call = Callable[[], object]


class DisturbedError(Exception):
    """Other programs were using the machine, so what was measured is not its speed."""


class Timing(NamedTuple):
    """How long a call takes. On a CPU both figures are the same."""

    host_seconds: float  # until it returns
    seconds: float  # until the device has done its work


def best_timings(calls: Sequence[Call], device: torch.device, seconds: float) -> dict[Call, Timing]:
    """Run all calls in rounds for about so many seconds, and return the shortest times of each.

    The first round loads libraries and fills caches, so it counts neither as a sample nor towards the seconds. A delay
    can only lengthen a sample, and with rounds a busy moment does not fall on all the samples of one call.
    """
    for call in calls:
        _timed(call, device)
    deadline = time.perf_counter() + seconds
    samples: dict[Call, list[Timing]] = {call: [] for call in calls}
    for rounds_done in range(_MAX_ROUNDS):
        if rounds_done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for call in calls:
            samples[call].append(_timed(call, device))

    best = {call: Timing(*map(min, zip(*timings, strict=True))) for call, timings in samples.items()}
    usual_seconds = sum(statistics.median_low(each.seconds for each in timings) for timings in samples.values())
    if usual_seconds > _MOST_SCATTER * sum(timing.seconds for timing in best.values()):
        raise DisturbedError("the timings scatter too widely")
    return best


def _timed(call: Call, device: torch.device) -> Timing:
    synchronize(device)
    started = time.perf_counter()
    call()
    returned = time.perf_counter()
    synchronize(device)
    return Timing(returned - started, time.perf_counter() - started)


@contextmanager
def having_cores(threads: int) -> Iterator[None]:
    """Raise `DisturbedError` after the block, if other programs have not left a core for each of its threads.

    Threads that share their cores wait for one another, which can make every sample twenty times too long.
    """
    started = time.perf_counter()
    before_seconds = _own_and_idle_seconds()
    yield
    cores = (_own_and_idle_seconds() - before_seconds) / (time.perf_counter() - started)
    if cores < min(threads, os.cpu_count() or 1) - _MOST_MISSING_CORES:
        raise DisturbedError("other programs are using the processor")


def _own_and_idle_seconds() -> float:
    return time.process_time() + psutil.cpu_times().idle
