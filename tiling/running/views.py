"""What one value does in a tile, worked out once as views of the buffers, and replayed in every tile that is alike."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.span import Box, Size
from ..graph.wiring import Wiring
from .steps import Part, Placement


class Unbuffered(NamedTuple):
    """A window that is a unbuffered value, or a part of one."""

    value: int
    part: Box | None


class Joined(NamedTuple):
    """For a sum that also writes the norm after it. Boxes are within `buffer`, and None where empty."""

    buffer: Tensor
    block: Box | None
    into: Tensor | None
    window: Box | None


class TileViews(NamedTuple):
    """In this order. A tail is named by the depth of its axis's loop."""

    arriving: list[tuple[int, Tensor]]  # where each tail goes
    padding: list[Callable[[], object]]
    windows: list[Tensor | Unbuffered] | None  # None if the value gets no block in this tile
    into: Tensor | None  # None if it is unbuffered
    joined: Joined | None
    leaving: list[tuple[int, Tensor]]  # what becomes each tail
    ended: list[int]  # the tails that are not renewed


class Buffers:
    """The slots of one segment."""

    def __init__(
        self, wiring: Wiring, values: range, lengths: Sequence[list[int]], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`values` are those that the segment reads."""
        self.wiring, self.values, sizes = wiring, values, dict[int, int]()
        for value in wiring.buffered.intersection(values):
            elements = lengths[0][value] * lengths[1][value] * lengths[2][value] * wiring.graph.channels[value]
            sizes[wiring.slots[value]] = max(sizes.get(wiring.slots[value], 0), elements)
        self.slots = {slot: torch.empty(elements, device=device, dtype=dtype) for slot, elements in sizes.items()}

    def _view(self, value: int, lengths: Sequence[int], parts: Sequence[Part]) -> Tensor:
        (t, frames), (y, height), (x, width), channels = *parts, self.wiring.graph.channels[value]
        row = lengths[2] * channels
        frame = lengths[1] * row
        slot = self.slots[self.wiring.slots[value]]
        return slot.as_strided(
            (frames, height, width, channels), (frame, row, channels, 1), t * frame + y * row + x * channels
        )

    def moves(self, value: int, lanes: Sequence[Placement], order: Size) -> TileViews:
        lengths, blocks = [lane.length for lane in lanes], [lane.block for lane in lanes]
        active = all(length for _, length in blocks)
        padding: list[Callable[[], object]] = []
        windows = (
            [self._window(value, place, lanes, padding) for place in range(len(lanes[0].inputs))] if active else None
        )
        if value not in self.wiring.buffered or value not in self.values:
            return TileViews([], padding, windows, None, None, [], [])

        # One axis after another, so that each axis's tails bring the corners of those before it.
        arriving, leaving, ended, parts = [], [], [], list(blocks)
        for depth, axis in enumerate(order):
            lane = lanes[axis]
            if parts[axis - 1][1] and parts[axis - 2][1]:
                if lane.tail[1]:
                    parts[axis] = lane.tail
                    arriving.append((depth, self._view(value, lengths, parts)))
                if lane.keep[1]:
                    parts[axis] = lane.keep
                    leaving.append((depth, self._view(value, lengths, parts)))
                elif lane.tail[1]:
                    ended.append(depth)
            parts[axis] = lane.read
        into = self._view(value, lengths, blocks) if active else None
        joined = self._joined(value, lanes, active) if value in self.wiring.joined else None
        return TileViews(arriving, padding, windows, into, joined, leaving, ended)

    def _window(
        self, value: int, place: int, lanes: Sequence[Placement], padding: list[Callable[[], object]]
    ) -> Tensor | Unbuffered:
        edge = self.wiring.graph.edges[self.wiring.graph.inputs[value][place]]
        lengths, windows, insides = zip(*(lane.inputs[place] for lane in lanes), strict=True)
        if edge.source not in self.wiring.buffered:
            everything = all(window == (0, length) for window, length in zip(windows, lengths, strict=True))
            return Unbuffered(edge.source, None if everything else _box(windows))
        window = self._view(edge.source, lengths, windows)
        for axis, ((start, length), (first, inside)) in enumerate(zip(windows, insides, strict=True)):
            if inside < length:
                padding += _padding(window, axis, first - start, first - start + inside, edge.spans[axis].mode)
        return window

    def _joined(self, value: int, lanes: Sequence[Placement], active: bool) -> Joined:
        lengths, norms = [lane.length for lane in lanes], [lane.joined for lane in lanes if lane.joined]
        buffer = self._view(value, lengths, [(0, length) for length in lengths])
        block = _box([lane.block for lane in lanes]) if active else None
        if not all(lane.inputs for lane in norms):
            return Joined(buffer, block, None, None)
        into = self._view(value + 1, [lane.length for lane in norms], [lane.block for lane in norms])
        return Joined(buffer, block, into, _box([lane.inputs[0].window for lane in norms]))


def _box(parts: Sequence[Part]) -> Box:
    t, y, x = (slice(start, start + length) for start, length in parts)
    return t, y, x


def _padding(window: Tensor, axis: int, lo: int, hi: int, mode: str) -> list[Callable[[], object]]:
    """The calls that fill all rows outside [lo, hi). F.pad is avoided: it corrupts large clips on MPS."""
    after = window.shape[axis] - hi
    if mode == "zeros" and lo == after == 1:
        return [window[(slice(None),) * axis + (slice(0, None, hi),)].zero_]
    inward = 1 if mode == "reflect" else 0  # reflected padding is one cell wide in every network here
    sides = [
        (window.narrow(axis, start, count), row)
        for start, count, row in ((0, lo, lo + inward), (hi, after, hi - 1 - inward))
        if count
    ]
    if mode == "zeros":
        return [rows.zero_ for rows, _ in sides]
    return [functools.partial(rows.copy_, window.narrow(axis, row, 1)) for rows, row in sides]
