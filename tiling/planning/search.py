"""The best way to group the stages into segments, each with its tile and its loops, by dynamic programming.

Boundary n lies just before stage n, and the last boundary after the last stage. A route is a list of segments that
leads from boundary 0 to another. For each boundary, and each place where the slab there can wait, the search keeps the
best route that ends so, and extends it by every segment that fits.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..device.copier import PINNED_BYTES
from ..device.machine import MIB, Machine
from ..graph.span import Size, extent
from ..graph.wiring import Wiring
from ..kernels.base import MAX_TENSOR_ELEMENTS
from .candidates import Candidates
from .layers import Allowance, Layers, PricedKernel, StageCost
from .overhead import overhead_of
from .plan import Plan, Segment
from .request import Request
from .segments import Loops, Mode, Segments

# This allows for the rounding of floats, so that a plan is found again in exactly its own working memory.
_ROUNDING_BYTES = 1e-3

Score = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from a segment's seconds and its bytes on the device


class _PricedSegment(NamedTuple):
    """One way to run some stages as a segment. Its bytes are all that is held while it runs, but prepared weights."""

    stages: range
    loops: Loops
    nesting: int  # an index into `loops.nestings`
    tile: Size  # an index into the candidates of each axis
    parked_slab: bool  # its result waits in host memory
    seconds: float
    device_bytes: float
    host_bytes: float


class _Baseline(NamedTuple):
    """The memory that is held whichever segment is running, as arrays [time tile]."""

    device_bytes: np.ndarray
    host_bytes: np.ndarray
    parked_bytes: np.ndarray


class _Slab(NamedTuple):
    """The cost of the value between two segments. Its bytes are [time tile] when chained, and else [1]."""

    device_bytes: np.ndarray  # infinite where it is too large for one tensor
    host_bytes: np.ndarray
    seconds: float  # to move it once


class _Query(NamedTuple):
    """What stays fixed while one route is searched for."""

    stage_costs: list[StageCost]
    mode: Mode
    baseline: _Baseline
    device_room_bytes: float  # what is left beside the prepared weights
    host_room_bytes: float
    score: Score | None


_RouteEnd = tuple[int, bool]  # a boundary, and whether the slab there is parked
_ScoredRoute = tuple[float, list[_PricedSegment]]


class Search:
    """Prices each candidate tile of a request once, and then finds the best plan for any amount of memory."""

    def __init__(self, request: Request, machine: Machine) -> None:
        self.request = request
        self.machine = machine
        self.wiring = Wiring(request.computed_graph, fused=machine.compiler is not None)
        self.graph = self.wiring.graph
        self.boxes = request.boxes()
        self.candidates = [Candidates(request, axis, number) for number, axis in enumerate(request.axes(self.wiring))]
        input_copies = request.input.tile_copies
        if self.graph.frame_times:  # where frames are left out, a copy joins those on both sides of the gap
            input_copies += 1
        self.layers = Layers(self.wiring, self.candidates, machine, input_copies * request.input.element_bytes)
        self.segments = Segments(self.wiring, self.candidates, machine)
        self._slabs: dict[tuple[int, bool, Mode], _Slab] = {}
        self._stage_costs: dict[Allowance, list[StageCost]] = {}
        self._overhead = overhead_of(self.graph, extent(self.boxes[-1][0]), machine)

    def modes(self) -> list[Mode]:
        """Return the modes that this request can run in on this machine."""
        modes = []
        if self.request.overlap is None:
            modes.append(Mode(chained=False))
        modes.append(Mode(chained=True))
        if self.machine.separate_memory:
            modes.append(Mode(chained=True, parks_time=True))
        return modes

    def best(
        self, allowance: Allowance, mode: Mode, room_bytes: float, host_bytes: float, score: Score | None
    ) -> Plan | None:
        """Find the plan with the least sum of scores over its segments, or return None if no plan fits.

        With no `score`, it finds the plan that takes the least working memory.
        """
        if allowance not in self._stage_costs:
            self._stage_costs[allowance] = self.layers.stage_costs(allowance)
        stage_costs = self._stage_costs[allowance]
        usable_bytes = (float(np.floor(room_bytes)) + _ROUNDING_BYTES) * self.machine.usable_share
        prepared_bytes = sum(stage.prepared_bytes for stage in stage_costs)
        query = _Query(stage_costs, mode, self._baseline(mode), usable_bytes - prepared_bytes, host_bytes, score)
        route = self._best_route(query)
        if not route:
            return None
        plan = self._plan_of(route, query, usable_bytes)
        return plan if plan.working_bytes <= room_bytes else None

    def _block_frames(self, value: int) -> np.ndarray:
        """Return the most frames of this value that one time step makes, for each time tile."""
        return self.candidates[0].block.most[value].ravel()  # type: ignore[index]

    def _baseline(self, mode: Mode) -> _Baseline:
        """Add up the memory that belongs to no one segment: constants, input, output and chained time tails."""
        request = self.request
        machine = self.machine
        zeros = np.zeros(len(self.candidates[0].tiles))
        tail_bytes = self.segments.time_tail_bytes() * request.lockstep_items if mode.chained else zeros
        parked_bytes = tail_bytes if mode.parks_time else zeros

        streamed_bytes = zeros + (request.output.host_bytes if request.stream else 0)
        if mode.chained:  # the caller still holds one slab while the next is written
            streamed_bytes = streamed_bytes * 2 * self._block_frames(self.graph.last) / extent(self.boxes[-1][0])
        read_frames = self._block_frames(0) if mode.chained else self.graph.sizes[0][0]
        host_bytes = parked_bytes + streamed_bytes + request.input.copy_bytes + request.input.frame_bytes * read_frames

        device_bytes = self._overhead.held_bytes + tail_bytes - parked_bytes
        if not machine.separate_memory:
            device_bytes = device_bytes + host_bytes
        pinned_bytes = PINNED_BYTES if machine.pinned_copies else 0
        return _Baseline(device_bytes, host_bytes + pinned_bytes + request.result_host_bytes, parked_bytes)

    def _slab(self, boundary: int, parked: bool, mode: Mode) -> _Slab:
        """Return the cost of the slab at this boundary. It is priced only once."""
        if (boundary, parked, mode) not in self._slabs:
            self._slabs[boundary, parked, mode] = self._price_slab(boundary, parked, mode)
        return self._slabs[boundary, parked, mode]

    def _price_slab(self, boundary: int, parked: bool, mode: Mode) -> _Slab:
        machine = self.machine
        value = self.segments.stages[boundary - 1][-1] if boundary else 0
        frames, height, width = map(extent, self.boxes[value])
        frame_bytes = float(height * width * self.graph.channels[value] * machine.itemsize)
        held_frames = self._block_frames(value) if mode.chained else np.array([frames])
        zeros = np.zeros(len(held_frames))
        # The input and the output are moved like any slab, but their memory is counted elsewhere.
        held_bytes = frame_bytes * held_frames if self._is_between_stages(boundary) else zeros

        if parked or not machine.separate_memory:
            allocating_seconds = held_bytes.max() / machine.fresh_bytes_per_second / 2  # each side of it pays half
            seconds = frames * frame_bytes / machine.bus_bytes_per_second + allocating_seconds
            return _Slab(zeros if parked else held_bytes, held_bytes, seconds)
        too_large = held_bytes > MAX_TENSOR_ELEMENTS * machine.itemsize
        seconds = frames * frame_bytes / machine.memory_bytes_per_second
        return _Slab(np.where(too_large, np.inf, held_bytes), zeros, seconds)

    def _is_between_stages(self, boundary: int) -> bool:
        return 0 < boundary < len(self.segments.stages)

    def _parking_choices(self, boundary: int) -> tuple[bool, ...]:
        """Return the values that `parked` can have for the slab at this boundary."""
        return (False, True) if self.machine.separate_memory and self._is_between_stages(boundary) else (False,)

    def _table_count(self, mode: Mode) -> int:
        """Count the tables of routes that are filled side by side.

        Chained segments share their time tile, so each time tile that is allowed has a table of its own, with the same
        index. Unchained segments need only one.
        """
        if not mode.chained:
            return 1
        request = self.request
        time_tiles = self.candidates[0].tiles
        if request.stream and (request.tile_frames is None or request.at_most):
            return max(1, sum(tile <= request.stream.slab_frames for tile in time_tiles))
        return len(time_tiles)

    def _best_route(self, query: _Query) -> list[_PricedSegment]:
        """Find the best route through all stages. Returns an empty list if none fits."""
        stage_count = len(query.stage_costs)
        table_count = self._table_count(query.mode)
        tables: list[dict[_RouteEnd, _ScoredRoute]] = [{(0, False): (0, [])} for _ in range(table_count)]
        for start, stop in itertools.combinations(range(stage_count + 1), 2):
            if not any((start, parked) in table for table in tables for parked in (False, True)):
                continue  # nothing that fits ends where this segment would start
            for parked_input, table_index, score, segment in self._best_segments(range(start, stop), query):
                if table_index >= table_count or (start, parked_input) not in tables[table_index]:
                    continue
                table = tables[table_index]
                score_so_far, route = table[start, parked_input]
                # Scores add up, but the memory of a route is that of its largest segment.
                total = score_so_far + score if query.score else max(score_so_far, score)
                end = stop, segment.parked_slab
                if total < (table[end][0] if end in table else math.inf):
                    table[end] = total, [*route, segment]

        complete = [table[stage_count, False] for table in tables if (stage_count, False) in table]
        _, best_route = min(complete, key=lambda scored: scored[0], default=(math.inf, []))
        return best_route

    def _best_segments(self, stages: range, query: _Query) -> Iterator[tuple[bool, int, float, _PricedSegment]]:
        """Yield the best way to run these stages as one segment, for each table and each place of its two slabs.

        Before each segment come whether its input is parked, the index of its table, and its score.
        """
        stage_costs, mode, baseline, device_room_bytes, host_room_bytes, score = query
        loops = self.segments.loops(stages, mode)
        if loops is None:
            return

        # The segment's own costs, without slabs and baseline, are [time tile, nesting, height tile, width tile].
        peaks = [*(stage_costs[number].peak_bytes for number in stages), stage_costs[stages[-1]].exit_peak_bytes]
        own_bytes = loops.device_bytes + functools.reduce(np.maximum, peaks)[:, None]
        own_seconds = loops.seconds + sum(stage_costs[number].seconds for number in stages)[:, None]  # type: ignore[index]

        # From here on, they are flat lists of the options that can fit at all, in the order of their time tiles.
        options = np.flatnonzero((own_bytes <= device_room_bytes) & (own_seconds < np.inf))
        own_bytes = own_bytes.take(options)
        own_seconds = own_seconds.take(options)
        parked_tail_bytes = loops.parked_bytes.take(options)
        time_indices = options // loops.seconds[0].size
        # Table n chooses among the options from table_bounds[n] to table_bounds[n + 1].
        if mode.chained:
            table_bounds = np.searchsorted(time_indices, range(len(loops.seconds) + 1)).tolist()
        else:
            table_bounds = [0, len(options)]

        parkings = itertools.product(self._parking_choices(stages.start), self._parking_choices(stages.stop))
        for parked_input, parked_output in parkings:
            slab_in = self._slab(stages.start, parked_input, mode)
            slab_out = self._slab(stages.stop, parked_output, mode)
            other_device_bytes = slab_in.device_bytes + slab_out.device_bytes + baseline.device_bytes
            if other_device_bytes.min() > device_room_bytes:
                continue
            other_host_bytes = slab_in.host_bytes + slab_out.host_bytes + baseline.host_bytes
            device_bytes = own_bytes + other_device_bytes[time_indices]
            host_bytes = parked_tail_bytes + other_host_bytes[time_indices]
            seconds = own_seconds + (slab_in.seconds + slab_out.seconds)
            fits = (device_bytes <= device_room_bytes) & (host_bytes <= host_room_bytes)
            scores = np.where(fits, score(seconds, device_bytes) if score else device_bytes, np.inf)

            for table_index, (lo, hi) in enumerate(itertools.pairwise(table_bounds)):
                if lo == hi:
                    continue
                best = lo + int(scores[lo:hi].argmin())
                if scores[best] < np.inf:
                    t, nesting, h, w = map(int, np.unravel_index(options[best], loops.seconds.shape))
                    costs = float(seconds[best]), float(device_bytes[best]), float(host_bytes[best])
                    segment = _PricedSegment(stages, loops, nesting, (t, h, w), parked_output, *costs)
                    yield parked_input, table_index, float(scores[best]), segment

    def _plan_of(self, route: list[_PricedSegment], query: _Query, usable_bytes: float) -> Plan:
        """Turn a complete route into a plan, with its kernels and its predictions."""
        machine = self.machine
        kernels, flops = self._chosen_kernels(route, query.stage_costs)
        prepared_bytes = sum(priced.prepared_bytes for priced in kernels.values())
        keeps_buffers, running_bytes = _decide_on_buffers(route, query.mode, prepared_bytes, usable_bytes)
        device_bytes = prepared_bytes + max(running_bytes, self._overhead.held_bytes + self._preparing_bytes(kernels))
        parked_bytes = max(map(_parked_tail_bytes, route)) + query.baseline.parked_bytes[route[0].tile[0]]
        return Plan(
            self.graph,
            machine.device,
            machine.dtype,
            tuple(map(self._plan_segment, route)),
            query.mode.chained,
            self.request.overlap,
            self.request.cell_pixels,
            working_bytes=math.ceil(device_bytes / machine.usable_share - _ROUNDING_BYTES),
            host_bytes=math.ceil(max(segment.host_bytes for segment in route)),
            parked_bytes=math.ceil(parked_bytes),
            prepared_bytes=prepared_bytes,
            flops=flops,
            tiles=max(map(self._tile_count, route)),
            seconds=sum(segment.seconds for segment in route),
            kernels={value: priced.kernel for value, priced in kernels.items()},
            keeps_buffers=keeps_buffers,
            saved_share=self.request.saved_share,
            request=self.request,
            machine=machine,
            wiring=self.wiring,
        )

    def _layers_of(self, segment: _PricedSegment) -> range:
        stages = self.segments.stages
        return range(stages[segment.stages[0]].start, stages[segment.stages[-1]].stop)

    def _plan_segment(self, segment: _PricedSegment) -> Segment:
        """Return a segment as a plan holds it, with layers, lengths and loops in place of indices."""
        t, h, w = (axis.tiles[index] for axis, index in zip(self.candidates, segment.tile, strict=True))
        order, parked_axes = segment.loops.nestings[segment.nesting]
        return Segment(self._layers_of(segment), (t, h, w), order, parked_axes, segment.parked_slab)

    def _tile_count(self, segment: _PricedSegment) -> int:
        layers = self._layers_of(segment)
        steps = (axis.step_count(index, layers) for axis, index in zip(self.candidates, segment.tile, strict=True))
        return math.prod(steps)

    def _chosen_kernels(
        self, route: list[_PricedSegment], stage_costs: list[StageCost]
    ) -> tuple[dict[int, PricedKernel], float]:
        """Return each layer's kernel on this route, and the FLOPs of them all."""
        kernels = {}
        flops = 0.0
        for segment in route:
            tile = segment.tile
            for number in segment.stages:
                for value, (options, chosen) in stage_costs[number].choices.items():
                    priced = options[int(_at_tile(chosen, tile))] if len(options) > 1 else options[0]
                    kernels[value] = priced
                    if np.ndim(priced.flops):  # a kernel that counts no FLOPs gives a plain 0
                        flops += _at_tile(priced.flops, tile)
        return kernels, flops

    def _preparing_bytes(self, kernels: dict[int, PricedKernel]) -> int:
        """Return the most scratch memory that making or preparing one layer's weights takes, before the first tile."""
        preparing_bytes = [
            priced.kernel.preparing_bytes(self.machine) + self.layers.uploaded_bytes(value)
            for value, priced in kernels.items()
            if priced.prepared_bytes
        ]
        return max([self._overhead.making_bytes, *preparing_bytes])


