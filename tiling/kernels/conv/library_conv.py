"""Convolution by the device's library: cuDNN, oneDNN or Metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...device.machine import MIB, Machine, Rate
from ...graph.ops.base import Figure, Op
from ...graph.ops.conv import Conv
from ...graph.span import Box, Size
from ...graph.weight import Lookup
from ..base import Cost, Work, rounded_up
from .filters import ConvKernel

_WAVE_OUTPUTS = 128 * 128  # about as many as one multiprocessor of a GPU computes at a time


def needs_contiguous_filters(device: torch.device) -> bool:
    """Say whether the library may silently misread any other filters, as Metal does (pytorch/pytorch#192212)."""
    return device.type == "mps"


def library_form(filters: Tensor) -> Tensor:
    """Return filters [out, kt, kh, kw, in] as [out, in, ...], without the time axis if kt is 1.

    The result is a channels-last view wherever the library can read one.
    """
    if filters.shape[1] == 1:
        filters = filters[:, 0]
    form = filters.movedim(-1, 1)
    return form.clone(memory_format=torch.contiguous_format) if needs_contiguous_filters(form.device) else form


def convolve(window: Tensor, form: Tensor, bias: Tensor | None, stride: Size) -> Tensor:
    """Convolve a contiguous window [T, H, W, in], without padding, into a contiguous block [t, h, w, out]."""
    is_2d = form.ndim == 4
    steps: tuple[int, ...]
    if is_2d:  # the frames serve as the batch
        batch = window.permute(0, 3, 1, 2)
        steps = stride[1:]
    else:
        batch = window[None].permute(0, 4, 1, 2, 3)
        steps = stride
    if batch.is_cpu:  # left to itself, torch copies out all the patches of a short tile, at a third of the speed
        padding = (0,) * len(steps)
        dilation = (1,) * len(steps)
        result = torch.mkldnn_convolution(batch, form, bias, padding, steps, dilation, 1)
    elif is_2d:
        result = functional.conv2d(batch, form, bias, steps)
    else:
        result = functional.conv3d(batch, form, bias, steps)
    block = result.permute(0, 2, 3, 1) if is_2d else result[0].permute(1, 2, 3, 0)
    if block.is_meta:  # a dry run answers channels-first, where the library that it stands for answers channels-last
        return result.as_strided(block.shape, [math.prod(block.shape[axis + 1 :]) for axis in range(4)])
    return block.contiguous()


def packed_outputs(outputs: int) -> int:
    """Return the most channels to which oneDNN may pad `outputs`. It fills whole blocks of one to four registers."""
    return max(rounded_up(outputs, block) for block in (16, 32, 48, 64) if block < outputs + 16)


def repacked_bytes(op: Conv, outputs: int, taps: int, machine: Machine) -> int:
    """Return the size of the padded copy of the filters that oneDNN makes at every call, or 0 on a GPU."""
    if not machine.is_cpu:
        return 0
    return packed_outputs(outputs) * rounded_up(op.in_channels, 32) * taps * machine.itemsize


def workspace_bytes(op: Conv, window_cells: Figure, machine: Machine) -> Figure:
    """Return the size of oneDNN's workspace, with the copy that it may make of an input that does not fill registers.

    On a GPU this is 0, because `Machine.usable_share` leaves room for the library's workspace.
    """
    if not machine.is_cpu:
        return 0
    thread_bytes = machine.threads * MIB // 4
    if machine.itemsize < 4 or op.in_channels % 16 != 0:
        return thread_bytes + window_cells * op.in_channels * machine.itemsize
    return thread_bytes


def transposes_results(machine: Machine) -> bool:
    """Say whether `convolve` may have to copy a result that the library returns channels-first."""
    return machine.device.type not in ("cpu", "cuda", "meta") or (machine.dtype == torch.float64 and not machine.is_cpu)


def padded_flops(op: Conv, machine: Machine) -> int:
    """Return the FLOPs for one cell, with the channels rounded up: a few take as long as a register or tensor core."""
    # These widths are assumed: an AVX2 register's floats, or a tensor core's tile. Inputs are read in smaller groups.
    vector_width = 8 if machine.is_cpu else 32
    outputs = rounded_up(op.channels, vector_width)
    inputs = rounded_up(op.in_channels, vector_width // 4)
    return 2 * math.prod(op.filter_size) * outputs * inputs


def idle_flops(op: Conv, machine: Machine) -> float:
    """Return the FLOPs that a GPU could have done while it finishes a convolution, whose last wave is half empty.

    This is what makes a small tile of a wide layer slow, however little the launch takes.
    """
    return machine.multiprocessors * _WAVE_OUTPUTS / 2 * (2 * op.products_per_output)


def grouping_slowdown(kernel: ConvKernel) -> float:
    """Return the factor by which the library's work grows when the output channels are split into groups."""
    return 1 + 8 / kernel.outputs if kernel.group_count > 1 else 1.0


@dataclass(frozen=True)
class LibraryConv(ConvKernel):
    """A convolution in one call of the device's library for each group of filters."""

    name = "library"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["LibraryConv"]:
        if not isinstance(op, Conv):
            return
        dims = 3 if op.filter_size[0] > 1 else 2
        if dims in machine.library_dims:
            yield from cls(op, machine.dtype).variants(machine, scratch_bytes)

    def nominal_rate(self, machine: Machine) -> Rate:
        if machine.is_cpu:
            return Rate(6e11 / machine.itemsize, weight_bytes_per_second=5e9, seconds_per_call=8e-5)
        return Rate(1.5e14, machine.memory_bytes_per_second, 4.5 * machine.seconds_per_launch)

    def form(self, filters: Tensor) -> Tensor:
        return library_form(filters)

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        if needs_contiguous_filters(machine.device):
            return outputs * self.op.products_per_output * machine.itemsize
        return 0

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        return repacked_bytes(self.op, outputs, math.prod(self.op.filter_size), machine)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        itemsize = machine.itemsize
        window_cells = work.window_cells(op.reach)

        # The library reads only a contiguous window, and returns a new tensor, which may have to be copied into place.
        window_copies = 0 if work.dense else 1
        result_copies = 1 if work.buffered or self.group_count > 1 else 0
        transposed_copies = 1 if transposes_results(machine) else 0
        held_elements = (
            result_copies * self.outputs * work.box_cells
            + window_copies * op.in_channels * window_cells
            + transposed_copies * self.outputs * work.box_cells
        )

        bias_passes = 1 if op.bias is not None and not machine.is_cpu else 0  # torch adds the bias after cuDNN
        result_traffic_bytes = work.cells * (op.channels * itemsize * 2 * (result_copies + bias_passes))
        window_traffic_bytes = work.calls * window_cells * (op.in_channels * itemsize * 2 * window_copies)
        weight_bytes = op.products_per_output * op.channels * itemsize
        calls = work.calls * self.group_count
        cost = Cost(
            scratch_bytes=held_elements * itemsize + workspace_bytes(op, window_cells, machine),
            flops=work.cells * (2 * op.products_per_output * op.channels),
            work=work.cells * padded_flops(op, machine) * grouping_slowdown(self) + calls * idle_flops(op, machine),
            weight_bytes=work.calls * weight_bytes * (4 if weight_bytes > machine.cache_bytes else 1),
            calls=calls,
            launches=calls * result_copies,
            traffic_bytes=result_traffic_bytes + window_traffic_bytes,
            shapes=work.shapes,
        )
        return self.with_groups(cost, work.calls, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        window = windows[0].contiguous()
        stride = self.op.stride
        if into is None and self.outputs == self.op.channels:
            (group,) = self.groups(lookup, prepared)
            return convolve(window, group.form, group.bias, stride)
        into = self.target(box, into, window)
        for group in self.groups(lookup, prepared):
            into[..., group.outputs] = convolve(window, group.form, group.bias, stride)
            del group
        return into
