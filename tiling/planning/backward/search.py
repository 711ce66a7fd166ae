"""Choosing where to cut the graph, each segment's tile, and where the values at the cuts wait for the backward pass.

More cuts make the tiles overlap less, but each costs the memory of a whole value.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...device.copier import PINNED_BYTES
from ...device.machine import Machine
from ...device.seconds import Seconds, transfer_seconds
from ...graph.graph import work_of
from ...graph.ops.base import Figure
from ...graph.span import extent
from .. import price
from ..overhead import overhead_of
from ..plan import Backward, Plan, Segment
from ..request import Request
from .costs import Costs, SegmentCost
from .tiles import Tiles

_MOST_ROOM_BYTES = 2**40  # this stands for unlimited memory
# The ways to divide memory that are tried. Each is the share that the tiles, or the sums that wait, may take.
_SHARES = (0.95, 0.85, 0.7, 0.5, 0.35, *(2.0**-power for power in range(2, 17)))


class _Choice(NamedTuple):
    """A segment, and its tile as an index into the grid of candidates."""

    cost: SegmentCost
    tile_index: tuple[int, ...]


class _Route(NamedTuple):
    """Segments that lead from the graph's input to one of its cuts."""

    seconds: float
    kept_bytes: int  # of the values between them, for one batch item
    choices: tuple[_Choice, ...]


class _Division(NamedTuple):
    """One way to divide the memory."""

    parked: bool
    tile_bytes: float  # unless they are parked, this includes the sums that wait
    waiting_bytes: float
    kept_bytes: float


def best(request: Request, machine: Machine, room_bytes: float, host_bytes: float) -> Plan | None:
    """Find the plan that best weighs time against memory, among those that fit."""
    return _Search(request, machine, room_bytes, host_bytes).best()


