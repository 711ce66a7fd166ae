"""Where each value lives while a tile runs. The planner prices this description, and the executor follows it."""

import math
from dataclasses import replace

from .graph import Graph
from .ops.conv import Conv
from .ops.norm import NormSiLU
from .ops.pointwise import Add


class Wiring:
    """A value that is read late, or with its neighbours, has a buffer: its tails, its block and its padding, side by
    side in one of a few slots. Any other is unbuffered: a tensor of its own, from its layer to its last reader.

    With `fused`, a convolution's bias moves to the layer that reads it, and a sum also writes the norm after it.
    """

    def __init__(self, graph: Graph, fused: bool) -> None:
        self.readers: list[list[int]] = [[] for _ in graph.sizes]
        for edge in graph.edges:
            self.readers[edge.source].append(edge.target)
        self.graph = self._with_late_biases(graph) if fused else graph

        late = {source for value in graph.ops for source in graph.sources(value)[1:]}
        self.buffered = late | {edge.source for edge in graph.edges if any(span.slides for span in edge.spans)}
        # Where a skip keeps a value's tails anyway, its norm keeps none, and is computed again over the whole window.
        self.recomputed = {
            value
            for value in self.buffered - late - graph.breaks - {0}
            if isinstance(graph.ops[value], NormSiLU) and len(self.readers[value]) == 1
            if graph.sources(value)[0] in late
        }
        self.joined = {
            value - 1
            for value in self.recomputed
            if fused and graph.sources(value) == [value - 1] and value - 1 not in graph.breaks
            if isinstance(op := graph.ops.get(value - 1), Add) and not op.relu
        }
        self.slots = self._slots()

    def _with_late_biases(self, graph: Graph) -> Graph:
        ops = dict(graph.ops)
        for value, op in graph.ops.items():
            if isinstance(op, Conv) and op.bias and len(self.readers[value]) == 1 and value not in graph.breaks:
                (reader,) = self.readers[value]
                taker = ops[reader]
                takes = isinstance(taker, NormSiLU) or (isinstance(taker, Add) and not taker.relu)
                if takes and graph.sources(reader)[0] == value:
                    ops[value], ops[reader] = replace(op, bias=None), replace(taker, bias=op.bias)  # type: ignore[call-arg]
        return replace(graph, ops=ops)

    def _slots(self) -> dict[int, int]:
        """Largest first, each value takes the first slot that is free for as long as it lives."""
        graph, slots = self.graph, dict[int, int]()
        taken: list[set[int]] = []
        for value in sorted(self.buffered, key=lambda value: -math.prod(graph.sizes[value]) * graph.channels[value]):
            life = set(range(value - (value - 1 in self.joined), self.readers[value][-1] + 1))
            slots[value] = next((slot for slot, busy in enumerate(taken) if not busy & life), len(taken))
            if slots[value] == len(taken):
                taken.append(set())
            taken[slots[value]] |= life
        return slots

    def overwrites(self, value: int) -> bool:
        """Whether this value, where it is unbuffered, takes over the tensor of its first input."""
        source = self.graph.sources(value)[0]
        return self.graph.ops[value].in_place and source not in self.buffered and self.readers[source] == [value]

    def dying(self, value: int) -> list[int]:
        """The unbuffered values that nothing reads after this layer."""
        return [s for s in self.graph.sources(value) if s not in self.buffered and self.readers[s][-1] == value]

    def has_dense_window(self, value: int) -> bool:
        """Whether the layer's first window is always a whole tensor, not a part of one."""
        edge = self.graph.edges[self.graph.inputs[value][0]]
        return self.readers[edge.source] == [value] and all(span.stride == 1 for span in edge.spans)
