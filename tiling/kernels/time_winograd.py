"""Winograd's F(2, 3) along time: two frames from four 2-D convolutions in place of six.

Its transforms are sums of two frames, mild enough for half precision in the layers that a family marks as tolerant.
Whether the saved multiplies repay those sums depends on the device, so it is used only where a probe has timed it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..device.machine import Machine
from ..graph.ops.base import Op
from ..graph.ops.conv import Conv
from ..graph.span import Box
from ..graph.weight import Lookup
from .base import Cost, Work
from .conv import ConvKernel, FilterGroup
from .library_conv import convolve, library_form, padded_flops, repacked_bytes, transposes_results, workspace_bytes

_STEP = (1, 1, 1)


@dataclass(frozen=True)
class TimeWinograd(ConvKernel):
    name, optional = "time Winograd", True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["TimeWinograd"]:
        suits = isinstance(op, Conv) and op.tolerant and op.filter_size == (3, 3, 3) and op.stride == _STEP
        if suits and machine.itemsize < 4 and 2 in machine.library_dims:
            yield from cls(op, machine.dtype).variants(machine, scratch_bytes)  # type: ignore[arg-type]

    def nominal_rate(self, machine: Machine) -> None:
        return None

    def form(self, filters: Tensor) -> list[Tensor]:
        first, middle, last = filters.float().split(1, dim=1)
        ends = first + last
        taps = first, (ends + middle).mul_(0.5), ends.sub_(middle).mul_(0.5), last
        return [library_form(tap.to(self.dtype, memory_format=torch.contiguous_format)) for tap in taps]

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return outputs * self.op.depth // 3 * 4 * self.dtype.itemsize

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        return self.form_bytes(outputs, machine) + outputs * self.op.depth // 3 * 5 * 4

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return repacked_bytes(self.op, outputs, 9, machine)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, itemsize, (time, height, width) = self.op, machine.itemsize, work.lengths
        pairs, odd = np.ceil(time.most / 2), np.where(time.kinds > 1, 0.5, time.most % 2) * time.boxes
        convolved = (2 * time.total + odd) * height.total * width.total  # cells: a last, single frame takes three
        inputs, outputs = pairs * (height.most + 2) * (width.most + 2), pairs * height.most * width.most
        cost = Cost(
            scratch_bytes=(inputs * op.in_channels + outputs * self.outputs * (1 + transposes_results(machine)))
            * itemsize
            + workspace_bytes(op, inputs, machine),
            flops=convolved * (18 * op.in_channels * op.channels),
            work=convolved * padded_flops(op, machine) / 3 * (1 + 8 / self.outputs * (self.group_count > 1)),
            weight_bytes=work.calls * self.form_bytes(op.channels, machine),
            calls=work.calls * self.group_count,
            traffic_bytes=work.cells * ((6 * op.in_channels * self.group_count + 8 * op.channels) * itemsize),
            shapes=work.shapes * (1 + (odd > 0)),
        )
        return self.with_groups(cost, work.calls, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        into = self.target(box, into, windows[0])
        for group in self.groups(lookup, prepared):
            self._run_group(windows[0], group, into[..., group.outputs])
            del group
        return into

    def _run_group(self, window: Tensor, group: FilterGroup, into: Tensor) -> None:
        """even = m1 + m2 + m3, and odd = m2 - m3 - m4."""
        even, odd, frames = into[0::2], into[1::2], len(into)
        d0, d1, d2 = (window[first : first + frames : 2] for first in range(3))
        d3, pairs = window[3::2], len(odd)
        mixed = window.new_empty(d0.shape)
        even.copy_(convolve(torch.add(d1, d2, out=mixed), group.form[1], group.bias, _STEP))
        m3 = convolve(torch.sub(d2, d1, out=mixed), group.form[2], None, _STEP)
        torch.sub(even[:pairs], m3[:pairs], out=odd)
        even.add_(m3)
        del m3
        even.add_(convolve(torch.sub(d0, d2, out=mixed), group.form[0], None, _STEP))
        if pairs:
            odd.sub_(convolve(torch.sub(d1[:pairs], d3, out=mixed[:pairs]), group.form[3], None, _STEP))
