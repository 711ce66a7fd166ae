"""Decoding in stretches of time, where the tails or the slabs of the whole clip would not fit in host memory.

A stretch keeps nothing from the one before. It warms up again: each layer first computes what `demand` says it needs.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...notices import note
from ..device.machine import Machine
from ..graph.graph import work_of
from ..graph.span import Box, extent
from .plan import Plan
from .request import Request

HANDED_FRAMES = 4  # a stream hands over a finished stretch in copies of so many frames
_BISECTIONS = 6


PlanStretch = Callable[[Request], Plan | None]


def stretches(box: Box, frames: int) -> Iterator[Box]:
    """Cut a box along time into stretches of so many frames."""
    time, rows, columns = box
    return ((slice(lo, min(lo + frames, time.stop)), rows, columns) for lo in range(time.start, time.stop, frames))


def shortest_fit(request: Request, machine: Machine, plan_stretch: PlanStretch) -> Plan | None:
    """Plan in stretches of one frame. If those do not fit, no longer ones do."""
    if request.overlap is not None or request.backward_items or request.is_live or extent(request.box[0]) < 2:
        return None
    return _plan_with_length(1, request, machine, plan_stretch)


def best_plan(request: Request, machine: Machine, plan_stretch: PlanStretch) -> Plan | None:
    """Search for the best length of stretch. Longer ones repeat less work, but leave less room.

    Returns the plan of the costliest stretch, with the FLOPs, tiles and seconds of them all.
    """
    frames = extent(request.box[0])
    shortest = shortest_fit(request, machine, plan_stretch)
    if shortest is None:
        return None
    found = [shortest]
    too_few = 1  # a number of stretches that is known not to fit
    enough = frames
    for _ in range(_BISECTIONS):
        count = round(math.sqrt(too_few * enough))
        if not too_few < count < enough:
            break
        if fitting := _plan_with_length(math.ceil(frames / count), request, machine, plan_stretch):
            found.append(fitting)
            enough = count
        else:
            too_few = count
    # The longest that fits may do so only with poor tiles.
    if shorter := _plan_with_length(math.ceil(0.8 * frames / enough), request, machine, plan_stretch):
        found.append(shorter)
    return min(found, key=lambda plan: plan.seconds)


def _plan_with_length(frames: int, request: Request, machine: Machine, plan_stretch: PlanStretch) -> Plan | None:
    """Plan the costliest stretch of this length, and scale its predictions up to all the stretches."""
    boxes = list(stretches(request.box, frames))
    sampled = boxes[:: max(1, len(boxes) // 32)]
    works = [work_of(request.computed_graph, box) for box in sampled]
    costliest = plan_stretch(_request_for(sampled[works.index(max(works))], request, machine))
    if costliest is None:
        return None
    total_work = sum(works) * len(boxes) / len(sampled)
    times_the_costliest = total_work / max(works)
    times_the_whole = total_work / work_of(request.computed_graph, request.box)
    plan = replace(
        costliest,
        stretch_frames=frames,
        flops=costliest.flops * times_the_costliest,
        seconds=costliest.seconds * times_the_costliest,
        tiles=costliest.tiles * len(boxes),
    )
    text = (
        f"To stay within the host memory, it runs in {len(boxes)} stretches of time, at {times_the_whole:.2f} times "
        "the work."
    )
    return plan.with_notices(*plan.notices, note(text))


def _request_for(stretch: Box, request: Request, machine: Machine) -> Request:
    """Make the request of one stretch. A stream's stretch is held whole, in no wider a dtype than it is computed in."""
    if request.stream is None:
        return replace(request, box=stretch)
    frame_bytes = request.lockstep_items * request.output.frame_bytes
    narrowing = min(1, machine.itemsize / request.output.itemsize)
    held_bytes = math.ceil(frame_bytes * (extent(stretch[0]) * narrowing + 2 * HANDED_FRAMES))
    on_host = request.output.host_bytes > 0
    on_device = not (on_host and machine.separate_memory)
    output = replace(
        request.output, host_bytes=held_bytes if on_host else 0, device_bytes=held_bytes if on_device else 0
    )
    return replace(request, box=stretch, stream=None, output=output)
