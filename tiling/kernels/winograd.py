"""Winograd convolution in height and width, for a CPU: 4x4 outputs from 36 multiplies in place of 144.

Each frame is transformed once and used by every time tap. It rounds too coarsely for half precision, so it always
computes in at least float32. The transforms are sparse sums of rows, which `embedding_bag` does at the speed of the
cache, whatever the matrix library.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device.machine import Machine, Rate
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from ..ops.base import Op
from ..ops.conv import Conv
from .base import Cost, Work, chunks, even_step, rounded_up
from .conv import ConvKernel
from .library_conv import packed_outputs

PATCH = 4  # outputs along each side of a patch
_POINTS = (0, 1, -1, 0.5, -2)  # small and of mixed size, which rounds better than 0, 1, -1, 2, -2
_MIN_CHANNELS = 16  # of the input: with fewer, the transforms are all the work
_MIN_ROWS, _MAX_ROWS = 12, 768  # patches in a chunk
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


@dataclass(frozen=True)
class Winograd(ConvKernel):
    """Its products go to the matrix library."""

    rows: int = _MIN_ROWS  # input patches in one chunk

    name, optional = "Winograd", True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Winograd"]:
        if not (machine.is_cpu and isinstance(op, Conv) and op.in_channels >= _MIN_CHANNELS):
            return
        if op.stride != (1, 1, 1) or op.filter_size[1:] not in ((2, 2), (3, 3)):
            return
        for kernel in cls(op, machine.wide).variants(machine, scratch_bytes / 2):
            fitting = min(scratch_bytes / 2 / kernel._row_bytes, machine.chunk_bytes / kernel._patch_bytes)
            rows = int(min(fitting, _MAX_ROWS))
            if rows >= _MIN_ROWS:
                yield cls(op, kernel.dtype, kernel.outputs, kernel.kept, rows)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(5.2e11 / self.dtype.itemsize, 1e10, 6e-4)

    @property
    def _side(self) -> int:
        return PATCH + self.op.filter_size[1] - 1

    @property
    def _patch_bytes(self) -> int:
        return self._side**2 * self.op.in_channels * self.dtype.itemsize

    @property
    def _row_bytes(self) -> int:
        """A chunk's peak for each input patch: the input twice, or once beside a bank's products and their sums."""
        sums = (self._side + PATCH) * self._side * self.outputs * self.dtype.itemsize
        return self._patch_bytes + max(self._patch_bytes, sums) + _TABLE_BYTES

    def form(self, filters: Tensor) -> Tensor:
        """[points, outputs, kt, in]"""
        outputs, frames, taps, _, channels = filters.shape
        matrix = torch.from_numpy(_matrices(taps).filters).to(self.dtype)
        points, terms = len(matrix), outputs * frames * taps**2
        rows = torch.arange(terms, dtype=torch.int32).repeat(points)
        starts = torch.arange(0, len(rows), taps**2, dtype=torch.int32)
        factors = matrix.repeat(1, outputs * frames).view(-1)
        sums = torch.embedding_bag(filters.view(-1, channels), rows, starts, False, 0, False, factors)[0]
        return sums.view(points, outputs, frames, channels)

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return outputs * self.op.filter_size[0] * self._patch_bytes

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        return self.form_bytes(outputs, machine) + outputs * self.op.filter_size[0] * _TABLE_BYTES + 2**14

    def cost(self, work: Work, machine: Machine) -> Cost:
        op, (time, height, width), halo = self.op, work.lengths, self.op.filter_size[0] - 1
        frame_patches = np.ceil(height.most / PATCH) * np.ceil(width.most / PATCH)
        step = np.ceil(time.most / np.ceil(time.most / min(_MAX_FRAMES, self.rows - halo)))
        patches = time.total * height.groups(PATCH) * width.groups(PATCH)
        input_patches, box_rows = patches * (step + halo) / step, (step + halo) * frame_patches
        pieces = (
            work.calls * np.ceil(time.most / step) * np.where(box_rows > self.rows, 1.2 * box_rows / self.rows + 0.5, 1)
        )
        products = patches * (2 * self._side**2 * (halo + 1) * op.in_channels)
        cost = Cost(
            scratch_bytes=np.minimum(box_rows, self.rows) * self._row_bytes + 2**14,
            flops=products * op.channels,
            work=products * (rounded_up(op.channels, 8) + 12 * self.bank_count),
            weight_bytes=pieces * self.form_bytes(op.channels, machine),
            calls=(pieces * (1 + self.bank_count) + work.calls) / 3,
            traffic_bytes=(input_patches * op.in_channels + patches * op.channels)
            * (2.5 * self._side**2 * self.dtype.itemsize),
        )
        return self.with_banks(cost, pieces, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (window,), (frames, height, width) = windows, size_of(box)
        into, halo, margin = self.target(box, into, window), self.op.filter_size[0] - 1, self._side - PATCH
        # A chunk is as many frames as possible, because each chunk transforms its time halo again.
        step = even_step(frames, min(_MAX_FRAMES, self.rows - halo))
        across = even_step(math.ceil(width / PATCH), self.rows // (step + halo))
        down = even_step(math.ceil(height / PATCH), self.rows // (step + halo) // across)
        matrices, rows = _matrices(margin + 1), (step + halo) * down * across
        sums = [_Sums.of(matrix, rows, self.dtype) for matrix in (*matrices.inputs, *matrices.outputs)]
        for t, y, x in chunks((frames, height, width), (step, down * PATCH, across * PATCH)):
            source = window[t.start : t.stop + halo, y.start : y.stop + margin, x.start : x.stop + margin]
            inputs = self._transform(source, *sums[:2])
            for bank in self.banks(lookup, prepared):
                self._finish(inputs, bank.form, bank.bias, into[t, y, x, bank.outputs], *sums[2:])
                del bank
            del inputs
        return into

    def _transform(self, source: Tensor, down: _Sums, along: _Sums) -> Tensor:
        """[frames, patches, points, in]"""
        side, (frames, height, width, channels) = self._side, source.shape
        margin = side - PATCH
        tall, wide = rounded_up(height - margin, PATCH) + margin, rounded_up(width - margin, PATCH) + margin
        cells = source.new_empty(frames, tall, wide, channels, dtype=self.dtype)
        (cells if (tall, wide) == (height, width) else cells.zero_())[:, :height, :width] = source
        corners = np.arange(frames * tall * wide, dtype=np.int32).reshape(frames, tall, wide)
        corners, within = corners[:, : tall - margin : PATCH, : wide - margin : PATCH], down.rows[0].numpy()
        rows = torch.from_numpy(corners.reshape(-1, 1) + (within // side * wide + within % side))
        columns = down.over(cells.view(-1, channels), len(rows), rows)
        del cells
        return along.over(columns, len(rows)).view(frames, -1, side**2, channels)

    def _products(self, inputs: Tensor, form: Tensor) -> tuple[Tensor, bool]:
        """[patches * points, outputs], and whether the points are its slower index instead."""
        frames = len(inputs) - form.shape[2] + 1
        products = inputs.new_empty(len(form), frames * inputs.shape[1], form.shape[1])
        for tap in range(form.shape[2]):
            later = inputs[tap : tap + frames].flatten(0, 1).transpose(0, 1)
            products.baddbmm_(later, form[:, :, tap].mT, beta=1 if tap else 0)
        return products.flatten(0, 1), True

    def _finish(
        self, inputs: Tensor, form: Tensor, bias: Tensor | None, into: Tensor, down: _Sums, along: _Sums
    ) -> None:
        frames, height, width, channels = into.shape
        patches, across = frames * inputs.shape[1], math.ceil(width / PATCH)
        table, by_point = self._products(inputs, form)
        rows = down.rows[0] * patches + torch.arange(patches, dtype=torch.int32)[:, None] if by_point else None
        table = down.over(table, patches, rows)
        table = along.over(table, patches)
        if bias is not None:
            table.add_(bias)
        cells = table.view(frames, -1, across, PATCH, PATCH, channels).transpose(2, 3)
        if height % PATCH or width % PATCH:
            into.copy_(cells.reshape(frames, -1, across * PATCH, channels)[:, :height, :width])
        else:
            into.view(cells.shape).copy_(cells)


@dataclass(frozen=True)
class GroupedWinograd(Winograd):
    """Its products are one grouped convolution along time in oneDNN, which on some processors is several times as
    fast as the matrix library.

    oneDNN packs the filters at every call. Packing them once does not pay: the layout that it wants depends on the
    chunk's size, and going from one of its layouts to another takes longer than the convolution.
    """

    name = "oneDNN Winograd"

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator[Winograd]:
        if machine.onednn and op.channels % 8 == 0:
            yield from super().offers(op, machine, scratch_bytes)

    def use_bytes(self, outputs: int, machine: Machine) -> int:
        padded = packed_outputs(outputs) * rounded_up(self.op.in_channels, 16)
        return padded * self.op.filter_size[0] * self._side**2 * 4

    def cost(self, work: Work, machine: Machine) -> Cost:
        cost = super().cost(work, machine)
        return cost._replace(scratch_bytes=cost.scratch_bytes + machine.threads * 2**17, shapes=work.shapes)

    def _products(self, inputs: Tensor, form: Tensor) -> tuple[Tensor, bool]:
        points, outputs, frames, channels = form.shape
        x, grouped = inputs.flatten(2)[None], form.view(-1, frames, 1, channels)
        products = torch.mkldnn_convolution(
            x.permute(0, 3, 1, 2), grouped.permute(0, 3, 1, 2), None, (0, 0), (1, 1), (1, 1), points
        )
        return products.permute(0, 2, 3, 1).reshape(-1, outputs), False
