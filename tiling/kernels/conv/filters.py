"""What the convolution kernels share: splitting the filters into groups, and putting each group in the kernel's form.

A kernel's "form" is the layout, and perhaps the transform, in which it multiplies by the filters. The groups are either
prepared once and kept for the whole call, or made again at each use.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...device.machine import Machine
from ...device.seconds import Seconds
from ...graph.ops.base import Figure
from ...graph.ops.conv import Conv
from ...graph.span import Box, size_of
from ...graph.weight import Lookup
from ..base import Cost, Kernel, even_step, making_seconds

AConvKernel = TypeVar("AConvKernel", bound="ConvKernel")


class FilterGroup(NamedTuple):
    """The filters, in a kernel's form, and the bias of a range of output channels."""

    outputs: slice
    form: Any
    bias: Tensor | None


@dataclass(frozen=True)
class ConvKernel(Kernel[Conv]):
    """A convolution that computes its output channels in groups.

    Making one group's filters at a time lets a fast form be used in a budget that could not hold all of it.
    """

    dtype: torch.dtype  # the dtype that it computes in
    outputs: int = 1  # the number of output channels in one group
    kept: bool = False  # all groups are prepared once, instead of being made at each use

    @abstractmethod
    def form(self, filters: Tensor) -> Any:
        """Put filters [outputs, kt, kh, kw, in], which already have this kernel's dtype, into its form."""

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        """Return the size of the form for `outputs` channels, or 0 if the form is a view of the filters."""
        return 0

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        """Return what `form` allocates for `outputs` channels, its result included."""
        return self.form_bytes(outputs, machine)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        """Return what a library allocates for the filters of `outputs` channels, each time that they are used."""
        return 0

    def _making_bytes(self, outputs: int, machine: Machine) -> int:
        """Return all that is allocated to make one group from the stored weights: to rearrange, widen and form it."""
        widened_bytes = (
            outputs * (self.op.products_per_output + 1) * self.dtype.itemsize if self.dtype != machine.dtype else 0
        )
        rearranged_bytes = self.op.filter_bytes(outputs, machine.itemsize)
        if not machine.filters_channels_last:
            rearranged_bytes += outputs * self.op.products_per_output * machine.itemsize
        return rearranged_bytes + widened_bytes + self.forming_bytes(outputs, machine)

    def _group_bytes(self, outputs: int, machine: Machine) -> int:
        """Return what one finished group holds, or 0 if it is only a view of the stored weights."""
        if not self._making_bytes(outputs, machine):
            return 0
        filter_bytes = self.form_bytes(outputs, machine)
        if not filter_bytes:  # the form is a view, which keeps a rearranged or widened copy alive
            filter_bytes = outputs * self.op.products_per_output * self.dtype.itemsize
        bias_bytes = outputs * self.dtype.itemsize
        return filter_bytes + bias_bytes

    def variants(self: AConvKernel, machine: Machine, scratch_bytes: float) -> Iterator[AConvKernel]:
        """Yield this kernel with its groups kept, and with each group made when it is used, sized for `scratch_bytes`.

        If the groups are only views of the stored weights, just one of the two is offered.
        """
        channels = self.op.channels
        # These four are bytes for each output channel, averaged over a sample group.
        sample = min(channels, 192)
        making_bytes = self._making_bytes(sample, machine) / sample
        use_bytes = self.use_bytes(sample, machine) / sample
        rearranging_bytes = self.op.filter_bytes(sample, machine.itemsize) / sample
        largest_tensor_bytes = max(self._group_bytes(sample, machine) / sample, use_bytes, 1)

        def sized(kept: bool, bytes_per_output: float) -> AConvKernel:
            """Return the variant with the largest groups that fit both the scratch and the machine's chunk size."""
            if not bytes_per_output and not making_bytes:
                return replace(self, outputs=channels, kept=kept)
            tensor_bytes = largest_tensor_bytes if kept else max(largest_tensor_bytes, rearranging_bytes)
            most = min(scratch_bytes / max(bytes_per_output, 1e-9), machine.chunk_bytes / tensor_bytes, channels)
            outputs = even_step(channels, int(most))
            if 16 < outputs < channels:  # fill whole vector registers, and four at a time if there are so many
                outputs -= outputs % (64 if outputs > 64 else 16)
            return replace(self, outputs=outputs, kept=kept)

        if making_bytes or machine.weights_resident:
            yield sized(kept=True, bytes_per_output=use_bytes)
        if making_bytes or not machine.weights_resident:
            yield sized(kept=False, bytes_per_output=making_bytes + use_bytes)

    @property
    def group_count(self) -> int:
        return -(-self.op.channels // self.outputs)

    def prepared_bytes(self, machine: Machine) -> int:
        if not self.kept:
            return 0
        full_groups, last_outputs = divmod(self.op.channels, self.outputs)
        last_group_bytes = self._group_bytes(last_outputs, machine) if last_outputs else 0
        return full_groups * self._group_bytes(self.outputs, machine) + last_group_bytes

    def preparing_bytes(self, machine: Machine) -> int:
        return self._making_bytes(self.outputs, machine) if self.kept else 0

    def preparing_seconds(self, machine: Machine) -> Seconds:
        making = replace(self, kept=False).with_groups(Cost(), 1, machine)
        return super().preparing_seconds(machine) + Seconds(
            making.launches * machine.seconds_per_launch, making_seconds(making.made_bytes, machine)
        )

    @property
    def prepared_key(self) -> Hashable:
        return type(self), self.op, self.dtype, self.outputs

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return list(self._make_groups(lookup)) if self.kept else None

    def groups(self, lookup: Lookup, prepared: Any) -> Iterable[FilterGroup]:
        """Return the prepared groups, or an iterator that makes them one at a time.

        The caller must drop each group before it asks for the next, because the cost counts only one.
        """
        return self._make_groups(lookup) if prepared is None else prepared

    def _make_groups(self, lookup: Lookup) -> Iterator[FilterGroup]:
        op = self.op
        stored = lookup(op.weight)
        bias = lookup(op.bias) if op.bias else None
        for first in range(0, op.channels, self.outputs):
            outputs = slice(first, min(first + self.outputs, op.channels))
            yield FilterGroup(
                outputs,
                self.form(op.filters(stored, outputs).to(self.dtype)),
                None if bias is None else bias[outputs].to(self.dtype),
            )

    def with_groups(self, cost: Cost, uses: Figure, machine: Machine) -> Cost:
        """Add to `cost` what it takes to go through all filter groups `uses` times, making any that are not kept."""
        making_bytes = 0 if self.kept else self._making_bytes(self.outputs, machine)
        making_launches = 30 if making_bytes else 0
        return cost._replace(
            scratch_bytes=cost.scratch_bytes + making_bytes + self.use_bytes(self.outputs, machine),
            launches=cost.launches + uses * self.group_count * making_launches,
            made_bytes=uses * self.group_count * making_bytes,
        )

    def target(self, box: Box, into: Tensor | None, window: Tensor) -> Tensor:
        """Return `into`, or if there is none a new tensor for the box, with the window's dtype and device."""
        return window.new_empty(*size_of(box), self.op.channels) if into is None else into
