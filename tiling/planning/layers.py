"""Choosing each layer's kernel for every candidate tile, and what each stage then costs.

Figures are arrays over the grid of candidates. A peak comes from the largest length along each axis, so it is never
too low.
"""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from ..device.machine import Machine
from ..graph.ops.base import Figure
from ..graph.wiring import Wiring
from ..kernels import offers
from ..kernels.base import MAX_TENSOR_ELEMENTS, Kernel, Work, machine_seconds
from .candidates import Candidates, of_value

_WORTH_KEEPING = 1.03  # what prepared weights must gain over making them at each use
_CALLS_PER_PREPARING = 16  # a CPU keeps them for later calls


class Allowance(NamedTuple):
    """How much memory the kernels may trade for speed."""

    scratch_bytes: float  # in any one layer, over what its leanest kernel takes
    prepared_bytes: float  # in all layers together


class Priced(NamedTuple):
    kernel: Kernel[Any]
    seconds: Figure  # with this call's share of preparing its weights
    first_call_seconds: Figure  # with all of that
    scratch_bytes: Figure
    flops: Figure
    prepared_bytes: int


class Choice(NamedTuple):
    options: list[Priced]
    chosen: np.ndarray  # indices into those, for each tile


class StageCost(NamedTuple):
    choices: dict[int, Choice]  # by layer
    seconds: np.ndarray
    peak_bytes: np.ndarray  # of unbuffered values and scratch
    exit_peak_bytes: np.ndarray  # the same where a segment ends here, so that the last value is unbuffered
    prepared_bytes: int  # with any tile


