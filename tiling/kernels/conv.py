"""What the convolution kernels share: filters in a kernel's own form, kept for the whole call or made at each use."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..device.machine import Machine
from ..graph.ops.base import Figure
from ..graph.ops.conv import Conv
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from .base import Cost, Kernel, even_step

AConvKernel = TypeVar("AConvKernel", bound="ConvKernel")


class FilterGroup(NamedTuple):
    """The filters of some output channels."""

    outputs: slice
    form: Any
    bias: Tensor | None


@dataclass(frozen=True)
class ConvKernel(Kernel[Conv]):
    """Making one group at a time lets a fast form be used in a budget that could not hold all of it."""

    dtype: torch.dtype  # that it computes in
    outputs: int = 1  # in one group
    kept: bool = False

    @abstractmethod
    def form(self, filters: Tensor) -> Any:
        """From [outputs, kt, kh, kw, in], in this kernel's dtype."""

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        """What the form of so many outputs holds. With 0, it is a view of the filters."""
        return 0

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        """What `form` allocates, its result included."""
        return self.form_bytes(outputs, machine)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        """What a library allocates for the filters of so many outputs, each time that they are used."""
        return 0

    def _making_bytes(self, outputs: int, machine: Machine) -> int:
        widened = outputs * (self.op.depth + 1) * self.dtype.itemsize if self.dtype != machine.dtype else 0
        return self.op.filter_bytes(outputs, machine.itemsize) + widened + self.forming_bytes(outputs, machine)

    def _group_bytes(self, outputs: int, machine: Machine) -> int:
        if not self._making_bytes(outputs, machine):
            return 0
        bias = outputs * self.dtype.itemsize
        return bias + (self.form_bytes(outputs, machine) or outputs * self.op.depth * self.dtype.itemsize)

    def variants(self: AConvKernel, machine: Machine, scratch_bytes: float) -> Iterator[AConvKernel]:
        """With its groups kept, and with each made when it is used."""
        channels, sample = self.op.channels, min(self.op.channels, 192)
        making, using = self._making_bytes(sample, machine) / sample, self.use_bytes(sample, machine) / sample
        largest = max(self._group_bytes(sample, machine) / sample, using, 1)
        rearranging = self.op.filter_bytes(sample, machine.itemsize) / sample

        def sized(kept: bool, bytes_per_output: float) -> AConvKernel:
            in_a_chunk = machine.chunk_bytes / (largest if kept else max(largest, rearranging))
            most = min(scratch_bytes / max(bytes_per_output, 1e-9), in_a_chunk, channels)
            outputs = even_step(channels, int(most))
            if 16 < outputs < channels:  # whole vector registers, in fours if there are so many
                outputs -= outputs % (64 if outputs > 64 else 16)
            return replace(self, outputs=outputs if bytes_per_output or making else channels, kept=kept)

        if making or machine.weights_resident:
            yield sized(True, using)
        if making or not machine.weights_resident:
            yield sized(False, making + using)

    @property
    def group_count(self) -> int:
        return -(-self.op.channels // self.outputs)

    def prepared_bytes(self, machine: Machine) -> int:
        whole, rest = divmod(self.op.channels, self.outputs)
        return self.kept * (
            whole * self._group_bytes(self.outputs, machine) + (rest and self._group_bytes(rest, machine))
        )

    def preparing_bytes(self, machine: Machine) -> int:
        return self.kept * self._making_bytes(self.outputs, machine)

    def preparing_seconds(self, machine: Machine) -> float:
        once = replace(self, kept=False).with_groups(Cost(), 1, machine)
        making = once.launches * machine.seconds_per_launch + once.traffic_bytes / machine.memory_bytes_per_second
        return super().preparing_seconds(machine) + float(making)

    @property
    def prepared_key(self) -> Hashable:
        return type(self), self.op, self.dtype, self.outputs

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return list(self._make(lookup)) if self.kept else None

    def groups(self, lookup: Lookup, prepared: Any) -> Iterable[FilterGroup]:
        """Let go of each before asking for the next."""
        return prepared or self._make(lookup)

    def _make(self, lookup: Lookup) -> Iterator[FilterGroup]:
        op = self.op
        stored, bias = lookup(op.weight), lookup(op.bias) if op.bias else None
        for lo in range(0, op.channels, self.outputs):
            outputs = slice(lo, min(lo + self.outputs, op.channels))
            yield FilterGroup(
                outputs,
                self.form(op.filters(stored, outputs).to(self.dtype)),
                None if bias is None else bias[outputs].to(self.dtype),
            )

    def with_groups(self, cost: Cost, uses: Figure, machine: Machine) -> Cost:
        """`cost`, with that of going through all groups so many times."""
        making = 0 if self.kept else self._making_bytes(self.outputs, machine)
        return cost._replace(
            scratch_bytes=cost.scratch_bytes + making + self.use_bytes(self.outputs, machine),
            launches=cost.launches + uses * self.group_count * (30 if making else 0),
            traffic_bytes=cost.traffic_bytes + uses * self.group_count * 4 * making,
        )

    def target(self, box: Box, into: Tensor | None, window: Tensor) -> Tensor:
        return window.new_empty(*size_of(box), self.op.channels) if into is None else into
