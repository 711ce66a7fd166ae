"""What the planner and the executor ask of a kernel: one way to run one operation."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ..device.machine import Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.span import Box, Size, Spans
from ..graph.weight import Lookup

AnOp = TypeVar("AnOp", bound=Op)
MAX_TENSOR_ELEMENTS = 2**30  # backends slow down or fail near 2^31


class Lengths(NamedTuple):
    """Of a layer's boxes along one axis."""

    most: Figure
    total: Figure
    boxes: Figure = 1
    kinds: Figure = 1  # of different length

    def groups(self, size: int) -> Figure:
        """About how many groups of `size` cells cover them all."""
        return self.total * np.ceil(self.most / size) / self.most + (self.kinds - 1) * 0.4


class Work:
    """All that one layer does in a call."""

    def __init__(self, lengths: Sequence[Lengths], buffered: bool = False, dense: bool = True) -> None:
        t, h, w = self.lengths = lengths
        self.box_cells, self.cells = t.most * h.most * w.most, t.total * h.total * w.total
        self.calls, self.shapes = t.boxes * h.boxes * w.boxes, t.kinds * h.kinds * w.kinds
        self.buffered = buffered  # the kernel is given a tensor to fill
        self.dense = dense  # its first window is contiguous

    def window_cells(self, spans: Spans) -> Figure:
        t, h, w = (span.window(lengths.most) for span, lengths in zip(spans, self.lengths, strict=True))  # type: ignore[type-var]
        return t * h * w

    def chunks(self, cells: Figure) -> Figure:
        """About how many pieces `chunk_size` cuts all the boxes into."""
        return np.where(self.box_cells <= cells, self.calls, 1.2 * self.cells / cells + 0.5 * self.calls)


class Cost(NamedTuple):
    """Totals over a call, apart from `scratch_bytes`."""

    # Never below what one run allocates besides its own result, library copies included. The tests hold it to that.
    scratch_bytes: Figure = 0
    flops: Figure = 0
    # At the kernel's own rate:
    work: Figure = 0
    weight_bytes: Figure = 0
    calls: Figure = 0
    # At the machine's:
    launches: Figure = 0
    traffic_bytes: Figure = 0
    shapes: Figure = 0


@dataclass(frozen=True)
class Kernel(ABC, Generic[AnOp]):
    """Plain data, like its operation. To add one, write a subclass and list it in `KERNELS`."""

    op: AnOp

    name: ClassVar[str]
    optional: ClassVar[bool] = False  # `kernels="plain"` turns it off

    @classmethod
    @abstractmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Kernel[Any]"]:
        """The variants that suit, in chunks that take about `scratch_bytes` where they can be cut."""

    def nominal_rate(self, machine: Machine) -> Rate | None:
        """For when no probe has run. With None, the kernel is used only once it has been measured."""
        return Rate(math.inf)

    def fitted(self, size: Size, machine: Machine) -> "Kernel[AnOp]":
        """Called once it is chosen, with the size of its largest box. No cost changes."""
        return self

    def prepared_bytes(self, machine: Machine) -> int:
        """What `prepare` keeps."""
        return 0

    def preparing_bytes(self, machine: Machine) -> int:
        """What `prepare` needs on top of that."""
        return 0

    def preparing_seconds(self, machine: Machine) -> float:
        """What `prepare` takes. On a CPU that is mostly the system's time to hand over the memory."""
        return self.prepared_bytes(machine) / machine.growth_bytes_per_second if machine.is_cpu else 0

    @property
    def prepared_key(self) -> Hashable:
        """Equal for kernels that prepare the same."""
        return self

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        """Called once, before the first tile."""
        return None

    @abstractmethod
    def cost(self, work: Work, machine: Machine) -> Cost: ...

    @abstractmethod
    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        """The values of one box: in `into` if that is given, else in a new contiguous tensor.

        Windows and `into` may be parts of larger tensors, but their cells along the width are side by side.
        """

    def rate(self, machine: Machine) -> Rate | None:
        return machine.rates.get(self.name) or self.nominal_rate(machine)


def machine_seconds(cost: Cost, work: Work, channels: int, machine: Machine) -> Figure:
    """The part of the time that does not depend on the kernel's own rate."""
    traffic = cost.traffic_bytes * np.where(work.box_cells * channels * machine.itemsize > machine.cache_bytes, 1.3, 1)
    return cost.launches * machine.seconds_per_launch + traffic / machine.memory_bytes_per_second


def chunk_size(size: Sequence[int], cells: int) -> Size:
    """The size of the fewest, most equal chunks of at most `cells` cells, cut along time first."""
    width = even_step(size[2], cells)
    height = even_step(size[1], cells // width)
    return even_step(size[0], cells // (width * height)), height, width


def even_step(total: int, most: int) -> int:
    """The step that covers `total` in the fewest, most equal parts of at most `most`."""
    return math.ceil(total / math.ceil(total / max(1, most)))


def chunks(size: Sequence[int], chunk: Size) -> Iterator[Box]:
    t, h, w = (
        [slice(lo, min(lo + step, end)) for lo in range(0, end, step)] for end, step in zip(size, chunk, strict=False)
    )
    return itertools.product(t, h, w)


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
