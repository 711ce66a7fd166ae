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
    """The norm, the linear maps and the skip connection of frame attention. A subclass supplies the attending."""

    scratch_bytes: float  # what one chunk of queries may take
    dtype: torch.dtype  # the dtype that it computes in

    @classmethod
    def _variants(cls, op: FrameAttention, machine: Machine, scratch_bytes: float) -> Iterator[Any]:
        """Yield the kernel in the machine's dtype, and also in float32 for half precision on a CPU or emulated."""
        chunk_bytes = min(scratch_bytes, machine.chunk_bytes)
        yield cls(op, chunk_bytes, machine.dtype)
        if machine.wide != machine.dtype and (machine.is_cpu or not machine.native):
            yield cls(op, chunk_bytes, machine.wide)

    def nominal_rate(self, machine: Machine) -> Rate:
        return matmul_rate(machine, self.dtype)

    def prepare(self, lookup: Lookup, machine: Machine) -> Any:
        return norm_constants(self.op.channels, self.op.eps, machine.device, machine.wide)

    @abstractmethod
    def _query_bytes(self, frame_cells: Figure) -> Figure:
        """Return the memory that each query of a chunk takes."""

    @abstractmethod
    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the attention of `queries` [n, channels], which may be overwritten, to one frame's keys and values."""

    def _queries_per_chunk(self, frame_cells: Figure) -> Figure:
        return np.clip(self.scratch_bytes // self._query_bytes(frame_cells), 1, np.minimum(frame_cells, _MAX_QUERIES))

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        """Return what torch's libraries allocate inside their calls."""
        largest_operand_elements = np.maximum(frame_cells, 2 * self.op.channels) * self.op.channels
        return matmul_scratch_bytes(machine, self.dtype, largest_operand_elements)

    def cost(self, work: Work, machine: Machine) -> Cost:
        channels = self.op.channels
        _, height, width = work.lengths
        frame_cells = height.most * width.most
        queries = self._queries_per_chunk(frame_cells)
        chunk_count = work.cells / frame_cells * np.ceil(frame_cells / queries)
        widened_elements = sum(weight.elements for weight in self.op.weights) if self.dtype != machine.dtype else 0
        held_elements = 3 * frame_cells * channels + widened_elements  # a frame's tokens, keys and values are held
        flops = work.cells * (8 * channels**2 + 4 * frame_cells * channels)
        return Cost(
            scratch_bytes=held_elements * self.dtype.itemsize
            + queries * self._query_bytes(frame_cells)
            + self._library_bytes(frame_cells, machine)
            + 4 * channels
            + 64,
            flops=flops,
            work=flops,
            weight_bytes=chunk_count * (2 * channels**2 + 2 * frame_cells * channels) * self.dtype.itemsize,
            launches=12 * chunk_count,
            traffic_bytes=work.cells * self._query_bytes(frame_cells) * 2,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        (block,) = windows
        _, height, width, channels = block.shape
        into = block.new_empty(block.shape) if into is None else into
        gain = lookup(op.gain).view(-1).to(prepared.floor.dtype)
        qkv, qkv_bias, project, project_bias = (lookup(weight).to(self.dtype) for weight in (*op.qkv, *op.project))
        to_query = qkv[:channels].flatten(1), qkv_bias[:channels]
        to_key_and_value = qkv[channels:].flatten(1), qkv_bias[channels:]

        # `tokens` holds one frame: first its input, then its norm, and then, chunk by chunk, its result.
        tokens = block.new_empty(height * width, channels, dtype=self.dtype)
        token_chunks = tokens.split(int(self._queries_per_chunk(len(tokens))))
        for frame, target in zip(block, into, strict=True):
            tokens.view(frame.shape).copy_(frame)
            for chunk in token_chunks:
                wide = chunk.to(gain.dtype)
                normalise(wide, wide, prepared, gain, None)
                chunk.copy_(wide)
                del wide
            keys, values = functional.linear(tokens, *to_key_and_value).chunk(2, dim=1)
            for chunk in token_chunks:
                attended = self._attend(functional.linear(chunk, *to_query), keys, values)
                torch.addmm(project_bias, attended, project.flatten(1).T, out=chunk)
                del attended
            del keys, values
            target.copy_(tokens.view(frame.shape)).add_(frame)
        return into


@dataclass(frozen=True)
class FusedAttention(_Attention):
    """Frame attention by torch's fused operation, which holds no matrix of scores."""

    name = "fused attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["FusedAttention"]:
        if isinstance(op, FrameAttention) and machine.fused_attention and op.channels % 8 == 0:
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, frame_cells: Figure) -> Figure:
        return self.op.channels * (2 * self.dtype.itemsize + 4) + 16  # CUDA sums a wide head in float32

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        matmul_bytes = super()._library_bytes(frame_cells, machine)
        if not machine.is_cpu:
            return matmul_bytes
        # On a CPU each thread holds the scores of up to 256 queries and 512 keys, and half precision packs the keys.
        channels = self.op.channels
        queries = np.minimum(self._queries_per_chunk(frame_cells), 256)
        keys = np.minimum(frame_cells, 512)
        thread_bytes = queries * (2 * keys + 2 * channels + 4) * machine.wide.itemsize
        packed_bytes = (2 * frame_cells + machine.threads * keys + 64) * channels * 2 if self.dtype.itemsize < 4 else 0
        return matmul_bytes + (machine.threads * thread_bytes + packed_bytes)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries[None, None], keys[None, None], values[None, None])[0, 0]


@dataclass(frozen=True)
class ChunkedAttention(_Attention):
    """Frame attention by matrix products and a softmax, which holds the scores of one chunk of queries at a time."""

    name = "chunked attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedAttention"]:
        if isinstance(op, FrameAttention):
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, frame_cells: Figure) -> Figure:
        return 2 * (frame_cells + self.op.channels) * self.dtype.itemsize + 16

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries.mul_(self.op.channels**-0.5)
        return (queries @ keys.T).softmax(dim=1) @ values
