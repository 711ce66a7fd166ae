"""Fitting a differentiable job into the memory that is free and allowed, or saying what it would fit in."""

import math
from dataclasses import replace

from ..errors import BudgetError
from ..tiling.device.machine import Machine
from ..tiling.device.memory import GIB, Memory, gib_text, host_limit_bytes
from ..tiling.gradients import planner
from ..tiling.gradients.planner import GradientPlan
from ..tiling.planning import policy
from ..tiling.planning.request import Request
from .source import Source

WASTEFUL_OVERLAP = 2  # tiles that multiply the work by more than this call for more memory
_ADVISED_SLOWDOWN = 3  # a budget that an error advises is predicted to take at most so many times as long as none
_SETTINGS = {"budget_bytes": "memory_gib", "host_budget_bytes": "host_gib"}  # by the field of `Request`


class GradientBudget:
    """The plans for one source on one machine, given what is free now."""

    def __init__(self, source: Source, machine: Machine, free: Memory) -> None:
        self._source = source
        self._machine = machine
        self._free = free
        self._host_limit_bytes = host_limit_bytes()

    def plan(self, request: Request) -> GradientPlan | None:
        """Return the plan for unlimited memory if it fits, and else one within what is free, or with swapping.

        The loss needs memory too between the two passes. So with no budget, only half of the device's free memory
        counts, unless that wastes much work.
        """
        machine = self._machine
        free = self._free
        half = replace(free, device_bytes=free.device_bytes / 2) if request.budget_bytes == math.inf else free
        found = self._within(request, self._usable(request, Memory()))
        if found is None or policy.fits(found.plan, self._usable(request, half)):
            return found
        found = self._within(request, policy.rounded_down(request, self._usable(request, half)))
        has_own_tiles = request.tile_frames or request.tile_side
        if found and (found.overlap_factor <= WASTEFUL_OVERLAP or has_own_tiles):
            return found
        everything = self._usable(request, free)
        device_bytes = free.device_bytes if machine.separate_memory else self._host_limit_bytes
        swapping = self._usable(request, Memory(device_bytes, self._host_limit_bytes))
        plans = (
            self._within(request, each) for each in (policy.rounded_down(request, everything), everything, swapping)
        )
        return next(filter(None, plans), None)

    def _usable(self, request: Request, free: Memory) -> Memory:
        return policy.available(request, self._machine, free, self._host_limit_bytes)

    def _within(self, request: Request, memory: Memory) -> GradientPlan | None:
        return planner.within(request, self._machine, memory, self._source.batch)

    def refusal(self, request: Request) -> BudgetError:
        """Return the error for a request that nothing fits. It names the fewest settings that have to change."""
        subject = f"this {self._source.verb} and its backward pass"
        for fields in ["host_budget_bytes"], ["budget_bytes"], list(_SETTINGS):
            workable = replace(request, **dict.fromkeys(fields, math.inf))  # type: ignore[arg-type]
            if any(getattr(request, field) == math.inf for field in fields) or self.plan(workable) is None:
                continue
            for field in fields:
                workable = self._with_a_small_budget(workable, field)
            given = " and ".join(f"{_SETTINGS[field]} = {getattr(request, field) / GIB:g}" for field in fields)
            advised = " and ".join(gib_text(getattr(workable, field)) for field in fields)
            if len(fields) == 1:
                remedy = f"A value that works is {advised}: raise it, or leave it automatic."
            else:
                remedy = f"Values that work are {advised}: raise them, or leave them automatic."
            return BudgetError(f"No plan for {subject} fits in {given}.", remedy)
        return BudgetError(
            f"There is not enough memory for {subject}: {self._machine.device} has "
            f"{gib_text(min(self._free.device_bytes, 2**50))} free, and this process can have "
            f"{gib_text(self._host_limit_bytes)} of host memory.",
            "Close other programs, or use a smaller clip. For a decode, a loss on some frames or a crop takes less.",
        )

    def _with_a_small_budget(self, request: Request, field: str) -> Request:
        """Set one automatic budget of a request that fits to a small value, in which it still fits without much waste.

        Each value is tried just as a user would type it in from the message.
        """
        best = self.plan(request)
        assert best is not None
        size_bytes = best.plan.working_bytes
        if field == "host_budget_bytes":
            size_bytes = best.plan.host_bytes + (0 if self._machine.separate_memory else size_bytes)
        advised = None
        for halvings in range(-1, 20):
            typed_bytes = float(gib_text(max(1, size_bytes) / 2**halvings).split()[0]) * GIB
            trial = replace(request, **{field: typed_bytes})  # type: ignore[arg-type]
            found = self.plan(trial)
            if advised and (found is None or found.plan.seconds > _ADVISED_SLOWDOWN * best.plan.seconds):
                break
            if found:
                advised = trial
        return advised or replace(request, **{field: size_bytes})  # type: ignore[arg-type]
