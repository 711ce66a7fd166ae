"""Where each layer is cut along one axis, and what each edge must keep from one step to the next.

Every step hands the input a few more cells, and every layer then computes as far as its inputs allow. So deeper
layers lag behind by their reach, no cell is computed twice, and the last steps read nothing and only flush.
"""

import math
from dataclasses import dataclass

import numpy as np

from .graph import Graph


@dataclass(frozen=True)
class Schedule:
    """Ranges in whole-clip coordinates, one column for each step."""

    # [values, steps]: the block that each value gets
    lo: np.ndarray
    hi: np.ndarray
    # [edges, steps], in the coordinates of the edge's source
    block_lo: np.ndarray
    block_hi: np.ndarray
    tail_lo: np.ndarray  # [tail_lo, block_lo) was kept by the step before
    window_lo: np.ndarray  # what the consumer reads, padding included; empty if it makes nothing in this step
    window_hi: np.ndarray
    inside_lo: np.ndarray  # the same without the padding
    inside_hi: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.lo.shape[1])

    @property
    def buffer_lo(self) -> np.ndarray:
        """The start of the buffer that holds the tail, the block and the padding."""
        return np.minimum(self.tail_lo, self.window_lo)

    @property
    def buffer_hi(self) -> np.ndarray:
        return np.maximum(self.block_hi, self.window_hi)


def units(graph: Graph, axis: int) -> int:
    """The clip's length along `axis` in units of tile size."""
    return math.ceil(graph.sizes[0][axis] / graph.cell[axis])


def exact_schedule(graph: Graph, axis: int, tile: int, start: int = 0) -> Schedule:
    """Tiles of `tile` units. With `start`, only what the outputs from there on need is computed."""
    sizes = [size[axis] for size in graph.sizes]
    floors, ends = [*sizes[:-1], start], list(sizes)
    for edge in reversed(graph.edges):
        lo, hi = edge.spans[axis].needs(floors[edge.target], ends[edge.target])
        floors[edge.source] = max(0, min(floors[edge.source], lo)) if start else 0
        ends[edge.source] = max(ends[edge.source], hi)

    border = np.array(sizes)[:, None]
    frontiers = border
    if tile < units(graph, axis):
        # Cut an endless clip, and clamp afterwards: else the last tile would swallow the network's whole reach.
        stride = tile * graph.cell[axis]
        cuts = np.arange(stride, ends[0] + stride, stride)
        frontiers = np.full((len(sizes), len(cuts)), np.iinfo(np.int64).max)
        frontiers[0] = cuts
        for edge in graph.edges:
            np.minimum(
                frontiers[edge.target], edge.spans[axis].ready(frontiers[edge.source]), out=frontiers[edge.target]
            )
    floor = np.array(floors)[:, None]
    hi_all = np.clip(frontiers, floor, border)
    return _with_edges(graph, axis, np.hstack([floor, hi_all[:, :-1]]), hi_all, border)


def overlap_schedule(graph: Graph, tile: int, overlap: int) -> Schedule:
    """stable-diffusion.cpp's time windows, which are not exact.

    Each keeps its past but treats its own end as the end of the clip. Its last `overlap` units are only
    look-ahead: the next window starts before them.
    """
    length = graph.sizes[0][0]
    overlap = min(overlap, length - 1)
    starts = np.arange(0, length - overlap, tile - overlap)
    bounds = np.zeros((len(graph.sizes), 2, len(starts)), dtype=np.int64)
    bounds[0] = starts, np.minimum(starts + tile, length)
    for edge in graph.edges:
        bounds[edge.target] = np.maximum(edge.spans[0].size(bounds[edge.source]), 0)
    return _with_edges(graph, 0, bounds[:, 0], bounds[:, 1], border=bounds[:, 1])


def _with_edges(graph: Graph, axis: int, lo: np.ndarray, hi: np.ndarray, border: np.ndarray) -> Schedule:
    sources, targets = [edge.source for edge in graph.edges], [edge.target for edge in graph.edges]
    needs = np.array([edge.spans[axis].needs(lo[edge.target], hi[edge.target]) for edge in graph.edges])
    block_lo, block_hi = lo[sources], hi[sources]
    finished = lo[targets] >= hi[targets, -1:]
    tail_lo = np.where(finished, block_lo, np.clip(needs[:, 0], block_lo[:, :1], block_lo))
    active = hi[targets] > lo[targets]
    window_lo, window_hi = np.where(active, needs[:, 0], tail_lo), np.where(active, needs[:, 1], tail_lo)
    inside_lo, inside_hi = np.maximum(window_lo, 0), np.minimum(window_hi, border[sources])
    return Schedule(lo, hi, block_lo, block_hi, tail_lo, window_lo, window_hi, inside_lo, inside_hi)