def _decide_on_buffers(
    route: list[_PricedSegment], mode: Mode, prepared_bytes: int, usable_bytes: float
) -> tuple[bool, float]:
    """Say whether each segment keeps its buffers while the others run, and give the peak on the device that follows.

    Chained segments take turns at every time step, so they keep their buffers if that fits and adds little memory.
    The peak leaves out the prepared weights.
    """
    buffer_bytes = [float(segment.loops.buffer_bytes[segment.tile]) for segment in route]
    other_bytes = [segment.device_bytes - own for segment, own in zip(route, buffer_bytes, strict=True)]
    keeping_bytes = sum(buffer_bytes) + max(other_bytes)
    releasing_bytes = max(segment.device_bytes for segment in route)
    limit_bytes = min(usable_bytes, 1.25 * releasing_bytes + 4 * MIB + prepared_bytes)
    keeps_buffers = len(route) == 1 or (mode.chained and keeping_bytes + prepared_bytes <= limit_bytes)
    return keeps_buffers, keeping_bytes if keeps_buffers else releasing_bytes


def _parked_tail_bytes(segment: _PricedSegment) -> float:
    t, h, w = segment.tile
    return segment.loops.parked_bytes[t, segment.nesting, h, w]


def _at_tile(figure: Any, tile: Size) -> float:
    """Read one tile's entry from an array that broadcasts to the grid of candidates."""
    return float(figure[tuple(index % length for index, length in zip(tile, figure.shape, strict=True))])
