"""Choosing each layer's kernel for every candidate tile, and what each stage then costs.

Figures are arrays over the grid of candidates, [time tile, height tile, width tile], or broadcast to it. A peak comes
from the largest length along each axis, so it is never too low.
"""

import collections
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..device.machine import Machine
from ..device.seconds import Seconds, transfer_seconds
from ..graph.graph import Graph
from ..graph.ops.base import Figure
from ..graph.wiring import Wiring
from ..kernels import offers
from ..kernels.base import MAX_TENSOR_ELEMENTS, Cost, Kernel, Work
from .candidates import Candidates, of_value

_PREPARED_PENALTY = 1.03  # prepared weights must be this many times faster than making them at each use
_CALLS_PER_PREPARING = 2  # a CPU keeps prepared weights, but a process seldom runs a job more often than this

_Offer = tuple[Kernel[Any], int]  # a kernel, and the bytes of its prepared weights


class Allowance(NamedTuple):
    """How much memory the kernels may trade for speed."""

    scratch_bytes: float  # in any one layer, over what its leanest kernel takes
    prepared_bytes: float  # in all layers together


class PricedKernel(NamedTuple):
    """A kernel, and what it costs to run one layer with it."""

    kernel: Kernel[Any]
    seconds: Seconds  # includes this call's share of the time to prepare its weights
    elapsed_seconds: Figure  # the same, if no other layer's work overlapped it
    first_call_seconds: Figure  # likewise, but with all the time to prepare its weights
    scratch_bytes: Figure
    flops: Figure
    prepared_bytes: int


class Choice(NamedTuple):
    """The kernels that one layer could use, and the one that it uses with each tile."""

    options: list[PricedKernel]
    chosen: np.ndarray  # an index into `options`, for each tile


class StageCost(NamedTuple):
    """What the layers of one stage cost with their chosen kernels, apart from their buffers and tails."""

    choices: dict[int, Choice]  # by layer
    seconds: Seconds
    peak_bytes: np.ndarray  # of unbuffered values and scratch
    exit_peak_bytes: np.ndarray  # the peak where a segment ends here, so that the last value is unbuffered
    prepared_bytes: int  # enough for any tile
    preparing_bytes: int  # the scratch for making those of any one layer


