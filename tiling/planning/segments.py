"""What a segment costs whatever its kernels: its buffers, its tails in each loop order, and parking them."""

import math
from typing import NamedTuple

import numpy as np

from ..device.machine import Machine
from ..graph.ops.base import Figure
from ..graph.span import Size
from ..graph.wiring import Wiring
from ..kernels.base import MAX_TENSOR_ELEMENTS
from .candidates import Candidates, of_value

ORDERS: tuple[Size, ...] = ((0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0))


class Mode(NamedTuple):
    """Unchained, each segment runs over the whole clip before the next starts, with tiles of its own on all axes.
    Chained, all segments share their time steps, time is the outermost loop, and all hold their time tails at once."""

    chained: bool
    parks_time: bool = False


class Tails(NamedTuple):
    """Along one axis, in one loop order."""

    held_bytes: np.ndarray
    moved_bytes: np.ndarray  # one way
    copies: np.ndarray


class Loops(NamedTuple):
    """The ways to loop over one segment. Figures are [time tile, way, height tile, width tile]."""

    ways: list[tuple[Size, int]]  # an order, and how many of its axes are parked
    seconds: np.ndarray
    device_bytes: np.ndarray  # the buffers and the tails, without those that `Mode` has all segments hold
    parked_bytes: np.ndarray
    buffer_bytes: np.ndarray  # [time tile, height tile, width tile]


class Segments:
    def __init__(self, wiring: Wiring, candidates: list[Candidates], machine: Machine) -> None:
        self.wiring, self.candidates, self.machine = wiring, candidates, machine
        self.stages = wiring.graph.stages()
        self.grid = np.zeros([len(axis.tiles) for axis in candidates])
        owned = [[value - 1 for value in stage if value - 1 in wiring.buffered] for stage in self.stages]
        self._slots = [self._slot_bytes(values) for values in owned]
        self._tails = [{order: self._tail_costs(values, order) for order in ORDERS} for values in owned]
        self._loops: dict[tuple[range, Mode], Loops | None] = {}

    def _cell_bytes(self, values: list[int]) -> np.ndarray:
        channels = np.array([self.wiring.graph.channels[value] for value in values], dtype=np.float64)
        return channels.reshape(-1, 1, 1, 1) * self.machine.itemsize

    def _slot_bytes(self, values: list[int]) -> dict[int, np.ndarray]:
        sizes = math.prod(of_value(axis.buffer, values).most for axis in self.candidates) * self._cell_bytes(values)
        slots = np.array([self.wiring.slots[value] for value in values])
        return {slot: sizes[slots == slot].max(0) for slot in set(slots.tolist())}

    def _tail_costs(self, values: list[int], order: Size) -> list[Tails]:
        """By depth of loop. A tail covers one tile of the axes outside it, and the whole of those inside."""
        costs, cell_bytes = [], self._cell_bytes(values)
        for depth, axis in enumerate(order):
            held, moved, count, _ = of_value(self.candidates[axis].tail, values)
            held, moved = held * cell_bytes, moved * cell_bytes
            for inner in order[depth + 1 :]:
                block = of_value(self.candidates[inner].block, values)
                held, moved, count = held * block.total, moved * block.total, count * block.boxes
            for outer in order[:depth]:
                read = of_value(self.candidates[outer].read, values)
                held, moved, count = held * read.most, moved * read.total, count * read.boxes
            costs.append(Tails(*(np.sum(figure, axis=0) for figure in (held, moved, count))))
        return costs

    def time_tail_bytes(self) -> np.ndarray:
        """Of all segments, when chained, for each time tile."""
        return sum((stage[ORDERS[0]][0].held_bytes[:, 0, 0] for stage in self._tails), self.grid[:, 0, 0])

    def loops(self, stages: range, mode: Mode) -> Loops | None:
        """None if these stages can never be one segment."""
        if (stages, mode) not in self._loops:
            allowed = self._allowed(stages)
            self._loops[stages, mode] = self._price(stages, mode, allowed) if allowed.any() else None
        return self._loops[stages, mode]

    def _allowed(self, stages: range) -> np.ndarray:
        _, height, width = self.candidates
        asked = height.asked & width.asked
        if any(self.wiring.graph.ops[self.stages[number][0]].whole_frames for number in stages):
            return height.whole & width.whole & (asked | (len(stages) == 1))
        return asked

    def _price(self, stages: range, mode: Mode, allowed: np.ndarray) -> Loops:
        machine, slots = self.machine, dict[int, np.ndarray]()
        for number in stages:
            for slot, size in self._slots[number].items():
                slots[slot] = np.maximum(slots.get(slot, 0), size)
                allowed = allowed & (size <= MAX_TENSOR_ELEMENTS * machine.itemsize)
        buffers = sum(slots.values(), self.grid)
        fixed_seconds = np.where(allowed, buffers * machine.is_cpu / machine.fresh_bytes_per_second, np.inf)

        depths = (0, 1, 2) if not mode.chained else (1, 2) if mode.parks_time else (0,)
        ways, figures = [], list[tuple[Figure, ...]]()
        for order in ORDERS[:2] if mode.chained else ORDERS:
            held, moved, count = (
                [sum((self._tails[number][order][depth][figure] for number in stages), self.grid) for depth in range(3)]
                for figure in range(3)
            )
            held[0] *= not mode.chained
            copying = 2 * sum(count) * machine.seconds_per_launch + 4 * sum(moved) / machine.memory_bytes_per_second
            for depth in depths if machine.separate_memory else (0,):
                parked, kept = sum(held[:depth], self.grid), sum(held[depth:], self.grid)
                seconds = fixed_seconds + copying + 2 * sum(moved[:depth]) / machine.bus_bytes_per_second
                seconds = seconds + 8 * sum(count[:depth]) * machine.seconds_per_launch
                seconds = seconds + (parked + machine.is_cpu * kept) / machine.fresh_bytes_per_second
                ways.append((order, depth))
                figures.append((seconds, buffers + kept, parked))
        seconds, device, parked = (np.stack(figure, axis=1) for figure in zip(*figures, strict=True))
        return Loops(ways, seconds, device, parked, buffers)
