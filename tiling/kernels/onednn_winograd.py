"""Winograd with its products as one grouped convolution along time in oneDNN, which on some processors is several
times as fast as the matrix library. All frames of a chunk lie in one row, so that short chunks fill its registers too.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..device.machine import Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.span import Size
from .base import Cost, Work, rounded_up
from .library_conv import packed_outputs
from .winograd import PATCH, Winograd, fewest_chunks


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

    def _packed_bytes(self, outputs: int) -> int:
        padded = packed_outputs(outputs) * rounded_up(self.op.in_channels, 16)
        return padded * self.op.filter_size[0] * self._side**2 * 4

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return self._packed_bytes(outputs)

    def cost(self, work: Work, machine: Machine) -> Cost:
        cost = super().cost(work, machine)
        return cost._replace(scratch_bytes=cost.scratch_bytes + machine.threads * 2**18, shapes=work.shapes)

    def _options(self, patches: int) -> tuple[list[int], list[int], list[int], int]:
        """Padding, stride, dilation and groups."""
        return [0, 0], [1, 1], [1, patches], self._side**2

    def _convolve(self, row: Tensor, form: Tensor, patches: int) -> Tensor:
        return torch.mkldnn_convolution(row, form, None, *self._options(patches))

    def _products(self, inputs: Tensor, form: Any) -> Tensor:
        frames, patches, points, _ = inputs.shape
        products = self._convolve(inputs.view(1, 1, frames * patches, -1).permute(0, 3, 1, 2), form, patches)
        return products.permute(0, 2, 3, 1).contiguous().view(frames - self._halo, patches, points, -1)


@dataclass(frozen=True)
class PackedWinograd(GroupedWinograd):
    """Its filters are packed once. The layout that oneDNN wants depends on the shape and the threads, and going from
    one to another takes fifty times as long as the convolution, so every chunk is padded to one shape."""

    frames: int = 1
    patches: int = 1
    threads: int = 1

    name = "packed Winograd"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[Winograd]:
        return (kernel for kernel in super().offers(op, machine, scratch_bytes) if kernel.kept)

    def nominal_rate(self, machine: Machine) -> Rate | None:
        return None

    def fitted(self, size: Size, machine: Machine) -> "PackedWinograd":
        frames, down, across = super()._chunk(size)
        return replace(self, frames=frames, patches=down * across, threads=machine.threads)

    @property
    def prepared_key(self) -> Hashable:
        return super().prepared_key, self.frames, self.patches, self.threads

    def form(self, filters: Tensor) -> Any:
        row = [1, self._side**2 * self.op.in_channels, 1, (self.frames + self._halo) * self.patches]
        return torch.ops.mkldnn._reorder_convolution_weight(super().form(filters), *self._options(self.patches), row)

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return self._packed_bytes(outputs)

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        return super().forming_bytes(outputs, machine) + 2 * self._packed_bytes(outputs)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return 0

    def _chunking(self, work: Work) -> tuple[Figure, Figure]:
        time, height, width = work.lengths
        step, frame_patches = self._step(time.most), np.ceil(height.most / PATCH) * np.ceil(width.most / PATCH)
        count = np.ceil(frame_patches / (self.rows // (step + self._halo)))  # in a frame of the largest box
        boxes = height.boxes * width.boxes
        padded = height.groups(PATCH) * width.groups(PATCH) / frame_patches * count + (boxes - 1) / 3
        pieces = time.boxes * np.ceil(time.most / step) * np.clip(padded, boxes, boxes * count)
        return pieces, pieces * step * frame_patches / count * np.where(count > 1, 1.03, 1)

    def cost(self, work: Work, machine: Machine) -> Cost:
        return super().cost(work, machine)._replace(shapes=1)

    def _chunk(self, size: Size) -> Size:
        return self.frames, *fewest_chunks(size, self.patches)

    def _multiplied(self, frames: int, patches: int) -> tuple[int, int]:
        return self.frames, self.patches

    def _convolve(self, row: Tensor, form: Tensor, patches: int) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(row, form, None, *self._options(patches), "none", [], "")
