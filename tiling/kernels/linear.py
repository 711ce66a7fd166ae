"""Linear layers and gated MLPs, in chunks of cells, so that their wide hidden values never exist for a whole tile."""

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
from .conv.patch_conv import matmul_rate, matmul_scratch_bytes
from .norm import norm_constants, normalise

_FEWEST_CELLS = 2048  # a chunk has at least so many if there is room, as fewer would not repay reading the weights


class Matmuls:
    """The dtype, the speed and the scratch of matrix products on one machine.

    A processor that only emulates half precision is many times faster in float32, even though the weights are widened
    at each use.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.dtype = machine.dtype if machine.native else machine.wide

    @property
    def rate(self) -> Rate:
        """The measured rate of the patch convolution, which is a matrix product too, or else a nominal rate."""
        measured = self.machine.rates.get("patches" if self.machine.native else "float32 patches")
        return measured or matmul_rate(self.machine, self.dtype)

    def scratch_bytes(self, *weight_elements: int) -> Figure:
        """Return the memory for widening and repacking weights of these sizes, whatever the number of cells."""
        widened_bytes = sum(weight_elements) * self.dtype.itemsize if self.dtype != self.machine.dtype else 0
        return widened_bytes * 1.1 + matmul_scratch_bytes(self.machine, self.dtype, max(weight_elements))

    def cells(self, cell_bytes: float, scratch_bytes: float) -> int:
        """Return the number of cells in one chunk, if each takes `cell_bytes` and all may take `scratch_bytes`."""
        useful_bytes = min(self.machine.chunk_bytes, max(self.machine.cache_bytes, _FEWEST_CELLS * cell_bytes))
        return max(1, int(min(scratch_bytes, useful_bytes) / cell_bytes))


class LoadedNorm:
    """A `Norm` with its tensors looked up, to be called on one chunk after another.

    On a CPU it works in at least float32, because torch would copy half precision to float32 for each of its steps.
    """

    def __init__(self, norm: Norm, lookup: Lookup, like: Tensor, dtype: torch.dtype) -> None:
        self.result_dtype = dtype
        self.working_dtype = torch.promote_types(dtype, torch.float32) if like.is_cpu else dtype
        self.constants = norm_constants(norm.gain.elements, norm.eps, like.device, self.working_dtype)
        self.gain = lookup(norm.gain).to(self.working_dtype)
        self.shift = lookup(norm.shift).to(self.working_dtype) if norm.shift else None

    def __call__(self, block: Tensor) -> Tensor:
        """Return the norm of `block` as a new, contiguous tensor."""
        result = block.new_empty(block.shape, dtype=self.working_dtype)
        source = block if block.dtype == self.working_dtype else result.copy_(block)
        normalise(source, result, self.constants, self.gain, self.shift)
        return result.to(self.result_dtype)


def norm_bytes(width: int, machine: Machine) -> int:
    """Return what a `LoadedNorm` allocates for each cell of `width` channels, its result included."""
    widened_itemsize = machine.wide.itemsize if machine.is_cpu or not machine.native else 0
    return width * (machine.itemsize + widened_itemsize) + 16


@dataclass(frozen=True)
class ChunkedLinear(Kernel[Linear]):
    """A `Linear` or an `AddLinear`, computed a chunk of input cells at a time."""

    dtype: torch.dtype  # the dtype that it multiplies in
    cells: int  # the most input cells in one chunk

    name = "linear"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedLinear"]:
        if isinstance(op, Linear):
            matmuls = Matmuls(machine)
            yield cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    @staticmethod
    def _cell_bytes(op: Linear, machine: Machine) -> int:
        """Return the scratch for each input cell of a chunk: its norm and its product."""
        outputs, inputs = op.weight.shape
        widened_itemsize = 0 if machine.native else 4
        return norm_bytes(inputs, machine) + outputs * (machine.itemsize + widened_itemsize)

    def rate(self, machine: Machine) -> Rate:
        return Matmuls(machine).rate

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        outputs, inputs = op.weight.shape
        read_cells: Figure = 1
        for span, lengths in zip(op.reach, work.lengths, strict=True):
            # Where a tile ends inside an input cell's outputs, both tiles make them all.
            made_twice = (span.up - 1) * lengths.boxes if isinstance(op, AddLinear) else 0
            read_cells = read_cells * ((lengths.total + made_twice) / span.up)
        chunk_count = np.maximum(work.calls, read_cells / self.cells)
        flops = read_cells * (2 * op.weight.elements)
        chunk_bytes = np.minimum(work.window_cells(op.reach), self.cells) * self._cell_bytes(op, machine)
        return Cost(
            scratch_bytes=chunk_bytes + Matmuls(machine).scratch_bytes(op.weight.elements, outputs) + 16 * inputs,
            flops=flops,
            work=flops,
            weight_bytes=chunk_count * op.weight.elements * machine.itemsize,
            launches=chunk_count * 6,
            traffic_bytes=read_cells * (4 * outputs + 2 * inputs) * machine.itemsize,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        *addends, window = windows  # an `AddLinear` has one addend, and a plain `Linear` none
        into = window.new_empty(*size_of(box), op.channels) if into is None else into
        weight = lookup(op.weight).to(self.dtype)
        bias = lookup(op.bias).to(self.dtype)
        norm = LoadedNorm(op.norm, lookup, window, self.dtype) if op.norm else None
        for part in chunks(window.shape, chunk_size(window.shape, self.cells)):
            rows = norm(window[part]) if norm else window[part].to(self.dtype, memory_format=torch.contiguous_format)
            product = functional.linear(rows.contiguous(), weight, bias).to(into.dtype)
            in_clip, in_box = self._made_from(part, box)
            blocks = [block[in_box] for block in (*addends, into)]
            for source, *addend, target in spread(product, blocks, in_clip, op.reach, op.order):
                if addend:
                    torch.add(addend[0], source, out=target)
                else:
                    target.copy_(source)
            del rows, product, source
        return into

    def _made_from(self, part: Box, box: Box) -> tuple[Any, Any]:
        """Return the part of `box` that `part` of its window makes, in the clip's coordinates and in the box's own."""
        in_clip = []
        in_box = []
        for cells, wanted, span in zip(part, box, self.op.reach, strict=True):
            window_start = span.needs(wanted.start, wanted.stop)[0]
            start = max((window_start + cells.start) * span.up - span.drop, wanted.start)
            stop = min((window_start + cells.stop) * span.up - span.drop, wanted.stop)
            in_clip.append(slice(start, stop))
            in_box.append(slice(start - wanted.start, stop - wanted.start))
        return tuple(in_clip), tuple(in_box)


@dataclass(frozen=True)
class ChunkedMLP(Kernel[GatedMLP]):
    """A `GatedMLP`, computed a chunk of cells at a time."""

    dtype: torch.dtype  # the dtype that it multiplies in
    cells: int  # the most cells in one chunk

    name = "MLP"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedMLP"]:
        if isinstance(op, GatedMLP):
            matmuls = Matmuls(machine)
            yield cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    @staticmethod
    def _cell_bytes(op: GatedMLP, machine: Machine) -> int:
        """Return the scratch for each cell of a chunk: its norm, and its products with `gate` and `up`."""
        return norm_bytes(op.channels, machine) + 2 * op.gate.shape[0] * Matmuls(machine).dtype.itemsize

    def rate(self, machine: Machine) -> Rate:
        return Matmuls(machine).rate

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        chunk_count = work.chunks(self.cells)
        matrix_elements = op.gate.elements  # `up` and `down` have as many
        chunk_bytes = np.minimum(work.box_cells, self.cells) * self._cell_bytes(op, machine)
        weight_scratch_bytes = Matmuls(machine).scratch_bytes(matrix_elements, matrix_elements, matrix_elements)
        flops = work.cells * (6 * matrix_elements)
        return Cost(
            scratch_bytes=chunk_bytes + weight_scratch_bytes + 16 * op.channels,
            flops=flops,
            work=flops,
            weight_bytes=chunk_count * (3 * matrix_elements * machine.itemsize),
            launches=chunk_count * 10 + work.calls * 2,
            traffic_bytes=work.cells * ((8 * op.gate.shape[0] + 10 * op.channels) * machine.itemsize),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        (block,) = windows
        into = block.new_empty(block.shape) if into is None else into
        gate, up, down = (lookup(weight).to(self.dtype) for weight in (op.gate, op.up, op.down))
        norm = LoadedNorm(op.norm, lookup, block, self.dtype)
        for part in chunks(block.shape, chunk_size(block.shape, self.cells)):
            rows = norm(block[part])
            hidden = functional.silu(functional.linear(rows, gate), inplace=True)
            hidden.mul_(functional.linear(rows, up))
            del rows
            torch.add(block[part], functional.linear(hidden, down).to(block.dtype), out=into[part])
            del hidden
        return into