class Layers:
    def __init__(
        self, wiring: Wiring, candidates: list[Candidates], machine: Machine, input_element_bytes: int
    ) -> None:
        self.wiring, self.graph, self.machine = wiring, wiring.graph, machine
        self.grid = np.zeros([len(axis.tiles) for axis in candidates])
        self.works = [
            Work(
                [of_value(axis.block, value) for axis in candidates],
                buffered=value in wiring.buffered,
                dense=value > 0 and wiring.has_dense_window(value),
            )
            for value in range(self.graph.last + 1)
        ]
        self._input_bytes = self.works[0].box_cells * self.graph.channels[0] * input_element_bytes
        kinds = {
            v: (op.spans, self.graph.channels[v - 1], op.channels, self.graph.sizes[v])
            for v, op in self.graph.ops.items()
        }
        counts = collections.Counter(kinds.values())
        self._alike = {value: counts[kind] for value, kind in kinds.items()}  # layers that share their commonest shape
        self._priced: dict[tuple[int, Kernel[Any]], Priced] = {}

    def block_bytes(self, value: int) -> Figure:
        return self.works[value].box_cells * (self.graph.channels[value] * self.machine.itemsize)

    def stages(self, allowance: Allowance) -> list[StageCost]:
        machine, offered = self.machine, {}
        for value, op in self.graph.ops.items():
            kernels = offers(op, machine, allowance.scratch_bytes)
            usable = (
                k for k in kernels if k.rate(machine) and k.preparing_bytes(machine) <= 2 * allowance.prepared_bytes
            )
            offered[value] = [(kernel, kernel.prepared_bytes(machine)) for kernel in usable]
        admitted = self._admitted(offered, allowance.prepared_bytes)
        options = {
            value: [self._price(value, kernel, size) for kernel, size in pairs if size <= admitted[value]]
            for value, pairs in offered.items()
        }
        return [self._stage(layers, options, allowance.scratch_bytes) for layers in self.graph.stages()]

    def _admitted(self, offered: dict[int, list[tuple[Kernel[Any], int]]], total_bytes: float) -> dict[int, int]:
        """The most that each layer may keep. The layers with the most cells go first: they use their weights most."""
        admitted = {}
        for value in sorted(offered, key=lambda value: -math.prod(self.graph.sizes[value])):
            admitted[value] = max((size for _, size in offered[value] if size <= total_bytes), default=0)
            total_bytes -= admitted[value]
        return admitted

    def _price(self, value: int, kernel: Kernel[Any], prepared_bytes: int) -> Priced:
        if (value, kernel) in self._priced:
            return self._priced[value, kernel]
        machine, work, rate = self.machine, self.works[value], kernel.rate(self.machine)
        assert rate is not None
        cost, block_bytes = kernel.cost(work, machine), self.block_bytes(value)
        shapes = cost.shapes - (cost.shapes > 0) * (1 - 1 / self._alike[value])
        seconds = machine_seconds(cost, work, kernel.op.channels, machine) + shapes * machine.seconds_per_shape
        seconds = seconds + cost.work / rate.work_per_second + cost.calls * rate.seconds_per_call
        seconds = seconds + cost.weight_bytes / rate.weight_bytes_per_second
        if machine.is_cpu:
            allocates = (not work.buffered and not self.wiring.overwrites(value)) | (cost.scratch_bytes >= block_bytes)
            faults = allocates & (block_bytes > machine.fresh_block_bytes)
            seconds = seconds + faults * work.cells * (
                kernel.op.channels * machine.itemsize / machine.fresh_bytes_per_second
            )
        uploaded = 0 if prepared_bytes else self.uploaded_bytes(value)
        first_call_seconds = seconds = seconds + work.calls * (uploaded / machine.bus_bytes_per_second)
        if prepared_bytes:
            preparing = kernel.preparing_seconds(machine)
            first_call_seconds = seconds + preparing
            seconds = seconds * _WORTH_KEEPING + preparing / (_CALLS_PER_PREPARING if machine.is_cpu else 1)
        priced = Priced(kernel, seconds, first_call_seconds, cost.scratch_bytes + uploaded, cost.flops, prepared_bytes)
        return self._priced.setdefault((value, kernel), priced)

    def uploaded_bytes(self, value: int) -> int:
        """At each use, of weights that ComfyUI left behind."""
        stored = (weight.elements for weight in self.graph.ops[value].weights if not weight.make)
        return 0 if self.machine.weights_resident else sum(stored) * self.machine.itemsize

    def _stage(self, layers: range, options: dict[int, list[Priced]], scratch_bytes: float) -> StageCost:
        wiring, entry = self.wiring, layers.start - 1
        unbuffered = {} if entry in wiring.buffered else {entry: self.block_bytes(entry)}
        peak = self.grid + sum(unbuffered.values()) + (0 if entry else self._input_bytes)
        total, choices, prepared = self.grid, {}, 0
        for value in layers:
            index, seconds, scratch = self._choose(options[value], scratch_bytes)
            choices[value] = Choice(options[value], index)
            prepared += max(
                options[value][chosen].prepared_bytes for chosen in set(np.flatnonzero(np.bincount(index.ravel())))
            )
            held = sum(unbuffered.values()) + scratch
            as_unbuffered = held if wiring.overwrites(value) else held + self.block_bytes(value)
            if value not in wiring.buffered:
                held, unbuffered[value] = as_unbuffered, self.block_bytes(value)
            peak, total = np.maximum(peak, held), total + seconds + self._padding_seconds(value)
            total = np.where(self.block_bytes(value) > MAX_TENSOR_ELEMENTS * self.machine.itemsize, np.inf, total)
            for source in wiring.dying(value):
                del unbuffered[source]
        return StageCost(choices, total, peak, np.maximum(peak, as_unbuffered), prepared)

    def _choose(self, options: list[Priced], scratch_bytes: float) -> tuple[np.ndarray, Figure, Figure]:
        """For each tile, the fastest kernel within the allowance: its index, seconds and scratch.

        Most calls are first calls. So a kernel is passed over if, with the preparing of its weights, it would be
        slower than what torch itself would run.
        """
        if len(options) == 1:
            return np.zeros((1, 1, 1), dtype=np.int64), options[0].seconds, options[0].scratch_bytes
        scratch = np.stack([option.scratch_bytes + self.grid for option in options])
        seconds = np.stack([option.seconds + self.grid for option in options])
        too_large = scratch > scratch.min(0) + scratch_bytes
        first_call = np.stack([option.first_call_seconds + self.grid for option in options])
        first_call[too_large] = np.inf
        plain_seconds = first_call[[not option.kernel.optional for option in options]].min(0, initial=np.inf)
        seconds[too_large | (first_call > plain_seconds)] = np.inf
        index = seconds.argmin(0)
        return index, seconds.min(0), np.take_along_axis(scratch, index[None], 0)[0]

    def _padding_seconds(self, value: int) -> Figure:
        work, spans = self.works[value], self.graph.ops[value].spans[0]
        sides = [bool(span.before) + bool(span.after) for span in spans]
        if not any(sides):
            return 0
        fills = sum(count / lengths.boxes for count, lengths in zip(sides, work.lengths, strict=True))
        return work.calls * fills * self.machine.seconds_per_launch
