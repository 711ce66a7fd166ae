"""The RMS norm and its SiLU, in as few torch calls as each device allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    """Say whether a float32 operation can read the machine's dtype as it is. A CPU first copies half precision."""
    return not machine.is_cpu or machine.itemsize >= 4


@dataclass(frozen=True)
class _Norm(Kernel[NormSiLU]):
    def _gain_and_shift(self, lookup: Lookup) -> tuple[Tensor | None, Tensor | None]:
        gain = lookup(self.op.gain).view(-1) if self.op.gain else None
        shift = lookup(self.op.shift) if self.op.shift else None
        return gain, shift


@dataclass(frozen=True)
class TorchNorm(_Norm):
    """The norm in four or five torch calls, which allocate only one number for each cell."""

    name = "torch norm"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["TorchNorm"]:
        if isinstance(op, NormSiLU) and not machine.has_programs and _mixes_dtypes_freely(machine):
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
        normalise(windows[0], into, prepared, *self._gain_and_shift(lookup))
        return functional.silu(into, inplace=True)


class NormConstants(NamedTuple):
    """The two scalars that `normalise` needs, as tensors on the device, so that they are made only once."""

    floor: Tensor  # sqrt(channels * eps), in at least float32
    zero: Tensor


def norm_constants(channels: int, eps: float, device: torch.device, dtype: torch.dtype) -> NormConstants:
    floor = torch.full((), (channels * eps) ** 0.5, device=device, dtype=torch.promote_types(dtype, torch.float32))
    return NormConstants(floor, torch.zeros((), device=device, dtype=dtype))


def normalise(block: Tensor, into: Tensor, constants: NormConstants, gain: Tensor | None, shift: Tensor | None) -> None:
    """Write the RMS norm of `block` over its last axis to `into`, which may be `block`. A shift needs a gain.

    x / sqrt(mean of x^2 + eps) is computed as x * sqrt(channels) / hypot(length of x, floor). Lengths are at least
    float32, because squares of activations overflow float16.
    """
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
    """The norm for half precision on a CPU. It computes in float32, in chunks that stay in the cache."""

    cells: int  # the most cells in one chunk

    name = "float32 norm"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["WideNorm"]:
        if isinstance(op, NormSiLU) and not machine.has_programs and not _mixes_dtypes_freely(machine):
            chunk_bytes = min(scratch_bytes, machine.threads * MIB)
            yield cls(op, cells=max(1, int(chunk_bytes / (4 * op.channels))))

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
        gain, shift = (None if vector is None else vector.float() for vector in self._gain_and_shift(lookup))
        for part in chunks(block.shape, chunk_size(block.shape, self.cells)):
            wide = block[part].float()
            normalise(wide, wide, prepared, gain, shift)
            into[part] = functional.silu(wide, inplace=True)
            del wide
        return into


@dataclass(frozen=True)
class FusedNorm(_Norm):
    """The norm in two calls where torch has a fused RMS norm, as on CUDA from 2.9 on. It takes one more block."""

    name = "fused norm"
    optional = True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["FusedNorm"]:
        if isinstance(op, NormSiLU) and not machine.has_programs and machine.fused_norm:
            yield cls(op)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(machine.memory_bytes_per_second / 4, seconds_per_call=2 * machine.seconds_per_launch)

    def cost(self, work: Work, machine: Machine) -> Cost:
        cell_bytes = self.op.channels * machine.itemsize
        blocks = 1 if work.dense else 2  # torch first copies a window that is not contiguous
        copy_passes = 0 if work.dense else 2
        shift_passes = 2 if self.op.shift else 0
        return Cost(
            scratch_bytes=work.box_cells * (blocks * cell_bytes + machine.wide.itemsize),
            work=work.cells * cell_bytes,
            calls=work.calls,
            traffic_bytes=work.cells * cell_bytes * (copy_passes + shift_passes),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        gain, shift = self._gain_and_shift(lookup)
        normed = functional.rms_norm(windows[0], [self.op.channels], gain, self.op.eps)
        if shift is not None:
            normed.add_(shift)
        return torch.ops.aten.silu.out(normed, out=normed if into is None else into)
