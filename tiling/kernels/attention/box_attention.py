"""Neighbourhood attention in plain torch: each small box of queries attends, under a mask, to the keys that it can see.

A box of b queries along an axis sees b + k - 1 keys, so smaller boxes waste fewer multiplies and copy more keys. A
strip is a row of boxes along the width, for one head. Its keys are copied with the width outermost, so that each box's
keys are a view of one contiguous part of the copy.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...graph.span import Box, Size, Span, Spans
from ..base import chunks, even_step, rounded_up
from .whole_frames import fused_attention


class _Run(NamedTuple):
    """Consecutive boxes along one axis that all have the same number of queries and of keys."""

    first_query: int  # it counts from the start of the block
    first_key: int  # it counts from the start of the block's window
    boxes: int
    queries: int  # in each box
    keys: int  # that each box sees

    def part(self, boxes: slice) -> "_Run":
        """Return the run that consists of these boxes of this one."""
        shift = boxes.start * self.queries
        return _Run(self.first_query + shift, self.first_key + shift, boxes.stop - boxes.start, self.queries, self.keys)


def box_size(neighbourhood: Size) -> Size:
    """Return the number of queries along each axis of a box that is away from the borders."""
    t, h, w = (min(4, max(1, length - 1)) for length in neighbourhood)
    return t, h, w


def _runs(span: Span, part: slice, step: int) -> list[_Run]:
    """Split the queries in `part` of one axis into runs of boxes, with `step` queries in a box where possible.

    Near a border all queries see the same keys, so those are boxes of their own, which need no mask.
    """
    window_start = span.needs(part.start, part.stop)[0]
    half = span.taps // 2
    inner_start = min(max(half, part.start), part.stop)
    inner_stop = min(max(span.length - span.taps + half + 1, inner_start), part.stop)
    full_boxes, left_over = divmod(inner_stop - inner_start, step)
    runs = []
    for first, boxes, queries in (
        (part.start, 1, inner_start - part.start),
        (inner_start, full_boxes, step),
        (inner_stop - left_over, 1, left_over),
        (inner_stop, 1, part.stop - inner_stop),
    ):
        if boxes and queries:
            key_start, key_stop = span.needs(first, first + queries)
            runs.append(_Run(first - part.start, key_start - window_start, boxes, queries, key_stop - key_start))
    return runs


def _mask(runs: tuple[_Run, ...], spans: Spans, like: Tensor) -> Tensor | None:
    """Return the additive mask [queries, keys] of one box, or None if all its queries see all its keys.

    Both axes are in the order width, time, height. The mask is finite, as old fused kernels need.
    """
    if all(run.keys == span.taps for run, span in zip(runs, spans, strict=True)):
        return None
    hidden = []  # for each axis, [queries, keys]
    for run, span in zip(runs, spans, strict=True):
        seen = torch.ones(run.queries, run.keys, dtype=torch.bool, device=like.device)
        if run.keys != span.taps:
            seen.triu_().tril_(span.taps - 1)
        hidden.append(~seen)
    in_time, in_height, in_width = hidden
    masked = in_width[:, None, None, :, None, None] | (in_time[:, None, None, :, None] | in_height[:, None, None, :])
    queries = math.prod(run.queries for run in runs)
    keys = math.prod(run.keys for run in runs)
    mask = like.new_zeros(queries, rounded_up(keys, 16))[:, :keys]  # CUDA wants its rows aligned
    return mask.masked_fill_(masked.view(queries, keys), torch.finfo(like.dtype).min / 2)


class Footprint(NamedTuple):
    """The bytes that one call of torch's attention takes for each of its parts, over all heads."""

    per_key: int  # for each key that is copied
    per_query: int
    per_seen_key: int  # for each key, once for every box that sees it
    per_score: int

    def strip_bytes(self, boxes: int, queries: Size, keys: Size) -> int:
        """Return the memory for a row of `boxes` boxes along the width, each with queries and keys of these sizes."""
        copied_keys = ((boxes - 1) * queries[2] + keys[2]) * keys[0] * keys[1]
        box_queries = math.prod(queries)
        box_keys = math.prod(keys)
        box_bytes = box_queries * self.per_query + box_keys * (self.per_seen_key + box_queries * self.per_score)
        return copied_keys * self.per_key + boxes * box_bytes


