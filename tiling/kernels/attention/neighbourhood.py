"""The kernels of neighbourhood attention. They share all but the attending itself."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...device.machine import MIB, Machine, Rate
from ...graph.ops.base import Figure, Op
from ...graph.ops.transformer import NeighbourhoodAttention
from ...graph.span import Box, size_of
from ...graph.weight import Lookup
from ..base import MAX_TENSOR_ELEMENTS, Cost, Kernel, Work, chunk_size, chunks
from ..linear import LoadedNorm, Matmuls, norm_bytes
from ..norm import norm_constants, normalise
from . import box_attention

_ROTARY_BASE = 10000


def rotary_widths(head_width: int) -> tuple[int, int, int]:
    """Return how many of a head's channels are rotated by time, by height and by width. Each number is even."""
    time = head_width // 8 * 2
    if (head_width - time) // 2 % 2:
        time -= 2
    space = (head_width - time) // 2
    return time, space, space


class _Rotary:
    """The norm and the rotary position embedding of the queries and keys of one window.

    Only differences of position matter, so positions count from the window's start. They stay small however long the
    clip is.
    """

    def __init__(self, op: NeighbourhoodAttention, window: Tensor) -> None:
        device = window.device
        self.dtype = torch.promote_types(window.dtype, torch.float32)
        self.constants = norm_constants(op.head_width, op.norm.eps, device, self.dtype)
        self.rotations: list[Tensor] = []  # for each axis, complex factors that broadcast to [t, h, w, heads, pairs]
        for axis, (channels, length) in enumerate(zip(rotary_widths(op.head_width), window.shape, strict=False)):
            exponents = torch.arange(0, -channels, -2, device=device, dtype=self.dtype) / max(channels, 1)
            angles = torch.arange(length, device=device, dtype=self.dtype).outer(_ROTARY_BASE**exponents)
            rotations = torch.complex(angles.cos(), angles.sin())
            later_axes = [1] * (2 - axis)
            self.rotations.append(rotations.view(length, *later_axes, 1, channels // 2))

    def write(self, heads: Tensor, gain: Tensor, part: Box, into: Tensor) -> None:
        """Norm and rotate `heads` [t, h, w, heads, d], which lie at `part` of the window, and write them to `into`.

        `heads` may be overwritten.
        """
        wide = heads.to(self.dtype)
        normalise(wide, wide, self.constants, gain, None)
        by_axis = [
            rotations[cells].expand(*heads.shape[:3], 1, -1)
            for rotations, cells in zip(self.rotations, part, strict=True)
        ]
        torch.view_as_complex(wide.unflatten(4, (-1, 2))).mul_(torch.cat(by_axis, dim=4))
        into.copy_(wide)


@dataclass(frozen=True)
class _Neighbourhood(Kernel[NeighbourhoodAttention]):
    """The norms, linear maps, rotation and skip connection of the operation. A subclass supplies the attending."""

    dtype: torch.dtype  # the dtype that it multiplies in
    cells: int  # the most cells in one chunk of the linear maps

    needs_tail_queries: ClassVar[bool] = False  # it needs a query for every cell of the window, not only of the box

    @staticmethod
    def _cell_bytes(op: NeighbourhoodAttention, machine: Machine) -> int:
        """Return the scratch for each cell of a chunk while its queries or keys are made."""
        wide_itemsize = machine.wide.itemsize
        heads = op.channels // op.head_width
        projected_bytes = op.channels * (Matmuls(machine).dtype.itemsize + wide_itemsize)  # with a widened copy
        rotating_bytes = (op.head_width + heads) * wide_itemsize  # the rotations, and each head's length
        return norm_bytes(op.channels, machine) + projected_bytes + rotating_bytes

    @abstractmethod
    def _attending_cost(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        """Return the cost of `attend` alone. Its scratch is what it takes besides the queries, keys and values.

        `window_cells` are those of the largest window, and `read_cells` those of all windows together.
        """

    @abstractmethod
    def attend(self, queries: Tensor, keys_values: Tensor, box: Box) -> Tensor:
        """Return a result for each of the `queries` [t, h, w, heads, d], which may be overwritten.

        `keys_values` [2, T, H, W, heads, d] are the keys and the values of the box's window.
        """

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        channels = op.channels
        itemsize = self.dtype.itemsize
        matmuls = Matmuls(machine)
        window_cells = work.window_cells(op.reach)
        read_cells = math.prod(
            lengths.total + (span.taps - 1) * (lengths.boxes - 1)
            for span, lengths in zip(op.reach, work.lengths, strict=True)
        )
        attending = self._attending_cost(work, window_cells, read_cells, machine)
        most_queries = window_cells if self.needs_tail_queries else work.box_cells
        all_queries = read_cells if self.needs_tail_queries else work.cells

        # The linear maps run at the rate of matrix products, so their FLOPs are converted to work at this kernel's.
        linear_flops = (work.cells + all_queries + 2 * read_cells) * (2 * channels**2)
        rate = self.rate(machine)
        linear_work = linear_flops * (rate.work_per_second / matmuls.rate.work_per_second if rate else 1)
        chunk_count = 2 * (work.calls + work.cells / self.cells) + work.calls + read_cells / self.cells

        qkv_bytes = (2 * window_cells + most_queries) * (channels * itemsize)
        chunk_bytes = np.minimum(window_cells, self.cells) * self._cell_bytes(op, machine)
        matrix_elements = [channels**2] * 4  # for the queries, the keys, the values and the results
        weight_scratch_bytes = matmuls.scratch_bytes(*matrix_elements, 4 * channels)
        positions = sum(lengths.most for lengths in work.lengths) + sum(op.neighbourhood)
        table_bytes = (positions * op.head_width + 2 * channels) * 16  # the rotations, and the norm's vectors
        too_large = 2 * channels * window_cells > MAX_TENSOR_ELEMENTS  # the keys and values are one tensor
        return Cost(
            scratch_bytes=qkv_bytes
            + np.maximum(attending.scratch_bytes, chunk_bytes)
            + weight_scratch_bytes
            + table_bytes,
            flops=linear_flops + work.cells * op.attending_flops,
            work=np.where(too_large, np.inf, attending.work + linear_work),
            weight_bytes=chunk_count * (1.3 * channels**2 * itemsize),
            launches=attending.launches + 11 * chunk_count + 30 * work.calls,
            traffic_bytes=attending.traffic_bytes + (work.cells + read_cells) * channels * (20 * itemsize + 28),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        (window,) = windows
        heads = (-1, op.head_width)  # the shape into which the channels are split
        t, y, x = (slice(*span.needs(cells.start, cells.stop)) for span, cells in zip(op.reach, box, strict=True))
        window_box = (t, y, x)
        query_box = window_box if self.needs_tail_queries else box
        norm = LoadedNorm(op.norm, lookup, window, self.dtype)
        rotary = _Rotary(op, window)
        # Each of these is a matrix and its bias.
        to_query, to_key, to_value = zip(*(lookup(weight).to(self.dtype).chunk(3) for weight in op.qkv), strict=True)

        keys_values = window.new_empty(2, *window.shape, dtype=self.dtype).unflatten(4, heads)
        gain = lookup(op.key_gain).to(rotary.dtype)
        for part in self._chunks(window):
            rows = norm(window[part])
            rotary.write(functional.linear(rows, *to_key).unflatten(3, heads), gain, part, keys_values[0][part])
            keys_values[1][part] = functional.linear(rows, *to_value).unflatten(3, heads)
            del rows

        queries = window.new_empty(*size_of(query_box), op.channels, dtype=self.dtype).unflatten(3, heads)
        gain = lookup(op.query_gain).to(rotary.dtype) * op.head_width**-0.5
        for part in self._chunks(queries):
            in_window = _relative_to(part, query_box, window_box)
            projected = functional.linear(norm(window[in_window]), *to_query)
            rotary.write(projected.unflatten(3, heads), gain, in_window, queries[part])
            del projected

        results = self.attend(queries, keys_values, box).flatten(3)
        del keys_values, queries
        into = window.new_empty(*size_of(box), op.channels) if into is None else into
        project = [lookup(weight).to(self.dtype) for weight in op.project]
        for part in self._chunks(into):
            projected = functional.linear(results[_relative_to(part, box, query_box)].contiguous(), *project)
            torch.add(window[_relative_to(part, box, window_box)], projected.to(into.dtype), out=into[part])
            del projected
        return into

    def _chunks(self, block: Tensor) -> Iterator[Box]:
        return chunks(block.shape, chunk_size(block.shape, self.cells))


def _relative_to(part: Box, inner: Box, outer: Box) -> Box:
    """Convert `part` from coordinates that count from the start of `inner` to ones that count from that of `outer`."""
    shifts = (inside.start - outside.start for inside, outside in zip(inner, outer, strict=True))
    t, y, x = (slice(cells.start + shift, cells.stop + shift) for cells, shift in zip(part, shifts, strict=True))
    return t, y, x


@dataclass(frozen=True)
class BoxAttention(_Neighbourhood):
    """Neighbourhood attention by torch's own attention, on small boxes of queries under a mask."""

    footprint: box_attention.Footprint
    room_bytes: float  # what one call of torch's attention may take

    name = "boxes"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["BoxAttention"]:
        if isinstance(op, NeighbourhoodAttention):
            matmuls = Matmuls(machine)
            footprint = cls._footprint(op, machine, matmuls.dtype.itemsize)
            # The chunks of the projections, and the calls of torch's attention, are each sized to the scratch. That is
            # only an aim: `cost` gives what they take together, and the planner goes by that.
            chunk_cells = matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes)
            room_bytes = min(scratch_bytes, machine.chunk_bytes)
            yield cls(op, matmuls.dtype, chunk_cells, footprint=footprint, room_bytes=room_bytes)

    @staticmethod
    def _footprint(op: NeighbourhoodAttention, machine: Machine, itemsize: int) -> box_attention.Footprint:
        """Return what torch's attention allocates on this machine, for operands of this itemsize."""
        wide_itemsize = machine.wide.itemsize
        heads = op.channels // op.head_width
        if machine.fused_attention:
            wide_query_copies = 1
            per_seen_key = 4 * op.channels if machine.is_cpu and itemsize < 4 else 0  # a CPU may pack half precision
            per_score = 0
        else:  # torch widens each box's keys and values, and holds its scores
            wide_query_copies = 3
            per_seen_key = 4 * op.channels * wide_itemsize
            per_score = 3 * heads * wide_itemsize
        return box_attention.Footprint(
            per_key=2 * op.channels * itemsize,
            per_query=op.channels * (2 * itemsize + wide_query_copies * wide_itemsize) + 16 * heads,
            per_seen_key=per_seen_key,
            per_score=per_score,
        )

    def nominal_rate(self, machine: Machine) -> Rate:
        rate = Matmuls(machine).rate
        return Rate(0.5 * rate.work_per_second, rate.weight_bytes_per_second)

    @property
    def work_per_useful_flop(self) -> float:
        """The ratio of all its multiplies, the masked ones included, to the useful ones, away from the borders."""
        sizes = zip(box_attention.box_size(self.op.neighbourhood), self.op.neighbourhood, strict=True)
        return math.prod((box + length - 1) / length for box, length in sizes)

    def _attending_cost(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        op = self.op
        steps = box_attention.box_size(op.neighbourhood)
        # These are the most that any box has along each axis. One at a border has half a neighbourhood of queries.
        queries: Any = tuple(max(step, length // 2) for step, length in zip(steps, op.neighbourhood, strict=True))
        keys: Any = tuple(min(span.length, step + span.taps - 1) for step, span in zip(steps, op.reach, strict=True))
        box_bytes = self.footprint.strip_bytes(1, queries, keys)
        batch_bytes = max(self.room_bytes, box_bytes)
        boxes = math.prod(np.ceil(lengths.most / step) for lengths, step in zip(work.lengths, steps, strict=True))
        fixed_bytes = self._mask_and_thread_bytes(math.prod(queries), math.prod(keys), machine)

        further_box_bytes = self.footprint.strip_bytes(2, steps, keys) - self.footprint.strip_bytes(1, steps, keys)
        all_boxes_bytes = work.cells / math.prod(steps) * further_box_bytes
        runs = math.prod(lengths.boxes + 3 + lengths.kinds / 2 for lengths in work.lengths)
        batches = runs + all_boxes_bytes / batch_bytes
        return Cost(
            scratch_bytes=np.clip(boxes * box_bytes, box_bytes, batch_bytes) + fixed_bytes,
            work=work.cells * op.attending_flops * self.work_per_useful_flop,
            launches=14 * runs + 5 * batches,
            traffic_bytes=2 * all_boxes_bytes,
        )

    def _mask_and_thread_bytes(self, box_queries: int, box_keys: int, machine: Machine) -> int:
        """Return the scratch that does not grow with the number of boxes in a batch.

        That is the mask, while it is made and as a CPU widens it, and on a CPU the scores of one box in each thread.
        """
        mask_bytes = box_queries * (box_keys + 32) * (self.dtype.itemsize + 6)
        if not machine.is_cpu:
            return mask_bytes
        head_width = self.op.head_width
        keys_at_once = 512  # in torch's attention on a CPU
        floats_per_query = min(box_keys, keys_at_once) + head_width + 2  # its scores, its result, their peak and sum
        query_bytes = 3 * 4 * floats_per_query  # in float32, with room for two converted copies
        thread_bytes = box_queries * query_bytes + keys_at_once * head_width * 4
        return mask_bytes + machine.threads * thread_bytes

    def attend(self, queries: Tensor, keys_values: Tensor, box: Box) -> Tensor:
        box_attention.attend(queries, keys_values, box, self.op.reach, self.footprint, self.room_bytes)
        return queries


@dataclass(frozen=True)
class KitchenAttention(_Neighbourhood):
    """Neighbourhood attention by the comfy_kitchen package.

    It wants a query for every key, so the queries of the tails are worked out, and their results thrown away.
    """

    name = "comfy_kitchen"
    optional = True
    needs_tail_queries = True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["KitchenAttention"]:
        # Its fused kernels take only some head widths, so the probe's result holds only for the width that it tried.
        if isinstance(op, NeighbourhoodAttention) and cls.name in machine.rates and op.head_width == 64:
            yield cls.sized(op, machine, scratch_bytes)

    @classmethod
    def sized(cls, op: NeighbourhoodAttention, machine: Machine, scratch_bytes: float) -> "KitchenAttention":
        """Return the kernel with chunks that fit in `scratch_bytes`, whether or not a probe has accepted it."""
        matmuls = Matmuls(machine)
        return cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    def nominal_rate(self, machine: Machine) -> None:
        return None

    def _attending_cost(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        window_bytes = window_cells * (self.op.channels * self.dtype.itemsize)
        # Off CUDA it runs in plain torch, with masks of up to 2^25 scores and two copies of what they cover.
        fallback_bytes = 0 if machine.device.type == "cuda" else 320 * MIB + 8 * window_bytes
        return Cost(
            scratch_bytes=window_bytes + fallback_bytes,
            work=read_cells * self.op.attending_flops,
            launches=4 * work.calls,
            traffic_bytes=read_cells * (12 * self.op.channels * self.dtype.itemsize),
        )

    def attend(self, queries: Tensor, keys_values: Tensor, box: Box) -> Tensor:
        import comfy_kitchen

        keys = keys_values[:1]
        values = keys_values[1:]
        return comfy_kitchen.na3d(queries[None], keys, values, list(self.op.neighbourhood), None, 1.0)[0]
