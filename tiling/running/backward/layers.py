"""Taking one tile through a segment's layers, forward and back."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ...graph.span import Box, size_of, within
from ...graph.weight import Lookup
from ...graph.windows import Window
from ...kernels.adjoints import SumAdjoint
from ...planning.plan import Plan

Boxes = dict[int, Box]  # a tile's box of each value
_Part = tuple[Tensor, Box]  # the gradient that one reader gives to a box of a value


class SegmentLayers:
    """A segment's layers with their prepared weights.

    Tensors are passed in dictionaries by value, which the methods empty, so that each is freed after its last use.
    """

    def __init__(self, plan: Plan, layers: range, lookup: Lookup, backward: bool) -> None:
        assert plan.backward is not None
        self.graph = plan.graph
        self.layers = layers
        self.lookup = lookup
        self.kernels = plan.kernels
        self.adjoints = plan.backward.adjoints
        self.readers = plan.wiring.readers
        # The backward pass needs these values, and computes no layer after the last of them.
        self.saved = {
            each for value in layers if self.adjoints[value].reads_inputs for each in self.graph.sources(value)
        }
        self.computed = range(layers.start, max(self.saved, default=0) + 1) if backward else layers

        machine = plan.machine
        self._prepared = {value: self.kernels[value].prepare(lookup, machine) for value in self.computed}
        self._prepared_adjoints: dict[int, Any] = {}
        for value in layers:
            if backward and (kernel := self.adjoints[value].kernel):
                self._prepared_adjoints[value] = kernel.prepare(lookup, machine)

    def forward(self, boxes: Boxes, blocks: dict[int, Tensor], kept: Collection[int]) -> None:
        """Replace the segment's input in `blocks` by the blocks of the values in `kept`."""
        for value in self.computed:
            windows = self._windows(value, boxes)
            padded = list(map(Window.padded, windows, self._inputs(value, boxes, blocks, windows)))
            blocks[value] = self.kernels[value].run(self.lookup, self._prepared[value], boxes[value], None, *padded)
            del padded
            for source in self.graph.sources(value):
                if self.readers[source][-1] == value and source not in kept:
                    blocks.pop(source, None)
        for value in blocks.keys() - kept:
            del blocks[value]

    def backward(self, boxes: Boxes, blocks: dict[int, Tensor], gradients: dict[int, Tensor]) -> Tensor:
        """Return the gradient of the segment's input, given its output's and the blocks of the `saved` values."""
        last = self.layers[-1]
        parts: dict[int, list[_Part]] = {last: [(gradients.pop(last), boxes[last])]}
        for value in reversed(self.layers):
            blocks.pop(value, None)
            self._layer_backward(value, boxes, blocks, parts)
        blocks.clear()
        return self._total(self.layers.start - 1, boxes, parts)

    def _layer_backward(
        self, value: int, boxes: Boxes, blocks: dict[int, Tensor], parts: dict[int, list[_Part]]
    ) -> None:
        """Replace the parts of one value's gradient by a part for each of its inputs."""
        adjoint = self.adjoints[value]
        windows = self._windows(value, boxes)
        inputs = self._inputs(value, boxes, blocks, windows) if adjoint.reads_inputs else []
        gradient = self._total(value, boxes, parts)
        found = adjoint.run(self.lookup, self._prepared_adjoints.get(value), boxes[value], gradient, windows, inputs)
        for source, part, window in zip(self.graph.sources(value), found, windows, strict=True):
            parts.setdefault(source, []).append((part, window.inside))

    def _total(self, value: int, boxes: Boxes, parts: dict[int, list[_Part]]) -> Tensor:
        """Remove the parts of a value's gradient, and return their sum over its whole box."""
        *others, (total, box) = parts.pop(value)  # the last part is from its first reader
        is_shared = bool(others) and isinstance(self.adjoints[self.readers[value][0]], SumAdjoint)
        if box != boxes[value] or is_shared:
            others.append((total, box))
            total = total.new_zeros(*size_of(boxes[value]), total.shape[3])
        for part, box in others:
            total[within(box, boxes[value])].add_(part)
        return total

    def _windows(self, value: int, boxes: Boxes) -> list[Window]:
        edges = (self.graph.edges[number] for number in self.graph.inputs[value])
        return [Window.of(boxes[value], edge.spans, self.graph.sizes[edge.source]) for edge in edges]

    def _inputs(self, value: int, boxes: Boxes, blocks: dict[int, Tensor], windows: list[Window]) -> list[Tensor]:
        """Return views of the cells inside a layer's windows."""
        return [
            blocks[source][within(window.inside, boxes[source])]
            for source, window in zip(self.graph.sources(value), windows, strict=True)
        ]
