"""Moving values between channels and positions.

An `order` names the parts of the channel index, slowest first: "c dt dy dx" is torch's pixel shuffle.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..span import POINTWISE, Box, Size, Spans
from ..weight import Lookup, Weight
from .base import Figure, SimpleOp


@functools.cache
def _channel_strides(order: str, factors: Size, channels: int) -> tuple[int, ...]:
    """Of dt, dy, dx and c."""
    lengths, names = dict(zip(("dt", "dy", "dx", "c"), (*factors, channels), strict=True)), order.split()
    return tuple(math.prod(lengths[inner] for inner in names[names.index(name) + 1 :]) for name in lengths)


def _runs(skipped: int, length: int, factor: int) -> list[tuple[int, int, int, int, int]]:
    """Along one axis: (groups, places in each, first group, first place, first wide cell). Where the wide cells start
    or end inside a group, each place is a run of its own."""
    if skipped == 0 and length % factor == 0:
        return [(length // factor, factor, 0, 0, 0)]
    return [
        (len(range(cell, length, factor)), 1, *divmod(skipped + cell, factor), cell)
        for cell in range(min(factor, length))
    ]


def _matching(deep: Tensor, wide: list[Tensor], factors: Size, order: str, skipped: Size) -> Iterator[list[Tensor]]:
    """Views [t, dt, y, dy, x, dx, c] of the same values in `deep` and in each of `wide`. Together they cover `wide`."""
    *lengths, channels = wide[0].shape
    *place_strides, channel_stride = _channel_strides(order, factors, channels)
    for runs in itertools.product(*map(_runs, skipped, lengths, factors)):
        shape = [length for run in runs for length in run[:2]] + [channels]
        strides = [stride for pair in zip(deep.stride(), place_strides, strict=False) for stride in pair]
        start = sum(run[2] * strides[2 * axis] + run[3] * strides[2 * axis + 1] for axis, run in enumerate(runs))
        views = [deep.as_strided(shape, [*strides, channel_stride], deep.storage_offset() + start)]
        for tensor in wide:
            steps = tensor.stride()
            strides = [stride for axis in range(3) for stride in (steps[axis] * factors[axis], steps[axis])]
            start = sum(run[4] * steps[axis] for axis, run in enumerate(runs))
            views.append(tensor.as_strided(shape, [*strides, 1], tensor.storage_offset() + start))
        yield views


def spread(window: Tensor, wide: list[Tensor], box: Box, spans: Spans, order: str) -> Iterator[list[Tensor]]:
    """`_matching` for the depth-to-space of `window`, cut to `box`."""
    t, y, x = ((part.start + span.drop) % span.up for part, span in zip(box, spans, strict=True))
    return _matching(window, wide, (spans[0].up, spans[1].up, spans[2].up), order, (t, y, x))


@dataclass(frozen=True)
class DepthToSpace(SimpleOp):
    reach: Spans
    order: str

    launches = 3

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        for source, target in spread(windows[0], [into], box, self.reach, self.order):
            target.copy_(source)


@dataclass(frozen=True)
class SpaceToDepth(SimpleOp):
    """Runs of `averaged` consecutive channels then become one."""

    reach: Spans
    order: str
    averaged: int = 1

    launches, passes = 2, 4

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        wide = torch.promote_types(into.dtype, torch.float32)
        deep = into if self.averaged == 1 else into.new_empty(*into.shape, self.averaged, dtype=wide)
        dt, dy, dx = (span.stride for span in self.reach)
        for target, source in _matching(deep, [windows[0]], (dt, dy, dx), self.order, (0, 0, 0)):
            target.copy_(source)
        if deep is not into:
            into.copy_(deep.mean(4))

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return 0 if self.averaged == 1 else box_cells * self.channels * (self.averaged + 1) * max(4, itemsize)


@dataclass(frozen=True)
class AddUpsampled(SimpleOp):
    """Adds a low-resolution skip connection, spread out by a table of its channels.

    It is one operation so that the skip waits for the main path at the low resolution, where its tails are small.
    """

    reach: Spans
    table: Weight  # [dt * dy * dx * channels]: which channel of the skip goes to each place

    in_place = True
    launches, passes = 3, 5

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, self.reach

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        main, skip = windows
        bits = skip.view(torch.int16) if skip.itemsize == 2 else skip  # a CPU gathers half precision through float32
        picked = torch.gather(bits, 3, lookup(self.table).expand(*skip.shape[:3], -1)).view(skip.dtype)
        for source, base, target in spread(picked, [main, into], box, self.reach, "dt dy dx c"):
            torch.add(base, source, out=target)

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return window_cells * self.table.elements * itemsize
