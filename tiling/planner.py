"""Choosing segments, tiles, loop orders and parking: the fastest plan within the memory allowed."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .costs import AxisFigures, StageCost
from .graph import Graph
from .machine import Machine
from .plan import Plan, Segment
from .schedule import exact_schedule, overlap_schedule, units
from .span import Size

ORDERS: tuple[Size, ...] = ((0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0))
_TILES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)  # latent cells
_MAX_STEPS = 4096  # along one axis, unless the user asks for more
_FRESH_HOST_BYTES_PER_SECOND = 2e9  # new host memory faults in page by page
GOOD_ENOUGH = 1.03  # a plan this close to the fastest is preferred if it takes less memory


@dataclass(frozen=True)
class Task:
    """All that the planner needs to know, apart from the memory."""

    graph: Graph
    device: torch.device
    dtype: torch.dtype
    cell_pixels: int
    tile_frames: int | None = None  # latent cells
    tile_side: int | None = None
    at_most: bool = False  # those two are upper limits
    overlap: int | None = None  # with it, tile_frames is given and is never a limit
    slab_frames: int | None = None  # when streaming: the most latent frames to hand over at once, unless given
    weights_resident: bool = True
    streams: int = 1  # batch items that run in lockstep
    output_bytes: int = 0  # of the whole output, where it lies in host memory
    input_copy_bytes: int = 0  # host memory that the source holds
    input_frame_bytes: int = 0  # and what it holds for each frame that one time step reads


class _Option(NamedTuple):
    """One way to run one segment, with its figures for every candidate tile."""

    order: Size
    parked_axes: int
    seconds: np.ndarray
    # When chained, these two leave out the time tails, which all segments hold at once.
    device_bytes: np.ndarray
    host_bytes: np.ndarray
    parked_bytes: np.ndarray


class _Pick(NamedTuple):
    seconds: float
    stages: range
    option: _Option
    tile: Size  # indices into the candidates


class Planner:
    """Prices every candidate once, and then answers for any budget.

    Unchained, each segment runs over the whole clip before the next starts, with tiles of its own on all axes.
    Chained, all segments share their time steps, and time is the outermost loop.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.machine = task, Machine.of(task.device, task.weights_resident)
        graph = task.graph
        self.tiles = [self._candidates(axis) for axis in range(3)]
        schedules = [[exact_schedule(graph, axis, tile) for tile in self.tiles[axis]] for axis in range(3)]
        if task.overlap is not None:
            schedules[0] = [overlap_schedule(graph, tile, task.overlap) for tile in self.tiles[0]]
        self.axes = [AxisFigures(graph, axis, schedules[axis]) for axis in range(3)]
        self.stages: list[StageCost] = []
        for values in graph.stages():
            before = self.stages[-1] if self.stages else None
            self.stages.append(StageCost(graph, values, self.axes, self.machine, task.dtype.itemsize, before))
        self.tails = [{order: stage.tails(order) for order in ORDERS} for stage in self.stages]
        self._priced: dict[tuple[range, bool, bool], list[_Option]] = {}

    def _candidates(self, axis: int) -> list[int]:
        task, length = self.task, units(self.task.graph, axis)
        given = task.tile_side if axis else task.tile_frames
        if given and (not task.at_most or (axis == 0 and task.overlap is not None)):
            return [min(given, length) if task.overlap is None or axis else given]
        most = min(given or length, length)
        sizes = {*_TILES, most, math.ceil(length / 2), math.ceil(length / 3)}
        return sorted(size for size in sizes if size == most or length / _MAX_STEPS <= size < most)

    def plan(self, budget_bytes: float, host_bytes: float, chained: bool) -> Plan | None:
        """The leanest plan that is nearly as fast as any, or None if nothing fits."""
        best = self._fastest(budget_bytes, host_bytes, chained)
        if best is None:
            return None
        slowest = best.seconds * GOOD_ENOUGH
        while (lean := self._fastest(0.75 * best.working_bytes, host_bytes, chained)) and lean.seconds <= slowest:
            best = lean
        return best

    def smallest(self, host_bytes: float, chained: bool) -> Plan | None:
        """The plan that takes the least working memory, to within a percent."""
        best, too_little = self._fastest(math.inf, host_bytes, chained), 1.0
        while best and best.working_bytes > 1.01 * too_little + 2:
            middle = math.sqrt(too_little * best.working_bytes)
            lean = self._fastest(middle, host_bytes, chained)
            best, too_little = (lean, too_little) if lean else (best, middle)
        return best

    def _fastest(self, budget_bytes: float, host_bytes: float, chained: bool) -> Plan | None:
        machine = self.machine
        usable = (budget_bytes - 1) * machine.usable_share - machine.staging_bytes
        found = []
        for park_time in (False, True) if chained and machine.separate_memory else (False,):
            # Per time tile: what stays for the whole call, whichever segment is running.
            device, host, parked = self._lasting_bytes(chained, park_time)
            route = self._route(usable - device, host_bytes - host, chained, park_time)
            if route:
                index = route[0].tile[0] if chained else 0
                found.append(self._assemble(route, chained, device[index], host[index], parked[index]))
        return min(found, key=lambda plan: plan.seconds, default=None)

    def _lasting_bytes(self, chained: bool, park_time: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the device, on the host, and the parked part of the latter."""
        task, graph = self.task, self.task.graph
        tails = np.zeros(len(self.tiles[0]))
        handed_over = tails + (task.output_bytes if task.slab_frames else 0)
        if chained:
            tails = tails + task.streams * sum(stage[ORDERS[0]][0].held_bytes[:, 0, 0] for stage in self.tails)
            # The caller still holds one slab while the next is written.
            share = self.axes[0].box.most[graph.last].ravel() / graph.sizes[-1][0]
            handed_over = handed_over * share * (2 if task.streams == 1 else 3)
        parked = tails * park_time
        read_frames = self.axes[0].box.most[0].ravel() if chained else graph.sizes[0][0]
        host = parked + handed_over + task.input_copy_bytes + task.input_frame_bytes * read_frames
        device = tails - parked + (0 if self.machine.separate_memory else host)
        return device, host + (0 if task.slab_frames else task.output_bytes), parked

    def _price_segment(self, numbers: range, chained: bool, park_time: bool) -> list[_Option]:
        graph, machine, itemsize = self.task.graph, self.machine, self.task.dtype.itemsize
        stages = [self.stages[number] for number in numbers]
        seconds = np.sum([stage.seconds for stage in stages], axis=0)
        peak = np.max([stage.peak_bytes for stage in stages], axis=0)
        slabs = np.zeros_like(peak)
        for value in (stages[0].values[0] - 1, stages[-1].values[-1]):
            frames, height, width = graph.sizes[value]
            frame_bytes = height * width * graph.channels[value] * itemsize
            seconds = seconds + frames * frame_bytes / machine.bus_bytes_per_second
            if 0 < value < graph.last:
                slabs += frame_bytes * (self.axes[0].box.most[value] if chained else frames)
        if not machine.separate_memory:
            peak = peak + slabs

        depths = (0, 1, 2) if not chained else (1, 2) if park_time else (0,)
        options = []
        for order in ORDERS:
            if chained and order[0] != 0:
                continue
            tails = [[self.tails[number][order][depth] for number in numbers] for depth in range(3)]
            held = [np.sum([cost.held_bytes for cost in costs], axis=0) for costs in tails]
            moved = [2 * sum(cost.moved_bytes for cost in costs) for costs in tails]
            copies = [2 * sum(cost.count for cost in costs) for costs in tails]
            held[0] = held[0] * (not chained)
            for parked_axes in depths if machine.separate_memory else (0,):
                parked = sum(held[:parked_axes], np.zeros_like(peak))
                launches = sum(copies) + sum(copies[:parked_axes])
                extra = launches * machine.seconds_per_launch + 2 * sum(moved) / machine.memory_bytes_per_second
                extra = extra + sum(moved[:parked_axes]) / machine.bus_bytes_per_second
                extra = extra + (slabs + parked) / _FRESH_HOST_BYTES_PER_SECOND
                device = peak + sum(held[parked_axes:])
                options.append(_Option(order, parked_axes, seconds + extra, device, slabs + parked, parked))
        return options

    def _route(self, device_room: np.ndarray, host_room: np.ndarray, chained: bool, park_time: bool) -> list[_Pick]:
        """The cheapest way to group the stages into segments, by dynamic programming. Empty if none fits."""
        task, times = self.task, range(len(self.tiles[0]))
        if chained and task.slab_frames and (task.tile_frames is None or task.at_most):
            times = range(max(1, sum(tile <= task.slab_frames for tile in self.tiles[0])))
        # Chained, one route for each time tile; else a single one, in which each segment takes any.
        routes: list[dict[int, tuple[float, list[_Pick]]]] = [{0: (0.0, [])} for _ in (times if chained else [0])]
        for first, end in itertools.combinations(range(len(self.stages) + 1), 2):
            if end - first > 1 and any(stage.by_frame for stage in self.stages[first:end]):
                continue
            key = range(first, end), chained, park_time
            options = self._priced[key] = self._priced.get(key) or self._price_segment(*key)
            room = device_room.reshape(-1, 1, 1), host_room.reshape(-1, 1, 1)
            fitting = [
                np.where((o.device_bytes <= room[0]) & (o.host_bytes <= room[1]), o.seconds, np.inf) for o in options
            ]
            seconds = np.stack(fitting, axis=1)  # [time tile, option, height tile, width tile]
            rows = seconds.reshape(len(seconds) if chained else 1, -1)
            for row, (place, route) in enumerate(zip(rows.argmin(1).tolist(), routes, strict=False)):
                cost = float(rows[row, place])
                if first in route and route[first][0] + cost < route.get(end, (math.inf,))[0]:
                    t, option, h, w = map(int, np.unravel_index(row * rows.shape[1] + place, seconds.shape))
                    pick = _Pick(cost, range(first, end), options[option], (t, h, w))
                    route[end] = (route[first][0] + cost, [*route[first][1], pick])
        complete = [route[len(self.stages)] for route in routes if len(self.stages) in route]
        return min(complete, key=lambda found: found[0])[1] if complete else []

    def _assemble(self, route: list[_Pick], chained: bool, device: float, host: float, parked: float) -> Plan:
        task, machine = self.task, self.machine
        segments, tiles, flops = [], 0, 0.0
        for pick in route:
            stages = [self.stages[number] for number in pick.stages]
            values = range(stages[0].values[0], stages[-1].values[-1] + 1)
            t, h, w = (self.tiles[axis][index] for axis, index in enumerate(pick.tile))
            if stages[0].by_frame:
                h, w = (units(task.graph, axis) for axis in (1, 2))
            else:
                edges = slice(stages[0].edges.start, stages[-1].edges.stop)
                steps = [axis.busy_steps(index, edges) for axis, index in zip(self.axes, pick.tile, strict=True)]
                tiles = max(tiles, math.prod(steps))
            segments.append(Segment(values, (t, h, w), pick.option.order, pick.option.parked_axes))
            flops += sum(stage.flops[pick.tile] for stage in stages)
        device += max(pick.option.device_bytes[pick.tile] for pick in route) + machine.staging_bytes
        return Plan(
            task.graph,
            task.device,
            task.dtype,
            tuple(segments),
            chained,
            task.overlap,
            task.cell_pixels,
            working_bytes=math.ceil(device / machine.usable_share),
            host_bytes=math.ceil(host + max(pick.option.host_bytes[pick.tile] for pick in route)),
            parked_bytes=math.ceil(parked + max(pick.option.parked_bytes[pick.tile] for pick in route)),
            prepared_bytes=sum(w.elements for w in task.graph.weights() if w.prepared) * task.dtype.itemsize,
            flops=float(flops),
            tiles=tiles,
            seconds=sum(pick.seconds for pick in route),
        )
