"""Agreeing with a lender on a job's plan, or saying which memory is short."""

import math
from dataclasses import replace

from ..errors import BudgetError
from ..tiling.device import probe
from ..tiling.device.machine import Machine
from ..tiling.device.memory import GIB, Memory, gib_text, host_limit_bytes
from ..tiling.planning import planner
from ..tiling.planning.plan import Plan
from ..tiling.planning.request import Request
from .lender import Lender
from .source import Source


def agree(request: Request, machine: Machine, lender: Lender, source: Source, reused_bytes: int) -> tuple[Plan, Memory]:
    """The plan, and the memory that it was made for. `reused_bytes` are in use, but the job may take them over."""

    def as_lent() -> Machine:
        return machine if lender.weights_resident else replace(machine, weights_resident=False)

    def fit(memory: Memory, earlier: Plan | None = None) -> tuple[Plan | None, Memory]:
        """An `earlier` plan stands if it still fits, and nothing new is known of the machine."""
        memory = replace(memory, device_bytes=memory.device_bytes + reused_bytes)
        known = probe.measured_for(request.graph, as_lent(), min(request.budget_bytes, memory.device_bytes))
        room_bytes = memory.device_bytes - request.output_device_bytes
        if earlier and earlier.machine == known and earlier.working_bytes <= room_bytes:
            return earlier, memory
        plan = planner.plan(request, known, memory) or planner.overdrawn(request, known, memory, host_limit_bytes())
        return plan, memory

    def bargain() -> tuple[Plan | None, Memory]:
        plan, memory = fit(lender.offer())
        lent = plan and lender.lend(plan.working_bytes + request.output_device_bytes)
        return fit(lent, plan) if lent else (plan, memory)

    plan, memory = bargain()
    if plan is None or plan.overdrawn:
        ample = replace(
            memory, host_bytes=math.inf, device_bytes=memory.device_bytes if machine.separate_memory else math.inf
        )
        wanted = plan or planner.plan(request, as_lent(), ample)  # None if host memory is not what is short
        if wanted and lender.release_host_memory(
            wanted.host_bytes + wanted.working_bytes * (not machine.separate_memory)
        ):
            plan, memory = bargain()
    if plan is None:
        raise _refusal(request, as_lent(), memory, source)
    return plan, memory


def _refusal(request: Request, machine: Machine, memory: Memory, source: Source) -> BudgetError:
    limit_bytes, verb = host_limit_bytes(), source.verb
    room_bytes = memory.device_bytes + memory.reclaimable_bytes + memory.reserve_bytes - request.output_device_bytes
    lean = planner.smallest(request, machine, limit_bytes)
    if lean and lean.working_bytes > request.budget_bytes and lean.working_bytes < limit_bytes + room_bytes:
        return BudgetError(
            f"No plan for this {verb} fits in memory_gib = {request.budget_bytes / GIB:g}. The smallest that works "
            f"is {gib_text(lean.working_bytes + 2)}: raise it, or leave it automatic."
        )
    lean = planner.smallest(request, machine, math.inf)
    if lean is None:
        return BudgetError(f"The frames of this {verb} are too large for any plan. Scale the clip down.")
    if machine.separate_memory and lean.working_bytes > room_bytes:
        return BudgetError(
            f"This {verb} needs at least {gib_text(lean.working_bytes + 2)} of working memory, but {machine.device} "
            f"has only {gib_text(room_bytes)} free. Close other programs, or use a smaller clip or another device."
        )
    streaming = request.slab_frames is not None
    held = "" if streaming else f", of which the result alone takes {gib_text(request.output_host_bytes)}"
    return BudgetError(
        f"This {verb} needs more host memory than the {gib_text(limit_bytes)} that this process can have, swap "
        f"included{held}. {'Add swap, or use a smaller clip.' if streaming else source.too_long_remedy}"
    )
