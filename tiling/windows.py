"""Building a consumer's window from its producer's block, the tails of earlier tiles, and padding."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .courier import Courier
from .graph import Edge
from .schedule import Schedule
from .span import Size


class Lane(NamedTuple):
    """One edge at one step of one axis. The slices index its buffer, and are None where empty."""

    length: int
    block: slice | None
    tail: slice | None  # comes from the step before
    keep: slice | None  # goes to the next step
    inside: slice | None  # the window without its padding
    window: slice | None
    bare: bool  # the buffer is the block and nothing else


def lanes(schedule: Schedule, edges: slice) -> list[list[Lane]]:
    """[step][edge]. Most are equal, and share one object."""
    s = schedule
    keep_lo, keep_hi = (np.hstack([bound[:, 1:], s.block_hi[:, -1:]]) for bound in (s.tail_lo, s.block_lo))
    bounds = [s.buffer_hi, s.block_lo, s.block_hi, s.tail_lo, s.block_lo, keep_lo, keep_hi]
    bounds += [s.inside_lo, s.inside_hi, s.window_lo, s.window_hi]
    relative = np.array([bound[edges] for bound in bounds]) - s.buffer_lo[edges]
    return [[_lane(*row) for row in step.tolist()] for step in relative.transpose(2, 1, 0)]


@functools.lru_cache(maxsize=4096)
def _lane(length: int, *bounds: int) -> Lane:
    pairs = zip(bounds[::2], bounds[1::2], strict=True)
    block, tail, keep, inside, window = (slice(lo, hi) if hi > lo else None for lo, hi in pairs)
    return Lane(length, block, tail, keep, inside, window, bare=block == slice(0, length))


class Windows:
    """Holds the tails of one segment during one call."""

    def __init__(self, order: Size, parked_axes: int, courier: Courier, dtype: torch.dtype) -> None:
        self.order, self.parked_axes, self.courier, self.dtype = order, parked_axes, courier, dtype
        self.tails: dict[tuple[int, ...], Tensor] = {}

    def build(
        self, number: int, edge: Edge, channels: int, lanes: Sequence[Lane], steps: Sequence[int], block: Tensor | None
    ) -> Tensor | None:
        """The window of edge `number` for the tile at `steps`, or None if its consumer makes nothing there."""
        t, h, w = lanes
        if not (t.length and h.length and w.length):
            return None
        if block is not None and edge.activation is None and t.bare and h.bare and w.bare:
            buffer = block
        else:
            buffer = torch.empty(t.length, h.length, w.length, channels, dtype=self.dtype, device=self.courier.device)
            if block is not None and edge.activation:
                edge.activation.write(block, buffer[t.block, h.block, w.block])
            elif block is not None:
                buffer[t.block, h.block, w.block] = block

        # One axis after another, so that each axis's tails bring the corners of those before it.
        index = [t.block, h.block, w.block]
        for depth, axis in enumerate(self.order):
            lane = lanes[axis]
            if (lane.tail or lane.keep) and index[axis - 1] and index[axis - 2]:
                key = (number, depth, *(steps[inner] for inner in self.order[depth + 1 :]))
                if lane.tail:
                    index[axis] = lane.tail
                    self.courier.copy(buffer[tuple(index)], self.tails.pop(key))
                if lane.keep:
                    index[axis] = lane.keep
                    self.tails[key] = self._keep(buffer[tuple(index)], parked=depth < self.parked_axes)
            index[axis] = lane.inside

        if not (t.window and h.window and w.window):
            return None
        window = buffer[t.window, h.window, w.window]
        for axis, lane in enumerate(lanes):
            if lane.inside and lane.window and lane.inside != lane.window:
                before, after = lane.inside.start - lane.window.start, lane.window.stop - lane.inside.stop
                _pad(window.movedim(axis, 0), before, after, edge.spans[axis].mode)
        return window

    def _keep(self, part: Tensor, parked: bool) -> Tensor:
        tail = torch.empty(part.shape, dtype=part.dtype, device="cpu" if parked else part.device)
        self.courier.copy(tail, part)
        return tail


def _pad(rows: Tensor, before: int, after: int, mode: str) -> None:
    """Fill the first `before` and last `after` rows. F.pad is avoided: it corrupts large clips on MPS."""
    inward = 1 if mode == "reflect" else 0  # reflected padding is one cell wide in every network here
    end = len(rows) - after
    if before:
        rows[:before] = 0 if mode == "zeros" else rows[before + inward]
    if after:
        rows[end:] = 0 if mode == "zeros" else rows[end - 1 - inward]
