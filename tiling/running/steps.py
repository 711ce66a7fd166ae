"""One axis of a segment's schedule, as the executor reads it: a placement for each step and value."""

from typing import NamedTuple

import numpy as np

from ..graph.schedule import Axis, Range, busy_range

_CACHED_PAGES = 8

Interval = tuple[int, int]  # a start and a length, within a buffer


class Reading(NamedTuple):
    """Where a layer's window lies in its source's buffer."""

    buffer_length: int
    window: Interval
    inside: Interval  # the window without its padding


class Placement(NamedTuple):
    """Where the parts of one value lie in its buffer, along one axis and at one step.

    It holds nothing that depends on the place in the clip, so most steps share their placements.
    """

    length: int  # of the buffer, or of the block if the value is unbuffered
    block: Interval
    tail: Interval  # comes from the step before
    next_tail: Interval  # goes to the next step
    read: Interval  # is what the value's readers read
    inputs: tuple[Reading, ...]
    joined: "Placement | None" = None  # belongs to the norm that is written together with this value


class Step(NamedTuple):
    """One step along one axis. Its lists have an entry for each value, from the segment's input on."""

    placement_indices: list[int]  # into `Steps.placements`, with 0 where there is nothing to do
    blocks: list[slice]  # in whole-clip coordinates
    final: slice  # the part of the last block that no later step computes again


class Steps:
    """The steps of a segment along one axis. They are worked out in pages, as they are asked for."""

    def __init__(self, axis: Axis, tile: int, layers: range) -> None:
        self.axis = axis
        self.tile = tile
        self.layers = layers
        steps, repeats = axis.sample(tile)
        sampled = axis.schedule(tile, steps)
        self.busy = busy_range(steps, repeats, sampled.block.length > 0, layers)
        self.buffer_lengths: list[int] = sampled.buffer.length.max(1).tolist()  # the longest, for each value
        self.placements: list[Placement] = [Placement(0, (0, 0), (0, 0), (0, 0), (0, 0), ())]
        self._indices: dict[Placement, int] = {}
        self._pages: dict[int, list[Step]] = {}

    def __getitem__(self, step: int) -> Step:
        page, offset = divmod(step, self.axis.steps_per_page)
        if page not in self._pages:
            if len(self._pages) >= _CACHED_PAGES:
                oldest = next(iter(self._pages))
                del self._pages[oldest]
            self._pages[page] = self._make_page(page * self.axis.steps_per_page)
        return self._pages[page][offset]

    def _make_page(self, first_step: int) -> list[Step]:
        """Return the page of steps that starts at this one."""
        wiring = self.axis.wiring
        graph = wiring.graph
        values = range(self.layers.start - 1, self.layers.stop)
        sources = [edge.source for edge in graph.edges]

        schedule = self.axis.page(self.tile, first_step)
        this_step = slice(None, -1)
        next_step = slice(1, None)

        # The segment's output has no buffer here, even if it has one in the next segment.
        buffered = np.array([[value in wiring.buffered and value != values[-1]] for value in range(graph.last + 1)])
        lacks_buffer_for_tail = (schedule.tail.length > 0) & ~buffered
        assert not lacks_buffer_for_tail[values.start : values[-1]].any(), "a layer's first input must lag most"
        kept_tails = Range(schedule.tail.lo, np.where(buffered, schedule.tail.hi, schedule.tail.lo))
        buffer_starts = np.where(buffered, schedule.buffer.lo, schedule.block.lo)[:, this_step]
        buffer_lengths = np.where(buffered, schedule.buffer.length, schedule.block.length)[:, this_step]

        # These are indexed [step][value].
        lengths = buffer_lengths.T.tolist()
        busy = ((buffer_lengths > 0) & ~schedule.idle[:, this_step]).T.tolist()
        blocks = _parts(schedule.block, this_step, buffer_starts)
        reads = _parts(schedule.read, this_step, buffer_starts)
        tails = _parts(kept_tails, this_step, buffer_starts)
        next_tails = _parts(kept_tails, next_step, buffer_starts)
        # These are indexed [step][edge].
        windows = _parts(schedule.window, this_step, buffer_starts[sources])
        insides = _parts(schedule.inside, this_step, buffer_starts[sources])

        def placement(step: int, value: int) -> Placement:
            _, block_length = blocks[step][value]
            edges = graph.inputs[value] if value in self.layers and block_length > 0 else ()
            inputs = tuple(
                Reading(lengths[step][sources[edge]], windows[step][edge], insides[step][edge]) for edge in edges
            )
            return Placement(
                lengths[step][value],
                blocks[step][value],
                tails[step][value],
                next_tails[step][value],
                reads[step][value],
                inputs,
                placement(step, value + 1) if value in wiring.joined else None,
            )

        block_starts = schedule.block.lo[values].T.tolist()
        block_ends = schedule.block.hi[values].T.tolist()
        steps = []
        for step in range(len(lengths)):
            indices = [self._index_of(placement(step, value)) if busy[step][value] else 0 for value in values]
            clip_blocks = list(map(slice, block_starts[step], block_ends[step]))
            final = slice(block_starts[step][-1], block_starts[step + 1][-1])
            steps.append(Step(indices, clip_blocks, final))
        return steps

    def _index_of(self, placement: Placement) -> int:
        """Return the placement's index in `placements`, to which it is added if it is new."""
        index = self._indices.setdefault(placement, len(self.placements))
        if index == len(self.placements):
            self.placements.append(placement)
        return index


def _parts(ranges: Range, columns: slice, buffer_starts: np.ndarray) -> list[list[Interval]]:
    """Return these columns of the ranges as parts of buffers, indexed [step][row]. Every empty part starts at 0."""
    lengths = ranges.length[:, columns]
    starts = np.where(lengths > 0, ranges.lo[:, columns] - buffer_starts, 0)
    return [list(zip(*step, strict=True)) for step in zip(starts.T.tolist(), lengths.T.tolist(), strict=True)]
