"""Decoding in stretches of time, where the tails or the slabs of the whole clip would not fit in host memory.

A stretch keeps nothing from the one before. It warms up again: each layer first computes what `demand` says it needs.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..device.machine import Machine
from ..device.memory import Memory
from ..graph.graph import work_of
from ..graph.span import Box, extent
from . import planner
from .plan import Plan
from .request import Request

HANDED_FRAMES = 4  # a stream hands over a finished stretch in copies of so many frames
_TRIALS = 7


def stretches(box: Box, frames: int) -> Iterator[Box]:
    time, rows, columns = box
    return ((slice(lo, min(lo + frames, time.stop)), rows, columns) for lo in range(time.start, time.stop, frames))


def request_for(request: Request, box: Box, machine: Machine) -> Request:
    """Of one stretch. A stream's is held whole, in no wider a dtype than it is computed in."""
    if request.slab_frames is None:
        return replace(request, box=box)
    frame_bytes = request.streams * request.output_frame_bytes
    narrowing = min(1, machine.itemsize / request.output_itemsize)
    held = math.ceil(frame_bytes * (extent(box[0]) * narrowing + 2 * HANDED_FRAMES))
    on_host = request.output_host_bytes > 0
    on_device = not (on_host and machine.separate_memory)
    return replace(
        request, box=box, slab_frames=None, output_host_bytes=held * on_host, output_device_bytes=held * on_device
    )


def plan(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """The plan of the dearest stretch, with the figures of them all. Longer ones repeat less, but leave less room."""
    frames, found = extent(request.box[0]), list[Plan]()
    if request.overlap is not None or frames < 2:
        return None
    fewest, most = 1, frames  # stretches that are known not to fit, and that may
    for trial in range(_TRIALS):
        count = most if trial == 0 else round(math.sqrt(fewest * most))
        if trial and not fewest < count < most:
            break
        if fitting := _in_stretches(request, machine, memory, math.ceil(frames / count)):
            found.append(fitting)
            most = count
        elif trial == 0:
            return None
        else:
            fewest = count
    # The longest that fits may do so only with poor tiles.
    found += filter(None, [_in_stretches(request, machine, memory, math.ceil(0.8 * frames / most))])
    return min(found, key=lambda each: each.seconds)


def _in_stretches(request: Request, machine: Machine, memory: Memory, frames: int) -> Plan | None:
    boxes = list(stretches(request.box, frames))
    sampled = boxes[:: max(1, len(boxes) // 32)]
    works = [work_of(request.computed_graph, box) for box in sampled]
    dearest = planner.plan(request_for(request, sampled[works.index(max(works))], machine), machine, memory)
    if dearest is None:
        return None
    times = sum(works) / max(works) * len(boxes) / len(sampled)
    repeated = sum(works) * len(boxes) / len(sampled) / work_of(request.computed_graph, request.box)
    note = (
        f"To stay within the host memory, it runs in {len(boxes)} stretches of time, at {repeated:.2f} times the work."
    )
    return replace(
        dearest,
        stretch_frames=frames,
        flops=dearest.flops * times,
        seconds=dearest.seconds * times,
        tiles=dearest.tiles * len(boxes),
        notes=(*dearest.notes, note),
    )
