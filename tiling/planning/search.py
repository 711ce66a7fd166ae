"""The best way to group the stages into segments, each with its tile and its loops, by dynamic programming."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..device.copier import PINNED_BYTES, STAGING_BYTES
from ..device.machine import MIB, Machine
from ..graph.span import Size, extent
from ..graph.wiring import Wiring
from ..kernels.base import MAX_TENSOR_ELEMENTS
from .candidates import Candidates
from .layers import Allowance, Layers, StageCost
from .plan import Plan, Segment
from .request import Request
from .segments import Loops, Mode, Segments

# Allows for the rounding of floats, so that a plan is found again in exactly its own working memory.
_ROUNDING_BYTES = 1e-3

Score = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from a segment's seconds and its bytes on the device


class _Pick(NamedTuple):
    stages: range
    loops: Loops
    way: int
    tile: Size  # indices into the candidates
    parked_slab: bool
    seconds: float
    device_bytes: float
    host_bytes: float


class _Lasting(NamedTuple):
    """What is held whichever segment is running, for each time tile."""

    device_bytes: np.ndarray
    host_bytes: np.ndarray
    parked_bytes: np.ndarray


class Search:
    """Prices each candidate once, and then answers for any memory."""

    def __init__(self, request: Request, machine: Machine) -> None:
        self.request, self.machine = request, machine
        self.wiring = Wiring(request.computed_graph, machine.triton)
        self.graph, self.boxes = self.wiring.graph, request.boxes()
        self.candidates = [Candidates(request, axis, number) for number, axis in enumerate(request.axes(self.wiring))]
        input_copies = request.input.tile_copies + (1 if self.graph.frame_times else 0)  # frames on both sides of a gap
        self.layers = Layers(self.wiring, self.candidates, machine, input_copies * request.input.element_bytes)
        self.segments = Segments(self.wiring, self.candidates, machine)
        self._slabs: dict[tuple[int, bool, Mode], tuple[np.ndarray, ...]] = {}
        self._stages: dict[Allowance, list[StageCost]] = {}

        made = [weight.elements * (8 if weight.indices else machine.itemsize) for weight in self.graph.made_weights()]
        scalars = 16 * len(self.graph.ops) + 24 * extent(self.boxes[-1][0])  # the norms' constants; the check for NaN
        self._constant_bytes = sum(made) + scalars + STAGING_BYTES * machine.pinned_copies
        self._making_bytes = 4 * max(made, default=0)

    def modes(self) -> list[Mode]:
        chained = [Mode(True), Mode(True, True)] if self.machine.separate_memory else [Mode(True)]
        return chained if self.request.overlap is not None else [Mode(False), *chained]

    def best(
        self, allowance: Allowance, mode: Mode, room_bytes: float, host_bytes: float, score: Score | None
    ) -> Plan | None:
        """With the least sum of scores over its segments, or with no `score`, the least memory."""
        if allowance not in self._stages:
            self._stages[allowance] = self.layers.stages(allowance)
        stages, lasting = self._stages[allowance], self._lasting(mode)
        usable = (float(np.floor(room_bytes)) + _ROUNDING_BYTES) * self.machine.usable_share
        route = self._route(stages, mode, lasting, usable - sum(s.prepared_bytes for s in stages), host_bytes, score)
        plan = self._assemble(route, stages, mode, lasting, usable) if route else None
        return plan if plan and plan.working_bytes <= room_bytes else None

    def _lasting(self, mode: Mode) -> _Lasting:
        request, machine, time = self.request, self.machine, self.candidates[0].block
        tails = self.segments.time_tail_bytes() * request.lockstep_items * mode.chained
        handed_over = tails * 0 + (request.output.host_bytes if request.stream else 0)
        if mode.chained:  # the caller still holds one slab while the next is written
            handed_over = handed_over * 2 * time.most[-1].ravel() / extent(self.boxes[-1][0])  # type: ignore[index]
        parked = tails * mode.parks_time
        read_frames = time.most[0].ravel() if mode.chained else self.graph.sizes[0][0]  # type: ignore[index]
        host = parked + handed_over + request.input.copy_bytes + request.input.frame_bytes * read_frames
        device = self._constant_bytes + tails - parked + (0 if machine.separate_memory else host)
        host = host + PINNED_BYTES * machine.pinned_copies + request.result_host_bytes
        return _Lasting(device, host, parked)

    def _slab(self, boundary: int, parked: bool, mode: Mode) -> tuple[np.ndarray, ...]:
        if (boundary, parked, mode) not in self._slabs:
            self._slabs[boundary, parked, mode] = self._price_slab(boundary, parked, mode)
        return self._slabs[boundary, parked, mode]

    def _price_slab(self, boundary: int, parked: bool, mode: Mode) -> tuple[np.ndarray, ...]:
        """What lies between two stages: its bytes on the device and on the host, and the seconds to move it once."""
        machine, stages = self.machine, self.segments.stages
        value = stages[boundary - 1][-1] if boundary else 0
        frames, height, width = map(extent, self.boxes[value])
        frame_bytes = float(height * width * self.graph.channels[value] * machine.itemsize)
        held = frame_bytes * np.ravel(self.candidates[0].block.most[value] if mode.chained else frames)  # type: ignore[index]
        held = held * (0 < boundary < len(stages))
        on_host = parked or not machine.separate_memory
        speed = machine.bus_bytes_per_second if on_host else machine.memory_bytes_per_second
        seconds = frames * frame_bytes / speed + on_host * held.max() / machine.fresh_bytes_per_second / 2
        too_large = (not on_host) & (held > MAX_TENSOR_ELEMENTS * machine.itemsize)
        return np.where(too_large, np.inf, held * (not parked)), held * on_host, seconds

    def _places(self, boundary: int) -> tuple[bool, ...]:
        """Whether the slab there may be on the device, and whether it may be parked."""
        return (False, True) if self.machine.separate_memory and 0 < boundary < len(self.segments.stages) else (False,)

    def _route(
        self, stages: list[StageCost], mode: Mode, lasting: _Lasting, room: float, host: float, score: Score | None
    ) -> list[_Pick]:
        """Empty if nothing fits. Chained, there is one route for each time tile; else a single one."""
        request, tiles = self.request, self.candidates[0].tiles
        rows = len(tiles) if mode.chained else 1
        if mode.chained and request.stream and (request.tile_frames is None or request.at_most):
            rows = max(1, sum(tile <= request.stream.slab_frames for tile in tiles))
        routes: list[dict[tuple[int, bool], tuple[float, list[_Pick]]]] = [{(0, False): (0, [])} for _ in range(rows)]
        for first, end in itertools.combinations(range(len(stages) + 1), 2):
            if not any((first, parked) in route for route in routes for parked in (False, True)):
                continue  # nothing that fits ends where this segment would start
            for parked_in, row, cost, pick in self._picks(stages, range(first, end), mode, lasting, room, host, score):
                if row < rows and (first, parked_in) in routes[row]:
                    so_far, picks = routes[row][first, parked_in]
                    total = so_far + cost if score else max(so_far, cost)
                    if total < routes[row].get((end, pick.parked_slab), (math.inf,))[0]:
                        routes[row][end, pick.parked_slab] = total, [*picks, pick]
        complete = [route[len(stages), False] for route in routes if (len(stages), False) in route]
        return min(complete, key=lambda found: found[0])[1] if complete else []

    def _picks(
        self,
        stages: list[StageCost],
        numbers: range,
        mode: Mode,
        lasting: _Lasting,
        room: float,
        host_room: float,
        score: Score | None,
    ) -> Iterator[tuple[bool, int, float, _Pick]]:
        """The best way to run these stages as one segment, for each place of its two slabs and each route."""
        if (loops := self.segments.loops(numbers, mode)) is None:
            return

        peaks = [*(stages[number].peak_bytes for number in numbers), stages[numbers[-1]].exit_peak_bytes]
        own_bytes = loops.device_bytes + functools.reduce(np.maximum, peaks)[:, None]
        own_seconds = loops.seconds + sum(stages[number].seconds for number in numbers)[:, None]  # type: ignore[index]
        # From here on, flat lists of those that can fit at all, in the order of their time tiles.
        places = np.flatnonzero((own_bytes <= room) & (own_seconds < np.inf))
        own_bytes, own_seconds = own_bytes.take(places), own_seconds.take(places)
        parked_bytes, times = loops.parked_bytes.take(places), places // loops.seconds[0].size
        ends = np.searchsorted(times, range(len(loops.seconds) + 1)).tolist() if mode.chained else [0, len(times)]
        for parked_in, parked_out in itertools.product(self._places(numbers.start), self._places(numbers.stop)):
            slabs = self._slab(numbers.start, parked_in, mode), self._slab(numbers.stop, parked_out, mode)
            on_device, on_host, moving = (first + second for first, second in zip(*slabs, strict=True))
            if (on_device + lasting.device_bytes).min() > room:
                continue
            device = own_bytes + (on_device + lasting.device_bytes)[times]
            host, seconds = parked_bytes + (on_host + lasting.host_bytes)[times], own_seconds + moving
            costs = np.where(
                (device <= room) & (host <= host_room), score(seconds, device) if score else device, np.inf
            )
            for row, (lo, hi) in enumerate(itertools.pairwise(ends)):
                if hi > lo and costs[best := lo + int(costs[lo:hi].argmin())] < np.inf:
                    t, way, h, w = map(int, np.unravel_index(places[best], loops.seconds.shape))
                    figures = float(seconds[best]), float(device[best]), float(host[best])
                    yield (
                        parked_in,
                        row,
                        float(costs[best]),
                        _Pick(numbers, loops, way, (t, h, w), parked_out, *figures),
                    )

    def _assemble(
        self, route: list[_Pick], stages: list[StageCost], mode: Mode, lasting: _Lasting, usable: float
    ) -> Plan:
        machine, segments, chosen, flops, tiles = self.machine, [], {}, 0.0, 0

        def at(figure: Any, tile: Size) -> float:
            return float(figure[tuple(index % length for index, length in zip(tile, figure.shape, strict=True))])

        for pick in route:
            layers = range(self.segments.stages[pick.stages[0]].start, self.segments.stages[pick.stages[-1]].stop)
            t, h, w = (axis.tiles[index] for axis, index in zip(self.candidates, pick.tile, strict=True))
            segments.append(Segment(layers, (t, h, w), *pick.loops.ways[pick.way], pick.parked_slab))
            steps = (axis.step_count(index, layers) for axis, index in zip(self.candidates, pick.tile, strict=True))
            tiles = max(tiles, math.prod(steps))
            for number in pick.stages:
                for value, (options, index) in stages[number].choices.items():
                    priced = options[int(at(index, pick.tile)) if len(options) > 1 else 0]
                    t, h, w = (max(1, int(at(axis.most, pick.tile))) for axis in self.layers.works[value].lengths)
                    chosen[value] = priced._replace(kernel=priced.kernel.fitted((t, h, w), machine))
                    flops += at(chosen[value].flops, pick.tile) if np.ndim(chosen[value].flops) else 0

        prepared = sum(priced.prepared_bytes for priced in chosen.values())
        buffers = [float(pick.loops.buffer_bytes[pick.tile]) for pick in route]
        running = max(pick.device_bytes for pick in route)
        keeping = sum(buffers) + max(pick.device_bytes - own for pick, own in zip(route, buffers, strict=True))
        keeps_buffers = len(route) == 1 or (
            mode.chained and keeping + prepared <= min(usable, 1.25 * running + 4 * MIB + prepared)
        )
        preparing = max(
            self._making_bytes,
            *(
                p.kernel.preparing_bytes(machine) + self.layers.uploaded_bytes(v)
                for v, p in chosen.items()
                if p.prepared_bytes
            ),
            0,
        )
        device = prepared + max(keeping if keeps_buffers else running, self._constant_bytes + preparing)
        parked = max(pick.loops.parked_bytes[pick.tile[0], pick.way, pick.tile[1], pick.tile[2]] for pick in route)
        return Plan(
            self.graph,
            machine.device,
            machine.dtype,
            tuple(segments),
            mode.chained,
            self.request.overlap,
            self.request.cell_pixels,
            working_bytes=math.ceil(device / machine.usable_share - _ROUNDING_BYTES),
            host_bytes=math.ceil(max(pick.host_bytes for pick in route)),
            parked_bytes=math.ceil(parked + lasting.parked_bytes[route[0].tile[0]]),
            prepared_bytes=prepared,
            flops=flops,
            tiles=tiles,
            seconds=sum(pick.seconds for pick in route),
            kernels={value: priced.kernel for value, priced in chosen.items()},
            keeps_buffers=keeps_buffers,
            saved_share=self.request.saved_share,
            request=self.request,
            machine=machine,
            wiring=self.wiring,
        )
