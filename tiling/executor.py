"""Running a plan. All state belongs to the call."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from .courier import Courier, courier_for
from .plan import Plan, Segment
from .span import Box, extent
from .windows import Windows, lanes

Source = Callable[[Box], Tensor]  # the input's [T, H, W, C] values in a box, on any device, in any float type
Progress = Callable[[int, int], None]  # tiles done, tiles in all. It may raise to cancel


def run(
    plan: Plan,
    source: Source,
    allocate: Callable[[int, int], Tensor],
    progress: Progress | None = None,
    start: int = 0,
) -> Generator[tuple[int, Tensor], None, None]:
    """Yield (first frame, [T, H, W, C] slab) for the output from frame `start` on.

    `allocate(lo, hi)` gives the tensor that output frames [lo, hi) are written to.
    """
    plan.prepare()
    courier = courier_for(plan.device)
    runs = [_SegmentRun(plan, segment, courier, start) for segment in plan.segments]
    done, total = 0, sum(segment_run.tiles for segment_run in runs)
    try:
        if progress:
            progress(0, total)
        for phase in range(runs[0].time.steps) if plan.chained else [None]:
            read = source
            for segment_run in runs:
                steps = range(segment_run.time.steps) if phase is None else range(phase, phase + 1)
                lo, hi = segment_run.frames(steps)
                if segment_run is runs[-1]:
                    lo, hi = max(lo, start), max(hi, start)
                    slab = allocate(lo, hi)
                else:
                    slab = segment_run.new_slab(hi - lo)
                for finished in segment_run.run(steps, read, slab, lo):
                    done += finished
                    if progress:
                        progress(done, total)
                courier.flush()
                read = functools.partial(_read_slab, slab, lo)
            if hi > lo:
                yield lo, slab
    finally:
        # A traceback keeps this frame alive for as long as anyone holds the exception.
        slab = read = None  # type: ignore[assignment]
        for segment_run in runs:
            segment_run.windows.tails.clear()
        courier.close()


def _read_slab(slab: Tensor, first_frame: int, box: Box) -> Tensor:
    return slab[box[0].start - first_frame : box[0].stop - first_frame, box[1], box[2]]


class _SegmentRun:
    def __init__(self, plan: Plan, segment: Segment, courier: Courier, start: int) -> None:
        self.graph, self.dtype, self.segment, self.courier = plan.graph, plan.dtype, segment, courier
        self.first, self.last = segment.values[0], segment.values[-1]
        self.windows = Windows(segment.order, segment.parked_axes, courier, plan.dtype)
        self.last_uses = self.graph.last_uses()
        self.first_edge = self.graph.inputs[self.first][0]
        edges = slice(self.first_edge, self.graph.inputs[self.last][-1] + 1)

        self.schedules = [plan.schedule(segment, axis, start) for axis in range(3)]
        self.time = self.schedules[0]
        self.lanes = [lanes(schedule, edges) for schedule in self.schedules]
        # For each axis and step, one bit for each value that has something to compute or to keep.
        targets = [edge.target for edge in self.graph.edges[edges]]
        self.busy = [
            [sum({1 << target for target, lane in zip(targets, step, strict=True) if lane.length}) for step in axis]
            for axis in self.lanes
        ]
        self.busy_steps = [np.flatnonzero([bool(mask) for mask in axis]).tolist() for axis in self.busy]

    @property
    def by_frame(self) -> bool:
        return self.graph.ops[self.first].whole_frames

    @property
    def tiles(self) -> int:
        if self.by_frame:
            return int(self.time.hi[self.last, -1] - self.time.lo[self.last, 0])
        return math.prod(len(steps) for steps in self.busy_steps)

    def frames(self, steps: range) -> tuple[int, int]:
        """The output frames of these time steps. Look-ahead goes on to later segments, but not to the caller."""
        lo, hi = self.time.lo[self.last], self.time.hi[self.last]
        final = self.last == self.graph.last and steps.stop < self.time.steps
        return int(lo[steps[0]]), int(lo[steps.stop] if final else hi[steps[-1]])

    def new_slab(self, frames: int) -> Tensor:
        _, height, width = self.graph.sizes[self.last]
        return torch.empty(frames, height, width, self.graph.channels[self.last], dtype=self.dtype, device="cpu")

    def run(self, time_steps: range, read: Source, slab: Tensor, first_frame: int) -> Iterator[int]:
        """Fill `slab`, yielding after each tile how many were finished since the last yield."""
        if self.by_frame:
            _, height, width = self.graph.sizes[self.last]
            for frame in range(first_frame, first_frame + len(slab)):
                box = (slice(frame, frame + 1), slice(0, height), slice(0, width))
                self._write(self.graph.ops[self.first].run(box, self._fetch(read, box)), box, slab, first_frame)
                yield 1
            return
        by_axis = [[step for step in time_steps if self.busy[0][step]], *self.busy_steps[1:]]
        places = [self.segment.order.index(axis) for axis in range(3)]
        finished = 0
        for ordered in itertools.product(*(by_axis[axis] for axis in self.segment.order)):
            t, h, w = (ordered[place] for place in places)
            finished += 1
            if busy := self.busy[0][t] & self.busy[1][h] & self.busy[2][w]:
                self._tile((t, h, w), busy, read, slab, first_frame)
                yield finished
                finished = 0
        if finished:
            yield finished

    def _tile(self, steps: tuple[int, int, int], busy: int, read: Source, slab: Tensor, first_frame: int) -> None:
        graph = self.graph
        lows, highs = (
            [bounds[:, step].tolist() for bounds, step in zip(side, steps, strict=True)]
            for side in ([s.lo for s in self.schedules], [s.hi for s in self.schedules])
        )
        lanes_t, lanes_h, lanes_w = (axis[step] for axis, step in zip(self.lanes, steps, strict=True))

        def box_of(value: int) -> Box:
            t, h, w = (slice(lo[value], hi[value]) for lo, hi in zip(lows, highs, strict=True))
            return t, h, w

        def window_of(number: int) -> Tensor | None:
            edge, local = graph.edges[number], number - self.first_edge
            block = blocks.pop(edge.source, None) if self.last_uses[edge.source] == number else blocks.get(edge.source)
            tile_lanes = lanes_t[local], lanes_h[local], lanes_w[local]
            return self.windows.build(number, edge, graph.channels[edge.source], tile_lanes, steps, block)

        blocks: dict[int, Tensor] = {}
        if all(map(extent, box_of(self.first - 1))):
            blocks[self.first - 1] = self._fetch(read, box_of(self.first - 1))
        for value in self.segment.values:
            if busy >> value & 1:
                windows = [window for window in map(window_of, graph.inputs[value]) if window is not None]
                if windows:
                    blocks[value] = graph.ops[value].run(box_of(value), *windows)
                del windows
        if self.last in blocks:
            self._write(blocks.pop(self.last), box_of(self.last), slab, first_frame)

    def _fetch(self, read: Source, box: Box) -> Tensor:
        values = read(box)
        block = torch.empty(values.shape, dtype=self.dtype, device=self.courier.device)
        self.courier.copy(block, values)
        return block

    def _write(self, block: Tensor, box: Box, slab: Tensor, first_frame: int) -> None:
        lo, hi = max(box[0].start, first_frame), min(box[0].stop, first_frame + len(slab))
        if hi > lo:
            target = slab[lo - first_frame : hi - first_frame, box[1], box[2]]
            self.courier.copy(target, block[lo - box[0].start : hi - box[0].start])
