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
    """Return a graph with the same result, for an input in which each of these frames equals the one before it.

    Its input holds only the frames that its `frame_times[0]` lists.
    """
    runs = _runs_of_values(graph, _runs_of(repeated_frames))
    strides = _time_strides(graph)
    surplus = [np.maximum(each[:, 1] - each[:, 0] - 1, 0) for each in runs]  # frames past the first of each run

    shortened = Graph([graph.sizes[0]], [graph.channels[0]], graph.cells_per_unit)
    renumbered = {0: 0}  # a value of `graph` -> the same value in `shortened`

    def start_section(value: int, left_out: np.ndarray) -> None:
        """Supply this value to the section that starts at it, with `left_out` frames of each run missing."""
        kept = _kept_frames(graph.sizes[value][0], runs[value], left_out)
        times = (kept * strides[value]).astype(np.int64)
        if value == 0:
            shortened.sizes[0] = len(times), *graph.sizes[0][1:]
            shortened.frame_times[0] = times
            return
        span = _restoring_span(runs[value], missing=surplus[value], restored=surplus[value] - left_out)
        if span is not None:
            renumbered[value] = shortened.add(RepeatFrames(graph.channels[value], span), renumbered[value])
            shortened.frame_times[shortened.last] = times

    for start, end in pairwise(graph.section_bounds()):
        left_out = (surplus[end] * strides[end] / strides[start]).astype(np.int64)
        start_section(start, left_out)
        for value in range(start + 1, end + 1):
            sources = [renumbered[source] for source in graph.sources(value)]
            renumbered[value] = shortened.add(graph.ops[value], *sources)
            if value in graph.breaks:
                shortened.allow_break()
    start_section(graph.last, np.zeros_like(surplus[-1]))  # the output has all its frames
    return shortened


def _runs_of(repeated_frames: Collection[int]) -> Runs:
    """Group the repeated frames into runs. A run starts with the frame that the others repeat."""
    frames = np.array(sorted(repeated_frames), dtype=np.int64)
    starts = np.setdiff1d(frames - 1, frames)
    ends = np.setdiff1d(frames + 1, frames)
    return np.stack([starts, ends], axis=1)


def _runs_of_values(graph: Graph, input_runs: Runs) -> list[Runs]:
    """Return, for each value, what is left of the input's runs in it."""
    runs = [input_runs]
    for value, op in graph.ops.items():
        edges = [graph.edges[number] for number in graph.inputs[value]]
        by_input = np.stack([_runs_after(edge.spans[0], runs[edge.source]) for edge in edges])  # [inputs, runs, 2]
        length = graph.sizes[value][0]
        starts = np.maximum(by_input[:, :, 0].max(0), int(min(op.special_frames, length)))
        ends = np.minimum(by_input[:, :, 1].min(0), length)
        runs.append(np.stack([starts, ends], axis=1))
    return runs


def _runs_after(span: Span, runs: Runs) -> Runs:
    """Return, for each run, the outputs of this span whose whole window lies inside the run."""
    if span != Span(span.taps, span.stride, span.before, span.after, span.mode):
        return np.zeros_like(runs)  # it does more than slide, so equal windows need not give equal outputs
    starts = (runs[:, 0] + span.before + span.stride - 1) // span.stride
    if span.mode == "replicate":  # the padding belongs to a run at the start of the clip
        starts[runs[:, 0] == 0] = 0
    ends = (runs[:, 1] + span.before - span.taps) // span.stride + 1
    return np.stack([starts, ends], axis=1)


def _time_strides(graph: Graph) -> list[float]:
    """Return, for each value, the number of input frames from one of its frames to the next."""
    strides = [1.0]
    for value in graph.ops:
        edge = graph.edges[graph.inputs[value][0]]
        strides.append(strides[edge.source] * edge.spans[0].stride / edge.spans[0].up)
    return strides


def _kept_frames(length: int, runs: Runs, left_out: np.ndarray) -> np.ndarray:
    """Return the frames that remain of a value when `left_out` frames are dropped at the end of each run."""
    kept = np.ones(length, dtype=bool)
    is_shortened = left_out > 0
    for end, count in zip(runs[is_shortened, 1], left_out[is_shortened], strict=True):
        kept[end - count : end] = False
    return np.flatnonzero(kept)


def _restoring_span(runs: Runs, missing: np.ndarray, restored: np.ndarray) -> RepeatingSpan | None:
    """Return the span that gives `restored` frames of each run back to a value that lacks `missing` frames of each.

    Return None if no frame is to be restored.
    """
    missing_before = missing.cumsum() - missing
    starts = runs[:, 0] - missing_before  # where each run starts in the shortened value
    is_restored = restored > 0
    repeats = tuple(zip(starts[is_restored].tolist(), restored[is_restored].tolist(), strict=True))
    return RepeatingSpan(repeats=repeats) if repeats else None
