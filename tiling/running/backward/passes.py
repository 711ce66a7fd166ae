"""The forward and the backward pass of one batch item, segment by segment.

The forward pass keeps the whole value at each cut. The backward pass takes the segments in reverse, computes each tile
again from the value before it, and stores that value's gradient in its place.
"""

import math
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from ...device.copier import Copier
from ...graph.graph import demand
from ...graph.span import Box, size_of, within
from ...graph.weight import Lookup
from ...graph.windows import zero_outside
from ...planning.backward.tiles import Tiles
from ...planning.plan import Plan
from ..executor import Reader
from ..slab import Slab
from .layers import Boxes, SegmentLayers
from .overlap_add import OverlapAdd

Kept = dict[int, Slab]  # the values at the cuts, by their numbers


class Passes:
    """Runs a plan's passes. Both are generators that yield after each tile, and must be run under `no_grad`."""

    def __init__(self, plan: Plan, lookup: Lookup, copier: Copier) -> None:
        assert plan.backward is not None
        self.plan = plan
        self.lookup = lookup
        self.copier = copier
        self.graph = plan.graph
        self.machine = plan.machine
        self.boxes = demand(self.graph, plan.request.box)
        self.segments = [(each.values, Tiles(self.graph, self.boxes, each.values, each.tile)) for each in plan.segments]
        self.tile_counts = [len(tiles) for _, tiles in self.segments]
        self._waiting_device = torch.device("cpu") if plan.backward.parked else self.machine.device

    def forward(self, reader: Reader, kept: Kept, output: Tensor | None) -> Generator[None, None, None]:
        """Fill `kept`, and `output` with the requested box. Without an output, the last segment is left out."""
        read = reader
        for values, tiles in self.segments if output is not None else self.segments[:-1]:
            end = values[-1]
            if output is not None and end == self.graph.last:
                target = Slab(output, self.boxes[end])
            else:
                shape = *size_of(self.boxes[end]), self.graph.channels[end]
                tensor = torch.empty(shape, dtype=self.machine.dtype, device=self._waiting_device)
                kept[end] = target = Slab(tensor, self.boxes[end])
            layers = SegmentLayers(self.plan, values, self.lookup, backward=False)
            for _, boxes in tiles:
                blocks = self._input_block(values.start - 1, boxes, read)
                layers.forward(boxes, blocks, kept=[end])
                self.copier.copy(target.part(boxes[end]), blocks.pop(end))
                yield
            del layers  # its prepared weights are freed before the next segment's are made
            read = target.part
        self.copier.flush()

    def backward(
        self, reader: Reader, kept: Kept | None, output_gradient: Tensor, input_gradient: Tensor
    ) -> Generator[None, None, None]:
        """Write the gradient of the graph's input to `input_gradient`, which starts as zeros.

        It uses `kept` up. Without that, it first runs the forward pass again.
        """
        if kept is None:
            kept = {}
            yield from self.forward(reader, kept, None)
        gradient = Slab(output_gradient, self.boxes[-1])
        total_scale = 1.0
        for values, tiles in reversed(self.segments):
            start = values.start - 1
            scale = self._scale_for(gradient.tensor)
            total_scale *= scale
            target = kept.pop(start) if start > 0 else Slab(input_gradient[self.boxes[0]], self.boxes[0])
            # The gradient overwrites the kept value, but `sums` gives out only cells that no later tile reads.
            read = target.part if start > 0 else reader
            layers = SegmentLayers(self.plan, values, self.lookup, backward=True)
            sums = OverlapAdd(tiles.input_ranges, self.copier, self._waiting_device)
            for steps, boxes in tiles:
                block = self._tile_gradient(layers, boxes, read, gradient, scale)
                if start == 0 and total_scale != 1:
                    block.div_(total_scale)
                self._store(sums.add(steps, block), target)
                del block
                yield
            del layers
            self.copier.flush()
            # After a layer that takes whole frames, a crop leaves cells that no tile reads.
            zero_outside(target.tensor, within(tiles.input_box, target.box))
            gradient = target

    def _input_block(self, value: int, boxes: Boxes, read: Callable[[Box], Tensor]) -> dict[int, Tensor]:
        return {value: self._loaded(read(boxes[value]), self.machine.dtype)}

    def _loaded(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a contiguous copy of these cells on the device."""
        block = torch.empty(cells.shape, dtype=dtype, device=self.machine.device)
        self.copier.copy(block, cells)
        return block

    def _tile_gradient(
        self, layers: SegmentLayers, boxes: Boxes, read: Callable[[Box], Tensor], gradient: Slab, scale: float
    ) -> Tensor:
        """Compute one tile again, and return the gradient that it gives to the segment's input, in at least float32."""
        machine = self.machine
        end = layers.layers[-1]
        blocks = self._input_block(layers.layers.start - 1, boxes, read)
        layers.forward(boxes, blocks, kept=layers.saved)
        if scale == 1:
            gradients = {end: self._loaded(gradient.part(boxes[end]), machine.dtype)}
        else:
            gradients = {end: self._loaded(gradient.part(boxes[end]), machine.wide).mul_(scale).to(machine.dtype)}
        return layers.backward(boxes, blocks, gradients).to(machine.wide)

    def _store(self, finished: tuple[Tensor, Box] | None, target: Slab) -> None:
        if finished is not None:
            block, box = finished
            if target.tensor.itemsize < block.itemsize:  # rounded on the device, half as much crosses the bus
                block = block.to(target.tensor.dtype)
            self.copier.copy(target.part(box), block)

    def _scale_for(self, gradient: Tensor) -> float:
        """Return the power of two that brings a gradient's peak near 1 in float16, and 1 in any other dtype.

        A loss that is a mean over a clip has gradients of about 1e-8, which float16 would round to zero.
        """
        if self.machine.dtype != torch.float16 or self.machine.is_dry:
            return 1.0
        peak = max(float(gradient.amax()), -float(gradient.amin()))
        _, exponent = math.frexp(peak)  # it is 0 for 0, infinity and NaN
        return 2.0 ** min(-exponent, 100)
