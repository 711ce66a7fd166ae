"""Rewriting a graph so that it computes a run of equal frames once.

Where a layer's window lies wholly inside a run, it gives the same frame as the window before. So a run survives each
layer, shortened by that layer's reach. The graph is cut into sections wherever no skip connection passes over. Each
section is given just enough of each run to make one frame of the run that it leaves, and `RepeatFrames` copies that
frame as often as the next section needs it.
"""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from .graph import Graph
from .ops.repeat import RepeatFrames
from .span import RepeatingSpan, Span

Runs = np.ndarray  # [runs, 2]: the first frame of each and its end. A run keeps its row in all values, even when empty


def without_repeats(graph: Graph, repeated_frames: Collection[int]) -> Graph:
    """A graph with the same result, for an input in which each of these frames equals the one before it.

    Its input holds only the frames that its `frame_times[0]` lists.
    """
    runs, strides = _runs_of_values(graph, _runs_of(repeated_frames)), _time_strides(graph)
    surplus = [np.maximum(each[:, 1] - each[:, 0] - 1, 0) for each in runs]  # frames past the first of each run

    short = Graph([graph.sizes[0]], [graph.channels[0]], graph.cell)
    renumbered = {0: 0}

    def enter(value: int, left_out: np.ndarray) -> None:
        """Give the section that starts at this value all of it but so many frames of each run."""
        times = (_kept_frames(graph.sizes[value][0], runs[value], left_out) * strides[value]).astype(np.int64)
        if value == 0:
            short.sizes[0] = len(times), *graph.sizes[0][1:]
            short.frame_times[0] = times
        elif span := _repeating(runs[value], surplus[value], surplus[value] - left_out):
            renumbered[value] = short.add(RepeatFrames(graph.channels[value], span), renumbered[value])
            short.frame_times[short.last] = times

    for entry, end in pairwise(_cuts(graph)):
        enter(entry, (surplus[end] * strides[end] / strides[entry]).astype(np.int64))
        for value in range(entry + 1, end + 1):
            renumbered[value] = short.add(graph.ops[value], *(renumbered[each] for each in graph.sources(value)))
            if value in graph.breaks:
                short.allow_break()
    enter(graph.last, np.zeros_like(surplus[-1]))  # the output has all its frames
    return short


def _runs_of(repeated_frames: Collection[int]) -> Runs:
    frames = np.array(sorted(repeated_frames), dtype=np.int64)
    starts, ends = np.setdiff1d(frames - 1, frames), np.setdiff1d(frames + 1, frames)
    return np.stack([starts, ends], axis=1)


def _runs_of_values(graph: Graph, input_runs: Runs) -> list[Runs]:
    runs = [input_runs]
    for value, op in graph.ops.items():
        edges = [graph.edges[number] for number in graph.inputs[value]]
        through_each = np.stack([_runs_after(edge.spans[0], runs[edge.source]) for edge in edges])
        length = graph.sizes[value][0]
        starts = np.maximum(through_each[:, :, 0].max(0), int(min(op.special_frames, length)))
        ends = np.minimum(through_each[:, :, 1].min(0), length)
        runs.append(np.stack([starts, ends], axis=1))
    return runs


def _runs_after(span: Span, runs: Runs) -> Runs:
    """The outputs whose whole window lies inside each run."""
    if span != Span(span.kernel, span.stride, span.before, span.after, span.mode):
        return np.zeros_like(runs)  # it does more than slide, so that equal windows need not give equal outputs
    starts = -(-(runs[:, 0] + span.before) // span.stride)
    if span.mode == "replicate":  # the padding belongs to a run at the start of the clip
        starts[runs[:, 0] == 0] = 0
    ends = (runs[:, 1] + span.before - span.kernel) // span.stride + 1
    return np.stack([starts, ends], axis=1)


def _time_strides(graph: Graph) -> list[float]:
    """For each value, the input frames from one of its frames to the next."""
    strides = [1.0]
    for value in graph.ops:
        edge = graph.edges[graph.inputs[value][0]]
        strides.append(strides[edge.source] * edge.spans[0].stride / edge.spans[0].up)
    return strides


def _cuts(graph: Graph) -> list[int]:
    """The values that no skip connection passes over, the input and the output among them."""
    passed_over = {value for edge in graph.edges for value in range(edge.source + 1, edge.target)}
    return [value for value in range(graph.last + 1) if value not in passed_over]


def _kept_frames(length: int, runs: Runs, left_out: np.ndarray) -> np.ndarray:
    """The frames that remain when so many are left out at the end of each run."""
    kept = np.ones(length, dtype=bool)
    for end, count in zip(runs[left_out > 0, 1], left_out[left_out > 0], strict=True):
        kept[end - count : end] = False
    return np.flatnonzero(kept)


def _repeating(runs: Runs, missing: np.ndarray, wanted: np.ndarray) -> RepeatingSpan | None:
    """The span that gives `wanted` frames of each run back to a value that is `missing` so many, if any are wanted."""
    places = runs[:, 0] - (missing.cumsum() - missing)
    repeats = tuple(zip(places[wanted > 0].tolist(), wanted[wanted > 0].tolist(), strict=True))
    return RepeatingSpan(repeats=repeats) if repeats else None
