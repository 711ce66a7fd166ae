"""Attention within each frame of a block, with the queries in chunks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..device.machine import Machine, Rate
from ..graph.ops.attention import FrameAttention
from ..graph.ops.base import Figure, Op
from ..graph.span import Box
from ..graph.weight import Lookup
from .base import Cost, Kernel, Work
from .norm import norm_constants, normalise
from .patch_conv import matmul_rate, matmul_scratch_bytes

_MAX_QUERIES = 16384


@dataclass(frozen=True)
class _Attention(Kernel[FrameAttention]):
    scratch_bytes: float  # for one chunk of queries
    dtype: torch.dtype  # that it computes in

    @classmethod
    def _variants(cls, op: FrameAttention, machine: Machine, scratch_bytes: float) -> Iterator[Any]:
        for dtype in dict.fromkeys(
            [machine.dtype, machine.wide if machine.is_cpu or not machine.native else machine.dtype]
        ):
            yield cls(op, min(scratch_bytes, machine.chunk_bytes), dtype)

    def nominal_rate(self, machine: Machine) -> Rate:
        return matmul_rate(machine, self.dtype)

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return norm_constants(self.op.channels, self.op.eps, machine.device, machine.wide)

    @abstractmethod
    def _query_bytes(self, frame_cells: Figure) -> Figure:
        """What each query of a chunk takes."""

    @abstractmethod
    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...

    def _queries(self, frame_cells: Figure) -> Figure:
        return np.clip(self.scratch_bytes // self._query_bytes(frame_cells), 1, np.minimum(frame_cells, _MAX_QUERIES))

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        return matmul_scratch_bytes(
            machine, self.dtype, np.maximum(frame_cells, 2 * self.op.channels) * self.op.channels
        )

    def cost(self, work: Work, machine: Machine) -> Cost:
        width, frame_cells = self.op.channels, work.lengths[1].most * work.lengths[2].most
        queries, weight_elements = self._queries(frame_cells), sum(weight.elements for weight in self.op.weights)
        chunks = work.cells / frame_cells * np.ceil(frame_cells / queries)
        held = 3 * frame_cells * width + (weight_elements if self.dtype != machine.dtype else 0)
        flops = work.cells * (8 * width**2 + 4 * frame_cells * width)
        return Cost(
            scratch_bytes=held * self.dtype.itemsize
            + queries * self._query_bytes(frame_cells)
            + self._library_bytes(frame_cells, machine)
            + 4 * width
            + 64,
            flops=flops,
            work=flops,
            weight_bytes=chunks * (2 * width**2 + 2 * frame_cells * width) * self.dtype.itemsize,
            launches=12 * chunks,
            traffic_bytes=work.cells * self._query_bytes(frame_cells) * 2,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (block,) = windows
        op, (_, height, frame_width, width) = self.op, block.shape
        into = block.new_empty(block.shape) if into is None else into
        gain = lookup(op.gain).view(-1).to(prepared[0].dtype)
        qkv, qkv_bias, project, project_bias = (lookup(weight).to(self.dtype) for weight in (*op.qkv, *op.project))
        tokens = block.new_empty(height * frame_width, width, dtype=self.dtype)
        pieces = tokens.split(int(self._queries(len(tokens))))
        for frame, target in zip(block, into, strict=True):
            tokens.view(frame.shape).copy_(frame)
            for piece in pieces:
                wide = piece.to(gain.dtype)
                normalise(wide, wide, prepared, gain, None)
                piece.copy_(wide)
                del wide
            keys, values = functional.linear(tokens, qkv[width:].flatten(1), qkv_bias[width:]).chunk(2, dim=1)
            for piece in pieces:
                mixed = self._attend(functional.linear(piece, qkv[:width].flatten(1), qkv_bias[:width]), keys, values)
                torch.addmm(project_bias, mixed, project.flatten(1).T, out=piece)
                del mixed
            del keys, values
            target.copy_(tokens.view(frame.shape)).add_(frame)
        return into


@dataclass(frozen=True)
class FusedAttention(_Attention):
    """Holds no scores."""

    name = "fused attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["FusedAttention"]:
        if isinstance(op, FrameAttention) and machine.fused_attention and op.channels % 8 == 0:
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, frame_cells: Figure) -> Figure:
        return self.op.channels * (2 * self.dtype.itemsize + 4) + 16  # CUDA sums a wide head in float32

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        # On a CPU each thread holds the scores of up to 256 queries and 512 keys, and half precision packs the keys.
        width, keys = self.op.channels, np.minimum(frame_cells, 512)
        blocks = np.minimum(self._queries(frame_cells), 256) * (2 * keys + 2 * width + 4) * machine.wide.itemsize
        packed = (2 * frame_cells + machine.threads * keys + 64) * width * 2 if self.dtype.itemsize < 4 else 0
        return super()._library_bytes(frame_cells, machine) + machine.is_cpu * (machine.threads * blocks + packed)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries[None, None], keys[None, None], values[None, None])[0, 0]


@dataclass(frozen=True)
class ChunkedAttention(_Attention):
    """Holds the scores of one chunk."""

    name = "chunked attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedAttention"]:
        if isinstance(op, FrameAttention):
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, frame_cells: Figure) -> Figure:
        return 2 * (frame_cells + self.op.channels) * self.dtype.itemsize + 16

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return (queries.mul_(self.op.channels**-0.5) @ keys.T).softmax(dim=1) @ values
