"""The best way to group the stages into segments, each with its tile and its loops.

This module prices the ways to run each segment with all that is held beside it, and turns a route into a plan.
`routes` finds that route.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..device.machine import MIB, Machine
from ..device.seconds import Seconds
from ..graph.ops.base import Figure
from ..graph.span import Size
from ..graph.wiring import Wiring
from . import price
from .candidates import Candidates
from .layers import Allowance, Layers, PricedKernel, StageCost
from .plan import Plan, Segment, prepares_by_segment
from .request import Request
from .routes import End, Routes
from .segments import Loops, Mode, Segments
from .slabs import Baseline, Slabs

# This allows for the rounding of floats, so that a plan is found again in exactly its own working memory.
_ROUNDING_BYTES = 1e-3
_MOST_FOR_KEEPING = 1.15  # keeping buffers may multiply the memory by so much
_LIMITS_BYTES = MIB * 2 ** np.arange(0, 20, 1 / 8)  # the sizes of plan that are weighed against one another


class _PricedSegment(NamedTuple):
    """One way to run some stages as a segment. Its bytes are all that is held while it runs."""

    stages: range
    loops: Loops
    nesting: int  # an index into `loops.nestings`
    tile: Size  # an index into the candidates of each axis
    parked_slab: bool  # its result waits in host memory
    seconds: float
    device_bytes: float
    host_bytes: float


class _Query(NamedTuple):
    """What stays fixed while one route is searched for."""

    stage_costs: list[StageCost]
    mode: Mode
    baseline: Baseline
    device_room_bytes: float
    host_room_bytes: float


class _Options(NamedTuple):
    """The tiles and nestings with which one segment fits, and their costs, as flat arrays."""

    indices: np.ndarray  # into the flattened arrays of its `Loops`
    tiles: np.ndarray  # indices into the flattened grid of candidates
    time_tiles: np.ndarray  # indices into the candidates along time
    seconds: Seconds
    device_bytes: np.ndarray
    host_bytes: np.ndarray

    def tables(self, mode: Mode) -> np.ndarray:
        """Return the table of routes to which each option belongs."""
        return self.time_tiles if mode.chained else np.zeros_like(self.time_tiles)


class _Objective(NamedTuple):
    """What a search makes least."""

    cost_of: Callable[[_Options], Figure]  # it gives the cost of each way to run a segment
    combine: Callable[..., np.ndarray]  # it turns the costs of segments into that of a route
    score_of: Callable[[np.ndarray], Figure]  # it turns the costs [table, limit] of whole routes into scores


_LEAST_MEMORY = _Objective(lambda options: options.device_bytes, np.maximum, lambda size_bytes: size_bytes)


class Search:
    """Prices each candidate tile of a request once, and then finds the best plan for any amount of memory."""

    def __init__(self, request: Request, machine: Machine) -> None:
        self.request = request
        self.machine = machine
        self.wiring = Wiring(request.computed_graph, fused=machine.has_programs)
        self.graph = self.wiring.graph
        self.candidates = [Candidates(request, axis, number) for number, axis in enumerate(request.axes(self.wiring))]
        input_copies = request.input.tile_copies
        if self.graph.frame_times:  # where frames are left out, a copy joins those on both sides of the gap
            input_copies += 1
        self.layers = Layers(self.wiring, self.candidates, machine, input_copies * request.input.element_bytes)
        self.segments = Segments(self.wiring, self.candidates, machine)
        self.slabs = Slabs(request, self.layers, self.segments)
        self._grid_zeros = np.zeros([len(axis.tiles) for axis in self.candidates])
        self._stage_costs: dict[Allowance, list[StageCost]] = {}

    def modes(self) -> list[Mode]:
        """Return the modes that this request can run in on this machine."""
        modes = []
        if self.request.overlap is None and not self.request.is_live:
            modes.append(Mode(chained=False))
        modes.append(Mode(chained=True))
        if self.machine.separate_memory:
            modes.append(Mode(chained=True, parks_time=True))
        return modes

    def best(self, allowance: Allowance, mode: Mode, room_bytes: float, host_bytes: float) -> Plan | None:
        """Find the plan that best weighs time against memory, or return None if no plan fits."""
        request = self.request
        query = self._query(allowance, mode, room_bytes, host_bytes)
        limits_bytes = np.append(_LIMITS_BYTES[query.device_room_bytes > _LIMITS_BYTES], query.device_room_bytes)
        table_frames = np.array(self._table_frames(mode))[:, None]
        working_bytes = limits_bytes.clip(max=_LIMITS_BYTES[-1]) / self.machine.usable_share

        def cost_of(options: _Options) -> Figure:
            return price.with_host_memory(request, options.seconds.elapsed(self.machine), options.host_bytes)

        def score_of(seconds: np.ndarray) -> Figure:
            return price.with_working_memory(
                request, price.with_slabs_of(request, seconds, table_frames), working_bytes
            )

        route = self._best_route(query, limits_bytes, _Objective(cost_of, np.add, score_of))
        plan = self._plan_of(route, query) if route else None
        return plan if plan and plan.working_bytes <= room_bytes else None

    def leanest(self, allowance: Allowance, mode: Mode, host_bytes: float) -> Plan | None:
        """Find the plan that takes the least working memory, or return None if no plan fits in the host memory."""
        query = self._query(allowance, mode, math.inf, host_bytes)
        route = self._best_route(query, np.array([math.inf]), _LEAST_MEMORY)
        return self._plan_of(route, query) if route else None

    def _query(self, allowance: Allowance, mode: Mode, room_bytes: float, host_bytes: float) -> _Query:
        if allowance not in self._stage_costs:
            self._stage_costs[allowance] = self.layers.stage_costs(allowance)
        usable_bytes = (float(np.floor(room_bytes)) + _ROUNDING_BYTES) * self.machine.usable_share
        return _Query(self._stage_costs[allowance], mode, self.slabs.baseline(mode), usable_bytes, host_bytes)

    def _table_frames(self, mode: Mode) -> list[int]:
        """Return the time tile of each table of routes, or a single 0 if the segments need not share one.

        Chained segments do, so each time tile that is allowed has a table of its own, with the same index.
        """
        if not mode.chained:
            return [0]
        request = self.request
        time_tiles = self.candidates[0].tiles
        if request.stream and (request.tile_frames is None or request.at_most):
            return [tile for tile in time_tiles if tile <= request.stream.slab_frames] or time_tiles[:1]
        return time_tiles

    def _best_route(self, query: _Query, limits_bytes: np.ndarray, objective: _Objective) -> list[_PricedSegment]:
        """Find the route with the least score within any of these limits. It is empty if none fits."""
        stage_count = len(query.stage_costs)
        routes = Routes(len(self._table_frames(query.mode)), limits_bytes, objective.combine)
        for first, last in itertools.combinations(range(stage_count + 1), 2):
            starts = [start for start in self.slabs.ends_at(first) if start in routes.costs]
            own = self._own_options(range(first, last), query) if starts else None
            if own is None:
                continue
            for start, stop in itertools.product(starts, self.slabs.ends_at(last)):
                options = self._with_slabs(own, start, stop, query)
                if len(options.indices):
                    costs = np.asarray(objective.cost_of(options))
                    routes.extend(start, stop, options.tables(query.mode), options.device_bytes, costs)

        finish = End(stage_count, False)
        if finish not in routes.costs:
            return []
        scores = np.asarray(objective.score_of(routes.costs[finish]))
        table, limit = map(int, np.unravel_index(scores.argmin(), scores.shape))
        if scores[table, limit] == np.inf:
            return []
        within_the_limit = query._replace(device_room_bytes=limits_bytes[limit])
        return [
            self._best_segment(start, stop, table, within_the_limit, objective)
            for start, stop in itertools.pairwise(routes.ends_on_the_way_to(finish, table, limit))
        ]

    def _best_segment(self, start: End, stop: End, table: int, query: _Query, objective: _Objective) -> _PricedSegment:
        """Return the cheapest way to run the stages between these ends as one segment, in this table."""
        stages = range(start.boundary, stop.boundary)
        loops = self.segments.loops(stages, query.mode)
        own = self._own_options(stages, query)
        assert loops is not None and own is not None
        options = self._with_slabs(own, start, stop, query)
        best = np.where(options.tables(query.mode) == table, objective.cost_of(options), np.inf).argmin()
        t, nesting, h, w = map(int, np.unravel_index(options.indices[best], loops.device_bytes.shape))
        seconds = float(options.seconds.take(best).elapsed(self.machine))
        sizes_bytes = float(options.device_bytes[best]), float(options.host_bytes[best])
        return _PricedSegment(stages, loops, nesting, (t, h, w), stop.parked, seconds, *sizes_bytes)

    def _own_options(self, stages: range, query: _Query) -> _Options | None:
        """List the ways to run these stages as one segment that fit without slabs, or return None if there is none."""
        loops = self.segments.loops(stages, query.mode)
        if loops is None:
            return None
        costs = [query.stage_costs[number] for number in stages]
        peak_bytes = functools.reduce(np.maximum, [*(cost.peak_bytes for cost in costs), costs[-1].exit_peak_bytes])
        layer_seconds = sum((cost.seconds for cost in costs), Seconds())

        # These are [time tile, nesting, height tile, width tile].
        device_bytes = loops.device_bytes + peak_bytes[:, None]
        if prepares_by_segment(self.machine, query.mode.chained):
            device_bytes = np.maximum(device_bytes, max(cost.preparing_bytes for cost in costs))
            device_bytes += sum(cost.prepared_bytes for cost in costs)
        else:
            device_bytes += sum(cost.prepared_bytes for cost in query.stage_costs)
        seconds = loops.seconds + Seconds(layer_seconds.host[:, None], layer_seconds.device[:, None])  # type: ignore[index]

        fits = (device_bytes <= query.device_room_bytes) & (seconds.device < np.inf)
        if query.mode.chained:
            fits[len(self._table_frames(query.mode)) :] = False
        indices = np.flatnonzero(fits)
        if not len(indices):
            return None
        time_tiles = indices // fits[0].size
        tiles = time_tiles * fits[0, 0].size + indices % fits[0, 0].size
        sizes_bytes = device_bytes.take(indices), loops.parked_bytes.take(indices)
        return _Options(indices, tiles, time_tiles, seconds.take(indices), *sizes_bytes)

    def _with_slabs(self, own: _Options, start: End, stop: End, query: _Query) -> _Options:
        """Add the slabs at a segment's ends, and the baseline, to its own costs. Keep the options that still fit."""
        read = self.slabs.at(start, query.mode)
        written = self.slabs.at(stop, query.mode)
        other_device_bytes = query.baseline.device_bytes + read.device_bytes + written.device_bytes
        other_host_bytes = query.baseline.host_bytes + read.host_bytes + written.host_bytes
        device_bytes = own.device_bytes + other_device_bytes[own.time_tiles]
        host_bytes = own.host_bytes + other_host_bytes[own.time_tiles]
        is_possible = device_bytes < np.inf
        kept = np.flatnonzero(
            is_possible & (device_bytes <= query.device_room_bytes) & (host_bytes <= query.host_room_bytes)
        )
        tiles = own.tiles[kept]
        moving_seconds = Seconds(self._grid_zeros, self._grid_zeros) + read.reading_seconds + written.writing_seconds
        seconds = own.seconds.take(kept) + moving_seconds.take(tiles)
        return _Options(own.indices[kept], tiles, own.time_tiles[kept], seconds, device_bytes[kept], host_bytes[kept])

    def _plan_of(self, route: list[_PricedSegment], query: _Query) -> Plan:
        """Turn a complete route into a plan, with its kernels and its predictions."""
        machine = self.machine
        kernels, flops = self._chosen_kernels(route, query.stage_costs)
        keeps_buffers, prepared_bytes, device_bytes = self._memory_of(route, kernels, query)
        parked_bytes = max(map(_parked_tail_bytes, route)) + query.baseline.parked_bytes[route[0].tile[0]]
        return Plan(
            segments=tuple(map(self._plan_segment, route)),
            chained=query.mode.chained,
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

    def _memory_of(
        self, route: list[_PricedSegment], kernels: dict[int, PricedKernel], query: _Query
    ) -> tuple[bool, int, float]:
        """Return whether the segments keep their buffers, the most bytes of prepared weights, and the device's peak.

        The search allowed for the prepared weights of any tile, where these kernels may prepare fewer.
        """
        by_segment = prepares_by_segment(self.machine, query.mode.chained)
        prepared_bytes = []
        running_bytes = []
        for segment in route:
            stages = segment.stages if by_segment else range(len(query.stage_costs))
            allowed_bytes = sum(query.stage_costs[number].prepared_bytes for number in stages)
            layers = self._layers_of(segment) if by_segment else kernels
            prepared_bytes.append(sum(kernels[value].prepared_bytes for value in layers))
            running_bytes.append(segment.device_bytes - allowed_bytes + prepared_bytes[-1])
        keeps_buffers, peak_bytes = _decide_on_buffers(route, running_bytes, query)

        # Before the first buffer exists, weights are made, and those that all segments hold are prepared.
        held_bytes, scratch_bytes = self.slabs.overhead
        if not by_segment:
            preparing_bytes = max(self.layers.preparing_bytes(value, priced) for value, priced in kernels.items())
            scratch_bytes = max(scratch_bytes, prepared_bytes[0] + preparing_bytes)
        return keeps_buffers, max(prepared_bytes), max(peak_bytes, held_bytes + scratch_bytes)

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


def _decide_on_buffers(route: list[_PricedSegment], running_bytes: list[float], query: _Query) -> tuple[bool, float]:
    """Say whether each segment keeps its buffers while the others run, and give the peak on the device that follows.

    Chained segments take turns at every time step, so they keep their buffers if that fits and adds little memory.
    `running_bytes` is each segment's peak while the others hold none.
    """
    buffer_bytes = [float(segment.loops.buffer_bytes[segment.tile]) for segment in route]
    other_bytes = [running - own for running, own in zip(running_bytes, buffer_bytes, strict=True)]
    keeping_bytes = sum(buffer_bytes) + max(other_bytes)
    limit_bytes = min(query.device_room_bytes, _MOST_FOR_KEEPING * max(running_bytes) + 4 * MIB)
    keeps_buffers = len(route) == 1 or (query.mode.chained and keeping_bytes <= limit_bytes)
    return keeps_buffers, keeping_bytes if keeps_buffers else max(running_bytes)


def _parked_tail_bytes(segment: _PricedSegment) -> float:
    t, h, w = segment.tile
    return segment.loops.parked_bytes[t, segment.nesting, h, w]


def _at_tile(figure: Any, tile: Size) -> float:
    """Read one tile's entry from an array that broadcasts to the grid of candidates."""
    return float(figure[tuple(index % length for index, length in zip(tile, figure.shape, strict=True))])
