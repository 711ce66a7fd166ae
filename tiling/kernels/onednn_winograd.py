"""Winograd with its products as one grouped convolution along time in oneDNN, which on some processors is several
times as fast as the matrix library. All frames of a chunk lie in one row, so that short chunks fill its registers too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..device.machine import Machine
from ..graph.ops.base import Op
from .base import Cost, Work, rounded_up
from .library_conv import packed_outputs
from .winograd import Winograd


@dataclass(frozen=True)
class GroupedWinograd(Winograd):
    """oneDNN packs the filters at every call."""

    name = "oneDNN Winograd"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[Winograd]:
        if machine.onednn and op.channels % 8 == 0:
            yield from super().offers(op, machine, scratch_bytes)

    def form(self, filters: Tensor) -> Any:
        """[points * outputs, in, 1, kt]"""
        return super().form(filters).flatten(0, 1)[:, None].permute(0, 3, 1, 2)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        padded = packed_outputs(outputs) * rounded_up(self.op.in_channels, 16)
        return padded * self.op.filter_size[0] * self._side**2 * 4

    def cost(self, work: Work, machine: Machine) -> Cost:
        cost = super().cost(work, machine)
        return cost._replace(scratch_bytes=cost.scratch_bytes + machine.threads * 2**18, shapes=work.shapes)

    def _products(self, inputs: Tensor, form: Any) -> Tensor:
        frames, patches, points, _ = inputs.shape
        row = inputs.view(1, 1, frames * patches, -1).permute(0, 3, 1, 2)
        products = torch.mkldnn_convolution(row, form, None, [0, 0], [1, 1], [1, patches], points)
        return products.permute(0, 2, 3, 1).contiguous().view(frames - self._halo, patches, points, -1)
