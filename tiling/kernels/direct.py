"""The kernel of an operation that brings its own code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..device.machine import Machine
from ..graph.ops.base import Op, SimpleOp
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from .base import Cost, Kernel, Work
from .programs.compiled import CompiledAdd


@dataclass(frozen=True)
class Direct(Kernel[SimpleOp]):
    """The kernel that calls a `SimpleOp`'s own `write`."""

    name = "direct"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Direct"]:
        if isinstance(op, SimpleOp) and not CompiledAdd.takes(op, machine):
            yield cls(op)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        return Cost(
            scratch_bytes=op.scratch_bytes(work.box_cells, work.window_cells(op.spans[-1]), machine.itemsize),
            launches=work.calls * op.launches,
            traffic_bytes=work.cells * (op.passes * op.channels * machine.itemsize),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        if into is None:
            into = windows[0].new_empty(*size_of(box), self.op.channels)
        self.op.write(lookup, box, into, *windows)
        return into
