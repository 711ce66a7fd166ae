"""Convolution by the device's library: cuDNN, MIOpen, oneDNN or Metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..device.machine import MIB, Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.ops.conv import Conv
from ..graph.span import Box, Size
from ..graph.weight import Lookup
from .base import Cost, Work, rounded_up
from .conv import ConvKernel


def library_form(filters: Tensor) -> Tensor:
    """[out, in, ...] in channels-last order, without the time axis where it is one frame long."""
    return (filters[:, 0] if filters.shape[1] == 1 else filters).movedim(-1, 1)


def convolve(window: Tensor, form: Tensor, bias: Tensor | None, stride: Size) -> Tensor:
    """From a contiguous [T, H, W, in] to a contiguous [t, h, w, out]."""
    flat = form.ndim == 4
    x, steps = (window.permute(0, 3, 1, 2), stride[1:]) if flat else (window[None].permute(0, 4, 1, 2, 3), stride)
    if x.is_cpu:  # left to itself, torch copies out all the patches of a short tile, at a third of the speed
        result = torch.mkldnn_convolution(x, form, bias, (0,) * len(steps), steps, (1,) * len(steps), 1)
    else:
        result = (functional.conv2d if flat else functional.conv3d)(x, form, bias, steps)
    block = result.permute(0, 2, 3, 1) if flat else result[0].permute(1, 2, 3, 0)
    if block.is_meta:  # a dry run answers channels-first, where the library that it stands for answers channels-last
        return result.as_strided(block.shape, [math.prod(block.shape[axis + 1 :]) for axis in range(4)])
    return block.contiguous()


def packed_outputs(outputs: int) -> int:
    """oneDNN fills them up to a block, of one to four registers."""
    return max(rounded_up(outputs, block) for block in (16, 32, 48, 64) if block < outputs + 16)


def repacked_bytes(op: Conv, outputs: int, taps: int, machine: Machine) -> int:
    """oneDNN copies the filters into padded blocks at every call."""
    return machine.is_cpu * packed_outputs(outputs) * rounded_up(op.in_channels, 32) * taps * machine.itemsize


def workspace_bytes(op: Conv, window_cells: Figure, machine: Machine) -> Figure:
    """Of oneDNN, which may also copy an input that does not fill its registers. A GPU's is in `usable_share`."""
    copies = machine.itemsize < 4 or op.in_channels % 16 != 0
    return machine.is_cpu * (machine.threads * MIB // 4 + copies * window_cells * op.in_channels * machine.itemsize)


def transposes_results(machine: Machine) -> bool:
    """Whether `convolve` may have to copy a result that comes channels-first."""
    return machine.device.type not in ("cpu", "cuda", "meta") or (machine.dtype == torch.float64 and not machine.is_cpu)


def padded_flops(op: Conv, machine: Machine) -> int:
    """For each cell: a few channels take as long as a whole register or tensor core of them."""
    lanes = 8 if machine.is_cpu else 32
    return 2 * math.prod(op.filter_size) * rounded_up(op.channels, lanes) * rounded_up(op.in_channels, lanes // 4)


@dataclass(frozen=True)
class LibraryConv(ConvKernel):
    name = "library"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["LibraryConv"]:
        if isinstance(op, Conv) and (3 if op.filter_size[0] > 1 else 2) in machine.library_dims:
            yield from cls(op, machine.dtype).variants(machine, scratch_bytes)

    def nominal_rate(self, machine: Machine) -> Rate:
        if machine.is_cpu:
            return Rate(6e11 / machine.itemsize, 5e9, 8e-5)
        return Rate(1e14, machine.memory_bytes_per_second, 3 * machine.seconds_per_launch)

    def form(self, filters: Tensor) -> Tensor:
        return library_form(filters)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return repacked_bytes(self.op, outputs, math.prod(self.op.filter_size), machine)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, itemsize, window_cells = self.op, machine.itemsize, work.window_cells(self.op.reach)
        copied = work.buffered or self.group_count > 1
        held = copied * self.outputs * work.box_cells + (not work.dense) * op.in_channels * window_cells
        held = held + transposes_results(machine) * self.outputs * work.box_cells
        late_bias = op.bias is not None and not machine.is_cpu  # torch adds it after cuDNN
        weight_bytes = op.depth * op.channels * itemsize
        cost = Cost(
            scratch_bytes=held * itemsize + workspace_bytes(op, window_cells, machine),
            flops=work.cells * (2 * op.depth * op.channels),
            work=work.cells * padded_flops(op, machine) * (1 + 8 / self.outputs * (self.group_count > 1)),
            weight_bytes=work.calls * weight_bytes * (4 if weight_bytes > machine.cache_bytes else 1),
            calls=work.calls * self.group_count,
            launches=work.calls * (copied * self.group_count),
            traffic_bytes=work.cells * (op.channels * itemsize * 2 * (copied + late_bias))
            + work.calls * window_cells * (op.in_channels * itemsize * 2 * (not work.dense)),
            shapes=work.shapes,
        )
        return self.with_groups(cost, work.calls, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        window, stride = windows[0].contiguous(), self.op.stride
        if into is None and self.outputs == self.op.channels:
            (group,) = self.groups(lookup, prepared)
            return convolve(window, group.form, group.bias, stride)
        into = self.target(box, into, window)
        for group in self.groups(lookup, prepared):
            into[..., group.outputs] = convolve(window, group.form, group.bias, stride)
            del group
        return into
