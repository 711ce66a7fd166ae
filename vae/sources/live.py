"""The source of a live encode or decode: the blocks that have arrived and are still to be read."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...tiling.graph.graph import Graph
from ...tiling.graph.live import LIVE_UNITS
from ...tiling.graph.span import Box, whole
from ...tiling.running.executor import Reader
from .source import Source

SourceOf = Callable[[Tensor, int], Source]  # checks a block [B, C, t, h, w] that starts at this frame of the clip


class _Block(NamedTuple):
    frames: range  # of the whole clip
    values: Tensor
    readers: list[Reader]  # one for each batch item


class LiveSource(Source):
    """Reads each block through an ordinary source, which checks, crops and scales it as it would a whole clip."""

    def __init__(self, first: Source, first_frames: int, source_of: SourceOf, compute_dtype: torch.dtype) -> None:
        """Take the size and the settings from the source of the first block, which has so many frames."""
        cells_per_unit = first.graph.cells_per_unit[0]
        graph = first.graph_for(LIVE_UNITS * cells_per_unit)
        super().__init__(first.layout, graph, first.batch, first.device, first.dtype)
        self.verb = first.verb
        self.too_long_remedy = first.too_long_remedy
        self.channels_first = first.channels_first
        self.box = whole(graph.sizes[-1])[0], first.box[1], first.box[2]
        self.conditioning = first.conditioning
        self.noises = first.noises
        self.notices += [notice for notice in first.notices if notice.is_warning and notice not in self.notices]
        self.copy_bytes = first.copy_bytes
        self.tile_copies = first.tile_copies + 3  # for joining two blocks, and for repeating the last frame
        self.live_tile_frames = max(1, first_frames // cells_per_unit)  # later blocks are likely to be as long
        self.arrived_frames = 0
        self._source_of = source_of
        self._compute_dtype = compute_dtype
        self._blocks: list[_Block] = []

    def graph_for(self, frames: int) -> Graph:
        return self._source_of(self._blocks[-1].values, 0).graph_for(frames)

    def add(self, values: Tensor, source: Source) -> None:
        """Append a block, which `source` has checked."""
        self._blocks.append(self._block(self.arrived_frames, values, source))
        self.arrived_frames += values.shape[2]

    def drop_before(self, frame: int) -> None:
        """Let go of the frames before this one, but never of the last, which may have to be repeated.

        What stays of the latest block is copied, because its owner may write to it again.
        """
        frame = min(frame, self.arrived_frames - 1)
        *earlier, latest = (block for block in self._blocks if block.frames.stop > frame)
        start = max(frame, latest.frames.start)
        rest = latest.values[:, :, start - latest.frames.start :].detach().clone()
        self._blocks = [*earlier, self._block(start, rest, self._source_of(rest, start))]

    def _block(self, start: int, values: Tensor, source: Source) -> _Block:
        readers = [source.reader(item, self._compute_dtype) for item in source.items]
        return _Block(range(start, start + values.shape[2]), values, readers)

    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        def read(box: Box) -> Tensor:
            time, rows, columns = box
            pieces = []
            for block in self._blocks:
                start = max(time.start, block.frames.start)
                # The last block's reader repeats its last frame past the end.
                stop = time.stop if block is self._blocks[-1] else min(time.stop, block.frames.stop)
                if start < stop:
                    own_time = slice(start - block.frames.start, stop - block.frames.start)
                    pieces.append(block.readers[item]((own_time, rows, columns)))
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        return read
