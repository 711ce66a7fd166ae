"""Timing the kernels on the real device, for about half a second."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...device.copier import PIECE_BYTES, allocate_pinned
from ...device.machine import MIB, Machine, Rate
from ...graph.ops.conv import Conv, channels_last
from ...graph.ops.norm import NormSiLU
from ...graph.span import Size, Span, whole
from ...graph.weight import Weight
from .. import offers
from ..base import Kernel, Lengths, Work, machine_seconds
from ..conv.filters import ConvKernel
from .timing import Call, Timing, best_timings

_MACHINE_SECONDS = 0.05
_KERNEL_SECONDS = 0.3
_TIMED_LAUNCHES = 50
_SMALL_BOX = (2, 4, 4)
# The least share of its own trial's time that each term of a rate is given: the calls, the weights and the work.
_MIN_SHARES = (0.05, 0.05, 0.5)


class _Sizes(NamedTuple):
    """The sizes of the trials on one kind of device."""

    channels: int
    box: Size  # it is large enough to be bound by arithmetic, not by launches
    repeats: int  # of each call in one sample, so that the wait for a GPU to start is a small part of it
    copied_elements: int  # the length of the copy that times the memory
    scratch_bytes: int  # what one kernel may take
    peak_bytes: int  # what the whole probe takes in float32


_CPU = _Sizes(128, (8, 16, 16), 1, 2**22, 32 * MIB, 64 * MIB)
_GPU = _Sizes(384, (8, 56, 64), 3, 44 * 2**20, 128 * MIB, 384 * MIB)  # its copy does not fit in any card's cache


def peak_bytes(machine: Machine) -> float:
    """Return the most device memory that `probe` takes."""
    if machine.is_cpu:
        return _CPU.peak_bytes * machine.wide.itemsize / 4 + machine.threads * MIB
    return _GPU.peak_bytes * machine.itemsize / 4 / machine.usable_share


class _Trial(NamedTuple):
    """One kernel on one box, ready to be timed."""

    kernel: Kernel[Any]
    work: Work
    run: Call


def probe(machine: Machine) -> dict[str, Any]:
    """Time a launch, the memory, the bus and the kernels, and return the results as fields of `Machine`."""
    sizes = _CPU if machine.is_cpu else _GPU
    fields = _machine_speeds(machine, sizes)
    machine = replace(machine, **fields)
    trials = _trials(machine, sizes)
    runs = [trial.run for group in trials.values() for trial in group]
    timings = _timings_of_one_call(runs, sizes.repeats, machine, _KERNEL_SECONDS)
    fit = _fit_on_a_cpu if machine.is_cpu else _fit_on_a_gpu
    rates = {name: fit(group, [timings[trial.run] for trial in group], machine) for name, group in trials.items()}
    return {**fields, "rates": rates}


def _timings_of_one_call(calls: list[Call], repeats: int, machine: Machine, seconds: float) -> dict[Call, Timing]:
    """Time each call so many times in a row, and return what one of them takes."""

    def repeated(call: Call) -> Call:
        def run() -> None:
            for _ in range(repeats):
                call()

        return run

    timings = best_timings([repeated(call) for call in calls], machine.device, seconds).values()
    return {call: Timing(host / repeats, done / repeats) for call, (host, done) in zip(calls, timings, strict=True)}


def _machine_speeds(machine: Machine, sizes: _Sizes) -> dict[str, Any]:
    """Time what is the same for all kernels: a launch, a copy on the device, and a copy to it."""
    source, target = torch.zeros(2, sizes.copied_elements, device=machine.device, dtype=machine.dtype)
    buffer = target[:256].view(2, 4, 4, 8)

    def launch() -> None:
        for _ in range(_TIMED_LAUNCHES):
            buffer[0, :, :2].copy_(buffer[1, :, 2:])  # the commonest launch copies a part of a buffer

    def copy() -> None:
        target.copy_(source)

    calls: list[Call] = [launch, copy]
    if machine.separate_memory:
        piece = allocate_pinned(PIECE_BYTES) if machine.pinned_copies else torch.zeros(PIECE_BYTES, dtype=torch.uint8)
        staged = target.view(torch.uint8)[:PIECE_BYTES]
        calls.append(lambda: staged.copy_(piece, non_blocking=machine.pinned_copies))

    timings = _timings_of_one_call(calls, 4 * sizes.repeats, machine, _MACHINE_SECONDS)
    fields = {
        "seconds_per_launch": timings[launch].host_seconds / _TIMED_LAUNCHES,
        "memory_bytes_per_second": 2 * source.nbytes / timings[copy].seconds,
    }
    if machine.separate_memory:
        fields["bus_bytes_per_second"] = PIECE_BYTES / timings[calls[-1]].seconds
    return fields


def _trials(machine: Machine, sizes: _Sizes) -> dict[str, list[_Trial]]:
    """Return the trials of each kernel that has a rate of its own, by name.

    The first is bound by the overhead of a call, and the last by the work. A CPU has one between them, which is bound
    by reading the weights.
    """
    # Constant values would let a GPU run cooler, and so faster, than it does on a picture.
    noise = torch.randn(65521, generator=torch.Generator().manual_seed(0)).to(machine.device, machine.dtype)
    window_elements = math.prod(length + 2 for length in sizes.box) * sizes.channels
    pool = noise.repeat(max(window_elements, 27 * sizes.channels**2) // len(noise) + 1)  # of inputs and weights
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
    layers = [(16, _SMALL_BOX), (sizes.channels, sizes.box)]
    if machine.is_cpu:
        layers.insert(1, (sizes.channels, _SMALL_BOX))
    for channels, size in layers:
        filters = Weight("filters", (channels, channels, 3, 3, 3))
        conv = Conv(channels, channels, filters, None, (Span(3),) * 3, tolerant=True)
        norm = NormSiLU(channels, 1e-8, Weight("gain", (channels,)))
        for op in conv, norm:
            for kernel in offers(op, machine, sizes.scratch_bytes):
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


def _fit_on_a_gpu(trials: list[_Trial], timings: list[Timing], machine: Machine) -> Rate:
    """Return a kernel's rate from its smallest trial, which times the host, and its largest, which times the device.

    A small trial says nothing of the device, which waits for each launch. Weights are read like any other memory.
    """
    small, large = trials
    small_timing, large_timing = timings
    cost = small.kernel.cost(small.work, machine)
    call_seconds = small_timing.host_seconds - machine_seconds(cost, small.work, small.kernel.op.channels, machine).host
    seconds_per_call = max(call_seconds, _MIN_SHARES[0] * small_timing.host_seconds) / cost.calls

    cost = large.kernel.cost(large.work, replace(machine, multiprocessors=0))  # a trial this large leaves none idle
    work_seconds = (
        large_timing.seconds
        - machine_seconds(cost, large.work, large.kernel.op.channels, machine).device
        - cost.weight_bytes / machine.memory_bytes_per_second
    )
    work_per_second = cost.work / max(work_seconds, _MIN_SHARES[2] * large_timing.seconds)
    return Rate(float(work_per_second), machine.memory_bytes_per_second, float(seconds_per_call))


def _fit_on_a_cpu(trials: list[_Trial], timings: list[Timing], machine: Machine) -> Rate:
    """Return the rate that best explains how long one kernel's three trials took, by least squares.

    Apart from launches and traffic, a trial's time is the sum of three terms: for its calls, its weights and its work.
    Trial n is the one that term n dominates. Each term is held between a floor and the whole of that trial's time, so
    that noise can neither make it vanish nor make it huge.
    """
    seconds = [timing.seconds for timing in timings]
    amounts = np.zeros((3, 3))  # [trial, term]
    own_seconds = np.array(seconds)
    for number, trial in enumerate(trials):
        cost = trial.kernel.cost(trial.work, machine)
        amounts[number] = cost.calls, cost.weight_bytes, cost.work
        own_seconds[number] -= machine_seconds(cost, trial.work, trial.kernel.op.channels, machine).elapsed(machine)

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
    seconds_per_weight_byte = max(seconds_per_weight_byte, 1 / machine.ram_bytes_per_second)
    return Rate(1 / seconds_per_work, 1 / seconds_per_weight_byte, seconds_per_call)
