"""The steps around a time convolution that let the first frame pass, so that 1 + n frames become 1 + 2n, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..span import POINT, POINTWISE, Box, Span, Spans
from ..weight import Lookup
from .base import SimpleOp
from .resample import depth_to_space, spread

_DOUBLE = (Span(up=2, drop=1), POINT, POINT)


def _with_first_frame(block: Tensor, box: Box, frames: Tensor) -> Tensor:
    """Return the block with the clip's frame 0, if its box has that, replaced by the first of `frames`."""
    return torch.cat([frames[:1], block[1:]]) if box[0].start == 0 else block


@dataclass(frozen=True)
class BlankFirstFrame(SimpleOp):
    """Zeroes frame 0, to keep it out of a causal convolution's history."""

    linear = True
    special_frames = 1

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        into.copy_(windows[0])
        if box[0].start == 0:
            into[0].zero_()

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return _with_first_frame(windows[0], box, torch.zeros_like(windows[0][:1]))


@dataclass(frozen=True)
class DoubleTime(SimpleOp):
    """Splits each frame of the first input but frame 0 into two, by its channels. Frame 0 is the second input's."""

    linear = True
    special_frames = 1

    @property
    def spans(self) -> tuple[Spans, ...]:
        return _DOUBLE, _DOUBLE

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        for source, target in spread(windows[0], [into], box, _DOUBLE, "dt dy dx c"):
            target.copy_(source)
        if box[0].start == 0:
            into[0] = windows[1][0]

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return _with_first_frame(depth_to_space(windows[0], box, _DOUBLE, "dt dy dx c"), box, windows[1])


@dataclass(frozen=True)
class RestoreFirstFrame(SimpleOp):
    """Copies the first input, but takes frame 0 from the second, which is twice as long."""

    in_place = True
    linear = True
    special_frames = 1

    @property
    def spans(self) -> tuple[Spans, ...]:
        return POINTWISE, (Span(stride=2), POINT, POINT)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        into.copy_(windows[0])
        if box[0].start == 0:
            into[0] = windows[1][0]

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        return _with_first_frame(windows[0], box, windows[1])
