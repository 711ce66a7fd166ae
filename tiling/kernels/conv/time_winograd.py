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

from ...device.machine import Machine
from ...graph.ops.base import Op
from ...graph.ops.conv import Conv
from ...graph.span import Box
from ...graph.weight import Lookup
from ..base import Cost, Work
from .filters import ConvKernel, FilterGroup
from .library_conv import (
    convolve,
    grouping_slowdown,
    idle_flops,
    library_form,
    padded_flops,
    repacked_bytes,
    transposes_results,
    workspace_bytes,
)

_STRIDE = (1, 1, 1)


@dataclass(frozen=True)
class TimeWinograd(ConvKernel):
    """A 3x3x3 convolution in half precision that makes each pair of frames from four 2-D library convolutions."""

    name = "time Winograd"
    optional = True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["TimeWinograd"]:
        if not (isinstance(op, Conv) and op.tolerant and op.filter_size == (3, 3, 3) and op.stride == _STRIDE):
            return
        if machine.itemsize < 4 and 2 in machine.library_dims:
            yield from cls(op, machine.dtype).variants(machine, scratch_bytes)

    def nominal_rate(self, machine: Machine) -> None:
        return None

    def form(self, filters: Tensor) -> list[Tensor]:
        """Return four 2-D filters from the three time taps a, b and c: a, (a + b + c) / 2, (a - b + c) / 2 and c."""
        first, middle, last = filters.float().split(1, dim=1)
        ends = first + last
        taps = first, (ends + middle).mul_(0.5), ends.sub_(middle).mul_(0.5), last
        return [library_form(tap.to(self.dtype, memory_format=torch.contiguous_format)) for tap in taps]

    def _tap_elements(self, outputs: int) -> int:
        """Return the number of weights in one time tap of the filters for `outputs` channels."""
        return outputs * self.op.products_per_output // 3

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return 4 * self._tap_elements(outputs) * self.dtype.itemsize

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        float32_bytes = 5 * self._tap_elements(outputs) * 4  # `form` holds the three taps and two sums of them
        rounded_bytes = self._tap_elements(outputs) * self.dtype.itemsize  # which `library_form` may copy
        return self.form_bytes(outputs, machine) + float32_bytes + rounded_bytes

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return repacked_bytes(self.op, outputs, taps=9, machine=machine)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        itemsize = machine.itemsize
        time, height, width = work.lengths

        # One convolution takes one frame for each pair of the box's frames.
        pairs = np.ceil(time.most / 2)
        input_cells = pairs * (height.most + 2) * (width.most + 2)
        output_cells = pairs * height.most * width.most
        result_copies = 3 if transposes_results(machine) else 2
        held_elements = input_cells * op.in_channels + output_cells * self.outputs * result_copies

        # A frame in a pair takes two convolutions, and a last, single frame takes three.
        odd_boxes = np.where(time.kinds > 1, 0.5, time.most % 2) * time.boxes
        convolved_cells = (2 * time.total + odd_boxes) * height.total * width.total
        calls = work.calls * self.group_count
        # Each of a call's four convolutions has a third of the taps.
        spent_flops = convolved_cells * padded_flops(op, machine) + 4 * calls * idle_flops(op, machine)
        # The sums pass six times over each input frame, with its margins, and six times over each output frame.
        margin_factor = (1 + 2 * height.boxes / height.total) * (1 + 2 * width.boxes / width.total)
        passed_channels = 6 * op.in_channels * margin_factor * self.group_count + 6 * op.channels
        cost = Cost(
            scratch_bytes=held_elements * itemsize + workspace_bytes(op, input_cells, machine),
            flops=convolved_cells * (18 * op.in_channels * op.channels),
            work=spent_flops / 3 * grouping_slowdown(self),
            weight_bytes=work.calls * self.form_bytes(op.channels, machine),
            calls=calls,
            traffic_bytes=work.cells * passed_channels * itemsize,
            shapes=work.shapes * np.where(odd_boxes > 0, 2, 1),
        )
        return self.with_groups(cost, work.calls, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        into = self.target(box, into, windows[0])
        for group in self.groups(lookup, prepared):
            self._run_group(windows[0], group, into[..., group.outputs])
            del group
        return into

    def _run_group(self, window: Tensor, group: FilterGroup, into: Tensor) -> None:
        """Write one group's output channels to `into`, computing all pairs of frames at once.

        A pair reads the input frames d0 to d3. Let m1 to m4 be the convolutions of d0 - d2, d1 + d2, d2 - d1 and
        d1 - d3 with the four filters. Then the even frame is m1 + m2 + m3, and the odd frame is m2 - m3 - m4.
        """
        even = into[0::2]
        odd = into[1::2]
        frames = len(into)
        pairs = len(odd)
        d0, d1, d2 = (window[first : first + frames : 2] for first in range(3))
        d3 = window[3::2]
        combined = window.new_empty(d0.shape)  # it holds each sum or difference of input frames in turn
        m2 = convolve(torch.add(d1, d2, out=combined), group.form[1], group.bias, _STRIDE)
        m3 = convolve(torch.sub(d2, d1, out=combined), group.form[2], None, _STRIDE)
        torch.sub(m2[:pairs], m3[:pairs], out=odd)
        m2.add_(m3)
        del m3
        torch.add(m2, convolve(torch.sub(d0, d2, out=combined), group.form[0], None, _STRIDE), out=even)
        del m2
        if pairs:
            odd.sub_(convolve(torch.sub(d1[:pairs], d3, out=combined[:pairs]), group.form[3], None, _STRIDE))
