"""Linear layers and gated MLPs, in chunks of cells, so that their wide middles never exist for a whole tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..device.machine import Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.ops.resample import spread
from ..graph.ops.transformer import AddLinear, GatedMLP, Linear, Norm
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from .base import Cost, Kernel, Work, chunk_size, chunks
from .norm import norm_constants, normalise
from .patch_conv import matmul_rate, matmul_scratch_bytes

_FEWEST_CELLS = 2048  # in a chunk, if there is room: fewer would not repay reading the weights


class Matmuls:
    """The dtype and the library that a kernel multiplies with. A processor that only emulates half precision is
    many times faster in float32, even though the weights are widened at each use."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.dtype = machine, machine.dtype if machine.native else machine.wide

    @property
    def rate(self) -> Rate:
        measured = self.machine.rates.get("patches" if self.machine.native else "float32 patches")
        return measured or matmul_rate(self.machine, self.dtype)

    def scratch_bytes(self, *weight_elements: int) -> Figure:
        """For these weights, whatever the number of cells."""
        widened = (self.dtype != self.machine.dtype) * sum(weight_elements) * self.dtype.itemsize
        return widened * 1.1 + matmul_scratch_bytes(self.machine, self.dtype, max(weight_elements))

    def cells(self, cell_bytes: float, scratch_bytes: float) -> int:
        """In one chunk."""
        useful_bytes = min(self.machine.chunk_bytes, max(self.machine.cache_bytes, _FEWEST_CELLS * cell_bytes))
        return max(1, int(min(scratch_bytes, useful_bytes) / cell_bytes))


class Normer:
    """A `Norm` with its tensors at hand. A CPU would copy half precision to float32 for each of its steps."""

    def __init__(self, norm: Norm, lookup: Lookup, like: Tensor, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.inner = torch.promote_types(dtype, torch.float32) if like.is_cpu else dtype
        self.constants = norm_constants(norm.gain.elements, norm.eps, like.device, self.inner)
        self.gain = lookup(norm.gain).to(self.inner)
        self.shift = lookup(norm.shift).to(self.inner) if norm.shift else None

    def __call__(self, block: Tensor) -> Tensor:
        """A new, contiguous tensor."""
        result = block.new_empty(block.shape, dtype=self.inner)
        normalise(
            block if block.dtype == self.inner else result.copy_(block), result, self.constants, self.gain, self.shift
        )
        return result.to(self.dtype)


def norm_bytes(width: int, machine: Machine) -> int:
    """For each cell, with the result."""
    return width * (machine.itemsize + machine.wide.itemsize * (machine.is_cpu or not machine.native)) + 16


@dataclass(frozen=True)
class ChunkedLinear(Kernel[Linear]):
    dtype: torch.dtype
    cells: int  # of its input, in one chunk

    name = "linear"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedLinear"]:
        if isinstance(op, Linear):
            matmuls = Matmuls(machine)
            yield cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    @staticmethod
    def _cell_bytes(op: Linear, machine: Machine) -> int:
        outputs, inputs = op.weight.shape
        return norm_bytes(inputs, machine) + outputs * (machine.itemsize + (not machine.native) * 4)

    def rate(self, machine: Machine) -> Rate:
        return Matmuls(machine).rate

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, (outputs, inputs) = self.op, self.op.weight.shape
        # Where a tile ends inside an input cell's outputs, both tiles make them all.
        read = math.prod(
            (lengths.total + (span.up - 1) * lengths.boxes * isinstance(op, AddLinear)) / span.up
            for span, lengths in zip(op.reach, work.lengths, strict=True)
        )
        pieces, flops = np.maximum(work.calls, read / self.cells), read * (2 * op.weight.elements)
        held = np.minimum(work.window_cells(op.reach), self.cells) * self._cell_bytes(op, machine)
        return Cost(
            scratch_bytes=held + Matmuls(machine).scratch_bytes(op.weight.elements, outputs) + 16 * inputs,
            flops=flops,
            work=flops,
            weight_bytes=pieces * op.weight.elements * machine.itemsize,
            launches=pieces * 6,
            traffic_bytes=read * (4 * outputs + 2 * inputs) * machine.itemsize,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op, (*added, window) = self.op, windows
        into = window.new_empty(*size_of(box), op.channels) if into is None else into
        weight, bias = lookup(op.weight).to(self.dtype), lookup(op.bias).to(self.dtype)
        normed = op.norm and Normer(op.norm, lookup, window, self.dtype)
        for part in chunks(window.shape, chunk_size(window.shape, self.cells)):
            rows = (
                normed(window[part]) if normed else window[part].to(self.dtype, memory_format=torch.contiguous_format)
            )
            deep = functional.linear(rows.contiguous(), weight, bias).to(into.dtype)
            made, within = self._made_from(part, box)
            for source, *base, target in spread(
                deep, [each[within] for each in (*added, into)], made, op.reach, op.order
            ):
                torch.add(base[0], source, out=target) if base else target.copy_(source)
            del rows, deep, source
        return into

    def _made_from(self, part: Box, box: Box) -> tuple[Any, Any]:
        """The part of `box` that this part of its window makes: in the clip's coordinates, and in the box's own."""
        made = []
        for cells, wanted, span in zip(part, box, self.op.reach, strict=True):
            first = span.needs(wanted.start, wanted.stop)[0]
            lo, hi = ((first + end) * span.up - span.drop for end in (cells.start, cells.stop))
            made.append(slice(max(lo, wanted.start), min(hi, wanted.stop)))
        return tuple(made), tuple(slice(m.start - b.start, m.stop - b.start) for m, b in zip(made, box, strict=True))


@dataclass(frozen=True)
class ChunkedMLP(Kernel[GatedMLP]):
    dtype: torch.dtype
    cells: int

    name = "MLP"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedMLP"]:
        if isinstance(op, GatedMLP):
            matmuls = Matmuls(machine)
            yield cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    @staticmethod
    def _cell_bytes(op: GatedMLP, machine: Machine) -> int:
        return norm_bytes(op.channels, machine) + 2 * op.gate.shape[0] * Matmuls(machine).dtype.itemsize

    def rate(self, machine: Machine) -> Rate:
        return Matmuls(machine).rate

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, pieces, elements = self.op, work.chunks(self.cells), self.op.gate.elements
        held = np.minimum(work.box_cells, self.cells) * self._cell_bytes(op, machine)
        return Cost(
            scratch_bytes=held + Matmuls(machine).scratch_bytes(*[elements] * 3) + 16 * op.channels,
            flops=work.cells * (6 * elements),
            work=work.cells * (6 * elements),
            weight_bytes=pieces * (3 * elements * machine.itemsize),
            launches=pieces * 10 + work.calls * 2,
            traffic_bytes=work.cells * ((8 * op.gate.shape[0] + 10 * op.channels) * machine.itemsize),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op, (block,) = self.op, windows
        into = block.new_empty(block.shape) if into is None else into
        gate, up, down = (lookup(weight).to(self.dtype) for weight in (op.gate, op.up, op.down))
        normed = Normer(op.norm, lookup, block, self.dtype)
        for part in chunks(block.shape, chunk_size(block.shape, self.cells)):
            rows = normed(block[part])
            hidden = functional.silu(functional.linear(rows, gate), inplace=True).mul_(functional.linear(rows, up))
            del rows
            torch.add(block[part], functional.linear(hidden, down).to(block.dtype), out=into[part])
            del hidden
        return into
