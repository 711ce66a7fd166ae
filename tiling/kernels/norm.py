"""The norm in as few torch calls as each device allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..device.machine import MIB, Machine, Rate
from ..graph.ops.base import Op
from ..graph.ops.norm import NormSiLU
from ..graph.span import Box
from ..graph.weight import Lookup
from .base import Cost, Kernel, Work, chunk_size, chunks


def _mixes_dtypes_freely(machine: Machine) -> bool:
    """A CPU first copies every half-precision operand of a float32 operation."""
    return not machine.is_cpu or machine.itemsize >= 4


@dataclass(frozen=True)
class _Norm(Kernel[NormSiLU]):
    def _vectors(self, lookup: Lookup) -> tuple[Tensor | None, Tensor | None]:
        gain, shift = self.op.gain, self.op.shift
        return lookup(gain).view(-1) if gain else None, lookup(shift) if shift else None


@dataclass(frozen=True)
class TorchNorm(_Norm):
    """Four or five calls, which allocate only one number for each cell."""

    name = "torch norm"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["TorchNorm"]:
        if isinstance(op, NormSiLU) and not machine.triton and _mixes_dtypes_freely(machine):
            yield cls(op)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(machine.memory_bytes_per_second / 7, seconds_per_call=5 * machine.seconds_per_launch)

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return norm_constants(self.op.channels, self.op.eps, machine.device, machine.dtype)

    def cost(self, work: Work, machine: Machine) -> Cost:
        return Cost(
            scratch_bytes=work.box_cells * machine.wide.itemsize + 64,
            work=work.cells * (self.op.channels * machine.itemsize),
            calls=work.calls,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        into = windows[0].new_empty(windows[0].shape) if into is None else into
        normalise(windows[0], into, prepared, *self._vectors(lookup))
        return functional.silu(into, inplace=True)


def norm_constants(channels: int, eps: float, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    floor = torch.full((), (channels * eps) ** 0.5, device=device, dtype=torch.promote_types(dtype, torch.float32))
    return floor, torch.zeros((), device=device, dtype=dtype)


def normalise(
    block: Tensor, into: Tensor, constants: tuple[Tensor, Tensor], gain: Tensor | None, shift: Tensor | None
) -> None:
    """x / sqrt(mean of x^2 + eps) is x * sqrt(channels) / hypot(length of x, floor). Lengths are at least float32,
    because squares of activations overflow float16."""
    floor, zero = constants
    lengths = torch.linalg.vector_norm(block, dim=-1, keepdim=True, dtype=floor.dtype).hypot_(floor)
    scale = block.shape[-1] ** 0.5
    if gain is None and block.is_cpu:  # a CPU vectorises no call that broadcasts two operands
        torch.div(block, lengths.div_(scale), out=into)
    elif gain is None:
        torch.addcdiv(zero, block, lengths, value=scale, out=into)
    else:
        torch.div(block, lengths, out=into)
        torch.addcmul(zero if shift is None else shift, into, gain, value=scale, out=into)


@dataclass(frozen=True)
class WideNorm(_Norm):
    """For half precision on a CPU: in float32, in chunks that stay in the cache."""

    cells: int

    name = "float32 norm"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["WideNorm"]:
        if isinstance(op, NormSiLU) and not machine.triton and not _mixes_dtypes_freely(machine):
            yield cls(op, max(1, int(min(scratch_bytes, machine.threads * MIB) / (4 * op.channels))))

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return norm_constants(self.op.channels, self.op.eps, machine.device, torch.float32)

    def cost(self, work: Work, machine: Machine) -> Cost:
        channels = self.op.channels
        return Cost(
            scratch_bytes=np.minimum(work.box_cells, self.cells) * 4 * (channels + 1) + 8 * channels + 64,
            launches=10 * work.chunks(self.cells),
            traffic_bytes=work.cells * (16 * channels),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (block,) = windows
        into = block.new_empty(block.shape) if into is None else into
        gain, shift = (None if vector is None else vector.float() for vector in self._vectors(lookup))
        for part in chunks(block.shape, chunk_size(block.shape, self.cells)):
            wide = block[part].float()
            normalise(wide, wide, prepared, gain, shift)
            into[part] = functional.silu(wide, inplace=True)
            del wide
        return into


@dataclass(frozen=True)
class FusedNorm(_Norm):
    """Two calls where torch has a fused RMS norm, as on CUDA from 2.9 on, at the cost of one more block."""

    name, optional = "fused norm", True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["FusedNorm"]:
        if isinstance(op, NormSiLU) and not machine.triton and machine.fused_norm:
            yield cls(op)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(machine.memory_bytes_per_second / 4, seconds_per_call=2 * machine.seconds_per_launch)

    def cost(self, work: Work, machine: Machine) -> Cost:
        cell_bytes = self.op.channels * machine.itemsize
        return Cost(
            scratch_bytes=work.box_cells * ((1 if work.dense else 2) * cell_bytes + machine.wide.itemsize),
            work=work.cells * cell_bytes,
            calls=work.calls,
            traffic_bytes=work.cells * cell_bytes * ((0 if work.dense else 2) + (2 if self.op.shift else 0)),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        gain, shift = self._vectors(lookup)
        normed = functional.rms_norm(windows[0], [self.op.channels], gain, self.op.eps)
        if shift is not None:
            normed.add_(shift)
        return torch.ops.aten.silu.out(normed, out=normed if into is None else into)
