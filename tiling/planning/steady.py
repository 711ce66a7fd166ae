"""The memory that a job is planned for, so that a small change in what is free does not change its plan.

Free memory is rounded down to a step of a geometric scale. That alone would change the plan whenever free memory
crosses a step, so the figures that a job was planned for are kept on disk, and serve again while they are near.
"""

import math
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple

from ..device.machine import Machine
from ..device.memory import Memory
from ..device.records import Record
from .plan import Plan
from .request import Request

# With these two, a rounded figure is 0.64 to 0.9 of what is free.
_MARGIN = 0.9
_STEPS_PER_DOUBLING = 2
_NARROW_MARGIN = 0.97  # used where no plan fits in the coarsely rounded figure
_REUSE_RATIO = 1.75  # an earlier figure serves until this many times as much is free
_KEPT_FIGURES = 16


class _Spare(NamedTuple):
    """The bytes that are free beside a job's result, which no plan can make smaller."""

    device: float
    evicting: float  # on the device, if other models are unloaded
    host: float


class SteadyMemory:
    """Rounds the free memory for one job, and remembers the figures that the job was planned for."""

    def __init__(self, request: Request, machine: Machine, memory: Memory) -> None:
        self.request = request
        self.machine = machine
        self.memory = memory
        device_bytes = memory.device_bytes - request.output.device_bytes
        self._spare = _Spare(
            device_bytes, device_bytes + memory.reclaimable_bytes, memory.host_bytes - request.result_host_bytes
        )

    def is_ample_for(self, plan: Plan) -> bool:
        """Say whether every figure that `rounded` could give would hold the plan."""
        least = _Spare(*(free_bytes / _REUSE_RATIO for free_bytes in self._spare))
        return self.holds(plan, self._as_memory(least))

    def holds(self, plan: Plan, memory: Memory) -> bool:
        """Say whether the plan fits in this memory.

        Where the user gave a budget, memory that other models must give up counts too, so that the budget alone
        settles the plan.
        """
        room_bytes = memory.device_bytes - self.request.output.device_bytes
        if self.request.budget_bytes < math.inf:
            room_bytes += memory.reclaimable_bytes
        return plan.working_bytes <= room_bytes and plan.host_bytes <= memory.host_bytes

    def rounded(self, finely: bool = False) -> Memory:
        """Return the memory to plan for: each figure of an earlier run that is near, or else what is free, rounded."""
        earlier_runs = self._record().read() or []
        round_down = _round_down_finely if finely else _round_down_coarsely
        figures = []
        for field_index, free_bytes in enumerate(self._spare):
            earlier_figures = (run[field_index] for run in earlier_runs)
            near = (figure for figure in earlier_figures if figure <= free_bytes <= _REUSE_RATIO * figure)
            figures.append(next(near, round_down(free_bytes)))
        return self._as_memory(_Spare(*figures))

    def keep(self, memory: Memory) -> None:
        """Store these figures on disk, for later runs of this job."""
        figures = list(SteadyMemory(self.request, self.machine, memory)._spare)
        record = self._record()
        if figures not in (record.read() or []):
            with suppress(OSError), record.locked():
                record.write([*(record.read() or []), figures][-_KEPT_FIGURES:])

    def _as_memory(self, spare: _Spare) -> Memory:
        """Turn spare bytes back into free memory, by adding what the result takes."""
        rounded = replace(
            self.memory,
            device_bytes=spare.device + self.request.output.device_bytes,
            host_bytes=spare.host + self.request.result_host_bytes,
            reclaimable_bytes=max(0, spare.evicting - spare.device) if self.memory.reclaimable_bytes else 0,
        )
        if self.request.has_host_budget:  # the user's own figure needs no rounding
            return replace(rounded, host_bytes=self.memory.host_bytes)
        return rounded

    def _record(self) -> Record:
        """Return the file of this job's figures. A job is known by its graph's shapes, its settings and its machine."""
        request = self.request
        graph = request.computed_graph
        settings = [getattr(request, each.name) for each in fields(request)]
        plain_settings = [each for each in settings if each is not request.graph and not isinstance(each, frozenset)]
        return Record("memory", (graph.sizes, graph.channels, plain_settings, self.machine))


def _round_down_coarsely(free_bytes: float) -> float:
    """Round down to the highest step of the scale that leaves a margin."""
    if not 1 <= free_bytes < math.inf:
        return free_bytes
    step = math.floor(math.log2(_MARGIN * free_bytes) * _STEPS_PER_DOUBLING)
    return math.floor(2 ** (step / _STEPS_PER_DOUBLING))


def _round_down_finely(free_bytes: float) -> float:
    """Take only the narrow margin off."""
    return math.floor(_NARROW_MARGIN * free_bytes) if 1 <= free_bytes < math.inf else free_bytes
