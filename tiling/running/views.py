"""What one value does in a tile, worked out once as views of the buffers, and replayed in every tile that is alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.span import Box, Size
from ..graph.windows import padding_calls
from ..graph.wiring import Wiring
from .steps import Interval, Placement


class Unbuffered(NamedTuple):
    """A window that is an unbuffered value, or a part of one."""

    value: int
    part: Box | None  # None for the whole block


class Joined(NamedTuple):
    """The arguments of a sum that also writes the norm after it.

    The sum goes to `buffer[block]`, and the norm of `buffer[window]` goes to `into`. What is empty is None.
    """

    buffer: Tensor
    block: Box | None
    into: Tensor | None
    window: Box | None


class TileViews(NamedTuple):
    """The views with which one value is made in one tile, in the order of their use.

    A tail is named by the depth of its axis's loop.
    """

    tails_to_load: list[tuple[int, Tensor]]  # where each tail from an earlier tile goes
    padding: list[Callable[[], object]]  # the calls that fill the windows' padding
    windows: list[Tensor | Unbuffered] | None  # None if the value gets no block in this tile
    into: Tensor | None  # None if the value is unbuffered
    joined: Joined | None
    tails_to_save: list[tuple[int, Tensor]]  # what becomes each tail for a later tile
    tails_to_drop: list[int]  # the tails that are loaded and not renewed


class Buffers:
    """The memory of one segment's buffers: a flat tensor for each slot, as large as the largest value in it."""

    def __init__(
        self, wiring: Wiring, values: range, lengths: Sequence[list[int]], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Allocate the slots of `values`, which are those that the segment reads. `lengths` is [axis][value]."""
        self.wiring = wiring
        self.values = values
        slot_elements: dict[int, int] = {}
        for value in wiring.buffered.intersection(values):
            elements = lengths[0][value] * lengths[1][value] * lengths[2][value] * wiring.graph.channels[value]
            slot = wiring.slots[value]
            slot_elements[slot] = max(slot_elements.get(slot, 0), elements)
        self.slots = {
            slot: torch.empty(elements, device=device, dtype=dtype) for slot, elements in slot_elements.items()
        }

    def _view(self, value: int, lengths: Sequence[int], parts: Sequence[Interval]) -> Tensor:
        """Return a [T, H, W, C] view of these parts of a value's buffer, which has these lengths in this tile."""
        (t, frames), (y, height), (x, width) = parts
        channels = self.wiring.graph.channels[value]
        row_stride = lengths[2] * channels
        frame_stride = lengths[1] * row_stride
        offset = t * frame_stride + y * row_stride + x * channels
        slot = self.slots[self.wiring.slots[value]]
        return slot.as_strided((frames, height, width, channels), (frame_stride, row_stride, channels, 1), offset)

    def tile_views(self, value: int, placements: Sequence[Placement], order: Size) -> TileViews:
        """Return a value's views for a tile, given its placement along each axis and the order of the loops."""
        lengths = [placement.length for placement in placements]
        blocks = [placement.block for placement in placements]
        has_block = all(map(_has_cells, blocks))
        padding: list[Callable[[], object]] = []
        windows = None
        if has_block:
            windows = [self._window(value, index, placements, padding) for index in range(len(placements[0].inputs))]
        if value not in self.wiring.buffered or value not in self.values:
            return TileViews([], padding, windows, None, None, [], [])

        # The axes are taken one after another, so that each axis's tails bring the corners of those before it.
        tails_to_load: list[tuple[int, Tensor]] = []
        tails_to_save: list[tuple[int, Tensor]] = []
        tails_to_drop: list[int] = []
        parts = list(blocks)
        for depth, axis in enumerate(order):
            placement = placements[axis]
            if _has_cells(parts[axis - 1]) and _has_cells(parts[axis - 2]):  # these are the other two axes
                if _has_cells(placement.tail):
                    parts[axis] = placement.tail
                    tails_to_load.append((depth, self._view(value, lengths, parts)))
                if _has_cells(placement.next_tail):
                    parts[axis] = placement.next_tail
                    tails_to_save.append((depth, self._view(value, lengths, parts)))
                elif _has_cells(placement.tail):
                    tails_to_drop.append(depth)
            parts[axis] = placement.read
        into = self._view(value, lengths, blocks) if has_block else None
        joined = self._joined(value, placements, has_block) if value in self.wiring.joined else None
        return TileViews(tails_to_load, padding, windows, into, joined, tails_to_save, tails_to_drop)

    def _window(
        self, value: int, input_index: int, placements: Sequence[Placement], padding: list[Callable[[], object]]
    ) -> Tensor | Unbuffered:
        """Return the window on one of a layer's inputs, and append the calls that pad it to `padding`."""
        graph = self.wiring.graph
        edge = graph.edges[graph.inputs[value][input_index]]
        lengths, windows, insides = zip(*(placement.inputs[input_index] for placement in placements), strict=True)
        if edge.source not in self.wiring.buffered:
            is_whole_block = all(window == (0, length) for window, length in zip(windows, lengths, strict=True))
            return Unbuffered(edge.source, None if is_whole_block else _box(windows))
        window = self._view(edge.source, lengths, windows)
        for axis, ((start, length), (inside_start, inside_length)) in enumerate(zip(windows, insides, strict=True)):
            if inside_length < length:
                lo = inside_start - start
                padding += padding_calls(window, axis, lo, lo + inside_length, edge.spans[axis].mode)
        return window

    def _joined(self, value: int, placements: Sequence[Placement], has_block: bool) -> Joined:
        """Return the views with which the sum `value` also writes the norm after it."""
        lengths = [placement.length for placement in placements]
        buffer = self._view(value, lengths, [(0, length) for length in lengths])
        block = _box([placement.block for placement in placements]) if has_block else None
        norms = [placement.joined for placement in placements if placement.joined]
        if not all(norm.inputs for norm in norms):  # the norm gets no block in this tile
            return Joined(buffer, block, None, None)
        into = self._view(value + 1, [norm.length for norm in norms], [norm.block for norm in norms])
        return Joined(buffer, block, into, _box([norm.inputs[0].window for norm in norms]))


def _has_cells(part: Interval) -> bool:
    _, length = part
    return length > 0


def _box(parts: Sequence[Interval]) -> Box:
    """Turn a start and a length for each axis into slices."""
    t, y, x = (slice(start, start + length) for start, length in parts)
    return t, y, x
