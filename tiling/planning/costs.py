"""What each stage of a graph would cost with each candidate tile, from shapes alone.

Figures are arrays over [time tiles, height tiles, width tiles]. A peak is the product of the largest extent along
each axis, so it is never too low.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .graph import Graph
from .machine import Machine
from .ops.base import Op
from .schedule import Schedule
from .span import Size

MAX_TENSOR_ELEMENTS = 2**30  # backends slow down or fail near 2^31


class Extents(NamedTuple):
    """Over the steps of a schedule: the largest extent, their sum, and how many are not empty."""

    most: np.ndarray
    total: np.ndarray
    used: np.ndarray


class AxisFigures:
    """The extents along one axis, as [value or edge, candidates], with candidates on that axis of a 3-D grid."""

    def __init__(self, graph: Graph, axis: int, schedules: list[Schedule]) -> None:
        def on_grid(columns: list[np.ndarray]) -> np.ndarray:
            shape = [len(schedules) if other == axis else 1 for other in range(3)]
            return np.stack(columns, axis=1).reshape(-1, *shape).astype(np.float64)

        def summed(extents: list[np.ndarray]) -> Extents:
            return Extents(*(on_grid([f(e, axis=1) for e in extents]) for f in (np.max, np.sum, np.count_nonzero)))

        quantum = np.array([1, *(op.quantum[axis] for op in graph.ops.values())])[:, None]
        self.box = summed([s.hi - s.lo for s in schedules])
        self.paid = on_grid([(-((s.lo - s.hi) // quantum) * quantum).sum(1) for s in schedules])
        self.buffer = summed([s.buffer_hi - s.buffer_lo for s in schedules])
        self.window = on_grid([(s.window_hi - s.window_lo).max(1) for s in schedules])
        self.inside = summed([s.inside_hi - s.inside_lo for s in schedules])
        self.tail = summed([s.block_lo - s.tail_lo for s in schedules])
        self._busy = [s.buffer_hi > s.buffer_lo for s in schedules]

    def busy_steps(self, candidate: int, edges: slice) -> int:
        return int(self._busy[candidate][edges].any(0).sum())


@dataclass
class TailCost:
    """Of the tails along one axis, for one loop order."""

    held_bytes: np.ndarray
    moved_bytes: np.ndarray  # one way
    count: np.ndarray


class StageCost:
    def __init__(
        self,
        graph: Graph,
        values: range,
        axes: list[AxisFigures],
        machine: Machine,
        itemsize: int,
        before: "StageCost | None",
    ) -> None:
        # In one segment, a stage takes over the last block of the stage before, whose storage may exceed its box.
        self.entry_elements: np.ndarray = before.exit_elements if before else np.array(0)
        self.exit_elements: np.ndarray = np.array(0)
        self.graph, self.values, self.axes, self.machine, self.itemsize = graph, values, axes, machine, itemsize
        self.edges = slice(graph.inputs[values[0]][0], graph.inputs[values[-1]][-1] + 1)
        self.by_frame = graph.ops[values[0]].whole_frames
        grid = np.zeros([axis.paid.shape[1 + number] for number, axis in enumerate(axes)])
        self.flops, self.seconds, self.peak_bytes = grid.copy(), grid.copy(), grid.copy()
        if self.by_frame:
            self._price_frames()
        else:
            self._price_tiles()

    def _price_frames(self) -> None:
        op, (frames, height, width) = self.graph.ops[self.values[0]], self.graph.sizes[self.values[0]]
        cells = np.array(height * width)
        self.peak_bytes += (2 * cells * op.channels + op.scratch_elements(cells, cells)) * self.itemsize
        self.peak_bytes += self._uploaded_elements(op) * self.itemsize
        self.flops += frames * cells * op.flops_per_cell
        self.seconds += (
            self.flops / self.machine.flops_per_second + frames * op.launches * self.machine.seconds_per_launch
        )

    def _price_tiles(self) -> None:
        """Follow the executor through one tile, keeping a list of the blocks that are alive."""
        graph, machine, (t, h, w) = self.graph, self.machine, self.axes
        last_uses, entry = graph.last_uses(), self.values[0] - 1

        def box_cells(value: int) -> np.ndarray:
            return t.box.most[value] * h.box.most[value] * w.box.most[value]

        alive = {entry: np.maximum(self.entry_elements, box_cells(entry) * graph.channels[entry])}
        peak = alive[entry] * (1 if entry else 1 + 4 * max(1, 4 // self.itemsize))  # input is converted in float32
        for value in self.values:
            op, buffers = graph.ops[value], list[np.ndarray]()
            largest, launches = np.array(0), np.array(op.launches)
            touched = np.array(math.prod(graph.sizes[value]) * op.channels)
            for number in graph.inputs[value]:
                edge = graph.edges[number]
                cells = t.buffer.most[number] * h.buffer.most[number] * w.buffer.most[number]
                copied = t.tail.most[number] + h.tail.most[number] + w.tail.most[number] > 0
                copied |= bool(edge.activation) or any(span.before or span.after for span in edge.spans)
                scratch = edge.activation.scratch_per_cell * box_cells(edge.source) if edge.activation else 0
                buffer = cells * graph.channels[edge.source]
                peak = np.maximum(peak, sum(alive.values()) + sum(buffers) + copied * buffer + scratch)
                if last_uses[edge.source] == number:
                    buffers.append(np.where(copied, buffer, alive.pop(edge.source)))
                else:
                    buffers.append(copied * buffer)
                launches = launches + copied * (edge.activation.launches if edge.activation else 1)
                whole = t.buffer.total[number] * h.buffer.total[number] * w.buffer.total[number]
                touched = touched + 2 * copied * whole * graph.channels[edge.source]
                largest = np.maximum(largest, buffer)

            window_cells = t.window[number] * h.window[number] * w.window[number]
            result = op.result_elements(window_cells, box_cells(value))
            working = (
                sum(buffers) + op.scratch_elements(window_cells, box_cells(value)) + (0 if op.in_place else result)
            )
            weights = sum(weight.elements for weight in op.weights)
            if machine.unfolds and op.unfolded_per_cell:  # it also makes its operands channels-first
                working = working + op.unfolded_per_cell * box_cells(value) + sum(buffers) + weights
            uploaded = self._uploaded_elements(op)
            peak = np.maximum(peak, sum(alive.values()) + working + uploaded)
            alive[value] = buffers[0] if op.in_place else result
            largest = np.maximum(largest, result)

            calls = t.box.used[value] * h.box.used[value] * w.box.used[value]
            flops = t.paid[value] * h.paid[value] * w.paid[value] * op.flops_per_cell
            touched = touched * np.where(largest * self.itemsize > machine.slow_block_bytes, 4, 1)
            read_bytes = (touched + calls * weights) * self.itemsize
            self.flops += flops
            self.seconds += flops / machine.flops_per_second + read_bytes / machine.memory_bytes_per_second
            self.seconds += calls * launches * machine.seconds_per_launch
            self.seconds += calls * uploaded * self.itemsize / machine.bus_bytes_per_second
            self.seconds += np.where(largest > MAX_TENSOR_ELEMENTS, np.inf, 0)
        self.exit_elements = alive[self.values[-1]]
        self.peak_bytes += peak * self.itemsize + 64  # and a few scalars

    def _uploaded_elements(self, op: Op) -> int:
        stored = (weight.elements for weight in op.weights if not weight.prepared)
        return 0 if self.machine.weights_resident else sum(stored)

    def tails(self, order: Size) -> list[TailCost]:
        """By depth of loop. A tail covers one tile of the axes outside it, and the whole of those inside."""
        edges = self.graph.edges[self.edges]
        sources = [edge.source for edge in edges]
        cell_bytes = np.array([self.graph.channels[source] * self.itemsize for source in sources]).reshape(-1, 1, 1, 1)
        costs = []
        for depth, axis in enumerate(order):
            most, total, count = (figure[self.edges] for figure in self.axes[axis].tail)
            most, total = most * cell_bytes, total * cell_bytes
            for inner in order[depth + 1 :]:
                box = self.axes[inner].box
                length = np.array([self.graph.sizes[source][inner] for source in sources]).reshape(-1, 1, 1, 1)
                most, total, count = most * length, total * box.total[sources], count * box.used[sources]
            for outer in order[:depth]:
                inside = self.axes[outer].inside
                most, total = most * inside.most[self.edges], total * inside.total[self.edges]
                count = count * inside.used[self.edges]
            costs.append(TailCost(*(figure.sum(0) * (not self.by_frame) for figure in (most, total, count))))
        return costs
