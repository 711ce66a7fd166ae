"""Where each value lives while a tile runs. The planner prices this description, and the executor follows it."""

import math
from dataclasses import replace

from .graph import Graph
from .ops.base import Op
from .ops.conv import Conv
from .ops.norm import NormSiLU
from .ops.pointwise import Add


class Wiring:
    """Which values of a graph have buffers, which of them share memory, and which layers are fused.

    A value that is read through a skip connection, or with its neighbours, has a buffer: its tails, its block and its
    padding, side by side in one of a few slots. Any other is unbuffered: a tensor of its own, from its layer to its
    last reader.

    With `fused`, a convolution's bias moves to the layer that reads it, and a sum also writes the norm after it.
    """

    def __init__(self, graph: Graph, fused: bool) -> None:
        self.readers: list[list[int]] = [[] for _ in graph.sizes]  # the layers that read each value, in order
        for edge in graph.edges:
            self.readers[edge.source].append(edge.target)
        self.graph = self._with_biases_moved(graph) if fused else graph

        skips = {source for value in graph.ops for source in graph.sources(value)[1:]}
        read_with_neighbours = {edge.source for edge in graph.edges if any(span.slides for span in edge.spans)}
        self.buffered = skips | read_with_neighbours
        # Where a skip keeps a value's tails anyway, its norm keeps none, and is computed again over the whole window.
        self.recomputed = {
            value
            for value in self.buffered - skips - graph.breaks - {0}
            if isinstance(graph.ops[value], NormSiLU) and len(self.readers[value]) == 1
            if graph.sources(value)[0] in skips
        }
        # These are the sums that also write the recomputed norm after them.
        self.joined = {norm - 1 for norm in self.recomputed if fused and _can_join_sum(graph, norm)}
        self.slots = self._assign_slots()

    def _with_biases_moved(self, graph: Graph) -> Graph:
        """Return the graph with each convolution's bias moved to its only reader, where that reader can add it."""
        ops = dict(graph.ops)
        for value, op in graph.ops.items():
            if isinstance(op, Conv) and op.bias and len(self.readers[value]) == 1 and value not in graph.breaks:
                (reader,) = self.readers[value]
                reader_op = ops[reader]
                takes_bias = isinstance(reader_op, NormSiLU) or _is_plain_sum(reader_op)
                if takes_bias and graph.sources(reader)[0] == value:
                    ops[value] = replace(op, bias=None)
                    ops[reader] = replace(reader_op, bias=op.bias)  # type: ignore[call-arg]
        return replace(graph, ops=ops)

    def _assign_slots(self) -> dict[int, int]:
        """Return each buffered value's slot. Largest first, each takes the first slot that is free while it lives."""
        graph = self.graph
        slots: dict[int, int] = {}
        occupied: list[set[int]] = []  # for each slot, the layers during which it holds a value
        for value in sorted(self.buffered, key=lambda value: -math.prod(graph.sizes[value]) * graph.channels[value]):
            writer = value - 1 if value - 1 in self.joined else value
            lifetime = set(range(writer, self.readers[value][-1] + 1))
            free_slots = (slot for slot, layers in enumerate(occupied) if layers.isdisjoint(lifetime))
            slot = next(free_slots, len(occupied))
            if slot == len(occupied):
                occupied.append(set())
            occupied[slot] |= lifetime
            slots[value] = slot
        return slots

    def overwrites(self, value: int) -> bool:
        """Say whether this value, where it is unbuffered, takes over the tensor of its first input."""
        source = self.graph.sources(value)[0]
        return self.graph.ops[value].in_place and source not in self.buffered and self.readers[source] == [value]

    def freed_after(self, value: int) -> list[int]:
        """Return the unbuffered values that this layer is the last to read."""
        return [
            source
            for source in self.graph.sources(value)
            if source not in self.buffered and self.readers[source][-1] == value
        ]

    def has_dense_window(self, value: int) -> bool:
        """Say whether the layer's first window is always a whole tensor, not a part of one."""
        edge = self.graph.edges[self.graph.inputs[value][0]]
        return self.readers[edge.source] == [value] and all(span.stride == 1 for span in edge.spans)


def _is_plain_sum(op: Op | None) -> bool:
    """Say whether this is a sum with no ReLU after it."""
    return isinstance(op, Add) and not op.relu


def _can_join_sum(graph: Graph, norm: int) -> bool:
    """Say whether this norm reads the layer just before it, and that layer is a plain sum in the same stage."""
    previous = norm - 1
    return graph.sources(norm) == [previous] and previous not in graph.breaks and _is_plain_sum(graph.ops.get(previous))
