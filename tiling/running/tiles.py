"""Running one segment, tile by tile."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..device.copier import Copier
from ..graph.schedule import Axis
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from ..planning.plan import Plan, Segment
from .steps import Step, Steps
from .views import Buffers, TileViews, Unbuffered

Fill = Callable[[Tensor, Box], None]  # fills a tensor with the segment's input in a box
Write = Callable[[Tensor, Box], None]  # takes its output
Tails = dict[tuple[int, ...], dict[int, Tensor]]  # by a loop's depth and the steps of those inside it, then by value


class SegmentRun:
    """Batch items share it, each with its own tails."""

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        axes: list[Axis],
        lookup: Lookup,
        prepared: Mapping[int, Any],
        copier: Copier,
    ) -> None:
        self.plan, self.segment, self.lookup, self.prepared, self.copier = plan, segment, lookup, prepared, copier
        self.lanes = [Steps(axis, tile, segment.values) for axis, tile in zip(axes, segment.tile, strict=True)]
        self.values = range(segment.values.start - 1, segment.values.stop)
        self.tiles = math.prod(len(lanes.busy) for lanes in self.lanes)
        wiring = plan.wiring
        self._dying = [[], *map(wiring.dying, segment.values)]
        self._overwriting = set(filter(wiring.overwrites, segment.values))
        self._written_early = {value + 1 for value in wiring.joined}
        self._buffers: Buffers | None = None
        self._known: list[dict[tuple[int, int, int], TileViews]] = [{} for _ in self.values]

    def release(self) -> None:
        self._buffers = None
        for known in self._known:
            known.clear()

    def run(self, time_steps: range, tails: Tails, read: Fill, write: Write) -> Iterator[None]:
        """Yields after each tile."""
        busy, order = self.lanes[0].busy, self.segment.order
        ranges = [
            range(max(busy.start, time_steps.start), min(busy.stop, time_steps.stop)),
            *(a.busy for a in self.lanes[1:]),
        ]
        places = [order.index(axis) for axis in range(3)]
        for outer in ranges[order[0]]:  # `product` would list all of a long clip's steps first
            for inner in itertools.product(ranges[order[1]], ranges[order[2]]):
                ordered = outer, *inner
                shelves = [tails.setdefault((depth, *ordered[depth + 1 :]), {}) for depth in range(3)]
                self._tile(
                    [lanes[ordered[place]] for lanes, place in zip(self.lanes, places, strict=True)],
                    shelves,
                    read,
                    write,
                )
                yield

    def _work_out(self, value: int, key: tuple[int, int, int]) -> TileViews:
        plan = self.plan
        if self._buffers is None:
            lengths = [lanes.buffer_lengths for lanes in self.lanes]
            self._buffers = Buffers(plan.wiring, self.values[:-1], lengths, plan.device, plan.dtype)
        if value in self._written_early:
            return TileViews([], [], None, None, None, [], [])
        return self._buffers.moves(
            value, [lanes.lanes[n] for lanes, n in zip(self.lanes, key, strict=True)], self.segment.order
        )

    def _tile(self, steps: Sequence[Step], shelves: list[dict[int, Tensor]], read: Fill, write: Write) -> None:
        (t, h, w), unbuffered, parked = steps, dict[int, Tensor](), self.segment.parked_axes
        keys, boxes = zip(t.lanes, h.lanes, w.lanes, strict=True), zip(t.blocks, h.blocks, w.blocks, strict=True)
        for value, key, box, known, dying in zip(self.values, keys, boxes, self._known, self._dying, strict=True):
            if 0 not in key:
                moves = known.get(key) or known.setdefault(key, self._work_out(value, key))
                for depth, view in moves.arriving:
                    if depth < parked:
                        self.copier.upload(view, shelves[depth][value])
                    else:
                        view.copy_(shelves[depth][value])
                if moves.windows is not None or moves.joined:
                    self._compute(value, box, moves, unbuffered, read)
                for depth, view in moves.leaving:
                    self._keep(shelves[depth], value, view, depth < parked)
                for depth in moves.ended:
                    del shelves[depth][value]
            for source in dying:
                unbuffered.pop(source, None)
        if value in unbuffered:
            write(unbuffered.pop(value), box)

    def _compute(self, value: int, box: Box, moves: TileViews, unbuffered: dict[int, Tensor], read: Fill) -> None:
        plan, into = self.plan, moves.into
        if value == self.values.start:
            if into is None:
                into = unbuffered[value] = torch.empty(
                    *size_of(box), plan.graph.channels[value], device=plan.device, dtype=plan.dtype
                )
            read(into, box)
            return
        for fill in moves.padding:
            fill()
        windows = [
            (unbuffered[window.value][window.part] if window.part else unbuffered[window.value])
            if type(window) is Unbuffered
            else window
            for window in moves.windows or ()
        ]
        kernel: Any = plan.kernels[value]
        if moves.joined:
            buffer, block, normed, window = moves.joined
            kernel.run_joined(
                self.lookup, self.prepared[value], buffer, block, plan.graph.ops[value + 1], normed, window, *windows
            )
        elif into is not None:
            kernel.run(self.lookup, self.prepared[value], box, into, *windows)
        else:
            target = windows[0] if value in self._overwriting else None
            unbuffered[value] = kernel.run(self.lookup, self.prepared[value], box, target, *windows)

    def _keep(self, shelf: dict[int, Tensor], value: int, view: Tensor, parked: bool) -> None:
        if value in shelf and shelf[value].shape != view.shape:
            del shelf[value]
        if value not in shelf:
            shelf[value] = torch.empty(view.shape, dtype=view.dtype, device="cpu" if parked else view.device)
        if parked:
            self.copier.download(shelf[value], view)
        else:
            shelf[value].copy_(view)
