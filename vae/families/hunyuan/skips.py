"""HunyuanVideo 1.5's skip connections between two widths, which have no weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....tiling.graph.ops.base import Figure, SimpleOp
from ....tiling.graph.span import POINTWISE, Box, Spans
from ....tiling.graph.weight import Lookup


def _plus_repeated(main: Tensor, skip: Tensor, into: Tensor | None = None) -> Tensor:
    """Return `main` plus a narrower `skip`, each of whose channels goes to several consecutive ones."""
    groups = skip.shape[-1], main.shape[-1] // skip.shape[-1]
    target = None if into is None else into.unflatten(-1, groups)
    return torch.add(main.unflatten(-1, groups), skip[..., None], out=target).flatten(-2)


@dataclass(frozen=True)
class _Skip(SimpleOp):
    in_place = True
    linear = True
    passes = 3

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, POINTWISE


@dataclass(frozen=True)
class AddRepeated(_Skip):
    """Adds a narrower skip connection, whose channels are repeated."""

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        _plus_repeated(windows[0], windows[1], into)

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return _plus_repeated(*windows)


@dataclass(frozen=True)
class AddRepeatedBeforeDoubling(AddRepeated):
    """The same before a depth-to-space that doubles time, and so reads the channels in the order "dt dy dx c".

    The clip's first frame becomes only one. The model reads its channels as "dy dx dt c", and keeps those of dt = 0.
    They are moved to where the depth-to-space takes its first frame from.
    """

    special_frames = 1

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        first = self._first_frame(*windows) if box[0].start == 0 else None
        super().write(lookup, box, into, *windows)
        if first is not None:
            into[:1, :, :, self.channels // 2 :] = first

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        block = super().formula(lookup, box, *windows)
        if box[0].start > 0:
            return block
        first = torch.cat([block[:1, :, :, : self.channels // 2], self._first_frame(*windows)], dim=3)
        return torch.cat([first, block[1:]])

    def _first_frame(self, main: Tensor, skip: Tensor) -> Tensor:
        """Return the sum for the clip's first frame, as [1, H, W, channels / 2] in the order "dy dx c"."""
        kept = main[:1].unflatten(3, (4, 2, -1))[:, :, :, :, 0].flatten(3)
        return _plus_repeated(kept, skip[:1])

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return box_cells * self.channels * itemsize


@dataclass(frozen=True)
class AddMeans(_Skip):
    """Adds a wider skip connection: to each channel, the mean of the next `averaged` channels of the skip."""

    averaged: int

    launches = 2

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        torch.add(windows[0], self._means(windows[1]), out=into)

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return windows[0] + self._means(windows[1])

    def _means(self, skip: Tensor) -> Tensor:
        return skip.unflatten(3, (-1, self.averaged))[:, :, :, : self.channels].mean(4)

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return box_cells * self.channels * (self.averaged + 2) * max(4, itemsize)  # a CPU averages in float32 copies
