"""Moving values between channels and positions.

An `order` names the parts of the channel index, slowest first: "c dt dy dx" is torch's pixel shuffle. Each cell
of a deep tensor holds in its channels a group of dt x dy x dx cells of the wide tensor that matches it.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..span import POINTWISE, Box, Size, Spans, extent
from ..weight import Lookup, Weight
from .base import Figure, SimpleOp


@functools.cache
def _channel_strides(order: str, factors: Size, channels: int) -> tuple[int, ...]:
    """Return the strides of dt, dy, dx and c within a channel index whose parts come in this order."""
    lengths = dict(zip(("dt", "dy", "dx", "c"), (*factors, channels), strict=True))
    names = order.split()
    return tuple(math.prod(lengths[inner] for inner in names[names.index(name) + 1 :]) for name in lengths)


class _Run(NamedTuple):
    """Wide cells along one axis that one strided view can reach: the same places in consecutive groups."""

    groups: int
    places: int  # in each group
    first_group: int
    first_place: int
    first_wide_cell: int


@functools.lru_cache(maxsize=1024)
def _runs(skipped: int, length: int, factor: int) -> tuple[_Run, ...]:
    """Split `length` wide cells into runs. They start `skipped` places into a group of `factor`.

    Where the wide cells start or end inside a group, each place is a run of its own.
    """
    if skipped == 0 and length % factor == 0:
        return (_Run(length // factor, factor, first_group=0, first_place=0, first_wide_cell=0),)
    runs = []
    for cell in range(min(factor, length)):
        groups = len(range(cell, length, factor))
        first_group, first_place = divmod(skipped + cell, factor)
        runs.append(_Run(groups, 1, first_group, first_place, first_wide_cell=cell))
    return tuple(runs)


def _matching_views(
    deep: Tensor, wide: list[Tensor], factors: Size, order: str, skipped: Size
) -> Iterator[list[Tensor]]:
    """Yield views [t, dt, y, dy, x, dx, c] of the same values in `deep` and in each of `wide`, until `wide` is covered.

    Along each axis, `wide` starts `skipped` places into the first group.
    """
    *lengths, channels = wide[0].shape
    *place_strides, channel_stride = _channel_strides(order, factors, channels)
    group_strides = deep.stride()
    for runs in itertools.product(*map(_runs, skipped, lengths, factors)):
        shape: list[int] = []
        strides: list[int] = []
        offset = deep.storage_offset()
        for axis, run in enumerate(runs):
            shape += run.groups, run.places
            strides += group_strides[axis], place_strides[axis]
            offset += run.first_group * group_strides[axis] + run.first_place * place_strides[axis]
        shape.append(channels)
        views = [deep.as_strided(shape, [*strides, channel_stride], offset)]
        for tensor in wide:
            cell_strides = tensor.stride()
            strides = []
            offset = tensor.storage_offset()
            for axis, run in enumerate(runs):
                strides += cell_strides[axis] * factors[axis], cell_strides[axis]
                offset += run.first_wide_cell * cell_strides[axis]
            views.append(tensor.as_strided(shape, [*strides, 1], offset))
        yield views


def spread(window: Tensor, wide: list[Tensor], box: Box, spans: Spans, order: str) -> Iterator[list[Tensor]]:
    """Yield lists of views that match the depth-to-space of `window` with the tensors in `wide`, which hold `box`.

    Each list has a view of `window`, and then a view of the same cells in each of `wide`.
    """
    factors = spans[0].up, spans[1].up, spans[2].up
    return _matching_views(window, wide, factors, order, _skipped(box, spans))


def _skipped(box: Box, spans: Spans) -> Size:
    """Return how many places into its first group a box of wide cells starts, along each axis."""
    t, y, x = ((part.start + span.drop) % span.up for part, span in zip(box, spans, strict=True))
    return t, y, x


def depth_to_space(window: Tensor, box: Box, spans: Spans, order: str) -> Tensor:
    """Return the cells in `box` of the depth-to-space of `window`, in a way that autograd can follow."""
    names = order.split()
    lengths = {"dt": spans[0].up, "dy": spans[1].up, "dx": spans[2].up, "c": -1}
    dt, dy, dx, c = (3 + names.index(name) for name in lengths)
    groups = window.unflatten(3, [lengths[name] for name in names]).permute(0, dt, 1, dy, 2, dx, c)
    wide = groups.reshape(*(cells * span.up for cells, span in zip(window.shape, spans, strict=False)), -1)
    return wide[tuple(slice(lo, lo + extent(part)) for lo, part in zip(_skipped(box, spans), box, strict=True))]


@dataclass(frozen=True)
class DepthToSpace(SimpleOp):
    """Spreads each cell's channels over a group of cells, whose size is the spans' `up`."""

    reach: Spans
    order: str
    bias: Weight | None = None  # it is added on the way, which saves the convolution before it a pass

    linear = True
    launches = 3

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        for source, target in spread(windows[0], [into], box, self.reach, self.order):
            if self.bias:
                torch.add(source, lookup(self.bias), out=target)
            else:
                target.copy_(source)

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        wide = depth_to_space(windows[0], box, self.reach, self.order)
        return wide + lookup(self.bias) if self.bias else wide


@dataclass(frozen=True)
class SpaceToDepth(SimpleOp):
    """Gathers each group of cells, whose size is the spans' `stride`, into the channels of one cell.

    Each run of `averaged` consecutive channels is then replaced by its mean.
    """

    reach: Spans
    order: str
    averaged: int = 1

    linear = True
    launches = 2
    passes = 4

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        sum_dtype = torch.promote_types(into.dtype, torch.float32)
        deep = into if self.averaged == 1 else into.new_empty(*into.shape, self.averaged, dtype=sum_dtype)
        dt, dy, dx = (span.stride for span in self.reach)
        for target, source in _matching_views(deep, [windows[0]], (dt, dy, dx), self.order, skipped=(0, 0, 0)):
            target.copy_(source)
        if deep is not into:
            into.copy_(deep.mean(4))

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        t, h, w = map(extent, box)
        dt, dy, dx = (span.stride for span in self.reach)
        axes = {"dt": 1, "dy": 3, "dx": 5, "c": 6}
        groups = (
            windows[0].reshape(t, dt, h, dy, w, dx, -1).permute(0, 2, 4, *map(axes.__getitem__, self.order.split()))
        )
        return groups.reshape(t, h, w, self.channels, self.averaged).mean(4)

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
    linear = True
    launches = 3
    passes = 5

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, self.reach

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        main, skip = windows
        bits = skip.view(torch.int16) if skip.itemsize == 2 else skip  # a CPU gathers half precision through float32
        picked = torch.gather(bits, 3, lookup(self.table).expand(*skip.shape[:3], -1)).view(skip.dtype)
        for source, base, target in spread(picked, [main, into], box, self.reach, "dt dy dx c"):
            torch.add(base, source, out=target)

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        main, skip = windows
        table = lookup(self.table)
        # Each place picks its own copy of a channel. Otherwise a GPU would add their gradients up in no fixed order.
        copies = math.ceil(len(table) / skip.shape[3])
        repeated = skip[..., None].expand(*skip.shape, copies).flatten(3)
        picks = table * copies + table.argsort().argsort() % copies
        picked = repeated.gather(3, picks.expand(*skip.shape[:3], -1))
        return main + depth_to_space(picked, box, self.reach, "dt dy dx c")

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return window_cells * self.table.elements * itemsize