class Layers:
    """Prices the kernels of all layers for all candidate tiles, and chooses among them."""

    def __init__(
        self, wiring: Wiring, candidates: list[Candidates], machine: Machine, input_element_bytes: int
    ) -> None:
        self.wiring = wiring
        self.graph = wiring.graph
        self.machine = machine
        self.works = [
            Work(
                [of_value(axis.block, value) for axis in candidates],
                buffered=value in wiring.buffered,
                dense=value > 0 and wiring.has_dense_window(value),
            )
            for value in range(self.graph.last + 1)
        ]
        self._zeros = np.zeros([len(axis.tiles) for axis in candidates])  # adding it spreads a figure over the grid
        self._input_bytes = self.works[0].box_cells * self.graph.channels[0] * input_element_bytes
        self._alike_layers = _count_alike_layers(self.graph)
        self._priced: dict[tuple[int, Kernel[Any]], PricedKernel] = {}

    def stage_costs(self, allowance: Allowance) -> list[StageCost]:
        """Return the cost of each stage, with the fastest kernels that keep within the allowance."""
        offered = {value: self._offers(value, allowance) for value in self.graph.ops}
        limits = self._share_out_prepared_bytes(offered, allowance.prepared_bytes)
        options = {
            value: [
                self._price(value, kernel, prepared_bytes)
                for kernel, prepared_bytes in layer_offers
                if prepared_bytes <= limits[value]
            ]
            for value, layer_offers in offered.items()
        }
        return [self._stage_cost(layers, options, allowance.scratch_bytes) for layers in self.graph.stages()]

    def preparing_bytes(self, value: int, priced: PricedKernel) -> int:
        """Return the scratch memory that preparing this layer's weights takes."""
        return priced.kernel.preparing_bytes(self.machine) + self._uploaded_bytes(value) if priced.prepared_bytes else 0

    def _uploaded_bytes(self, value: int) -> int:
        """Return the bytes of weights that this layer uploads at each use, if ComfyUI left them off the device."""
        if self.machine.weights_resident:
            return 0
        stored_elements = sum(weight.elements for weight in self.graph.ops[value].weights if not weight.make)
        return stored_elements * self.machine.itemsize

    def block_bytes(self, value: int) -> Figure:
        """Return the size of this value's largest block."""
        return self.works[value].box_cells * (self.graph.channels[value] * self.machine.itemsize)

    def _offers(self, value: int, allowance: Allowance) -> list[_Offer]:
        """List this layer's kernels whose speed is known, and whose weights do not take too much memory to prepare."""
        machine = self.machine
        return [
            (kernel, kernel.prepared_bytes(machine))
            for kernel in offers(self.graph.ops[value], machine, allowance.scratch_bytes)
            if kernel.rate(machine) and kernel.preparing_bytes(machine) <= 2 * allowance.prepared_bytes
        ]

    def _share_out_prepared_bytes(self, offered: dict[int, list[_Offer]], total_bytes: float) -> dict[int, int]:
        """Return the most bytes of prepared weights that each layer may keep, out of `total_bytes`.

        The layers with the most cells are served first, because they use their weights most.
        """
        limits = {}
        left_bytes = total_bytes
        for value in sorted(offered, key=lambda value: -math.prod(self.graph.sizes[value])):
            limits[value] = max((size for _, size in offered[value] if size <= left_bytes), default=0)
            left_bytes -= limits[value]
        return limits

    def _price(self, value: int, kernel: Kernel[Any], prepared_bytes: int) -> PricedKernel:
        """Price one kernel for one layer, with the uploading or preparing of its weights. The result is cached."""
        if (value, kernel) in self._priced:
            return self._priced[value, kernel]
        machine = self.machine
        work = self.works[value]
        cost = kernel.cost(work, machine)
        uploaded_bytes = 0 if prepared_bytes else self._uploaded_bytes(value)
        seconds = self._running_seconds(value, kernel, cost)
        if uploaded_bytes:  # with a blocking copy
            seconds += transfer_seconds(work.calls * uploaded_bytes, 0, replace(machine, pinned_copies=False))

        first_call_seconds = seconds
        if prepared_bytes:
            preparing_seconds = kernel.preparing_seconds(machine)
            sharing_calls = _CALLS_PER_PREPARING if machine.is_cpu else 1
            first_call_seconds = seconds + preparing_seconds
            seconds = seconds * _PREPARED_PENALTY + preparing_seconds * (1 / sharing_calls)

        priced = PricedKernel(
            kernel,
            seconds,
            seconds.elapsed(machine),
            first_call_seconds.elapsed(machine),
            cost.scratch_bytes + uploaded_bytes,
            cost.flops,
            prepared_bytes,
        )
        self._priced[value, kernel] = priced
        return priced

    def _running_seconds(self, value: int, kernel: Kernel[Any], cost: Cost) -> Seconds:
        """Return the time that a kernel takes for all of a layer's blocks, once its weights are ready."""
        machine = self.machine
        work = self.works[value]
        # A library plans each shape once, and layers that are alike share the cost of their commonest one. The device
        # waits meanwhile, because new shapes come many at a time, in the tiles at the borders.
        new_shapes = cost.shapes - (cost.shapes > 0) * (1 - 1 / self._alike_layers[value])
        seconds = kernel.seconds(cost, work, machine) + Seconds(device=new_shapes * machine.seconds_per_shape)
        if not machine.is_cpu:
            return seconds

        # The C allocator maps each large tensor afresh, and then every page of it faults.
        block_bytes = self.block_bytes(value)
        allocates_result = not work.buffered and not self.wiring.overwrites(value)
        allocates_block = allocates_result | (cost.scratch_bytes >= block_bytes)
        has_page_faults = allocates_block & (block_bytes > machine.fresh_block_bytes)
        fault_seconds_per_cell = kernel.op.channels * machine.itemsize / machine.fresh_bytes_per_second
        return seconds + Seconds(has_page_faults * work.cells * fault_seconds_per_cell)

    def _stage_cost(
        self, layers: range, options: dict[int, list[PricedKernel]], scratch_allowance_bytes: float
    ) -> StageCost:
        """Choose a kernel for each layer of a stage, add up their times, and find the peak of their memory."""
        wiring = self.wiring
        entry = layers.start - 1
        live_bytes: dict[int, Figure] = {}  # of each unbuffered value that is still to be read
        if entry not in wiring.buffered:
            live_bytes[entry] = self.block_bytes(entry)
        peak_bytes = self._zeros + sum(live_bytes.values())
        if entry == 0:
            peak_bytes = peak_bytes + self._input_bytes

        choices = {}
        stage_seconds = Seconds(self._zeros, self._zeros)
        prepared_bytes = 0
        preparing_bytes = 0
        for value in layers:
            chosen, seconds, scratch_bytes = self._choose(options[value], scratch_allowance_bytes)
            choices[value] = Choice(options[value], chosen)
            ever_chosen = [options[value][index] for index in np.flatnonzero(np.bincount(chosen.ravel()))]
            prepared_bytes += max(priced.prepared_bytes for priced in ever_chosen)
            preparing_bytes = max(preparing_bytes, *(self.preparing_bytes(value, priced) for priced in ever_chosen))

            block_bytes = self.block_bytes(value)
            held_bytes = sum(live_bytes.values()) + scratch_bytes
            held_if_unbuffered_bytes = held_bytes if wiring.overwrites(value) else held_bytes + block_bytes
            if value not in wiring.buffered:
                held_bytes = held_if_unbuffered_bytes
                live_bytes[value] = block_bytes
            peak_bytes = np.maximum(peak_bytes, held_bytes)
            for source in wiring.freed_after(value):
                del live_bytes[source]

            impossible = np.where(block_bytes > MAX_TENSOR_ELEMENTS * self.machine.itemsize, np.inf, 0)
            stage_seconds += seconds + Seconds(self._padding_seconds(value), impossible)

        exit_peak_bytes = np.maximum(peak_bytes, held_if_unbuffered_bytes)  # that of the last layer
        return StageCost(choices, stage_seconds, peak_bytes, exit_peak_bytes, prepared_bytes, preparing_bytes)

    def _choose(
        self, options: list[PricedKernel], scratch_allowance_bytes: float
    ) -> tuple[np.ndarray, Seconds, Figure]:
        """Return the index, seconds and scratch bytes of the fastest kernel within the allowance, for each tile.

        Most calls are first calls. So a kernel is passed over if, with the preparing of its weights, it would be
        slower than what torch itself would run.
        """
        if len(options) == 1:
            return np.zeros((1, 1, 1), dtype=np.int64), options[0].seconds, options[0].scratch_bytes
        # These three are [option, time tile, height tile, width tile].
        scratch_bytes = np.stack([option.scratch_bytes + self._zeros for option in options])
        seconds = np.stack([option.elapsed_seconds + self._zeros for option in options])
        first_call_seconds = np.stack([option.first_call_seconds + self._zeros for option in options])

        too_large = scratch_bytes > scratch_bytes.min(0) + scratch_allowance_bytes
        first_call_seconds[too_large] = np.inf
        is_plain = [not option.kernel.optional for option in options]
        plain_seconds = first_call_seconds[is_plain].min(0, initial=np.inf)
        seconds[too_large | (first_call_seconds > plain_seconds)] = np.inf
        chosen = seconds.argmin(0)
        host_seconds = np.choose(chosen, [option.seconds.host for option in options])
        device_seconds = np.choose(chosen, [option.seconds.device for option in options])
        return chosen, Seconds(host_seconds, device_seconds), np.choose(chosen, scratch_bytes)

    def _padding_seconds(self, value: int) -> Figure:
        """Return the time of the launches that fill in this layer's padding, in the blocks at the clip's borders."""
        work = self.works[value]
        padded_sides = [bool(span.before) + bool(span.after) for span in self.graph.ops[value].spans[0]]
        if not any(padded_sides):
            return 0
        fills_per_call = sum(sides / lengths.boxes for sides, lengths in zip(padded_sides, work.lengths, strict=True))
        return work.calls * fills_per_call * self.machine.seconds_per_launch


def _count_alike_layers(graph: Graph) -> dict[int, int]:
    """Count, for each layer, the layers that have its spans, channels and size. It counts as one of them."""
    kinds = {
        value: (op.spans, graph.channels[value - 1], op.channels, graph.sizes[value]) for value, op in graph.ops.items()
    }
    counts = collections.Counter(kinds.values())
    return {value: counts[kind] for value, kind in kinds.items()}
