"""Adjoints: the ways to take a gradient back through one layer, each with what it costs.

A convolution's adjoint is another convolution, which runs on the usual kernels. Any other operation gets its adjoint
from autograd, through its `formula`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device.machine import MIB, Machine
from ..device.seconds import Seconds
from ..graph.ops.base import Figure, Op
from ..graph.ops.conv import Conv
from ..graph.ops.norm import NormSiLU
from ..graph.span import POINTWISE, Box, Span, size_of, whole, within
from ..graph.weight import Lookup, Weight
from ..graph.windows import Window, needed_box, zero_outside
from .base import Kernel, Lengths, Work, chunk_size, chunks

_SHAPE_USES = 4  # a library plans each shape once, and alike layers and the steps of an optimisation share that time


class Price(NamedTuple):
    """What it takes to run a kernel or an adjoint on all of a layer's tiles."""

    seconds: Seconds = Seconds()
    scratch_bytes: Figure = 0  # the most that one tile allocates besides its results
    flops: Figure = 0


def kernel_price(kernel: Kernel[Any], work: Work, machine: Machine) -> Price:
    cost = kernel.cost(work, machine)
    seconds = kernel.seconds(cost, work, machine) + Seconds(cost.shapes * (machine.seconds_per_shape / _SHAPE_USES))
    return Price(seconds, cost.scratch_bytes, cost.flops)


class Adjoint(ABC):
    """One way from the gradient of a layer's box to those of its inputs. Like a kernel, it is plain data."""

    kernel: Kernel[Any] | None = None  # one that it runs, and that has to be prepared
    reads_inputs = False  # it needs the values of the layer's inputs

    @abstractmethod
    def price(self, work: Work, machine: Machine) -> Price:
        """Return what it takes for the boxes of the layer's `work`."""

    @abstractmethod
    def run(
        self, lookup: Lookup, prepared: Any, box: Box, gradient: Tensor, windows: list[Window], inputs: list[Tensor]
    ) -> list[Tensor]:
        """Return the gradient of the cells inside each window. `inputs` holds those cells, if it reads them."""


class SumAdjoint(Adjoint):
    """Hands the gradient of a plain sum to both its inputs, as one and the same tensor."""

    def price(self, work: Work, machine: Machine) -> Price:
        return Price()

    def run(
        self, lookup: Lookup, prepared: Any, box: Box, gradient: Tensor, windows: list[Window], inputs: list[Tensor]
    ) -> list[Tensor]:
        return [gradient, gradient]


@dataclass(frozen=True, kw_only=True)
class TransposedConv(Conv):
    """The convolution with the filters of `forward` mirrored, and their inputs and outputs swapped."""

    forward: Conv

    @staticmethod
    def of(op: Conv) -> "TransposedConv":
        t, y, x = (Span(taps) for taps in op.filter_size)
        return TransposedConv(op.in_channels, op.channels, op.weight, None, (t, y, x), forward=op)

    def filters(self, stored: Tensor, outputs: slice) -> Tensor:
        filters = self.forward.filters(stored, slice(0, self.in_channels))
        return filters[..., outputs].flip(1, 2, 3).transpose(0, 4).contiguous()

    def filter_bytes(self, outputs: int, itemsize: int) -> int:
        return self.forward.filter_bytes(self.in_channels, itemsize) + 2 * outputs * self.products_per_output * itemsize


@dataclass(frozen=True)
class ConvAdjoint(Adjoint):
    """Runs a `TransposedConv` over the gradient, with zeros around it and, for a stride, between its cells."""

    op: Conv
    kernel: Kernel[Any]

    @staticmethod
    def transposed_work(op: Conv, work: Work) -> Work:
        """Return the work of the transposed convolution, whose boxes are the windows of `op`."""
        lengths = [
            Lengths(span.window(most), total * span.stride + boxes * (span.taps - span.stride), boxes, kinds)  # type: ignore[type-var]
            for span, (most, total, boxes, kinds) in zip(op.reach, work.lengths, strict=True)
        ]
        return Work(lengths, dense=op.reach != POINTWISE)

    def price(self, work: Work, machine: Machine) -> Price:
        transposed = self.transposed_work(self.op, work)
        seconds, scratch_bytes, flops = kernel_price(self.kernel, transposed, machine)
        cell_bytes = self.op.channels * machine.itemsize
        seconds += Seconds(device=2 * transposed.cells * cell_bytes / machine.memory_bytes_per_second)
        return Price(seconds, scratch_bytes + transposed.window_cells(self.kernel.op.spans[0]) * cell_bytes, flops)

    def run(
        self, lookup: Lookup, prepared: Any, box: Box, gradient: Tensor, windows: list[Window], inputs: list[Tensor]
    ) -> list[Tensor]:
        (window,) = windows
        # Zero padding passes no gradient on, so its cells are not computed.
        t, y, x = (inside if span.mode == "zeros" else padded for span, padded, inside in zip(*window, strict=True))
        computed = t, y, x
        result = self.kernel.run(lookup, prepared, computed, None, self._among_zeros(gradient, window.box, computed))
        return [window._replace(box=computed).folded(result)]

    def _among_zeros(self, gradient: Tensor, read: Box, computed: Box) -> Tensor:
        """Return the window of the transposed convolution. Each cell of the gradient lies where its filter started."""
        if self.op.reach == POINTWISE:
            return gradient
        lengths = []
        places = []
        for span, cells, outputs in zip(self.op.reach, read, computed, strict=True):
            origin = outputs.start - (span.taps - 1)
            lengths.append(outputs.stop - origin)
            places.append(slice(cells.start - origin, cells.stop - (span.taps - 1) - origin, span.stride))
        place = places[0], places[1], places[2]
        window = gradient.new_empty(*lengths, self.op.channels)
        if self.op.stride == (1, 1, 1):
            zero_outside(window, place)
        else:
            window.zero_()
        window[place] = gradient
        return window


