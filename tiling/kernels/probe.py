"""Timing the kernels on the real device, for about half a second."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..device.machine import MIB, Machine, Rate
from ..device.memory import synchronize
from ..graph.ops.conv import Conv, channels_last
from ..graph.ops.norm import NormSiLU
from ..graph.span import Size, Span, whole
from ..graph.weight import Weight
from . import offers
from .base import Cost, Kernel, Lengths, Work, machine_seconds

_SECONDS = 0.4  # no new round starts after this
_MAX_ROUNDS = 30


class _Sizes(NamedTuple):
    channels: int
    box: Size  # large enough to be bound by arithmetic
    pass_elements: int
    peak_bytes: int  # of the whole probe, in float32


_CPU = _Sizes(128, (8, 16, 16), 2**19, 64 * MIB)
_GPU = _Sizes(192, (8, 64, 96), 2**24, 384 * MIB)


def peak_bytes(machine: Machine) -> float:
    if machine.is_cpu:
        return _CPU.peak_bytes * machine.wide.itemsize / 4 + machine.threads * MIB
    return _GPU.peak_bytes * machine.itemsize / 4 / machine.usable_share


class _Trial(NamedTuple):
    kernel: Kernel[Any]
    work: Work
    run: Callable[[], object]


def probe(machine: Machine) -> dict[str, Any]:
    """The fields of `machine` that can be measured."""
    started, sizes = time.perf_counter(), _CPU if machine.is_cpu else _GPU
    # Constant values would let a GPU run cooler, and so faster, than it does on a picture.
    noise = torch.randn(65521, generator=torch.Generator().manual_seed(0)).to(machine.device, machine.dtype)
    window_elements = math.prod(length + 2 for length in sizes.box) * sizes.channels
    pool = noise.repeat(max(2 * sizes.pass_elements, window_elements) // len(noise) + 1)
    cell, (first, second) = noise[:8].clone(), pool[: 2 * sizes.pass_elements].chunk(2)
    trials = _trials(machine, sizes, pool)
    calls = [lambda: [cell.neg_() for _ in range(50)], lambda: second.copy_(first)]
    calls += [trial.run for group in trials.values() for trial in group]

    # In rounds, so that a busy moment does not fall on one kernel alone. The first also loads the libraries.
    best = dict.fromkeys(calls, math.inf)
    for number in range(_MAX_ROUNDS):
        if number >= 2 and time.perf_counter() - started > _SECONDS:
            break
        for call in calls:
            synchronize(machine.device)
            before = time.perf_counter()
            call()
            synchronize(machine.device)
            best[call] = min(best[call], time.perf_counter() - before)

    basics = {
        "seconds_per_launch": 3 * best[calls[0]] / 50,  # a real one also takes views, and has strides to follow
        "memory_bytes_per_second": 2 * first.nbytes / best[calls[1]],
    }
    machine = replace(machine, **basics)  # type: ignore[arg-type]
    rates = {name: fit(group, [best[trial.run] for trial in group], machine) for name, group in trials.items()}
    return {**basics, "rates": rates}


def _trials(machine: Machine, sizes: _Sizes, pool: torch.Tensor) -> dict[str, list[_Trial]]:
    """For each kernel with a rate of its own: a run bound by its overhead, one by its weights, one by its work."""
    trials: dict[str, list[_Trial]] = {}
    tensors: dict[Weight, torch.Tensor] = {}
    prepared: dict[Hashable, Any] = {}

    def lookup(weight: Weight) -> torch.Tensor:
        if weight not in tensors:
            values = pool[: weight.elements].view(weight.shape)
            tensors[weight] = channels_last(values * 0.01) if values.ndim > 1 else values
        return tensors[weight]

    def add(kernel: Kernel[Any], size: Size) -> None:
        shape = [span.window(length) for span, length in zip(kernel.op.spans[0], size, strict=True)]
        window = pool[: math.prod(shape) * kernel.op.channels].view(*shape, -1)
        if kernel.prepared_key not in prepared:
            prepared[kernel.prepared_key] = kernel.prepare(lookup, machine)
        ready, work = prepared[kernel.prepared_key], Work([Lengths(length, length) for length in size])
        trial = _Trial(kernel, work, lambda: kernel.run(lookup, ready, whole(size), None, window))
        trials.setdefault(kernel.name, []).append(trial)

    for channels, size in (16, (2, 4, 4)), (sizes.channels, (2, 4, 4)), (sizes.channels, sizes.box):
        weight, gain = Weight("filters", (channels, channels, 3, 3, 3)), Weight("gain", (channels,))
        conv = Conv(channels, channels, weight, None, (Span(3),) * 3, tolerant=True)
        for op in conv, NormSiLU(channels, 1e-8, gain):
            for kernel in offers(op, machine, sizes.peak_bytes / 2):
                nominal, kept = kernel.nominal_rate(machine), getattr(kernel, "kept", True)
                emulated = not machine.native and getattr(kernel, "dtype", None) == machine.dtype
                if kept and not emulated and (nominal is None or nominal.work_per_second < math.inf):
                    add(kernel, size)
    return {name: group for name, group in trials.items() if len(group) == 3}


def fit(trials: list[_Trial], seconds: list[float], machine: Machine) -> Rate:
    """Each trial gives the term that bounds it, after the other terms are taken off. A floor under each term keeps
    noise from making it vanish."""
    costs: list[Cost] = [trial.kernel.cost(trial.work, machine) for trial in trials]
    terms = [[float(cost.calls), float(cost.weight_bytes), float(cost.work)] for cost in costs]
    known = [machine_seconds(c, t.work, t.kernel.op.channels, machine) for c, t in zip(costs, trials, strict=True)]
    prices = [0.0, 0.0, 0.0]
    for term in (2, 0, 1) * 4:
        others = sum(
            amount * price
            for other, (amount, price) in enumerate(zip(terms[term], prices, strict=True))
            if other != term
        )
        left = max(seconds[term] - float(known[term]) - others, seconds[term] * (0.5 if term == 2 else 0.05))
        prices[term] = left / terms[term][term] if terms[term][term] else 0
    # The trials' weights stay in the cache, and a real layer's do not.
    return Rate(1 / prices[2], 1 / max(prices[1], 2 / machine.memory_bytes_per_second), prices[0])