def _batches(runs: tuple[_Run, ...], footprint: Footprint, room_bytes: float) -> Iterator[Box]:
    """Split the boxes of three runs into batches that each fit in `room_bytes`, as ranges of box numbers.

    A batch has at most 1,024 rows of at most 1,024 boxes, because CUDA's grids have at most 65,535 of anything.
    """
    t, h, w = runs
    queries = (t.queries, h.queries, w.queries)
    keys = (t.keys, h.keys, w.keys)
    first_box_bytes = footprint.strip_bytes(1, queries, keys)
    further_box_bytes = footprint.strip_bytes(2, queries, keys) - first_box_bytes
    along_width = even_step(w.boxes, int(min(1 + (room_bytes - first_box_bytes) / further_box_bytes, 1024)))
    most_rows = max(1, int(min(room_bytes / footprint.strip_bytes(along_width, queries, keys), 1024)))
    along_height = even_step(h.boxes, most_rows)
    along_time = even_step(t.boxes, most_rows // along_height)
    return chunks((t.boxes, h.boxes, w.boxes), (along_time, along_height, along_width))


def attend(
    queries: Tensor, keys_values: Tensor, box: Box, spans: Spans, footprint: Footprint, room_bytes: float
) -> None:
    """Replace `queries` [t, h, w, heads, d], which are those of `box`, by the results of their attention.

    `keys_values` [2, T, H, W, heads, d] are the keys and the values of the box's window.
    """
    steps = box_size((spans[0].taps, spans[1].taps, spans[2].taps))
    for runs in itertools.product(*map(_runs, spans, box, steps)):
        mask = _mask(runs, spans, queries)
        for batch in _batches(runs, footprint, room_bytes):
            t, h, w = (run.part(boxes) for run, boxes in zip(runs, batch, strict=True))
            _attend_boxes(queries, keys_values, t, h, w, mask)
        del mask


def _attend_boxes(queries: Tensor, keys_values: Tensor, t: _Run, h: _Run, w: _Run, mask: Tensor | None) -> None:
    """Replace the queries of one batch of boxes by their results, in one call of torch's attention."""
    heads, head_width = queries.shape[3:]
    strips = t.boxes * h.boxes * heads
    keys, values = _keys_and_values_by_box(keys_values, t, h, w)

    frame, row, cell, _, _ = queries.stride()
    by_box = queries.as_strided(
        (t.boxes, h.boxes, heads, w.boxes, w.queries, t.queries, h.queries, head_width),
        (t.queries * frame, h.queries * row, head_width, w.queries * cell, cell, frame, row, 1),
        queries.storage_offset() + t.first_query * frame + h.first_query * row + w.first_query * cell,
    )
    batched = by_box.reshape(strips, w.boxes, -1, head_width)
    result = fused_attention(batched, keys, values, mask, scale=1.0)
    by_box.copy_(result.view(by_box.shape))


def _keys_and_values_by_box(keys_values: Tensor, t: _Run, h: _Run, w: _Run) -> Tensor:
    """Copy the keys and values of each strip, and return them as an overlapping view [2, strips, boxes, keys, d]."""
    heads, head_width = keys_values.shape[4:]
    strips = t.boxes * h.boxes * heads
    columns = (w.boxes - 1) * w.queries + w.keys  # a strip reads so many places along the width
    column_elements = t.keys * h.keys * head_width
    strip_elements = columns * column_elements

    key_to_value, frame, row, cell, _, _ = keys_values.stride()
    copied = keys_values.new_empty(2, t.boxes, h.boxes, heads, columns, t.keys, h.keys, head_width)
    start = keys_values.storage_offset() + t.first_key * frame + h.first_key * row + w.first_key * cell
    strides = key_to_value, t.queries * frame, h.queries * row, head_width, cell, frame, row, 1
    copied.copy_(keys_values.as_strided(copied.shape, strides, start))
    return copied.as_strided(
        (2, strips, w.boxes, w.keys * t.keys * h.keys, head_width),
        (strips * strip_elements, strip_elements, w.queries * column_elements, head_width, 1),
    )