@dataclass(frozen=True)
class FormulaAdjoint(Adjoint):
    """Runs an operation's `formula` under autograd and goes back through it, a chunk of the box at a time."""

    op: Op
    input_channels: tuple[int, ...]
    dtype: torch.dtype  # the dtype that it computes in
    chunk_bytes: float

    @staticmethod
    def of(op: Op, input_channels: tuple[int, ...], machine: Machine, scratch_bytes: float) -> "FormulaAdjoint":
        """Return the adjoint in the machine's dtype where that loses nothing, and else in at least float32."""
        sums_widely = op.linear or (isinstance(op, NormSiLU) and machine.fused_norm)
        chunk_bytes = min(scratch_bytes, 2 * machine.chunk_bytes, 2 * machine.cache_bytes)
        return FormulaAdjoint(op, input_channels, machine.dtype if sums_widely else machine.wide, chunk_bytes)

    @property
    def reads_inputs(self) -> bool:  # type: ignore[override]
        return not self.op.linear

    @property
    def _cell_bytes(self) -> int:
        """The most memory that each cell of a chunk takes. A single cell may stand for a whole group of others."""
        largest_elements = max(
            max(
                self.op.channels * math.prod(span.up for span in spans),
                channels * math.prod(max(span.taps, span.stride) for span in spans),
            )
            for spans, channels in zip(self.op.spans, self.input_channels, strict=True)
        )
        return (self.op.formula_copies * largest_elements + 8) * self.dtype.itemsize

    def _chunk_cells(self, frame_cells: Figure) -> Figure:
        return frame_cells if self.op.whole_frames else max(1, self.chunk_bytes // self._cell_bytes)

    def price(self, work: Work, machine: Machine) -> Price:
        _, height, width = work.lengths
        cells = self._chunk_cells(height.most * width.most)
        weight_bytes = sum(weight.elements for weight in self.op.weights) * (64 if self.op.linear else 8)
        library_bytes = machine.threads * MIB // 16 if machine.is_cpu else 0
        scratch_bytes = np.minimum(work.box_cells, cells) * self._cell_bytes + weight_bytes + library_bytes
        traffic_bytes = work.cells * (self.op.formula_copies * self.op.channels * self.dtype.itemsize)
        launches = 30 * work.chunks(cells)
        seconds = Seconds(launches * machine.seconds_per_launch, traffic_bytes / machine.memory_bytes_per_second)
        return Price(seconds, scratch_bytes, 2 * work.cells * self.op.cell_flops)

    def run(
        self, lookup: Lookup, prepared: Any, box: Box, gradient: Tensor, windows: list[Window], inputs: list[Tensor]
    ) -> list[Tensor]:
        shapes = [(*size_of(each.box), channels) for each, channels in zip(windows, self.input_channels, strict=True)]
        if self.reads_inputs:
            padded = [window.padded(cells) for window, cells in zip(windows, inputs, strict=True)]
        else:
            padded = [gradient.new_zeros(()).expand(shape) for shape in shapes]
        is_pointwise = all(spans == POINTWISE for spans in self.op.spans)  # then each cell is written just once
        totals = [gradient.new_empty(shape) if is_pointwise else gradient.new_zeros(shape) for shape in shapes]

        size = size_of(box)
        origin = within(whole(size), box)  # the clip's corner, in the box's coordinates
        for part in chunks(size, chunk_size(size, int(self._chunk_cells(size[1] * size[2])))):
            part_box = within(part, origin)
            places = [within(needed_box(part_box, window.spans), window.box) for window in windows]
            chunk_windows = [window[place] for window, place in zip(padded, places, strict=True)]
            found = self._through_formula(lookup, part_box, gradient[part], chunk_windows)
            for total, place, chunk in zip(totals, places, found, strict=True):
                if is_pointwise:
                    total[place] = chunk
                else:
                    total[place].add_(chunk)
            del found, chunk
        return [window.folded(total) for window, total in zip(windows, totals, strict=True)]

    def _through_formula(self, lookup: Lookup, box: Box, gradient: Tensor, windows: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradients of these windows, given that of the box."""

        def converted(weight: Weight, /) -> Tensor:
            tensor = lookup(weight)
            # Autograd refuses to save a tensor that was made under inference mode.
            return tensor.to(tensor.dtype if weight.indices else self.dtype, copy=tensor.is_inference())

        with torch.enable_grad():
            leaves = [window.detach().to(self.dtype).requires_grad_() for window in windows]
            result = self.op.formula(converted, box, *leaves)
            return torch.autograd.grad(result, leaves, gradient.to(self.dtype), materialize_grads=True)
