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

from ..device.machine import MIB, Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.ops.transformer import NeighbourhoodAttention
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from . import box_attention
from .base import MAX_TENSOR_ELEMENTS, Cost, Kernel, Work, chunk_size, chunks
from .linear import Matmuls, Normer, norm_bytes
from .norm import norm_constants, normalise

_ROTARY_BASE = 10000


def rotary_widths(head_width: int) -> tuple[int, int, int]:
    """The channels of a head that time, height and width turn, in whole pairs."""
    time = head_width // 8 * 2
    time -= (head_width - time) // 2 % 2 * 2
    return time, (head_width - time) // 2, (head_width - time) // 2


class _Rotary:
    """Norms and turns heads. Only differences of position matter, so those within the window will do: they stay small
    however long the clip is."""

    def __init__(self, op: NeighbourhoodAttention, window: Tensor) -> None:
        self.dtype, device = torch.promote_types(window.dtype, torch.float32), window.device
        self.constants, self.turns = norm_constants(op.head_width, op.norm.eps, device, self.dtype), []
        for axis, (width, length) in enumerate(zip(rotary_widths(op.head_width), window.shape, strict=False)):
            exponents = torch.arange(0, -width, -2, device=device, dtype=self.dtype) / max(width, 1)
            angles = torch.arange(length, device=device, dtype=self.dtype).outer(_ROTARY_BASE**exponents)
            turns = torch.complex(angles.cos(), angles.sin())
            self.turns.append(turns.view(length, *[1] * (2 - axis), 1, width // 2))

    def write(self, heads: Tensor, gain: Tensor, part: Box, into: Tensor) -> None:
        """`heads` [t, h, w, heads, d] is overwritten, and lies at `part` of the window."""
        wide = heads.to(self.dtype)
        normalise(wide, wide, self.constants, gain, None)
        turns = [turns[cells].expand(*heads.shape[:3], 1, -1) for turns, cells in zip(self.turns, part, strict=True)]
        torch.view_as_complex(wide.unflatten(4, (-1, 2))).mul_(torch.cat(turns, dim=4))
        into.copy_(wide)


@dataclass(frozen=True)
class _Neighbourhood(Kernel[NeighbourhoodAttention]):
    dtype: torch.dtype  # that it multiplies in
    cells: int  # in one chunk of the linear maps

    asks_for_tails: ClassVar[bool] = False  # it needs a query for every cell of the window

    @staticmethod
    def _cell_bytes(op: NeighbourhoodAttention, machine: Machine) -> int:
        wide = machine.wide.itemsize
        rotating = (
            op.channels * (Matmuls(machine).dtype.itemsize + wide)
            + (op.head_width + op.channels // op.head_width) * wide
        )
        return norm_bytes(op.channels, machine) + rotating

    @abstractmethod
    def _attending(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        """Its scratch is what it takes besides the queries, keys and values."""

    @abstractmethod
    def attend(self, queries: Tensor, pairs: Tensor, box: Box) -> Tensor:
        """The results in the place of the queries, which may be overwritten."""

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, matmuls, width, itemsize = self.op, Matmuls(machine), self.op.channels, self.dtype.itemsize
        window_cells = work.window_cells(op.reach)
        read_cells = math.prod(  # of all windows together
            lengths.total + (span.kernel - 1) * (lengths.boxes - 1)
            for span, lengths in zip(op.reach, work.lengths, strict=True)
        )
        attending, rate = self._attending(work, window_cells, read_cells, machine), self.rate(machine)
        query_cells, asked = (window_cells, read_cells) if self.asks_for_tails else (work.box_cells, work.cells)
        linear_flops = (work.cells + asked + 2 * read_cells) * (2 * width**2)
        linear_work = linear_flops * (rate.work_per_second / matmuls.rate.work_per_second if rate else 1)
        pieces = 2 * (work.calls + work.cells / self.cells) + work.calls + read_cells / self.cells
        sides = sum(lengths.most for lengths in work.lengths) + sum(op.neighbourhood)
        return Cost(
            scratch_bytes=(2 * window_cells + query_cells) * (width * itemsize)
            + np.maximum(attending.scratch_bytes, np.minimum(window_cells, self.cells) * self._cell_bytes(op, machine))
            + matmuls.scratch_bytes(*[width**2] * 4, 4 * width)
            + (sides * op.head_width + 2 * width) * 16,
            flops=linear_flops + work.cells * op.attending_flops,
            work=np.where(2 * width * window_cells > MAX_TENSOR_ELEMENTS, np.inf, attending.work + linear_work),
            weight_bytes=pieces * (1.3 * width**2 * itemsize),
            launches=attending.launches + 11 * pieces + 30 * work.calls,
            traffic_bytes=attending.traffic_bytes + (work.cells + read_cells) * width * (20 * itemsize + 28),
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op, (window,), heads = self.op, windows, (-1, self.op.head_width)
        t, y, x = (slice(*span.needs(p.start, p.stop)) for span, p in zip(op.reach, box, strict=True))
        asking = (t, y, x) if self.asks_for_tails else box
        normed, rotary = Normer(op.norm, lookup, window, self.dtype), _Rotary(op, window)
        to_query, to_key, to_value = zip(*(lookup(each).to(self.dtype).chunk(3) for each in op.qkv), strict=True)

        pairs = window.new_empty(2, *window.shape, dtype=self.dtype).unflatten(4, heads)
        gain = lookup(op.key_gain).to(rotary.dtype)
        for part in self._chunks(window):
            rows = normed(window[part])
            rotary.write(functional.linear(rows, *to_key).unflatten(3, heads), gain, part, pairs[0][part])
            pairs[1][part] = functional.linear(rows, *to_value).unflatten(3, heads)
            del rows

        queries = window.new_empty(*size_of(asking), op.channels, dtype=self.dtype).unflatten(3, heads)
        gain = lookup(op.query_gain).to(rotary.dtype) * op.head_width**-0.5
        for part in self._chunks(queries):
            there = _moved(part, asking, (t, y, x))
            rotary.write(
                functional.linear(normed(window[there]), *to_query).unflatten(3, heads), gain, there, queries[part]
            )

        results = self.attend(queries, pairs, box).flatten(3)
        del pairs, queries
        into = window.new_empty(*size_of(box), op.channels) if into is None else into
        project = [lookup(weight).to(self.dtype) for weight in op.project]
        for part in self._chunks(into):
            mixed = functional.linear(results[_moved(part, box, asking)].contiguous(), *project)
            torch.add(window[_moved(part, box, (t, y, x))], mixed.to(into.dtype), out=into[part])
            del mixed
        return into

    def _chunks(self, block: Tensor) -> Iterator[Box]:
        return chunks(block.shape, chunk_size(block.shape, self.cells))


def _moved(part: Box, inner: Box, outer: Box) -> Box:
    """A part of `inner`, as a part of `outer`."""
    shifts = (a.start - b.start for a, b in zip(inner, outer, strict=True))
    t, y, x = (slice(cells.start + shift, cells.stop + shift) for cells, shift in zip(part, shifts, strict=True))
    return t, y, x


@dataclass(frozen=True)
class BoxAttention(_Neighbourhood):
    footprint: box_attention.Footprint
    room_bytes: float  # for one call of the library

    name = "boxes"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["BoxAttention"]:
        if isinstance(op, NeighbourhoodAttention):
            matmuls, wide, heads = Matmuls(machine), machine.wide.itemsize, op.channels // op.head_width
            itemsize, fused = matmuls.dtype.itemsize, machine.fused_attention or machine.device.type == "meta"
            # Unfused, torch widens each box's keys and values and holds its scores. A CPU may pack half precision.
            per_seen_key = op.channels * (machine.is_cpu * 4 * (itemsize < 4) if fused else 4 * wide)
            per_query = op.channels * (2 * itemsize + (1 if fused else 3) * wide) + 16 * heads
            footprint = box_attention.Footprint(
                2 * op.channels * itemsize, per_query, per_seen_key, (not fused) * heads * 3 * wide
            )
            cells = matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes)
            yield cls(op, matmuls.dtype, cells, footprint, min(scratch_bytes, machine.chunk_bytes))

    def nominal_rate(self, machine: Machine) -> Rate:
        rate = Matmuls(machine).rate
        return Rate(0.5 * rate.work_per_second, rate.weight_bytes_per_second)

    @property
    def waste(self) -> float:
        """Its multiplies over the useful ones, away from the borders."""
        sizes = zip(box_attention.box_size(self.op.neighbourhood), self.op.neighbourhood, strict=True)
        return math.prod((box + length - 1) / length for box, length in sizes)

    def _attending(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        op, itemsize, steps = self.op, self.dtype.itemsize, box_attention.box_size(self.op.neighbourhood)
        queries: Any = tuple(max(step, length // 2) for step, length in zip(steps, op.neighbourhood, strict=True))
        keys: Any = tuple(min(span.length, step + span.kernel - 1) for step, span in zip(steps, op.reach, strict=True))
        one_bytes, asking = self.footprint.of(1, 1, queries, keys), math.prod(queries)
        boxes = math.prod(np.ceil(lengths.most / step) for lengths, step in zip(work.lengths, steps, strict=True))
        # The mask, in the making and as a CPU widens it; and the scores of one box in each thread.
        beside = asking * (math.prod(keys) + 32) * (itemsize + 6) + machine.is_cpu * machine.threads * (
            asking * (min(math.prod(keys), 512) + op.head_width + 2) * 12 + 512 * op.head_width * 4
        )
        copied_bytes = self.footprint.of(1, 2, steps, keys) - self.footprint.of(1, 1, steps, keys)
        all_bytes = work.cells / math.prod(steps) * copied_bytes
        runs = math.prod(lengths.boxes + 3 + lengths.kinds / 2 for lengths in work.lengths)
        return Cost(
            scratch_bytes=np.clip(boxes * one_bytes, one_bytes, max(self.room_bytes, one_bytes)) + beside,
            work=work.cells * op.attending_flops * self.waste,
            launches=14 * runs + 5 * (runs + all_bytes / max(self.room_bytes, one_bytes)),
            traffic_bytes=2 * all_bytes,
        )

    def attend(self, queries: Tensor, pairs: Tensor, box: Box) -> Tensor:
        box_attention.attend(queries, pairs, box, self.op.reach, self.footprint, self.room_bytes)
        return queries


@dataclass(frozen=True)
class KitchenAttention(_Neighbourhood):
    """comfy_kitchen's. It wants a query for every key, so those of the tails are worked out and thrown away."""

    name, optional, asks_for_tails = "comfy_kitchen", True, True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["KitchenAttention"]:
        # Its fused kernels take only some widths, so the probe's verdict holds for the width that it tried.
        if isinstance(op, NeighbourhoodAttention) and cls.name in machine.rates and op.head_width == 64:
            yield cls.sized(op, machine, scratch_bytes)

    @classmethod
    def sized(cls, op: NeighbourhoodAttention, machine: Machine, scratch_bytes: float) -> "KitchenAttention":
        matmuls = Matmuls(machine)
        return cls(op, matmuls.dtype, matmuls.cells(cls._cell_bytes(op, machine), scratch_bytes))

    def nominal_rate(self, machine: Machine) -> None:
        return None

    def _attending(self, work: Work, window_cells: Figure, read_cells: Figure, machine: Machine) -> Cost:
        window_bytes = window_cells * (self.op.channels * self.dtype.itemsize)
        # Off CUDA it runs in plain torch: with masks of up to 2^25 scores, and two copies of what they cover.
        plain_bytes = 0 if machine.device.type == "cuda" else 320 * MIB + 8 * window_bytes
        return Cost(
            scratch_bytes=window_bytes + plain_bytes,
            work=read_cells * self.op.attending_flops,
            launches=4 * work.calls,
            traffic_bytes=read_cells * (12 * self.op.channels * self.dtype.itemsize),
        )

    def attend(self, queries: Tensor, pairs: Tensor, box: Box) -> Tensor:
        import comfy_kitchen

        return comfy_kitchen.na3d(queries[None], pairs[:1], pairs[1:], list(self.op.neighbourhood), None, 1.0)[0]
