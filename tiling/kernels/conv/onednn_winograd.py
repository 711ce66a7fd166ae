"""Winograd with its products as one grouped convolution along time in oneDNN.

On some processors that is several times as fast as the matrix library. All frames of a chunk lie in one row, so that
short chunks fill oneDNN's registers too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...device.machine import Machine, Rate
from ...graph.ops.base import Op
from ..base import Cost, Work, rounded_up
from .library_conv import packed_outputs
from .winograd import Winograd


@dataclass(frozen=True)
class GroupedWinograd(Winograd):
    """`Winograd` with one group of a oneDNN convolution for each point. oneDNN packs the filters at every call."""

    name = "oneDNN Winograd"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[Winograd]:
        if machine.onednn and op.channels % 8 == 0:
            yield from super().offers(op, machine, scratch_bytes)

    def nominal_rate(self, machine: Machine) -> Rate:
        """It is assumed to be the faster of the two, because a wrong guess costs far less that way round."""
        return super().nominal_rate(machine)._replace(work_per_second=1.5e11)

    def form(self, filters: Tensor) -> Any:
        """Return the transformed filters as those of a 2-D convolution, [points * outputs, in, 1, kt]."""
        return super().form(filters).flatten(0, 1)[:, None].permute(0, 3, 1, 2)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        padded_matrix_elements = packed_outputs(outputs) * rounded_up(self.op.in_channels, 16)
        return padded_matrix_elements * self.op.filter_size[0] * self._side**2 * 4

    def cost(self, work: Work, machine: Machine) -> Cost:
        cost = super().cost(work, machine)
        workspace_bytes = machine.threads * 2**18
        return cost._replace(scratch_bytes=cost.scratch_bytes + workspace_bytes, shapes=work.shapes)

    def _products(self, inputs: Tensor, form: Any) -> Tensor:
        frames, patches, points, _ = inputs.shape
        row = inputs.view(1, 1, frames * patches, -1).permute(0, 3, 1, 2)
        padding = [0, 0]
        stride = [1, 1]
        dilation = [1, patches]  # along the row, the same patch of the next frame lies so many places further on
        products = torch.mkldnn_convolution(row, form, None, padding, stride, dilation, points)
        return products.permute(0, 2, 3, 1).contiguous().view(frames - self._halo, patches, points, -1)
