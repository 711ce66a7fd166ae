"""What each possible segment costs in a forward and a backward pass together, for every candidate tile.

Figures are arrays over the grid of candidates, [time tile, height tile, width tile], or broadcast to it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...device.machine import Machine
from ...device.seconds import Seconds
from ...graph.graph import demand
from ...graph.ops.base import Figure, Op
from ...graph.ops.conv import Conv
from ...graph.ops.pointwise import Add
from ...graph.schedule import Range
from ...graph.span import Size, extent, size_of
from ...graph.wiring import Wiring
from ...kernels import offers
from ...kernels.adjoints import Adjoint, ConvAdjoint, FormulaAdjoint, SumAdjoint, TransposedConv, kernel_price
from ...kernels.base import MAX_TENSOR_ELEMENTS, Kernel, Lengths, Work, even_step
from ..request import Request
from .tiles import cells_per_unit, demand_along, steps_of

# These are shares of the room on the device.
_SCRATCH_SHARE = 1 / 8  # what a kernel may take over the leanest one
_PREPARED_SHARE = 1 / 64  # what one layer's prepared weights may take
_TYPICAL_BLOCK_SHARE = 1 / 16  # kernels are chosen for a block of this size

_MOST_STAGES = 2  # in one segment. The tiles of a longer one would overlap too much


class SegmentCost(NamedTuple):
    """The cost of running some layers as one segment, for one batch item."""

    layers: range
    tiles: list[list[int]]  # the candidates along each axis, in latent cells
    seconds: Seconds
    flops: np.ndarray
    work: np.ndarray  # of computing all tiles once, as `work_of` counts it
    tile_bytes: np.ndarray  # the peak on the device, prepared weights included
    waiting_bytes: np.ndarray  # of the sums that wait in `OverlapAdd`
    moved_bytes: np.ndarray  # read from and written to the values at its two ends
    prepared_bytes: int

    def tile(self, index: tuple[int, ...]) -> Size:
        return self.tiles[0][index[0]], self.tiles[1][index[1]], self.tiles[2][index[2]]


class _AxisFigures(NamedTuple):
    """The lengths of each value along one axis, for each candidate tile."""

    tiles: list[int]
    lengths: dict[int, Lengths]
    overlaps: dict[int, np.ndarray]  # the most cells that a tile shares with the next


class Costs:
    """Chooses each layer's kernel and adjoint for so much room on the device, and prices all segments with them."""

    def __init__(self, request: Request, machine: Machine, room_bytes: float) -> None:
        self.request = request
        self.machine = machine
        self.graph = graph = request.graph
        self.wiring = Wiring(graph, fused=False)
        self.boxes = demand(graph, request.box)
        self._room_bytes = room_bytes
        self.kernels = {value: self._fastest_kernel(op, self._typical_work(value)) for value, op in graph.ops.items()}
        self.adjoints = {value: self._adjoint(value) for value in graph.ops}

        # A segment may end at a break, or just before a res block.
        block_inputs = {value for value in graph.section_bounds() if len(self.wiring.readers[value]) > 1}
        self.cuts = sorted(graph.breaks | block_inputs | {0, graph.last})
        self.segments = {end: list(self._segments_ending_at(end)) for end in self.cuts[1:]}

    def value_bytes(self, value: int) -> int:
        """Return the size of all that the job computes of a value, for one batch item."""
        return math.prod(size_of(self.boxes[value])) * self._cell_bytes(value)

    def _cell_bytes(self, value: int) -> int:
        return self.graph.channels[value] * self.machine.itemsize

    def _typical_work(self, value: int) -> Work:
        """Return a layer's work in tiles of a likely size, which are as long in time as they are wide."""
        size = size_of(self.boxes[value])
        cells = _TYPICAL_BLOCK_SHARE * self._room_bytes / max(self._cell_bytes(value), self._cell_bytes(value - 1))
        frames = even_step(size[0], int(cells ** (1 / 3)))
        side = int((cells / frames) ** 0.5)
        tile = frames, even_step(size[1], side), even_step(size[2], side)
        if self.graph.ops[value].whole_frames:
            tile = frames, size[1], size[2]
        lengths = [Lengths(step, total, math.ceil(total / step)) for step, total in zip(tile, size, strict=True)]
        return Work(lengths, dense=self.wiring.has_dense_window(value))

    def _fastest_kernel(self, op: Op, work: Work) -> Kernel[Any]:
        """Return the fastest kernel for this work among those that keep within their shares of the room."""
        machine = self.machine
        allowance_bytes = _SCRATCH_SHARE * self._room_bytes
        prices = {
            kernel: kernel_price(kernel, work, machine)
            for kernel in offers(op, machine, allowance_bytes / 2)
            if kernel.rate(machine) and kernel.prepared_bytes(machine) <= _PREPARED_SHARE * self._room_bytes
        }
        most_bytes = min(float(price.scratch_bytes) for price in prices.values()) + allowance_bytes
        lean_enough = [kernel for kernel, price in prices.items() if price.scratch_bytes <= most_bytes]
        seconds = {kernel: prices[kernel].seconds + kernel.preparing_seconds(machine) for kernel in lean_enough}
        return min(lean_enough, key=lambda kernel: float(seconds[kernel].elapsed(machine)))

    def _adjoint(self, value: int) -> Adjoint:
        op = self.graph.ops[value]
        if isinstance(op, Conv):
            work = ConvAdjoint.transposed_work(op, self._typical_work(value))
            return ConvAdjoint(op, self._fastest_kernel(TransposedConv.of(op), work))
        if isinstance(op, Add) and op.linear:
            return SumAdjoint()
        channels = tuple(self.graph.channels[source] for source in self.graph.sources(value))
        return FormulaAdjoint.of(op, channels, self.machine, _SCRATCH_SHARE * self._room_bytes)

    def _longest_segment(self, end: int) -> range:
        """Return the most layers that a segment with this end may have. One that takes whole frames stands alone."""
        ops = self.graph.ops
        if ops[end].whole_frames:
            return range(end, end + 1)
        breaks = sorted(value for value in self.graph.breaks | {0} if value < end)
        start = max([breaks[-_MOST_STAGES:][0], *(value for value in range(1, end) if ops[value].whole_frames)])
        return range(start + 1, end + 1)

    def _candidate_tiles(self, end: int, axis: int, units: int) -> list[int]:
        """Return the tile lengths to try, in latent cells, along an axis that is so many long."""
        if axis > 0 and self.graph.ops[end].whole_frames:
            return [units]
        asked = self.request.tile_side if axis > 0 else self.request.tile_frames
        if asked and not self.request.at_most:
            return [min(asked, units)]
        counts = np.geomspace(1, units, 2 + 3 * units.bit_length()).round()
        return sorted({min(math.ceil(units / count), asked or units) for count in counts})

    def _along(self, layers: range, axis: int) -> _AxisFigures:
        """Work out each value's lengths along one axis, shaped so that they broadcast over the grid."""
        part = self.boxes[layers[-1]][axis]
        unit = cells_per_unit(self.graph, layers[-1], axis)
        tiles = self._candidate_tiles(layers[-1], axis, math.ceil(extent(part) / unit))
        steps = [steps_of(part, tile * unit) for tile in tiles]
        counts = np.array([len(each.lo) for each in steps])
        firsts = counts.cumsum() - counts
        ranges = demand_along(self.graph, self.boxes, layers, axis, Range(*np.concatenate(steps, axis=1)))
        lo, hi = np.stack(list(ranges.values()), axis=1)  # each is [value, step of any candidate]
        shared = hi - np.roll(lo, -1, axis=1)
        shared[:, firsts + counts - 1] = 0

        shape = [-1 if each == axis else 1 for each in range(3)]
        boxes = counts.reshape(shape).astype(float)
        most = np.maximum.reduceat(hi - lo, firsts, axis=1).astype(float)
        total = np.add.reduceat(hi - lo, firsts, axis=1).astype(float)
        most_shared = np.maximum.reduceat(shared, firsts, axis=1)
        kinds = np.minimum(boxes, 3)  # the first tile, the last, and those between
        lengths = {
            value: Lengths(most[row].reshape(shape), total[row].reshape(shape), boxes, kinds)
            for row, value in enumerate(ranges)
        }
        return _AxisFigures(
            tiles, lengths, {value: most_shared[row].reshape(shape) for row, value in enumerate(ranges)}
        )

    def _segments_ending_at(self, end: int) -> Iterator[SegmentCost]:
        """Yield the cost of each segment with this end. The layers are added one by one, from the last to the first."""
        graph = self.graph
        machine = self.machine
        layers = self._longest_segment(end)
        axes = [self._along(layers, axis) for axis in range(3)]
        works = {
            value: Work([axis.lengths[value] for axis in axes], dense=value > 0 and self.wiring.has_dense_window(value))
            for value in axes[0].lengths
        }
        # A value's tensors are its block, its readers' padded windows, and the gradients of those.
        tensor_bytes = {value: work.box_cells * self._cell_bytes(value) for value, work in works.items()}
        edges = [graph.edges[number] for value in layers for number in graph.inputs[value]]
        for source, target, spans in edges:
            window_bytes = works[target].window_cells(spans) * self._cell_bytes(source)
            tensor_bytes[source] = np.maximum(tensor_bytes[source], window_bytes)

        zeros = np.zeros([len(axis.tiles) for axis in axes])
        seconds = Seconds(zeros, zeros)
        flops = work = peak_bytes = zeros
        prepared_bytes = preparing_bytes = 0
        is_recomputed = False  # the layers after the last value that an adjoint reads are not computed again
        for value in reversed(layers):
            adjoint = self.adjoints[value]
            forward = kernel_price(self.kernels[value], works[value], machine)
            backward = adjoint.price(works[value], machine)
            passes = 2 if is_recomputed else 1
            padding = Seconds(host=8 * works[value].calls * machine.seconds_per_launch)
            impossible = np.where(tensor_bytes[value] > MAX_TENSOR_ELEMENTS * machine.itemsize, np.inf, 0)
            seconds += (forward.seconds + padding) * passes + backward.seconds + Seconds(device=impossible)
            flops = flops + passes * forward.flops + backward.flops
            work = work + works[value].cells * graph.ops[value].cell_flops
            is_recomputed = is_recomputed or adjoint.reads_inputs
            for kernel in filter(None, [self.kernels[value], adjoint.kernel]):
                prepared_bytes += kernel.prepared_bytes(machine)
                preparing_bytes = max(preparing_bytes, kernel.preparing_bytes(machine))

            skips_bytes = sum(tensor_bytes[source] for source, target, _ in edges if source < value < target)
            layer_bytes = self._layer_bytes(value, tensor_bytes, forward.scratch_bytes, backward.scratch_bytes)
            peak_bytes = np.maximum(peak_bytes, skips_bytes + layer_bytes)
            if adjoint.reads_inputs:  # they are held all through the later layers
                held = (works[source].box_cells * self._cell_bytes(source) for source in graph.sources(value))
                peak_bytes = peak_bytes + sum(held)

            start = value - 1
            if start in self.cuts:
                tile_bytes = np.maximum(peak_bytes, self._ends_bytes(start, end, tensor_bytes))
                moved_cells = 2 * works[start].cells + math.prod(size_of(self.boxes[start]))
                yield SegmentCost(
                    range(value, end + 1),
                    [axis.tiles for axis in axes],
                    seconds,
                    flops,
                    work,
                    tile_bytes=prepared_bytes + np.maximum(tile_bytes, preparing_bytes),
                    waiting_bytes=zeros + self._waiting_bytes(start, axes),
                    moved_bytes=zeros + moved_cells * self._cell_bytes(start) + 2 * self.value_bytes(end),
                    prepared_bytes=prepared_bytes,
                )

    def _layer_bytes(
        self, value: int, tensor_bytes: dict[int, Figure], forward_bytes: Figure, backward_bytes: Figure
    ) -> Figure:
        """Return the most that one layer holds in either direction, given the scratch of its kernel and adjoint."""
        edges = [self.graph.edges[number] for number in self.graph.inputs[value]]
        inputs_bytes = sum(tensor_bytes[edge.source] for edge in edges)
        padded_bytes = sum(
            tensor_bytes[edge.source] for edge in edges if any(span.before or span.after for span in edge.spans)
        )
        if self.adjoints[value].reads_inputs:
            backward_bytes = backward_bytes + padded_bytes
        running_bytes = inputs_bytes + np.maximum(padded_bytes + forward_bytes, backward_bytes)
        summing_bytes = len(self.wiring.readers[value]) * tensor_bytes[value]  # the gradients from its readers
        return tensor_bytes[value] + np.maximum(running_bytes, summing_bytes)

    def _ends_bytes(self, start: int, end: int, tensor_bytes: dict[int, Figure]) -> Figure:
        """Return the most that a tile holds while it is read, and while its input's gradient is summed and stored."""
        widening = self.machine.wide.itemsize / self.machine.itemsize
        copies = max(len(self.wiring.readers[start]) + 1, 1 + 2 * widening)
        if start == 0:
            reading = self.request.input
            copies = max(copies, 1 + reading.tile_copies * reading.element_bytes / self.machine.itemsize)
        return np.maximum(copies * tensor_bytes[start], (1 + widening) * tensor_bytes[end])

    def _waiting_bytes(self, start: int, axes: list[_AxisFigures]) -> Figure:
        """Return the most that waits for later tiles: whole frames, a strip across the width, and a tile's edge."""
        frames, rows, _ = (axis.lengths[start].most for axis in axes)
        shared_frames, shared_rows, shared_columns = (axis.overlaps[start] for axis in axes)
        _, height, width = size_of(self.boxes[start])
        cells = shared_frames * height * width + frames * shared_rows * width + frames * rows * shared_columns
        return cells * self.graph.channels[start] * self.machine.wide.itemsize
