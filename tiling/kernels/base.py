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
from ..device.seconds import Seconds
from ..graph.ops.base import Figure, Op
from ..graph.span import Box, Size, Spans
from ..graph.weight import Lookup

AnOp = TypeVar("AnOp", bound=Op)
MAX_TENSOR_ELEMENTS = 2**30  # backends slow down or fail near 2^31


class Lengths(NamedTuple):
    """The lengths, in cells, of the boxes that one layer computes along one axis."""

    most: Figure  # the length of the longest box
    total: Figure  # the sum of all lengths
    boxes: Figure = 1  # the number of boxes
    kinds: Figure = 1  # the number of different lengths

    def groups(self, size: int) -> Figure:
        """Estimate how many groups of `size` cells cover all boxes, when no group reaches across two boxes."""
        return self.total * np.ceil(self.most / size) / self.most + (self.kinds - 1) * 0.4


class Work:
    """The boxes that one layer computes in a whole decode or encode, from which a kernel works out its cost."""

    def __init__(self, lengths: Sequence[Lengths], buffered: bool = False, dense: bool = True) -> None:
        time, height, width = lengths
        self.lengths = lengths
        self.box_cells = time.most * height.most * width.most  # in the largest box
        self.cells = time.total * height.total * width.total  # in all boxes together
        self.calls = time.boxes * height.boxes * width.boxes  # the kernel runs once for each box
        self.shapes = time.kinds * height.kinds * width.kinds  # the number of different box sizes
        self.buffered = buffered  # the kernel is given a tensor to fill
        self.dense = dense  # its first window is contiguous

    def window_cells(self, spans: Spans) -> Figure:
        """Return the number of input cells that the largest box reads through these spans."""
        t, h, w = (span.window(lengths.most) for span, lengths in zip(spans, self.lengths, strict=True))  # type: ignore[type-var]
        return t * h * w

    def chunks(self, cells: Figure) -> Figure:
        """Estimate how many chunks of at most `cells` cells `chunk_size` cuts all the boxes into."""
        return np.where(self.box_cells <= cells, self.calls, 1.2 * self.cells / cells + 0.5 * self.calls)


class Cost(NamedTuple):
    """What a kernel takes to do a layer's `Work`. `scratch_bytes` is a peak, and the other fields are totals."""

    # It is never below what one run allocates besides its own result, library copies included. The tests check that.
    scratch_bytes: Figure = 0
    flops: Figure = 0
    # These three are priced at the kernel's own `Rate`.
    work: Figure = 0
    weight_bytes: Figure = 0
    calls: Figure = 0
    # The rest are priced at the machine's speeds, which are the same for all kernels.
    launches: Figure = 0
    traffic_bytes: Figure = 0
    made_bytes: Figure = 0  # of filters that are put into a kernel's form, temporaries included
    shapes: Figure = 0


@dataclass(frozen=True)
class Kernel(ABC, Generic[AnOp]):
    """One way to run an operation. Like the operation, it is plain data and holds no tensors.

    To add one, write a subclass and list it in `KERNELS`.
    """

    op: AnOp

    name: ClassVar[str]
    optional: ClassVar[bool] = False  # `kernels="plain"` turns it off

    @classmethod
    @abstractmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Kernel[Any]"]:
        """Yield the variants of this kernel that can run `op` on this machine, if there are any.

        A kernel that can work in chunks sizes them to take about `scratch_bytes`.
        """

    def nominal_rate(self, machine: Machine) -> Rate | None:
        """Return the speed to assume when no probe has run. With None, the kernel is used only once it is measured."""
        return Rate(math.inf)

    def prepared_bytes(self, machine: Machine) -> int:
        """Return the size of the result of `prepare`."""
        return 0

    def preparing_bytes(self, machine: Machine) -> int:
        """Return the temporary memory that `prepare` needs on top of its result."""
        return 0

    def preparing_seconds(self, machine: Machine) -> Seconds:
        """Estimate how long `prepare` takes. On a CPU that is mostly the system's time to hand over the memory."""
        return Seconds(self.prepared_bytes(machine) / machine.fresh_bytes_per_second if machine.is_cpu else 0)

    @property
    def prepared_key(self) -> Hashable:
        """A key that is equal for kernels whose `prepare` gives the same result."""
        return self

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        """Return what every `run` is given as `prepared`. This is called once, before the first tile."""
        return None

    @abstractmethod
    def cost(self, work: Work, machine: Machine) -> Cost:
        """Return the memory that this kernel needs for `work`, and the amounts from which its time is predicted."""

    @abstractmethod
    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        """Compute the values of one box, and return them in `into` if that is given, else in a new contiguous tensor.

        Windows and `into` may be parts of larger tensors, but their cells along the width are side by side.
        """

    def rate(self, machine: Machine) -> Rate | None:
        """Return this kernel's measured speed, or else its nominal one."""
        return machine.rates.get(self.name) or self.nominal_rate(machine)

    def seconds(self, cost: Cost, work: Work, machine: Machine) -> Seconds:
        """Return the time of this kernel's `cost` for `work`, once its weights are ready and its shapes are known."""
        rate = self.rate(machine)
        assert rate is not None
        own = Seconds(
            host=cost.calls * rate.seconds_per_call,
            device=cost.work / rate.work_per_second + cost.weight_bytes / rate.weight_bytes_per_second,
        )
        return own + machine_seconds(cost, work, self.op.channels, machine)


def machine_seconds(cost: Cost, work: Work, channels: int, machine: Machine) -> Seconds:
    """Return the time for a kernel's launches and memory traffic, which does not depend on its own rate."""
    exceeds_cache = work.box_cells * channels * machine.itemsize > machine.cache_bytes
    traffic_bytes = cost.traffic_bytes * np.where(exceeds_cache, 1.3, 1)
    device_seconds = traffic_bytes / machine.memory_bytes_per_second + making_seconds(cost.made_bytes, machine)
    return Seconds(cost.launches * machine.seconds_per_launch, device_seconds)


def making_seconds(made_bytes: Figure, machine: Machine) -> Figure:
    """Return the time of the few passes that make filters. Unlike a block, they do not stay in a CPU's cache."""
    if machine.is_cpu:
        return 1.5 * made_bytes / machine.ram_bytes_per_second
    return 4 * made_bytes / machine.memory_bytes_per_second


def chunk_size(size: Sequence[int], cells: int) -> Size:
    """Return the size of the fewest, most equal chunks of at most `cells` cells. Time is cut first, and width last."""
    width = even_step(size[2], cells)
    height = even_step(size[1], cells // width)
    frames = even_step(size[0], cells // (width * height))
    return frames, height, width


def even_step(total: int, most: int) -> int:
    """Return the step that covers `total` in the fewest, most equal parts of at most `most`."""
    parts = math.ceil(total / max(1, most))
    return math.ceil(total / parts)


def chunks(size: Sequence[int], chunk: Size) -> Iterator[Box]:
    """Iterate over the boxes of size `chunk` that cover the first three axes of `size`. The last may be shorter."""
    times, rows, columns = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(size, chunk, strict=False)
    )
    return itertools.product(times, rows, columns)


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
