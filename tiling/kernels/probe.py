"""Timing the kernels on the real device, for about half a second."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..device.machine import MIB, Machine, Rate
from ..device.memory import synchronize
from ..graph.ops.conv import Conv, channels_last
from ..graph.ops.norm import NormSiLU
from ..graph.span import Size, Span, whole
from ..graph.weight import Weight
from . import offers
from .base import Kernel, Lengths, Work, machine_seconds
from .conv import ConvKernel

_SECONDS = 0.4  # no new round starts after this
_MIN_ROUNDS = 2
_MAX_ROUNDS = 30
_TIMED_LAUNCHES = 50
_SMALL_BOX = (2, 4, 4)
# The least share of its own trial's time that each term of a rate is given: the calls, the weights and the work.
_MIN_SHARES = (0.05, 0.05, 0.5)

_Call = Callable[[], object]


class _Sizes(NamedTuple):
    """The sizes of the trials on one kind of device."""

    channels: int
    box: Size  # it is large enough to be bound by arithmetic
    copied_elements: int  # the length of the copy that times the memory
    peak_bytes: int  # what the whole probe takes in float32


_CPU = _Sizes(128, (8, 16, 16), 2**19, 64 * MIB)
_GPU = _Sizes(192, (8, 64, 96), 2**24, 384 * MIB)


def peak_bytes(machine: Machine) -> float:
    """Return the most device memory that `probe` takes."""
    if machine.is_cpu:
        return _CPU.peak_bytes * machine.wide.itemsize / 4 + machine.threads * MIB
    return _GPU.peak_bytes * machine.itemsize / 4 / machine.usable_share


class _Trial(NamedTuple):
    """One kernel on one box, ready to be timed."""

    kernel: Kernel[Any]
    work: Work
    run: _Call


def probe(machine: Machine) -> dict[str, Any]:
    """Time a launch, a copy and the kernels, and return the results as fields of `Machine`."""
    deadline = time.perf_counter() + _SECONDS
    sizes = _CPU if machine.is_cpu else _GPU
    # Constant values would let a GPU run cooler, and so faster, than it does on a picture.
    noise = torch.randn(65521, generator=torch.Generator().manual_seed(0)).to(machine.device, machine.dtype)
    window_elements = math.prod(length + 2 for length in sizes.box) * sizes.channels
    pool = noise.repeat(max(2 * sizes.copied_elements, window_elements) // len(noise) + 1)
    cell = noise[:8].clone()
    source, target = pool[: 2 * sizes.copied_elements].chunk(2)

    def launch() -> None:
        for _ in range(_TIMED_LAUNCHES):
            cell.neg_()

    def copy() -> None:
        target.copy_(source)

    trials = _trials(machine, sizes, pool)
    runs = [trial.run for group in trials.values() for trial in group]
    seconds = _best_seconds([launch, copy, *runs], machine.device, deadline)

    fields: dict[str, Any] = {
        # A real launch takes about three times as long, because it also makes views and has strides to follow.
        "seconds_per_launch": 3 * seconds[launch] / _TIMED_LAUNCHES,
        "memory_bytes_per_second": 2 * source.nbytes / seconds[copy],
    }
    machine = replace(machine, **fields)
    rates = {name: fit(group, [seconds[trial.run] for trial in group], machine) for name, group in trials.items()}
    return {**fields, "rates": rates}


def _best_seconds(calls: list[_Call], device: torch.device, deadline: float) -> dict[_Call, float]:
    """Run all calls in rounds until the deadline, and return the shortest time of each.

    With rounds, a busy moment does not fall on one kernel alone. The first round also loads the libraries.
    """
    best = dict.fromkeys(calls, math.inf)
    for rounds_done in range(_MAX_ROUNDS):
        if rounds_done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for call in calls:
            synchronize(device)
            started = time.perf_counter()
            call()
            synchronize(device)
            best[call] = min(best[call], time.perf_counter() - started)
    return best


def _trials(machine: Machine, sizes: _Sizes, pool: torch.Tensor) -> dict[str, list[_Trial]]:
    """Return three trials for each kernel that has a rate of its own, by name. `pool` supplies inputs and weights.

    The first trial is bound by the overhead of a call, the second by reading the weights, and the third by the work.
    """
    weights: dict[Weight, torch.Tensor] = {}
    prepared_by_key: dict[Hashable, Any] = {}

    def lookup(weight: Weight) -> torch.Tensor:
        if weight not in weights:
            values = pool[: weight.elements].view(weight.shape)
            weights[weight] = channels_last(values * 0.01) if values.ndim > 1 else values
        return weights[weight]

    def make_trial(kernel: Kernel[Any], size: Size) -> _Trial:
        window_size = [span.window(length) for span, length in zip(kernel.op.spans[0], size, strict=True)]
        window = pool[: math.prod(window_size) * kernel.op.channels].view(*window_size, -1)
        if kernel.prepared_key not in prepared_by_key:
            prepared_by_key[kernel.prepared_key] = kernel.prepare(lookup, machine)
        prepared = prepared_by_key[kernel.prepared_key]
        work = Work([Lengths(length, length) for length in size])
        return _Trial(kernel, work, lambda: kernel.run(lookup, prepared, whole(size), None, window))

    trials: dict[str, list[_Trial]] = {}
    layers = [(16, _SMALL_BOX), (sizes.channels, _SMALL_BOX), (sizes.channels, sizes.box)]
    for channels, size in layers:
        filters = Weight("filters", (channels, channels, 3, 3, 3))
        conv = Conv(channels, channels, filters, None, (Span(3),) * 3, tolerant=True)
        norm = NormSiLU(channels, 1e-8, Weight("gain", (channels,)))
        for op in conv, norm:
            for kernel in offers(op, machine, sizes.peak_bytes / 2):
                if _is_timed(kernel, machine):
                    trials.setdefault(kernel.name, []).append(make_trial(kernel, size))
    return {name: group for name, group in trials.items() if len(group) == len(layers)}


def _is_timed(kernel: Kernel[Any], machine: Machine) -> bool:
    """Say whether the probe times this kernel.

    It must have a rate of its own. A convolution must also keep its filters, and not compute in an emulated dtype.
    """
    if isinstance(kernel, ConvKernel):
        emulated = not machine.native and kernel.dtype == machine.dtype
        if emulated or not kernel.kept:
            return False
    nominal = kernel.nominal_rate(machine)
    return nominal is None or nominal.work_per_second < math.inf


def fit(trials: list[_Trial], seconds: list[float], machine: Machine) -> Rate:
    """Return the rate that best explains how long one kernel's three trials took, by least squares.

    Apart from launches and traffic, a trial's time is the sum of three terms: for its calls, its weights and its work.
    Trial n is the one that term n dominates. Each term is held between a floor and the whole of that trial's time, so
    that noise can neither make it vanish nor make it huge.
    """
    amounts = np.zeros((3, 3))  # [trial, term]
    own_seconds = np.array(seconds)
    for number, trial in enumerate(trials):
        cost = trial.kernel.cost(trial.work, machine)
        amounts[number] = cost.calls, cost.weight_bytes, cost.work
        own_seconds[number] -= machine_seconds(cost, trial.work, trial.kernel.op.channels, machine)

    # A term that the kernel lacks, such as a norm's weights, costs nothing, and its trial is left out.
    own_amounts = amounts.diagonal()
    present = own_amounts > 0
    # At its highest price, in seconds for each unit, a term takes all the time of its own trial.
    highest_prices = np.divide(seconds, own_amounts, out=np.zeros(3), where=present)
    # The unknowns are shares of those prices, so that calls, bytes and FLOPs are on one scale.
    shares = np.linalg.lstsq((amounts * highest_prices)[present], own_seconds[present], rcond=None)[0]
    prices = np.clip(shares, _MIN_SHARES, 1) * highest_prices
    seconds_per_call, seconds_per_weight_byte, seconds_per_work = prices.tolist()

    # The trials' weights stay in the cache, and a real layer's do not.
    seconds_per_weight_byte = max(seconds_per_weight_byte, 2 / machine.memory_bytes_per_second)
    return Rate(1 / seconds_per_work, 1 / seconds_per_weight_byte, seconds_per_call)
