"""Convolutions, and the ways in which their filters follow from stored weights."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..span import POINT, Size, Span, Spans
from ..weight import Weight
from .base import Op
from .resample import DepthToSpace


def channels_last(weight: Tensor) -> Tensor:
    """Return a 2-D or 3-D filter in the memory order of the blocks, so that no backend has to transpose either."""
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclass(frozen=True)
class Conv(Op):
    """A convolution whose `weight` is [out, in, kt, kh, kw] or [out, in, kh, kw].

    Output channels past `channels` are not computed.
    """

    in_channels: int
    weight: Weight
    bias: Weight | None
    reach: Spans
    tolerant: bool = False  # in half precision, the network stays exact if this layer rounds a few times more
    still: Span | None = None  # the original time span, if `for_one_frame` has replaced it

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    @functools.cached_property
    def filter_size(self) -> Size:
        return self.reach[0].taps, self.reach[1].taps, self.reach[2].taps

    @functools.cached_property
    def stride(self) -> Size:
        return self.reach[0].stride, self.reach[1].stride, self.reach[2].stride

    @functools.cached_property
    def products_per_output(self) -> int:
        """The number of products that are summed for one output channel of one cell."""
        return math.prod(self.filter_size) * self.in_channels

    @property
    def cell_flops(self) -> float:
        return 2 * self.products_per_output * self.channels

    def for_one_frame(self) -> "Conv":
        """Return the 2-D convolution that gives the same result on a clip of one frame."""
        return replace(self, reach=(POINT, self.reach[1], self.reach[2]), still=self.reach[0])

    def filters(self, stored: Tensor, outputs: slice) -> Tensor:
        """Return the filters of these output channels as a contiguous [outputs, kt, kh, kw, in] tensor."""
        stored = stored.movedim(1, -1)
        if stored.ndim != 5:
            stored = stored[:, None]  # a 2-D filter has one tap in time
        filters = self._rearranged(stored, outputs)
        if self.still and self.still.mode == "zeros":
            filters = filters[:, self.still.before, None].clone()  # a view would keep the other frames' taps
        elif self.still:  # the padding repeats the one frame, so every tap in time reads it
            filters = filters.sum(1, keepdim=True)
        return filters.contiguous()

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        """Return the filters of these output channels, from the stored weight as [out, kt, kh, kw, in]."""
        return stored[outputs]

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        """Return the most that `filters` allocates for so many output channels, which is 0 where it gives a view."""
        if not self.still:
            return 0
        bytes_per_tap = itemsize
        if self.still.mode != "zeros" and itemsize < 4:  # a CPU sums half precision in float32 copies
            bytes_per_tap += (self.still.taps + 1) * 4
        return outputs * self.products_per_output * bytes_per_tap


@dataclass(frozen=True)
class PairedConv(Conv):
    """A convolution of this frame and the one before, stored as a 2-D one with both side by side in its channels."""

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        now, before = stored[outputs].chunk(2, dim=4)
        return torch.cat([before, now], dim=1, out=stored.new_empty(len(now), 2, *now.shape[2:]))

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        return 2 * outputs * self.weight.elements // self.channels * itemsize


@dataclass(frozen=True)
class FoldedConv(Conv):
    """Nearest 2x and a zero-padded 3x3 convolution, as a 2x2 one with four times the outputs: 4/9 of the multiplies.

    Along one axis, outputs 2i - 1 and 2i both read inputs i - 1 and i, with taps (a + b, c) and (a, b + c).
    """

    def _rearranged(self, stored: Tensor, outputs: slice) -> Tensor:
        filters = stored.new_empty(outputs.stop - outputs.start, 1, 2, 2, self.in_channels)
        # The outputs are four groups of the stored channels: one for each place in a 2x2 square of upsampled cells.
        group_size = len(stored)
        for place in range(outputs.start // group_size, math.ceil(outputs.stop / group_size)):
            group_start = place * group_size
            lo = max(outputs.start, group_start)
            hi = min(outputs.stop, group_start + group_size)
            taps = stored[lo - group_start : hi - group_start].to(torch.promote_types(stored.dtype, torch.float32))
            dy, dx = divmod(place, 2)
            for axis, offset in (2, dy), (3, dx):
                a, b, c = taps.unbind(axis)
                taps = torch.stack([a + b, c] if offset == 0 else [a, b + c], dim=axis)
            filters[lo - outputs.start : hi - outputs.start] = taps
            del a, b, c  # these views would keep a temporary alive while the next group is made
        return filters

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        group_size = min(outputs, self.channels // 4)
        temporary_taps = 4 + 9 + 3 + 6  # the 2x2 result, the 3x3 filter, a sum of two rows, and the 2x3 filter
        temporary_bytes = group_size * self.in_channels * temporary_taps * max(4, itemsize)
        return outputs * self.products_per_output * itemsize + temporary_bytes


def fold_upsampling(weight: Weight, bias: Weight | None) -> tuple[FoldedConv, DepthToSpace]:
    """Return the two layers that stand for nearest 2x and then a 3x3 convolution with this weight and bias."""
    channels, in_channels = weight.shape[:2]
    pair = Span(taps=2, before=1, after=1)
    double = Span(up=2, drop=1, drop_after=1)
    conv = FoldedConv(4 * channels, in_channels, weight, None, (POINT, pair, pair))
    return conv, DepthToSpace(channels, (POINT, double, double), "dt dy dx c", bias)
