"""Winograd convolution in height and width, for a CPU: 4x4 outputs from 36 multiplies in place of 144.

Each frame is cut into overlapping patches, and each patch is transformed into as many "points" as it has cells. The
points are multiplied by the filters' points, and the products are transformed back into 4x4 outputs.

Each frame is transformed once and used by every time tap. The method rounds too coarsely for half precision, so it
always computes in at least float32. The transforms are sparse sums of rows, which `embedding_bag` does at the speed of
the cache, whatever the matrix library.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...device.machine import Machine, Rate
from ...graph.ops.base import Figure, Op
from ...graph.ops.conv import Conv
from ...graph.span import Box, Size, size_of
from ...graph.weight import Lookup
from ..base import Cost, Work, chunks, even_step, rounded_up
from .filters import ConvKernel

PATCH = 4  # outputs along each side of a patch
_POINTS = (0, 1, -1, 0.5, -2)  # they are small and of mixed size, which rounds better than 0, 1, -1, 2, -2
_MIN_CHANNELS = 16  # with fewer input or output channels, the transforms are all the work
_MIN_CHUNK_PATCHES = 12  # this and the maximum count the patches of all frames of a chunk
_MAX_CHUNK_PATCHES = 768
_MAX_CHUNK_FRAMES = 32
_INDEX_BYTES = 9000  # each patch needs this much for the indices and factors of the four transform steps


class _SparseSums(NamedTuple):
    """A sparse matrix as `embedding_bag` takes it: each result is a weighted sum of some rows of a table.

    The table's rows come in groups, such as the cells of one patch, and the same sums are taken in every group.
    """

    rows: Tensor  # [groups, terms]: the table row of each term
    starts: Tensor  # [groups, results]: each result's first term
    factors: Tensor  # [groups, terms]

    @staticmethod
    def from_matrix(matrix: np.ndarray, groups: int, dtype: torch.dtype) -> "_SparseSums":
        """Return the sums that apply `matrix` [results, rows of one group] to each of `groups` consecutive groups."""
        results, rows = np.nonzero(matrix)
        group_numbers = np.arange(groups, dtype=np.int32)[:, None]
        starts = np.searchsorted(results, np.arange(len(matrix))).astype(np.int32)
        return _SparseSums(
            torch.from_numpy(group_numbers * matrix.shape[1] + rows.astype(np.int32)),
            torch.from_numpy(group_numbers * len(rows) + starts),
            torch.from_numpy(matrix[results, rows]).to(dtype).expand(groups, -1).contiguous(),
        )

    def apply(self, table: Tensor, groups: int, rows: Tensor | None = None) -> Tensor:
        """Return the sums of the first `groups` groups of `table` [rows, channels], as [groups * results, channels].

        `rows` replaces `self.rows` for a table whose groups do not lie one after another.
        """
        if rows is None:
            rows = self.rows[:groups]
        starts = self.starts[:groups].view(-1)
        factors = self.factors[:groups].view(-1)
        return torch.embedding_bag(table, rows.view(-1), starts, per_sample_weights=factors)[0]


class _Transforms(NamedTuple):
    """The matrices of the three transforms. Each acts on a flattened patch or filter."""

    inputs: tuple[np.ndarray, np.ndarray]  # the first goes down each column of a patch, the second along each row
    filters: np.ndarray  # this does both directions at once
    outputs: tuple[np.ndarray, np.ndarray]  # these are two steps again, like `inputs`


@functools.cache
def _transforms(taps: int) -> _Transforms:
    """Return the Cook-Toom transforms for a filter of `taps` x `taps`."""
    side = PATCH + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial of `terms` coefficients at the points and at infinity."""
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(_POINTS[: side - 1], terms, increasing=True), at_infinity])

    def columns_then_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two steps that apply a 1-D transform to both axes of a flattened patch."""
        return np.kron(matrix, np.eye(side)), np.kron(np.eye(len(matrix)), matrix)

    inputs = np.linalg.inv(evaluation(side)).T
    inputs[np.abs(inputs) < 1e-12] = 0
    return _Transforms(
        inputs=columns_then_rows(inputs),
        filters=np.kron(evaluation(taps), evaluation(taps)),
        outputs=columns_then_rows(evaluation(PATCH).T),
    )


def _filter_sums(taps: int, filter_count: int, dtype: torch.dtype) -> _SparseSums:
    """Return the sums that transform `filter_count` filters, each `taps` x `taps` rows of a table, as one group.

    The results are the first point of all filters, then the second point of all filters, and so on.
    """
    first_rows = np.arange(filter_count, dtype=np.int32)[:, None] * taps**2
    rows = []
    factors = []
    terms_per_point = []
    for point in _transforms(taps).filters:
        used = np.flatnonzero(point).astype(np.int32)  # two fifths of the factors are zero
        rows.append((first_rows + used).ravel())
        factors.append(np.tile(point[used], filter_count))
        terms_per_point.append(len(used))
    terms_per_result = np.repeat(terms_per_point, filter_count)
    starts = (terms_per_result.cumsum() - terms_per_result).astype(np.int32)
    return _SparseSums(
        torch.from_numpy(np.concatenate(rows))[None],
        torch.from_numpy(starts)[None],
        torch.from_numpy(np.concatenate(factors)).to(dtype)[None],
    )


@dataclass(frozen=True)
class Winograd(ConvKernel):
    """A Winograd convolution whose products are batched matrix products, one for each point and time tap."""

    chunk_patches: int = _MIN_CHUNK_PATCHES  # the most input patches in one chunk, over all its frames

    name = "Winograd"
    optional = True

    @classmethod
    def offers(cls, op: Op, machine: Machine, scratch_bytes: float) -> Iterator["Winograd"]:
        if not (machine.is_cpu and isinstance(op, Conv) and min(op.in_channels, op.channels) >= _MIN_CHANNELS):
            return
        if op.stride != (1, 1, 1) or op.filter_size[1:] not in ((2, 2), (3, 3)):
            return
        # Half of the scratch is for the filters, and half for a chunk of patches.
        for kernel in cls(op, machine.wide).variants(machine, scratch_bytes / 2):
            fit_in_scratch = scratch_bytes / 2 / kernel._peak_bytes_per_patch
            fit_in_one_tensor = machine.chunk_bytes / kernel._patch_bytes
            chunk_patches = int(min(fit_in_scratch, fit_in_one_tensor, _MAX_CHUNK_PATCHES))
            if chunk_patches >= _MIN_CHUNK_PATCHES:
                yield replace(kernel, chunk_patches=chunk_patches)

    def nominal_rate(self, machine: Machine) -> Rate:
        return Rate(5.2e11 / self.dtype.itemsize, weight_bytes_per_second=1e10, seconds_per_call=6e-4)

    @property
    def _side(self) -> int:
        """The number of cells along each side of an input patch."""
        return PATCH + self.op.filter_size[1] - 1

    @property
    def _halo(self) -> int:
        """The number of frames that a chunk reads beyond those that it makes."""
        return self.op.filter_size[0] - 1

    @property
    def _patch_bytes(self) -> int:
        """The size of one input patch, before or after its transform."""
        return self._side**2 * self.op.in_channels * self.dtype.itemsize

    @property
    def _peak_bytes_per_patch(self) -> int:
        """A chunk's peak for each input patch: the input twice, or once beside a group's products and their sums."""
        products_and_sums_bytes = (self._side + PATCH) * self._side * self.outputs * self.dtype.itemsize
        return self._patch_bytes + max(self._patch_bytes, products_and_sums_bytes) + _INDEX_BYTES

    def form(self, filters: Tensor) -> Any:
        """Return the transformed filters, [points, outputs, kt, in]."""
        outputs, frames, taps, _, channels = filters.shape
        sums = _filter_sums(taps, outputs * frames, self.dtype)
        return sums.apply(filters.view(-1, channels), 1).view(-1, outputs, frames, channels)

    def form_bytes(self, outputs: int, machine: Machine) -> int:
        return outputs * self.op.filter_size[0] * self._patch_bytes

    def forming_bytes(self, outputs: int, machine: Machine) -> int:
        return self.form_bytes(outputs, machine) + outputs * self.op.filter_size[0] * _INDEX_BYTES + 2**14

    def _chunk_frames(self, box_frames: Figure) -> Figure:
        """Return the output frames in one chunk: as many as possible, because each chunk transforms its halo again."""
        most_frames = min(_MAX_CHUNK_FRAMES, self.chunk_patches - self._halo)
        return np.ceil(box_frames / np.ceil(box_frames / most_frames))

    def cost(self, work: Work, machine: Machine) -> Cost:
        op = self.op
        time, height, width = work.lengths
        chunk_frames = self._chunk_frames(time.most)
        input_frames = chunk_frames + self._halo

        # A box is cut along time first. Each slice is cut in space only if it has too many patches for one chunk.
        slice_patches = input_frames * np.ceil(height.most / PATCH) * np.ceil(width.most / PATCH)
        fullness = slice_patches / self.chunk_patches
        chunks_per_slice = np.where(fullness > 1, 1.2 * fullness + 0.5, 1)
        chunks_per_frame = work.calls * np.ceil(time.most / chunk_frames) * chunks_per_slice

        output_patches = time.total * height.groups(PATCH) * width.groups(PATCH)
        flops_per_channel = output_patches * (2 * self._side**2 * op.filter_size[0] * op.in_channels)
        transformed_channels = input_frames / chunk_frames * op.in_channels + op.channels  # for each output patch
        cost = Cost(
            scratch_bytes=np.minimum(slice_patches, self.chunk_patches) * self._peak_bytes_per_patch + 2**14,
            flops=flops_per_channel * op.channels,
            work=flops_per_channel * (rounded_up(op.channels, 8) + 12 * self.group_count),
            weight_bytes=chunks_per_frame * self.form_bytes(op.channels, machine),
            calls=(chunks_per_frame * (1 + self.group_count) + work.calls) / 3,
            traffic_bytes=output_patches * transformed_channels * (2.5 * self._side**2 * self.dtype.itemsize),
        )
        return self.with_groups(cost, chunks_per_frame, machine)

    def run(self, lookup: Lookup, prepared: Any, box: Box, into: Tensor | None, *windows: Tensor) -> Tensor:
        (window,) = windows
        into = self.target(box, into, window)
        size = size_of(box)
        halo = self._halo
        margin = self._side - PATCH  # the cells that a patch reads beyond its outputs, in height and in width
        frames = int(self._chunk_frames(size[0]))
        patches_down, patches_across = _patches_per_chunk(size, self.chunk_patches // (frames + halo))

        patch_count = (frames + halo) * patches_down * patches_across
        transforms = _transforms(self.op.filter_size[1])
        input_sums = [_SparseSums.from_matrix(matrix, patch_count, self.dtype) for matrix in transforms.inputs]
        output_sums = [_SparseSums.from_matrix(matrix, patch_count, self.dtype) for matrix in transforms.outputs]

        for t, y, x in chunks(size, (frames, patches_down * PATCH, patches_across * PATCH)):
            source = window[t.start : t.stop + halo, y.start : y.stop + margin, x.start : x.stop + margin]
            inputs = self._transform_inputs(source, *input_sums)
            for group in self.groups(lookup, prepared):
                self._write_outputs(inputs, group.form, group.bias, into[t, y, x, group.outputs], *output_sums)
                del group
            del inputs
        return into

    def _transform_inputs(self, source: Tensor, column_sums: _SparseSums, row_sums: _SparseSums) -> Tensor:
        """Cut a chunk's window [frames, h, w, in] into patches and transform them to [frames, patches, points, in]."""
        side = self._side
        margin = side - PATCH
        frames, height, width, channels = source.shape
        padded_height = rounded_up(height - margin, PATCH) + margin
        padded_width = rounded_up(width - margin, PATCH) + margin
        cells = source.new_empty(frames, padded_height, padded_width, channels, dtype=self.dtype)
        if (padded_height, padded_width) != (height, width):
            cells.zero_()
        cells[:, :height, :width] = source

        # The patches are never copied out. The first step finds each term from its patch's top left corner.
        cell_numbers = np.arange(frames * padded_height * padded_width, dtype=np.int32).reshape(cells.shape[:3])
        corners = cell_numbers[:, : padded_height - margin : PATCH, : padded_width - margin : PATCH]
        places_in_patch = column_sums.rows[0].numpy()
        offsets = places_in_patch // side * padded_width + places_in_patch % side
        rows = torch.from_numpy(corners.reshape(-1, 1) + offsets)
        columns = column_sums.apply(cells.view(-1, channels), len(rows), rows)
        del cells
        return row_sums.apply(columns, len(rows)).view(frames, -1, side**2, channels)

    def _products(self, inputs: Tensor, form: Any) -> Tensor:
        """Multiply the transformed inputs by the transformed filters, and sum over input channels and time taps.

        The result is [frames, patches, points, outputs]. Its first three axes may be in any order in memory.
        """
        frames = len(inputs) - self._halo
        patches = inputs.shape[1]
        points, outputs, time_taps, _ = form.shape
        products = inputs.new_empty(points, frames * patches, outputs)
        for tap in range(time_taps):
            by_point = inputs[tap : tap + frames].flatten(0, 1).transpose(0, 1)
            products.baddbmm_(by_point, form[:, :, tap].mT, beta=0 if tap == 0 else 1)
        return products.transpose(0, 1).unflatten(0, (frames, patches))

    def _write_outputs(
        self,
        inputs: Tensor,
        form: Any,
        bias: Tensor | None,
        into: Tensor,
        column_sums: _SparseSums,
        row_sums: _SparseSums,
    ) -> None:
        """Multiply transformed inputs by one group's filters, transform the products back, and write them to `into`."""
        frames, height, width, channels = into.shape
        patches_down = math.ceil(height / PATCH)
        patches_across = math.ceil(width / PATCH)

        # Each step rebinds `table`, which frees the result of the step before.
        table = self._products(inputs, form)
        frame_stride, patch_stride, point_stride = (stride // channels for stride in table.stride()[:3])
        frame_starts = np.arange(frames) * frame_stride
        patch_starts = np.arange(patches_down * patches_across) * patch_stride
        first_rows = np.add.outer(frame_starts, patch_starts).astype(np.int32)
        rows = torch.from_numpy(first_rows.reshape(-1, 1) + column_sums.rows[0].numpy() * point_stride)
        table = table.as_strided((table.numel() // channels, channels), (channels, 1))  # its rows in memory order
        table = column_sums.apply(table, len(rows), rows)
        table = row_sums.apply(table, len(rows))
        if bias is not None:
            table.add_(bias)

        cells = table.view(frames, patches_down, patches_across, PATCH, PATCH, channels).transpose(2, 3)
        if height % PATCH or width % PATCH:
            into.copy_(cells.reshape(frames, -1, patches_across * PATCH, channels)[:, :height, :width])
        else:
            into.view(cells.shape).copy_(cells)


def _patches_per_chunk(size: Size, most_patches: int) -> tuple[int, int]:
    """Return a chunk's patches down and across, at most `most_patches` in all, that cover a frame in fewest chunks."""
    frame_down = math.ceil(size[1] / PATCH)
    frame_across = math.ceil(size[2] / PATCH)

    def chunks_per_frame(across: int) -> int:
        return math.ceil(frame_across / across) * math.ceil(frame_down / (most_patches // across))

    widest_first = range(min(frame_across, most_patches), 0, -1)
    across = min(widest_first, key=chunks_per_frame)
    return even_step(frame_down, most_patches // across), even_step(frame_across, across)
