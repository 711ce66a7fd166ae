"""Neighbourhood attention in plain torch: each small box of queries attends, under a mask, to the keys that it can see.

A box of b queries along an axis sees b + k - 1 keys, so smaller boxes waste fewer multiplies and copy more keys. They
are copied in strips with the width outermost, so that each box's keys are a view of one run of its strip.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.span import Box, Size, Span, Spans
from .base import chunks, even_step


class _Run(NamedTuple):
    """Boxes along one axis that follow one another and are alike. Places count from the box or from its window."""

    first_query: int
    first_key: int
    boxes: int
    queries: int  # in each
    keys: int


def box_size(neighbourhood: Size) -> Size:
    t, h, w = (min(4, max(1, length - 1)) for length in neighbourhood)
    return t, h, w


def _runs(span: Span, part: slice, step: int) -> list[_Run]:
    """Near a border all queries see the same keys, so those are boxes of their own, which need no mask."""
    origin, half = span.needs(part.start, part.stop)[0], span.kernel // 2
    lo = min(max(half, part.start), part.stop)
    hi = min(max(span.length - span.kernel + half + 1, lo), part.stop)
    whole = (hi - lo) // step
    runs = []
    for first, boxes, queries in (
        (part.start, 1, lo - part.start),
        (lo, whole, step),
        (lo + whole * step, 1, (hi - lo) % step),
        (hi, 1, part.stop - hi),
    ):
        if boxes and queries:
            key, end = span.needs(first, first + queries)
            runs.append(_Run(first - part.start, key - origin, boxes, queries, end - key))
    return runs


def _mask(runs: tuple[_Run, ...], spans: Spans, like: Tensor) -> Tensor | None:
    """[queries, keys], both in the order width, time, height. It is finite, as old fused kernels need."""
    if all(run.keys == span.kernel for run, span in zip(runs, spans, strict=True)):
        return None
    hidden = []
    for run, span in zip(runs, spans, strict=True):
        seen = torch.ones(run.queries, run.keys, dtype=torch.bool, device=like.device)
        hidden.append(~(seen if run.keys == span.kernel else seen.triu_().tril_(span.kernel - 1)))
    t, h, w = hidden
    masked = w[:, None, None, :, None, None] | (t[:, None, None, :, None] | h[:, None, None, :])
    queries, keys = math.prod(run.queries for run in runs), math.prod(run.keys for run in runs)
    mask = like.new_zeros(queries, -(-keys // 16) * 16)[:, :keys]  # CUDA wants its rows aligned
    return mask.masked_fill_(masked.view(queries, keys), torch.finfo(like.dtype).min / 2)


class Footprint(NamedTuple):
    """The bytes that one call of the library takes."""

    per_key: int  # that is copied
    per_query: int
    per_seen_key: int  # for each box that sees it
    per_score: int

    def of(self, strips: int, boxes: int, queries: Size, keys: Size) -> int:
        """So many strips of so many boxes, each with these queries and keys."""
        copied = ((boxes - 1) * queries[2] + keys[2]) * keys[0] * keys[1]
        asking, seen = math.prod(queries), math.prod(keys)
        each = asking * self.per_query + seen * (self.per_seen_key + asking * self.per_score)
        return strips * (copied * self.per_key + boxes * each)


def _groups(runs: tuple[_Run, ...], footprint: Footprint, room_bytes: float) -> Iterator[Box]:
    """Of boxes, each group as large as fits. CUDA's grids have at most 65,535 of anything."""
    t, h, w = runs
    queries, keys = (t.queries, h.queries, w.queries), (t.keys, h.keys, w.keys)
    one, two = (footprint.of(1, boxes, queries, keys) for boxes in (1, 2))
    along = even_step(w.boxes, int(min(1 + (room_bytes - one) / (two - one), 1024)))
    strips = max(1, int(min(room_bytes / footprint.of(1, along, queries, keys), 1024)))
    high = even_step(h.boxes, strips)
    return chunks((t.boxes, h.boxes, w.boxes), (even_step(t.boxes, strips // high), high, along))


def attend(queries: Tensor, pairs: Tensor, box: Box, spans: Spans, footprint: Footprint, room_bytes: float) -> None:
    """Replaces `queries` [t, h, w, heads, d], which are those of `box`, by the results.

    `pairs` [2, T, H, W, heads, d] are the keys and the values of the box's window.
    """
    steps = box_size((spans[0].kernel, spans[1].kernel, spans[2].kernel))
    for runs in itertools.product(*map(_runs, spans, box, steps)):
        mask = _mask(runs, spans, queries)
        for group in _groups(runs, footprint, room_bytes):
            t, h, w = (
                _Run(r.first_query + g.start * r.queries, r.first_key + g.start * r.queries, g.stop - g.start, *r[3:])
                for r, g in zip(runs, group, strict=True)
            )
            _attend_boxes(queries, pairs, t, h, w, mask)
        del mask


def _attend_boxes(queries: Tensor, pairs: Tensor, t: _Run, h: _Run, w: _Run, mask: Tensor | None) -> None:
    heads, width = queries.shape[3:]
    strips, plane, columns = t.boxes * h.boxes * heads, t.keys * h.keys * width, (w.boxes - 1) * w.queries + w.keys

    half, frame, row, cell, _, _ = pairs.stride()
    copied = pairs.new_empty(2, t.boxes, h.boxes, heads, columns, t.keys, h.keys, width)
    start = pairs.storage_offset() + t.first_key * frame + h.first_key * row + w.first_key * cell
    strides = half, t.queries * frame, h.queries * row, width, cell, frame, row, 1
    copied.copy_(pairs.as_strided(copied.shape, strides, start))
    keys, values = copied.as_strided(
        (2, strips, w.boxes, w.keys * t.keys * h.keys, width),
        (strips * columns * plane, columns * plane, w.queries * plane, width, 1),
    )

    frame, row, cell, _, _ = queries.stride()
    boxed = queries.as_strided(
        (t.boxes, h.boxes, heads, w.boxes, w.queries, t.queries, h.queries, width),
        (t.queries * frame, h.queries * row, width, w.queries * cell, cell, frame, row, 1),
        queries.storage_offset() + t.first_query * frame + h.first_query * row + w.first_query * cell,
    )
    asking = boxed.reshape(strips, w.boxes, -1, width)
    if asking.is_meta:  # a dry run would take torch's unfused path, where the GPU that it stands for does not
        result = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(asking, keys, values)[0]
    else:
        result = functional.scaled_dot_product_attention(asking, keys, values, mask, scale=1.0)
    boxed.copy_(result.view(boxed.shape))
