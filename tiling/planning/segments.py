"""What a segment costs whatever its kernels: its buffers, its tails in each loop order, and parking them.

Figures are arrays over the grid of candidates, [time tile, height tile, width tile], unless a comment says otherwise.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..device.machine import Machine
from ..device.seconds import Seconds, transfer_seconds
from ..graph.span import Size
from ..graph.wiring import Wiring
from ..kernels.base import MAX_TENSOR_ELEMENTS
from .candidates import Candidates, of_value

# A loop order lists the axes from the outermost loop to the innermost.
_TIME_FIRST_ORDERS: tuple[Size, ...] = ((0, 1, 2), (0, 2, 1))
_ORDERS: tuple[Size, ...] = (*_TIME_FIRST_ORDERS, (2, 1, 0), (1, 2, 0))


class Mode(NamedTuple):
    """How the segments of a plan take turns.

    Unchained, each segment runs over the whole clip before the next starts, with tiles of its own on all axes.
    Chained, all segments share their time steps, time is the outermost loop, and all hold their time tails at once.
    """

    chained: bool
    parks_time: bool = False  # when chained, those time tails wait in host memory


class Tails(NamedTuple):
    """What the tails along one axis cost, in one loop order."""

    held_bytes: np.ndarray
    moved_bytes: np.ndarray  # in one direction, over the whole call
    copies: np.ndarray


class Nesting(NamedTuple):
    """One way to loop over a segment's tiles."""

    order: Size  # the axes of the loops, outermost first
    parked_axes: int  # how many of those, from the outermost, keep their tails in host memory


class Loops(NamedTuple):
    """The ways to loop over one segment, and their costs as arrays [time tile, nesting, height tile, width tile]."""

    nestings: list[Nesting]
    seconds: Seconds  # infinite on the device for a tile that is not allowed
    device_bytes: np.ndarray  # the buffers and the tails, without the time tails that chained segments all hold
    parked_bytes: np.ndarray
    buffer_bytes: np.ndarray  # [time tile, height tile, width tile]


