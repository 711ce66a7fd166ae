"""The kernels that run the norm and the sum as programs of our own, compiled by NVRTC.

Where those work they are the only kernels for those two operations, because only they take the bias and the norm
that `Wiring` then gives them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...device.machine import Machine
from ...graph.ops.base import Op
from ...graph.ops.norm import NormSiLU
from ...graph.ops.pointwise import Add
from ...graph.span import Box, size_of, whole
from ...graph.weight import Lookup, Weight
from ..base import AnOp, Cost, Kernel, Work
from . import cuda_programs
from .cuda_programs import Norm


@dataclass(frozen=True)
class _Compiled(Kernel[AnOp]):
    """A kernel that launches one program, which reads each input once and needs no scratch."""

    name = "compiled"
    optional = True

    def cost(self, work: Work, machine: Machine) -> Cost:
        passes = 1 + len(self.op.spans)  # it writes the result and reads each input
        return Cost(launches=3 * work.calls, traffic_bytes=work.cells * (passes * self.op.channels * machine.itemsize))


@dataclass(frozen=True)
class CompiledNorm(_Compiled[NormSiLU]):
    """The bias, the norm and the SiLU in one launch."""

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["CompiledNorm"]:
        if isinstance(op, NormSiLU) and machine.has_programs:
            yield cls(op)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (block,) = windows
        into = block.new_empty(block.shape) if into is None else into
        cuda_programs.norm_silu(block, _optional_weight(lookup, self.op.bias), _norm_arguments(lookup, self.op), into)
        return into


@dataclass(frozen=True)
class CompiledAdd(_Compiled[Add]):
    """The sum of two blocks and a bias in one launch, which may also compute the norm that follows."""

    @staticmethod
    def takes(op: Op, machine: Machine) -> bool:
        """Say whether this kernel runs `op` on this machine, in place of the operation's own code."""
        return machine.has_programs and isinstance(op, Add) and not op.relu

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["CompiledAdd"]:
        if isinstance(op, Add) and cls.takes(op, machine):
            yield cls(op)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        into = torch.empty_like(windows[0], memory_format=torch.contiguous_format) if into is None else into
        main, skip = windows
        cuda_programs.add(main, skip, _optional_weight(lookup, self.op.bias), into, whole(size_of(box)))
        return into

    def run_joined(
        self,
        lookup: Lookup,
        buffer: Tensor,
        block: Box | None,
        norm: NormSiLU,
        into: Tensor | None,
        window: Box | None,
        *windows: Tensor,
    ) -> None:
        """Write the sum to buffer[block], and the norm of buffer[window] to `into`. Either box may be None."""
        main, skip = windows if windows else (None, None)
        bias = _optional_weight(lookup, self.op.bias)
        cuda_programs.add(main, skip, bias, buffer, block, _norm_arguments(lookup, norm), into, window)


def _optional_weight(lookup: Lookup, weight: Weight | None) -> Tensor | None:
    return lookup(weight) if weight else None


def _norm_arguments(lookup: Lookup, op: NormSiLU) -> Norm:
    """Return the norm's eps, gain and shift as the programs take them."""
    return Norm(op.eps, _optional_weight(lookup, op.gain), _optional_weight(lookup, op.shift))