class _Search:
    """The search for one request's plan."""

    def __init__(self, request: Request, machine: Machine, device_bytes: float, host_bytes: float) -> None:
        self.request = request
        self.machine = machine
        self.batch = request.backward_items
        overhead = overhead_of(request.graph, extent(request.box[0]), machine)
        self.constant_bytes = overhead.held_bytes + overhead.making_bytes
        self.constant_host_bytes = request.output.host_bytes + request.input.copy_bytes
        if machine.pinned_copies:
            self.constant_host_bytes += PINNED_BYTES
        if not machine.separate_memory:
            self.constant_bytes += request.input.copy_bytes

        device_bytes = max(0, min(device_bytes, _MOST_ROOM_BYTES))
        self.room_bytes = math.floor(device_bytes) * machine.usable_share - self.constant_bytes - 1
        self.host_room_bytes = min(host_bytes, _MOST_ROOM_BYTES) - self.constant_host_bytes
        self._seconds: dict[tuple[range, bool], Figure] = {}  # by a segment's layers, and whether it parks

    @functools.cached_property
    def costs(self) -> Costs:
        return Costs(self.request, self.machine, self.room_bytes)

    def best(self) -> Plan | None:
        """Return the plan that best weighs time against memory. It keeps a whole batch's values if it can."""
        if self.room_bytes <= 0 or self.host_room_bytes < 0:
            return None
        scored = []
        for division in self._divisions():
            routes = self._routes(division)
            for kept_items in {1, self.batch}:
                route = next((each for each in routes if each.kept_bytes * kept_items <= division.kept_bytes), None)
                if route:
                    repeated_share = 1 - kept_items / self.batch  # of the forward passes, each a third of the work
                    working_bytes, parked_bytes = self._memory_of(route, division.parked, kept_items)
                    seconds = route.seconds * (1 + repeated_share / 3)
                    priced = price.with_host_memory(self.request, seconds, self.constant_host_bytes + parked_bytes)
                    score = float(price.with_working_memory(self.request, priced, working_bytes))
                    scored.append((score, route, division.parked, kept_items))
        if not scored:
            return None
        _, route, parked, kept_items = min(scored, key=lambda entry: entry[0])
        return self._plan_of(route, parked, kept_items)

    def _divisions(self) -> Iterator[_Division]:
        """Yield ways to divide the device's memory between tiles and kept values, and the host's where they park."""
        room_bytes = self.room_bytes
        host_bytes = self.host_room_bytes
        for share in _SHARES:
            yield _Division(False, share * room_bytes, math.inf, (1 - share) * room_bytes)
        if self.machine.separate_memory:
            for share in 1 / 2, 1 / 8, 1 / 32, 0:
                yield _Division(True, room_bytes, share * host_bytes, (1 - share) * host_bytes)
            for share in _SHARES[3::2]:
                yield _Division(True, share * room_bytes, host_bytes / 4, host_bytes * 3 / 4)

    def _routes(self, division: _Division) -> list[_Route]:
        """Return the routes through the whole graph, fastest first. Each keeps less than all that are faster."""
        costs = self.costs
        routes = {0: [_Route(0, 0, ())]}
        for end, segments in costs.segments.items():
            value_bytes = costs.value_bytes(end) if end < costs.graph.last else 0
            found = []
            for cost in segments:
                earlier = routes[cost.layers.start - 1]
                if earlier and (fastest := self._fastest_tile(cost, division)):
                    seconds, choice = fastest
                    found += [
                        _Route(route.seconds + seconds, route.kept_bytes + value_bytes, (*route.choices, choice))
                        for route in earlier
                    ]
            routes[end] = []
            least_bytes = division.kept_bytes + 1
            for route in sorted(found, key=lambda route: route[:2]):
                if route.kept_bytes < least_bytes:
                    routes[end].append(route)
                    least_bytes = route.kept_bytes
        return routes[costs.graph.last]

    def _fastest_tile(self, cost: SegmentCost, division: _Division) -> tuple[float, _Choice] | None:
        """Return the seconds of this segment's fastest tile that fits, and that tile. None means that none fits."""
        if division.parked:
            fits = (cost.tile_bytes <= division.tile_bytes) & (cost.waiting_bytes <= division.waiting_bytes)
        else:
            fits = cost.tile_bytes + cost.waiting_bytes <= division.tile_bytes
        if (cost.layers, division.parked) not in self._seconds:
            self._seconds[cost.layers, division.parked] = self._seconds_with_moving(cost, division.parked)
        seconds = np.where(fits, self._seconds[cost.layers, division.parked], np.inf)
        index = tuple(map(int, np.unravel_index(seconds.argmin(), seconds.shape)))
        return (float(seconds[index]), _Choice(cost, index)) if seconds[index] < np.inf else None

    def _seconds_with_moving(self, cost: SegmentCost, parked: bool) -> Figure:
        """Return a segment's time for each tile, with the moving of the values at its ends."""
        machine = self.machine
        value_bytes = self.costs.value_bytes(cost.layers[-1])
        if parked:
            moving = transfer_seconds(cost.moved_bytes, value_bytes, machine)
        else:
            moving = Seconds(
                host=value_bytes / machine.fresh_bytes_per_second if machine.is_cpu else 0,
                device=cost.moved_bytes * (4 / machine.memory_bytes_per_second),
            )
        return (cost.seconds + moving).elapsed(machine)

    def _memory_of(self, route: _Route, parked: bool, kept_items: int) -> tuple[int, int]:
        """Return a route's working memory, and the memory that it parks on the host."""
        tile_bytes = np.array([cost.tile_bytes[index] for cost, index in route.choices])
        waiting_bytes = np.array([cost.waiting_bytes[index] for cost, index in route.choices])
        kept_bytes = kept_items * route.kept_bytes
        if parked:
            device_bytes = tile_bytes.max()
            parked_bytes = kept_bytes + waiting_bytes.max()
        else:
            device_bytes = kept_bytes + (tile_bytes + waiting_bytes).max()
            parked_bytes = 0
        return math.ceil((device_bytes + self.constant_bytes) / self.machine.usable_share), math.ceil(parked_bytes)

    def _plan_of(self, route: _Route, parked: bool, kept_items: int) -> Plan:
        costs = self.costs
        request = self.request
        graph = request.graph
        segments = tuple(
            Segment(cost.layers, cost.tile(index), (0, 1, 2), parked_slab=parked and cost.layers[-1] < graph.last)
            for cost, index in route.choices
        )
        working_bytes, parked_bytes = self._memory_of(route, parked, kept_items)
        work = float(sum(cost.work[index] for cost, index in route.choices))
        return Plan(
            segments=segments,
            backward=Backward(costs.adjoints, parked, kept_items, work / work_of(graph, request.box)),
            working_bytes=working_bytes,
            host_bytes=self.constant_host_bytes + parked_bytes,
            parked_bytes=parked_bytes,
            prepared_bytes=max(cost.prepared_bytes for cost, _ in route.choices),
            flops=float(sum(cost.flops[index] for cost, index in route.choices)),
            tiles=max(len(Tiles(graph, costs.boxes, each.values, each.tile)) for each in segments),
            seconds=route.seconds,
            kernels=costs.kernels,
            request=request,
            machine=self.machine,
            wiring=costs.wiring,
        )