class Segments:
    """Prices the buffers and tails of any run of stages, for all candidate tiles."""

    def __init__(self, wiring: Wiring, candidates: list[Candidates], machine: Machine) -> None:
        self.wiring = wiring
        self.candidates = candidates
        self.machine = machine
        self.stages = wiring.graph.stages()
        self._zeros = np.zeros([len(axis.tiles) for axis in candidates])  # adding it spreads a figure over the grid
        # A stage holds the buffers of its input and of all its values but the last, which is the next stage's input.
        buffered = [[value - 1 for value in stage if value - 1 in wiring.buffered] for stage in self.stages]
        self._stage_slots = [self._slot_bytes(values) for values in buffered]
        self._stage_tails = [{order: self._tail_costs(values, order) for order in _ORDERS} for values in buffered]
        self._loops: dict[tuple[range, Mode], Loops | None] = {}

    def time_tail_bytes(self) -> np.ndarray:
        """Return the size of the time tails that all segments hold when they are chained, for each time tile."""
        time_tails = (tails[_TIME_FIRST_ORDERS[0]][0] for tails in self._stage_tails)
        return sum((tails.held_bytes[:, 0, 0] for tails in time_tails), self._zeros[:, 0, 0])

    def loops(self, stages: range, mode: Mode) -> Loops | None:
        """Return the ways to loop over these stages as one segment, or None if they can never be one."""
        if (stages, mode) not in self._loops:
            allowed = self._allowed_tiles(stages)
            self._loops[stages, mode] = self._price_loops(stages, mode, allowed) if allowed.any() else None
        return self._loops[stages, mode]

    def _cell_bytes(self, values: list[int]) -> np.ndarray:
        """Return the size of one cell of each of these values, as [value, 1, 1, 1]."""
        channels = np.array([self.wiring.graph.channels[value] for value in values], dtype=np.float64)
        return channels.reshape(-1, 1, 1, 1) * self.machine.itemsize

    def _slot_bytes(self, values: list[int]) -> dict[int, np.ndarray]:
        """Return the size of each slot that these values use, which is that of the largest buffer in it."""
        buffer_cells = math.prod(of_value(axis.buffer, values).most for axis in self.candidates)
        buffer_bytes = buffer_cells * self._cell_bytes(values)
        slots = np.array([self.wiring.slots[value] for value in values])
        return {slot: buffer_bytes[slots == slot].max(0) for slot in set(slots.tolist())}

    def _tail_costs(self, values: list[int], order: Size) -> list[Tails]:
        """Return what the tails of these values cost in each loop of this order, outermost first.

        A tail covers one tile of the axes outside its loop, and the whole of those inside.
        """
        cell_bytes = self._cell_bytes(values)
        costs = []
        for depth, axis in enumerate(order):
            tail = of_value(self.candidates[axis].tail, values)
            held_bytes = tail.most * cell_bytes
            moved_bytes = tail.total * cell_bytes
            copies = tail.boxes
            for inner_axis in order[depth + 1 :]:
                block = of_value(self.candidates[inner_axis].block, values)
                held_bytes = held_bytes * block.total
                moved_bytes = moved_bytes * block.total
                copies = copies * block.boxes
            for outer_axis in order[:depth]:
                read = of_value(self.candidates[outer_axis].read, values)
                held_bytes = held_bytes * read.most
                moved_bytes = moved_bytes * read.total
                copies = copies * read.boxes
            costs.append(Tails(np.sum(held_bytes, axis=0), np.sum(moved_bytes, axis=0), np.sum(copies, axis=0)))
        return costs

    def _allowed_tiles(self, stages: range) -> np.ndarray:
        """Return a mask of the tiles that a segment of these stages may use.

        Attention needs whole frames. Where the user asked for smaller tiles, it gets them only as a segment by itself.
        """
        _, height, width = self.candidates
        is_asked = height.is_asked & width.is_asked
        if not any(self.wiring.graph.ops[self.stages[number][0]].whole_frames for number in stages):
            return is_asked
        is_whole = height.is_whole & width.is_whole
        return is_whole if len(stages) == 1 else is_whole & is_asked

    def _price_loops(self, stages: range, mode: Mode, allowed: np.ndarray) -> Loops:
        """Price every nesting of the loops over a segment, for every tile."""
        machine = self.machine
        slot_bytes: dict[int, np.ndarray] = {}
        for number in stages:
            for slot, size_bytes in self._stage_slots[number].items():
                slot_bytes[slot] = np.maximum(slot_bytes.get(slot, 0), size_bytes)
                allowed = allowed & (size_bytes <= MAX_TENSOR_ELEMENTS * machine.itemsize)
        buffer_bytes = sum(slot_bytes.values(), self._zeros)
        allocating_seconds = buffer_bytes / machine.fresh_bytes_per_second if machine.is_cpu else self._zeros
        buffer_seconds = np.where(allowed, allocating_seconds, np.inf)

        nestings = []
        seconds = []
        device_bytes = []
        parked_bytes = []
        for order in _TIME_FIRST_ORDERS if mode.chained else _ORDERS:
            for nesting, its_seconds, kept, parked in self._price_order(stages, mode, order, buffer_seconds):
                nestings.append(nesting)
                seconds.append(its_seconds)
                device_bytes.append(buffer_bytes + kept)
                parked_bytes.append(parked)
        host_seconds = np.stack([each.host for each in seconds], axis=1)
        device_seconds = np.stack([each.device for each in seconds], axis=1)
        return Loops(
            nestings,
            Seconds(host_seconds, device_seconds),
            np.stack(device_bytes, axis=1),
            np.stack(parked_bytes, axis=1),
            buffer_bytes,
        )

    def _price_order(
        self, stages: range, mode: Mode, order: Size, buffer_seconds: np.ndarray
    ) -> Iterator[tuple[Nesting, Seconds, np.ndarray, np.ndarray]]:
        """Yield each nesting in this order, with its seconds, and the bytes of its tails that are kept and parked."""
        machine = self.machine
        # These lists have an entry for each loop, outermost first.
        stage_tails = [[self._stage_tails[number][order][depth] for number in stages] for depth in range(3)]
        held_bytes = [sum((tails.held_bytes for tails in loop), self._zeros) for loop in stage_tails]
        moved_bytes = [sum((tails.moved_bytes for tails in loop), self._zeros) for loop in stage_tails]
        copies = [sum((tails.copies for tails in loop), self._zeros) for loop in stage_tails]
        if mode.chained:
            held_bytes[0] = self._zeros  # `time_tail_bytes` counts these for all segments together

        # A tail is copied out of its buffer and back in, and each copy both reads and writes it.
        unparked_seconds = Seconds(
            host=2 * sum(copies) * machine.seconds_per_launch,
            device=4 * sum(moved_bytes) / machine.memory_bytes_per_second + buffer_seconds,
        )
        for parked_axes in self._parking_choices(mode):
            parked_bytes = sum(held_bytes[:parked_axes], self._zeros)
            kept_bytes = sum(held_bytes[parked_axes:], self._zeros)
            host_bytes = parked_bytes + kept_bytes if machine.is_cpu else parked_bytes
            seconds = (
                unparked_seconds
                + transfer_seconds(2 * sum(moved_bytes[:parked_axes]), host_bytes, machine)
                + Seconds(host=8 * sum(copies[:parked_axes]) * machine.seconds_per_launch)
            )
            yield Nesting(order, parked_axes), seconds, kept_bytes, parked_bytes

    def _parking_choices(self, mode: Mode) -> tuple[int, ...]:
        """Return the numbers of outer loops whose tails may be parked in this mode."""
        if not self.machine.separate_memory:
            return (0,)
        if not mode.chained:
            return (0, 1, 2)
        return (1, 2) if mode.parks_time else (0,)
