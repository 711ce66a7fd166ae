"""Convolution as a matrix product of copied patches, a chunk at a time.

It needs no library and no copy of the filters, so it serves where torch would copy out all patches at once, where a
small tile does not repay oneDNN's repacking of a wide layer, and in the smallest budgets.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..device.machine import MIB, Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.ops.conv import Conv
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from .base import Cost, Work, chunk_size, chunks
from .conv import ConvKernel
from .library_conv import padded_flops


def matmul_rate(machine: Machine, dtype: torch.dtype) -> Rate:
    emulated = dtype == machine.dtype and not machine.native
    if machine.is_cpu:
        return Rate(5e9 if emulated else 5.2e11 / dtype.itemsize, 1.5e10, 3e-5)
    slow = emulated or dtype != machine.dtype
    return Rate(
        (5e12 if emulated else 1e13) if slow else 9e13, machine.memory_bytes_per_second, machine.seconds_per_launch
    )


def matmul_scratch_bytes(machine: Machine, dtype: torch.dtype, weight_elements: Figure) -> Figure:
    """A CPU multiplies half precision with oneDNN, which repacks one operand."""
    return (
        machine.threads * MIB / 2 + 2 * weight_elements
        if machine.is_cpu and machine.native and dtype.itemsize < 4
        else 0
    )


@dataclass(frozen=True)
class PatchConv(ConvKernel):
    cells: int = 1  # in one chunk

    name = "patches"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["PatchConv"]:
        if isinstance(op, Conv):
            yield from cls._sized(op, machine, machine.dtype, scratch_bytes)

    @classmethod
    def _sized(cls, op: Conv, machine: Machine, dtype: torch.dtype, scratch_bytes: float) -> Iterator["PatchConv"]:
        cell_bytes = (op.depth + op.channels) * dtype.itemsize
        # In the cache, if that still leaves enough rows to repay reading the weights.
        chunk_bytes = min(scratch_bytes / 2, machine.chunk_bytes, max(machine.cache_bytes / 2, 512 * cell_bytes))
        return cls(op, dtype, cells=max(1, int(chunk_bytes / cell_bytes))).variants(machine, scratch_bytes / 2)

    def nominal_rate(self, machine: Machine) -> Rate:
        return matmul_rate(machine, self.dtype)

    def rate(self, machine: Machine) -> Rate | None:
        return (
            self.nominal_rate(machine) if self.dtype == machine.dtype and not machine.native else super().rate(machine)
        )

    def form(self, filters: Tensor) -> Tensor:
        return filters.flatten(1)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return int(matmul_scratch_bytes(machine, self.dtype, outputs * self.op.depth))

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, itemsize, pieces = self.op, self.dtype.itemsize, work.chunks(self.cells)
        as_it_lies = op.filter_size == (1, 1, 1) and work.dense and self.dtype == machine.dtype
        cost = Cost(
            scratch_bytes=np.minimum(work.box_cells, self.cells) * (op.depth + self.outputs) * itemsize,
            flops=work.cells * (2 * op.depth * op.channels),
            work=work.cells * padded_flops(op, machine) * (1 + 8 / self.outputs),
            weight_bytes=pieces * (op.depth * op.channels * itemsize),
            calls=(pieces * self.group_count + 3 * work.calls) / 4,
            launches=pieces * (1 + self.group_count),
            traffic_bytes=work.cells * (((not as_it_lies) * op.depth + 2 * op.channels) * itemsize),
        )
        return self.with_groups(cost, pieces, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op, (window,), size = self.op, windows, size_of(box)
        strides = window.stride()
        starts = [stride * step for stride, step in zip(strides, op.stride, strict=False)]
        patches = window.as_strided((*size, *op.filter_size, op.in_channels), (*starts, *strides))
        alone = math.prod(size) <= self.cells and self.outputs == op.channels
        if into is None and alone and self.dtype == window.dtype:
            (group,) = self.groups(lookup, prepared)
            return functional.linear(patches.reshape(-1, op.depth), group.form, group.bias).view(*size, -1)
        into = self.target(box, into, window)
        for part in chunks(size, chunk_size(size, self.cells)):
            rows = patches[part].to(self.dtype, memory_format=torch.contiguous_format).reshape(-1, op.depth)
            for group in self.groups(lookup, prepared):
                target = into[(*part, group.outputs)]
                target.copy_(functional.linear(rows, group.form, group.bias).view(target.shape))
                del group
            del rows
        return into


@dataclass(frozen=True)
class WidePatchConv(PatchConv):
    """The same in float32, for half precision that is emulated, or whose library takes more memory than there is."""

    name = "float32 patches"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[PatchConv]:
        if isinstance(op, Conv) and machine.itemsize < 4 and (machine.is_cpu or not machine.native):
            yield from cls._sized(op, machine, torch.float32, scratch_bytes)
