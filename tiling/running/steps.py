"""One axis of a segment's schedule, as the executor reads it: for each step and value, a lane."""

from typing import NamedTuple

import numpy as np

from ..graph.schedule import Axis, busy_range

_BATCH = 64  # steps that are worked out together

Part = tuple[int, int]  # a start and a length, within a buffer


class Reading(NamedTuple):
    """Where a layer's window lies in its source's buffer."""

    buffer_length: int
    window: Part
    inside: Part  # without the padding


class Placement(NamedTuple):
    """One value at one step. It holds nothing that depends on the place in the clip, so most steps share theirs."""

    length: int  # of its buffer. A unbuffered value's is its block
    block: Part
    tail: Part  # comes from the step before
    keep: Part  # goes to the next step
    read: Part
    inputs: tuple[Reading, ...]
    joined: "Placement | None" = None  # of the norm that is written together with it


class Step(NamedTuple):
    """By value, from the segment's input on."""

    lanes: list[int]  # into `Steps.lanes`, with 0 where there is nothing to do
    blocks: list[slice]  # whole-clip coordinates
    handed: slice  # of the last block, what is final


class Steps:
    def __init__(self, axis: Axis, tile: int, layers: range) -> None:
        self.axis, self.tile, self.layers = axis, tile, layers
        steps, repeats = axis.sample(tile)
        sampled = axis.schedule(tile, steps)
        self.busy = busy_range(steps, repeats, sampled.block.length > 0, layers)
        self.buffer_lengths: list[int] = sampled.buffer.length.max(1).tolist()  # the longest, for each value
        self.lanes: list[Placement] = [Placement(0, (0, 0), (0, 0), (0, 0), (0, 0), ())]
        self._numbers: dict[Placement, int] = {}
        self._batches: dict[int, list[Step]] = {}

    def __getitem__(self, step: int) -> Step:
        batch, place = divmod(step, _BATCH)
        if batch not in self._batches:
            if len(self._batches) >= 8:
                del self._batches[next(iter(self._batches))]
            self._batches[batch] = self._work_out(batch * _BATCH)
        return self._batches[batch][place]

    def _work_out(self, first: int) -> list[Step]:
        wiring, values = self.axis.wiring, range(self.layers.start - 1, self.layers.stop)
        graph, s = (
            wiring.graph,
            self.axis.schedule(self.tile, np.arange(first, min(first + _BATCH, self.axis.count(self.tile)) + 1)),
        )
        unbuffered = np.array([value not in wiring.buffered or value == values[-1] for value in range(graph.last + 1)])[
            :, None
        ]
        assert not (s.tail.length * unbuffered)[values.start : values[-1]].any(), "a layer's first input must lag most"
        start = np.where(unbuffered, s.block.lo, s.buffer.lo)[:, :-1]
        length = np.where(unbuffered, s.block.length, s.buffer.length)[:, :-1]
        sources = [edge.source for edge in graph.edges]

        def parts(lo: np.ndarray, lengths: np.ndarray, origin: np.ndarray) -> list[list[Part]]:
            """[step][row]"""
            starts = np.where(lengths > 0, lo - origin, 0)
            return [list(zip(*pair, strict=True)) for pair in zip(starts.T.tolist(), lengths.T.tolist(), strict=True)]

        tails = s.tail.length * ~unbuffered
        block, read = (parts(r.lo[:, :-1], r.length[:, :-1], start) for r in (s.block, s.read))
        tail, keep = parts(s.tail.lo[:, :-1], tails[:, :-1], start), parts(s.tail.lo[:, 1:], tails[:, 1:], start)
        window, inside = (parts(r.lo[:, :-1], r.length[:, :-1], start[sources]) for r in (s.window, s.inside))

        def lane(step: int, value: int, lengths: list[int]) -> Placement:
            edges = graph.inputs[value] if value in self.layers and block[step][value][1] else ()
            inputs = tuple(Reading(lengths[sources[e]], window[step][e], inside[step][e]) for e in edges)
            joined = lane(step, value + 1, lengths) if value in wiring.joined else None
            own = block[step][value], tail[step][value], keep[step][value], read[step][value]
            return Placement(lengths[value], *own, inputs, joined)

        lows, highs, steps = s.block.lo[values].T.tolist(), s.block.hi[values].T.tolist(), []
        busy = ((length > 0) & ~s.idle[:, :-1]).T.tolist()
        for step, lengths in enumerate(length.T.tolist()):
            numbers = [self._number(lane(step, value, lengths)) if busy[step][value] else 0 for value in values]
            handed = slice(lows[step][-1], lows[step + 1][-1])
            steps.append(Step(numbers, list(map(slice, lows[step], highs[step])), handed))
        return steps

    def _number(self, lane: Placement) -> int:
        number = self._numbers.setdefault(lane, len(self.lanes))
        if number == len(self.lanes):
            self.lanes.append(lane)
        return number
