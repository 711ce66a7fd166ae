"""Convolution as a matrix product of copied patches (im2col), a chunk at a time.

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

from ...device.machine import MIB, Machine, Rate
from ...graph.ops.base import Figure, Op
from ...graph.ops.conv import Conv
from ...graph.span import Box, size_of
from ...graph.weight import Lookup
from ..base import Cost, Work, chunk_size, chunks
from .filters import ConvKernel
from .library_conv import idle_flops, padded_flops


def _is_emulated(machine: Machine, dtype: torch.dtype) -> bool:
    return dtype == machine.dtype and not machine.native


def matmul_rate(machine: Machine, dtype: torch.dtype) -> Rate:
    """Return the nominal speed of matrix products in `dtype`, which is the machine's own dtype or a wider one."""
    if machine.is_cpu:
        flops_per_second = 5e9 if _is_emulated(machine, dtype) else 5.2e11 / dtype.itemsize
        return Rate(flops_per_second, weight_bytes_per_second=1.5e10, seconds_per_call=3e-5)
    if _is_emulated(machine, dtype):
        flops_per_second = 5e12
    elif dtype != machine.dtype:
        flops_per_second = 1e13
    else:
        flops_per_second = 1.5e14
    return Rate(flops_per_second, machine.memory_bytes_per_second, machine.seconds_per_launch)


def matmul_scratch_bytes(machine: Machine, dtype: torch.dtype, weight_elements: Figure) -> Figure:
    """Return what the library allocates inside a matrix product.

    That is 0 except for half precision on a CPU, which multiplies with oneDNN, and oneDNN repacks one operand.
    """
    if machine.is_cpu and machine.native and dtype.itemsize < 4:
        return machine.threads * MIB / 2 + 2 * weight_elements
    return 0


@dataclass(frozen=True)
class PatchConv(ConvKernel):
    """A convolution that copies each output cell's patch of input into a row, and multiplies the rows by filters."""

    cells: int = 1  # the most output cells in one chunk

    name = "patches"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["PatchConv"]:
        if isinstance(op, Conv):
            yield from cls._sized(op, machine, machine.dtype, scratch_bytes)

    @classmethod
    def _sized(cls, op: Conv, machine: Machine, dtype: torch.dtype, scratch_bytes: float) -> Iterator["PatchConv"]:
        """Return the variants that compute in `dtype`, with half of the scratch for patches and half for filters."""
        cell_bytes = (op.products_per_output + op.channels) * dtype.itemsize
        # A chunk stays in the cache, if that still leaves enough rows to repay reading the weights.
        useful_bytes = max(machine.cache_bytes / 2, 512 * cell_bytes)
        chunk_bytes = min(scratch_bytes / 2, machine.chunk_bytes, useful_bytes)
        cells = max(1, int(chunk_bytes / cell_bytes))
        return cls(op, dtype, cells=cells).variants(machine, scratch_bytes / 2)

    def nominal_rate(self, machine: Machine) -> Rate:
        return matmul_rate(machine, self.dtype)

    def rate(self, machine: Machine) -> Rate | None:
        if _is_emulated(machine, self.dtype):  # the probe does not time an emulated dtype
            return self.nominal_rate(machine)
        return super().rate(machine)

    def form(self, filters: Tensor) -> Tensor:
        return filters.flatten(1)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return int(matmul_scratch_bytes(machine, self.dtype, outputs * self.op.products_per_output))

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        itemsize = self.dtype.itemsize
        chunk_count = work.chunks(self.cells)
        rows_are_views = op.filter_size == (1, 1, 1) and work.dense and self.dtype == machine.dtype
        copied_per_cell = 0 if rows_are_views else op.products_per_output
        copy_passes = 1 if machine.is_cpu else 2  # a CPU's chunk stays in its cache
        # Idle time is counted once for each box, because a matrix library splits small products to fill the device.
        cost = Cost(
            scratch_bytes=np.minimum(work.box_cells, self.cells) * (op.products_per_output + self.outputs) * itemsize,
            flops=work.cells * (2 * op.products_per_output * op.channels),
            work=work.cells * padded_flops(op, machine) * (1 + 8 / self.outputs) + work.calls * idle_flops(op, machine),
            weight_bytes=chunk_count * (op.products_per_output * op.channels * itemsize),
            calls=(chunk_count * self.group_count + 3 * work.calls) / 4,
            launches=chunk_count * (1 + self.group_count),
            traffic_bytes=work.cells * ((copy_passes * copied_per_cell + 2 * op.channels) * itemsize),
        )
        return self.with_groups(cost, chunk_count, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        (window,) = windows
        size = size_of(box)
        strides = window.stride()
        patch_strides = [stride * step for stride, step in zip(strides, op.stride, strict=False)]
        # This is a view [t, h, w, kt, kh, kw, in], in which neighbouring patches overlap.
        patches = window.as_strided((*size, *op.filter_size, op.in_channels), (*patch_strides, *strides))
        is_one_product = math.prod(size) <= self.cells and self.outputs == op.channels
        if into is None and is_one_product and self.dtype == window.dtype:
            (group,) = self.groups(lookup, prepared)
            return functional.linear(patches.reshape(-1, op.products_per_output), group.form, group.bias).view(
                *size, -1
            )
        into = self.target(box, into, window)
        for part in chunks(size, chunk_size(size, self.cells)):
            rows = (
                patches[part].to(self.dtype, memory_format=torch.contiguous_format).reshape(-1, op.products_per_output)
            )
            for group in self.groups(lookup, prepared):
                target = into[(*part, group.outputs)]
                target.copy_(functional.linear(rows, group.form, group.bias).view(target.shape))
                del group
            del rows
        return into


@dataclass(frozen=True)
class WidePatchConv(PatchConv):
    """`PatchConv` in float32, for half precision that is emulated, or whose library takes more memory than there is."""

    name = "float32 patches"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[PatchConv]:
        if isinstance(op, Conv) and machine.itemsize < 4 and (machine.is_cpu or not machine.native):
            yield from cls._sized(op, machine, torch.float32, scratch_bytes)
