"""Winograd convolution in height and width, for a CPU: 4x4 outputs from 36 multiplies in place of 144.

Each frame is transformed once and used by every time tap. It rounds too coarsely for half precision, so it always
computes in at least float32. The transforms are sparse sums of rows, which `embedding_bag` does at the speed of the
cache, whatever the matrix library.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device.machine import Machine, Rate
from ..graph.ops.base import Figure, Op
from ..graph.ops.conv import Conv
from ..graph.span import Box, Size, size_of
from ..graph.weight import Lookup
from .base import Cost, Work, chunks, even_step, rounded_up
from .conv import ConvKernel

PATCH = 4  # outputs along each side of a patch
_POINTS = (0, 1, -1, 0.5, -2)  # small and of mixed size, which rounds better than 0, 1, -1, 2, -2
_MIN_CHANNELS = 16  # in and out: with fewer, the transforms are all the work
_MIN_ROWS, _MAX_ROWS = 12, 768  # patches in a chunk, over all its frames
_MAX_FRAMES = 32
_TABLE_BYTES = 9000  # for each patch: the indices and factors of the four sums


class _Sums(NamedTuple):
    """Each result is a weighted sum of some rows of a table. In each of many groups, the same sums are taken."""

    rows: Tensor  # [groups, terms]
    starts: Tensor  # [groups, results]: each result's first term
    factors: Tensor  # [groups, terms]

    @staticmethod
    def of(matrix: np.ndarray, groups: int, dtype: torch.dtype) -> "_Sums":
        """`matrix` is [results, rows of one group]."""
        results, rows = np.nonzero(matrix)
        group = np.arange(groups, dtype=np.int32)[:, None]
        starts = np.searchsorted(results, np.arange(len(matrix))).astype(np.int32)
        return _Sums(
            torch.from_numpy(group * matrix.shape[1] + rows.astype(np.int32)),
            torch.from_numpy(group * len(rows) + starts),
            torch.from_numpy(matrix[results, rows]).to(dtype).expand(groups, -1).contiguous(),
        )

    def over(self, table: Tensor, groups: int, rows: Tensor | None = None) -> Tensor:
        rows = self.rows[:groups] if rows is None else rows
        terms = rows.view(-1), self.starts[:groups].view(-1), False, 0, False, self.factors[:groups].view(-1)
        return torch.embedding_bag(table, *terms)[0]


class _Matrices(NamedTuple):
    inputs: tuple[np.ndarray, np.ndarray]  # down each column of a patch, then along each row
    filters: np.ndarray  # both at once
    outputs: tuple[np.ndarray, np.ndarray]


@functools.cache
def _matrices(taps: int) -> _Matrices:
    """Cook-Toom, for a filter of taps x taps."""
    side = PATCH + taps - 1

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(_POINTS[: side - 1], terms, increasing=True), at_infinity])

    def in_turn(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.kron(matrix, np.eye(side)), np.kron(np.eye(len(matrix)), matrix)

    inputs = np.linalg.inv(evaluate(side)).T
    inputs[np.abs(inputs) < 1e-12] = 0
    return _Matrices(in_turn(inputs), np.kron(evaluate(taps), evaluate(taps)), in_turn(evaluate(PATCH).T))


def _filter_sums(taps: int, filters: int, dtype: torch.dtype) -> _Sums:
    """From so many filters, each taps x taps rows, to the first point of them all, then the second, and so on."""
    firsts = np.arange(filters, dtype=np.int32)[:, None] * taps**2
    rows, factors, counts = [], [], []
    for point in _matrices(taps).filters:
        used = np.flatnonzero(point).astype(np.int32)  # two fifths of the factors are zero
        rows.append((firsts + used).ravel())
        factors.append(np.tile(point[used], filters))
        counts.append(len(used))
    lengths = np.repeat(counts, filters)
    starts = (lengths.cumsum() - lengths).astype(np.int32)
    return _Sums(
        torch.from_numpy(np.concatenate(rows))[None],
        torch.from_numpy(starts)[None],
        torch.from_numpy(np.concatenate(factors)).to(dtype)[None],
    )


@dataclass(frozen=True)
class Winograd(ConvKernel):
    """Its products go to the matrix library."""

    rows: int = _MIN_ROWS  # input patches in one chunk

    name, optional = "Winograd", True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Winograd"]:
        if not (machine.is_cpu and isinstance(op, Conv) and min(op.in_channels, op.channels) >= _MIN_CHANNELS):
            return
        if op.stride != (1, 1, 1) or op.filter_size[1:] not in ((2, 2), (3, 3)):
            return
        for kernel in cls(op, machine.wide).variants(machine, scratch_bytes / 2):
            fitting = min(scratch_bytes / 2 / kernel._row_bytes, machine.chunk_bytes / kernel._patch_bytes)
            rows = int(min(fitting, _MAX_ROWS))
            if rows >= _MIN_ROWS:
                yield replace(kernel, rows=rows)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(5.2e11 / self.dtype.itemsize, 1e10, 6e-4)

    @property
    def _side(self) -> int:
        return PATCH + self.op.filter_size[1] - 1

    @property
    def _halo(self) -> int:
        return self.op.filter_size[0] - 1

    @property
    def _patch_bytes(self) -> int:
        return self._side**2 * self.op.in_channels * self.dtype.itemsize

    @property
    def _row_bytes(self) -> int:
        """A chunk's peak for each input patch: the input twice, or once beside a group's products and their sums."""
        sums = (self._side + PATCH) * self._side * self.outputs * self.dtype.itemsize
        return self._patch_bytes + max(self._patch_bytes, sums) + _TABLE_BYTES

    def form(self, filters: Tensor) -> Any:
        """[points, outputs, kt, in]"""
        outputs, frames, taps, _, channels = filters.shape
        sums = _filter_sums(taps, outputs * frames, self.dtype)
        return sums.over(filters.view(-1, channels), 1).view(-1, outputs, frames, channels)

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return outputs * self.op.filter_size[0] * self._patch_bytes

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        return self.form_bytes(outputs, machine) + outputs * self.op.filter_size[0] * _TABLE_BYTES + 2**14

    def _step(self, frames: Figure) -> Figure:
        """A chunk is as many frames as possible, because each chunk transforms its time halo again."""
        return np.ceil(frames / np.ceil(frames / min(_MAX_FRAMES, self.rows - self._halo)))

    def _chunking(self, work: Work) -> tuple[Figure, Figure]:
        """About how many chunks there are in all, and how many patches they multiply."""
        time, height, width = work.lengths
        step = self._step(time.most)
        filled = (step + self._halo) * np.ceil(height.most / PATCH) * np.ceil(width.most / PATCH) / self.rows
        pieces = work.calls * np.ceil(time.most / step) * np.where(filled > 1, 1.2 * filled + 0.5, 1)
        return pieces, time.total * height.groups(PATCH) * width.groups(PATCH)

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, (time, height, width), (pieces, patches) = self.op, work.lengths, self._chunking(work)
        step = self._step(time.most)
        box_rows = (step + self._halo) * np.ceil(height.most / PATCH) * np.ceil(width.most / PATCH)
        products = patches * (2 * self._side**2 * op.filter_size[0] * op.in_channels)
        cost = Cost(
            scratch_bytes=np.minimum(box_rows, self.rows) * self._row_bytes + 2**14,
            flops=products * op.channels,
            work=products * (rounded_up(op.channels, 8) + 12 * self.group_count),
            weight_bytes=pieces * self.form_bytes(op.channels, machine),
            calls=(pieces * (1 + self.group_count) + work.calls) / 3,
            traffic_bytes=patches
            * ((step + self._halo) / step * op.in_channels + op.channels)
            * (2.5 * self._side**2 * self.dtype.itemsize),
        )
        return self.with_groups(cost, pieces, machine)

    def _chunk(self, size: Size) -> Size:
        """For a box of this size: frames, patches down and patches across."""
        step = int(self._step(size[0]))
        return step, *fewest_chunks(size, self.rows // (step + self._halo))

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (window,), halo, margin = windows, self._halo, self._side - PATCH
        into, (step, down, across) = self.target(box, into, window), self._chunk(size_of(box))
        matrices, rows = _matrices(margin + 1), (step + halo) * down * across
        sums = [_Sums.of(matrix, rows, self.dtype) for matrix in (*matrices.inputs, *matrices.outputs)]
        for t, y, x in chunks(size_of(box), (step, down * PATCH, across * PATCH)):
            source = window[t.start : t.stop + halo, y.start : y.stop + margin, x.start : x.stop + margin]
            inputs = self._transform(source, *sums[:2])
            for group in self.groups(lookup, prepared):
                self._finish(inputs, group.form, group.bias, into[t, y, x, group.outputs], *sums[2:])
                del group
            del inputs
        return into

    def _transform(self, source: Tensor, down: _Sums, along: _Sums) -> Tensor:
        """[frames, patches, points, in]"""
        side, (frames, height, width, channels) = self._side, source.shape
        margin = side - PATCH
        tall, wide = rounded_up(height - margin, PATCH) + margin, rounded_up(width - margin, PATCH) + margin
        cells = source.new_empty(frames, tall, wide, channels, dtype=self.dtype)
        (cells if (tall, wide) == (height, width) else cells.zero_())[:, :height, :width] = source
        numbers = np.arange(frames * tall * wide, dtype=np.int32).reshape(frames, tall, wide)
        corners = numbers[:, : tall - margin : PATCH, : wide - margin : PATCH].reshape(frames, -1)
        within = down.rows[0].numpy()
        rows = torch.from_numpy(corners.reshape(-1, 1) + (within // side * wide + within % side))
        columns = down.over(cells.view(-1, channels), len(rows), rows)
        del cells
        return along.over(columns, len(rows)).view(*corners.shape, side**2, channels)

    def _products(self, inputs: Tensor, form: Any) -> Tensor:
        """[frames, patches, points, outputs], with the first three in any order in memory."""
        frames, patches = len(inputs) - self._halo, inputs.shape[1]
        products = inputs.new_empty(len(form), frames * patches, form.shape[1])
        for tap in range(form.shape[2]):
            later = inputs[tap : tap + frames].flatten(0, 1).transpose(0, 1)
            products.baddbmm_(later, form[:, :, tap].mT, beta=1 if tap else 0)
        return products.transpose(0, 1).unflatten(0, (frames, patches))

    def _finish(self, inputs: Tensor, form: Any, bias: Tensor | None, into: Tensor, down: _Sums, along: _Sums) -> None:
        frames, height, width, channels = into.shape
        tall, across = math.ceil(height / PATCH), math.ceil(width / PATCH)
        table = self._products(inputs, form)
        by_frame, by_patch, by_point = (stride // channels for stride in table.stride()[:3])
        firsts = np.add.outer(np.arange(frames) * by_frame, np.arange(tall * across) * by_patch).astype(np.int32)
        rows = torch.from_numpy(firsts.reshape(-1, 1) + down.rows[0].numpy() * by_point)
        table = down.over(table.as_strided((table.numel() // channels, channels), (channels, 1)), len(rows), rows)
        table = along.over(table, len(rows))
        if bias is not None:
            table.add_(bias)
        cells = table.view(frames, tall, across, PATCH, PATCH, channels).transpose(2, 3)
        if height % PATCH or width % PATCH:
            into.copy_(cells.reshape(frames, -1, across * PATCH, channels)[:, :height, :width])
        else:
            into.view(cells.shape).copy_(cells)


def fewest_chunks(size: Size, patches: int) -> tuple[int, int]:
    """The patches down and across, at most so many together, that cover a frame of the box in the fewest chunks."""
    tall, wide = math.ceil(size[1] / PATCH), math.ceil(size[2] / PATCH)
    widths = range(min(wide, patches), 0, -1)
    across = min(widths, key=lambda across: math.ceil(wide / across) * math.ceil(tall / (patches // across)))
    return even_step(tall, patches // across), even_step(wide, across)
