"""The memory that a job is planned for, so that a small change in what is free does not change its plan.

Free memory is rounded down to a rung of a ladder. That alone would change the plan whenever free memory crosses a
rung, so the figures that a job was planned for are kept on disk, and serve again for as long as they are near.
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

_MARGIN, _RUNGS_PER_DOUBLING = 0.9, 2  # so a rung is 0.64 to 0.9 of what is free
_NARROW_MARGIN = 0.97  # where no plan fits in the rung
_NEAR = 1.75  # an earlier figure serves until this many times as much is free
_KEPT_FIGURES = 16


class _Spare(NamedTuple):
    """Bytes beside a job's result, which no plan can make smaller."""

    device: float
    evicting: float  # on the device, if other models are unloaded
    host: float


class SteadyMemory:
    def __init__(self, request: Request, machine: Machine, memory: Memory) -> None:
        self.request, self.machine, self.memory = request, machine, memory
        device_bytes = memory.device_bytes - request.output.device_bytes
        self._spare = _Spare(
            device_bytes, device_bytes + memory.reclaimable_bytes, memory.host_bytes - request.result_host_bytes
        )

    def is_ample_for(self, plan: Plan) -> bool:
        """Whether every figure that `rounded` could give would hold the plan."""
        return self.holds(plan, self._as_memory(_Spare(*(each / _NEAR for each in self._spare))))

    def holds(self, plan: Plan, memory: Memory) -> bool:
        """A budget that the user gave is kept to even if another model must go, so that it settles the plan."""
        room_bytes = memory.device_bytes - self.request.output.device_bytes
        if self.request.budget_bytes < math.inf:
            room_bytes += memory.reclaimable_bytes
        return plan.working_bytes <= room_bytes and plan.host_bytes <= memory.host_bytes

    def rounded(self, finely: bool = False) -> Memory:
        earlier = self._record().read() or []
        figures = []
        for number, free_bytes in enumerate(self._spare):
            near = (each[number] for each in earlier if each[number] <= free_bytes <= _NEAR * each[number])
            figures.append(next(near, _a_little_below(free_bytes) if finely else _rung_below(free_bytes)))
        return self._as_memory(_Spare(*figures))

    def keep(self, memory: Memory) -> None:
        """Have later runs of this job take these figures."""
        figures, record = list(SteadyMemory(self.request, self.machine, memory)._spare), self._record()
        if figures not in (record.read() or []):
            with suppress(OSError), record.locked():
                record.write([*(record.read() or []), figures][-_KEPT_FIGURES:])

    def _as_memory(self, spare: _Spare) -> Memory:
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
        request, graph = self.request, self.request.computed_graph
        settings = [getattr(request, each.name) for each in fields(request)]
        plain_settings = [each for each in settings if each is not request.graph and not isinstance(each, frozenset)]
        return Record("memory", (graph.sizes, graph.channels, plain_settings, self.machine))


def _rung_below(free_bytes: float) -> float:
    if not 1 <= free_bytes < math.inf:
        return free_bytes
    rung = math.floor(math.log2(_MARGIN * free_bytes) * _RUNGS_PER_DOUBLING)
    return math.floor(2 ** (rung / _RUNGS_PER_DOUBLING))


def _a_little_below(free_bytes: float) -> float:
    return math.floor(_NARROW_MARGIN * free_bytes) if 1 <= free_bytes < math.inf else free_bytes
