"""Attention over whole frames, with the queries in chunks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...device.machine import Machine, Rate
from ...graph.ops.attention import Attention
from ...graph.ops.base import Figure, Op
from ...graph.span import Box, size_of
from ...graph.weight import Lookup
from ..base import Cost, Kernel, Work
from ..conv.patch_conv import matmul_rate, matmul_scratch_bytes
from ..norm import NormConstants, norm_constants, normalise

_MAX_QUERIES = 16384


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Call torch's attention. A dry run would take its unfused path, where the card that it stands for does not."""
    if queries.is_meta:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, keys, values)[0]
    return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


@dataclass(frozen=True)
class _Attention(Kernel[Attention]):
    """The norm, the linear maps and the skip connection of attention. A subclass supplies the attending."""

    scratch_bytes: float  # what one chunk of queries may take
    dtype: torch.dtype  # the dtype that it computes in

    @classmethod
    def _variants(cls, op: Attention, machine: Machine, scratch_bytes: float) -> Iterator[Any]:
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
    def _query_bytes(self, key_cells: Figure) -> Figure:
        """Return the memory that each query of a chunk takes, if it attends to so many cells."""

    @abstractmethod
    def _attend(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Return the weighted means of `tokens` [m, channels] for `queries` [n, channels], which may be overwritten."""

    def _queries_per_chunk(self, frame_cells: Figure) -> Figure:
        fitting = self.scratch_bytes // self._query_bytes(frame_cells * self.op.time.taps)
        return np.clip(fitting, 1, np.minimum(frame_cells, _MAX_QUERIES))

    def _chunk_bytes(self, frame_cells: Figure) -> Figure:
        return self._queries_per_chunk(frame_cells) * self._query_bytes(frame_cells * self.op.time.taps)

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        """Return what torch's libraries allocate inside their calls."""
        largest_operand_elements = np.maximum(frame_cells * self.op.time.taps, self.op.channels) * self.op.channels
        return matmul_scratch_bytes(machine, self.dtype, largest_operand_elements)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        channels = op.channels
        itemsize = self.dtype.itemsize
        _, height, width = work.lengths
        frame_cells = height.most * width.most
        normed_cells = frame_cells * op.time.taps
        normed_again_cells = work.calls * (normed_cells - frame_cells)  # each call norms its whole window
        first_lo, first_hi = op.time.needs(0, 1)
        mean_key_cells = frame_cells * (first_hi - first_lo + op.time.taps) / 2  # of the first frame and the last
        chunk_count = work.cells / frame_cells * np.ceil(frame_cells / self._queries_per_chunk(frame_cells))
        widened_elements = sum(weight.elements for weight in op.weights) if self.dtype != machine.dtype else 0
        held_elements = (normed_cells + frame_cells) * channels + widened_elements  # the tokens, and a frame's results
        flops = work.cells * (8 * channels**2 + 4 * mean_key_cells * channels)
        return Cost(
            scratch_bytes=held_elements * itemsize
            + self._chunk_bytes(frame_cells)
            + self._library_bytes(frame_cells, machine)
            + 4 * channels
            + 64,
            flops=flops,
            work=flops,
            weight_bytes=chunk_count * (4 * channels**2 + 2 * mean_key_cells * channels) * itemsize,
            launches=12 * chunk_count + 8 * normed_again_cells / frame_cells,
            traffic_bytes=work.cells * self._query_bytes(mean_key_cells) * 2 + normed_again_cells * channels * 32,
        )

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        op = self.op
        (window,) = windows
        _, height, width, channels = window.shape
        into = window.new_empty(*size_of(box), channels) if into is None else into
        gain = lookup(op.gain).view(-1).to(prepared.floor.dtype)
        projections = op.projections(lookup, self.dtype)
        queries_per_chunk = int(self._queries_per_chunk(height * width))
        results = window.new_empty(height * width, channels, dtype=self.dtype)

        is_within_frames = op.time.taps == 1  # then only one frame's tokens are held at a time
        tokens = None if is_within_frames else self._normed(window, prepared, gain)
        for (frame, attended), target in zip(op.frames_in_window(box), into, strict=True):
            if tokens is None:
                keys = own = self._normed(window[attended], prepared, gain)[0]
            else:
                keys = tokens[attended].flatten(0, 1)
                own = tokens[frame]
            for chunk, result in zip(own.split(queries_per_chunk), results.split(queries_per_chunk), strict=True):
                projections.results(self._attend(projections.queries(chunk), keys), into=result)
            del keys, own, chunk
            target.copy_(results.view(target.shape)).add_(window[frame])
        return into

    def _normed(self, frames: Tensor, constants: NormConstants, gain: Tensor) -> Tensor:
        """Return the norm of [T, H, W, C] as tokens [T, H * W, C]. It is worked out in the gain's wider dtype."""
        _, height, width, channels = frames.shape
        tokens = frames.new_empty(frames.shape, dtype=self.dtype).copy_(frames).flatten(1, 2)
        cells_per_chunk = int(self._chunk_bytes(height * width)) // ((channels + 1) * gain.itemsize)
        for chunk in tokens.flatten(0, 1).split(cells_per_chunk):
            wide = chunk.to(gain.dtype)
            normalise(wide, wide, constants, gain, None)
            chunk.copy_(wide)
            del wide
        return tokens


@dataclass(frozen=True)
class FusedAttention(_Attention):
    """Attention by torch's fused operation, which holds no matrix of scores."""

    name = "fused attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["FusedAttention"]:
        if isinstance(op, Attention) and machine.fused_attention and op.channels % 8 == 0:
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, key_cells: Figure) -> Figure:
        return self.op.channels * (2 * self.dtype.itemsize + 4) + 16  # CUDA sums a wide head in float32

    def _library_bytes(self, frame_cells: Figure, machine: Machine) -> Figure:
        matmul_bytes = super()._library_bytes(frame_cells, machine)
        if not machine.is_cpu:
            return matmul_bytes
        # On a CPU each thread holds the scores of up to 256 queries and 512 keys, and half precision packs the keys.
        channels = self.op.channels
        queries = np.minimum(self._queries_per_chunk(frame_cells), 256)
        key_cells = frame_cells * self.op.time.taps
        keys = np.minimum(key_cells, 512)
        thread_bytes = queries * (2 * keys + 2 * channels + 4) * machine.wide.itemsize
        packed_bytes = (2 * key_cells + machine.threads * keys + 64) * channels * 2 if self.dtype.itemsize < 4 else 0
        return matmul_bytes + (machine.threads * thread_bytes + packed_bytes)

    def _attend(self, queries: Tensor, tokens: Tensor) -> Tensor:
        head = tokens[None, None]
        return fused_attention(queries[None, None], head, head)[0, 0]


@dataclass(frozen=True)
class ChunkedAttention(_Attention):
    """Attention by matrix products and a softmax, which holds the scores of one chunk of queries at a time."""

    name = "chunked attention"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["ChunkedAttention"]:
        if isinstance(op, Attention):
            yield from cls._variants(op, machine, scratch_bytes)

    def _query_bytes(self, key_cells: Figure) -> Figure:
        return 2 * (key_cells + self.op.channels) * self.dtype.itemsize + 16

    def _attend(self, queries: Tensor, tokens: Tensor) -> Tensor:
        queries.mul_(self.op.channels**-0.5)
        return (queries @ tokens.T).softmax(dim=1) @ tokens
