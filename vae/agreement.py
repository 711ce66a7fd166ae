"""Agreeing with a lender on a job's plan, or saying which memory is short."""

import math
from dataclasses import replace

from ..errors import BudgetError
from ..tiling.device import speeds
from ..tiling.device.machine import Machine
from ..tiling.device.memory import GIB, Memory, gib_text, host_limit_bytes
from ..tiling.planning import planner, stretches
from ..tiling.planning.plan import Plan
from ..tiling.planning.request import Request
from ..tiling.planning.steady import SteadyMemory
from .lender import Lender
from .source import Source

_WORTH_STRETCHES, _WORTH_OVERDRAWING = 1.1, 1.5  # times the seconds of a plan with no limit on host memory


def agree(request: Request, machine: Machine, lender: Lender, source: Source, reused_bytes: int) -> tuple[Plan, Memory]:
    """The plan, and the memory that it was made for. `reused_bytes` are in use, but the job may take them over."""
    probe_budget_bytes = min(request.budget_bytes, _limited(request, machine, Memory()).device_bytes)
    machine = speeds.measured_for(request.computed_graph, machine, probe_budget_bytes, lender.make_room)

    def as_lent() -> Machine:
        return machine if lender.weights_resident else replace(machine, weights_resident=False)

    def fit(memory: Memory, earlier: Plan | None = None) -> tuple[Plan | None, Memory]:
        """An `earlier` plan stands if it still fits, and nothing new is known of the machine."""
        memory = _limited(request, machine, replace(memory, device_bytes=memory.device_bytes + reused_bytes))
        room_bytes = memory.device_bytes - request.output_device_bytes
        if earlier and earlier.machine == as_lent() and earlier.working_bytes <= room_bytes:
            return earlier, memory
        return _steadiest(request, as_lent(), memory), memory

    def bargain() -> tuple[Plan | None, Memory]:
        plan, memory = fit(lender.offer())
        lent = plan and lender.lend(plan.working_bytes + request.output_device_bytes)
        return fit(lent, plan) if lent else (plan, memory)

    plan, memory = bargain()
    if request.host_budget_bytes == math.inf and (plan is None or plan.overdrawn or plan.stretch_frames):
        wanted = _with_ample_host_memory(request, as_lent(), memory)  # None if that is not what is short
        if wanted and lender.release_host_memory(
            wanted.host_bytes + wanted.working_bytes * (not machine.separate_memory)
        ):
            plan, memory = bargain()
    if plan is None:
        raise _refusal(request, as_lent(), memory, source)
    if plan.overdrawn:
        note = (
            f"Only {gib_text(memory.host_bytes)} of host memory was free, so this is the leanest plan, and the system "
            "may swap. Close other programs to make it faster."
        )
        plan = replace(plan, notes=(*plan.notes, note))
    return plan, memory


def _limited(request: Request, machine: Machine, memory: Memory, host_bytes: float | None = None) -> Memory:
    """What the engine has of it. A limit that the user gave stands in for what is free."""
    if host_bytes is None and request.host_budget_bytes < math.inf:
        host_bytes = min(request.host_budget_bytes, math.inf if machine.device.type == "meta" else host_limit_bytes())
    if host_bytes is not None:
        memory = replace(memory, host_bytes=host_bytes)
        memory = memory if machine.separate_memory else Memory(host_bytes, host_bytes)
    shared_bytes = request.sink_bytes * (not machine.separate_memory)
    return replace(
        memory, host_bytes=memory.host_bytes - request.sink_bytes, device_bytes=memory.device_bytes - shared_bytes
    )


def _with_ample_host_memory(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    return planner.plan(request, machine, _limited(request, machine, memory, math.inf))


def _steadiest(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """The best plan that stays the same when a little more or less is free."""
    unlimited = _limited(request, machine, Memory())
    ideal = _best(request, machine, unlimited)
    steady = SteadyMemory(request, machine, memory)
    if ideal is None or memory == unlimited or steady.is_ample_for(ideal):
        return ideal
    rounded = steady.rounded()
    plan = ideal if steady.holds(ideal, rounded) else planner.plan(request, machine, rounded)
    if plan is None:
        rounded = steady.rounded(finely=True)
        plan = _best(request, machine, rounded)
    if plan is None:
        return _best(request, machine, memory)
    steady.keep(rounded)
    return replace(plan, overdrawn=False) if steady.holds(plan, memory) else plan


def _best(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    plan, is_limited = planner.plan(request, machine, memory), request.host_budget_bytes < math.inf
    if not is_limited and (plan or memory == _limited(request, machine, Memory())):
        return plan
    ample = _with_ample_host_memory(request, machine, memory)
    if is_limited:
        if plan and ample and plan.seconds <= _WORTH_STRETCHES * ample.seconds:
            return plan
        return min(
            filter(None, [plan, stretches.plan(request, machine, memory)]), key=lambda p: p.seconds, default=None
        )
    if ample is None:
        return None
    # What is free may be only what a cache has left, so much repeated work is worse than taking more.
    stretched = stretches.plan(request, machine, memory)
    if stretched and stretched.seconds <= _WORTH_OVERDRAWING * ample.seconds:
        return stretched
    everything = _limited(request, machine, memory, host_limit_bytes())
    overdrawn = planner.overdrawn(request, machine, memory, everything.host_bytes)
    return overdrawn or stretched or stretches.plan(request, machine, everything)


def _refusal(request: Request, machine: Machine, memory: Memory, source: Source) -> BudgetError:
    limit_bytes, verb = host_limit_bytes(), source.verb
    room_bytes = memory.device_bytes + memory.reclaimable_bytes + memory.reserve_bytes - request.output_device_bytes
    streaming = request.slab_frames is not None
    if request.host_budget_bytes < limit_bytes and _with_ample_host_memory(request, machine, memory):
        takers = {"the result": request.output_host_bytes * (not streaming), "the video encoder": request.sink_bytes}
        held = "".join(f", of which {name} takes {gib_text(size)}" for name, size in takers.items() if size)
        return BudgetError(
            f"No plan for this {verb} fits in host_gib = {request.host_budget_bytes / GIB:g}{held}. Raise it, or "
            f"leave it automatic. {'' if streaming else source.too_long_remedy}".strip()
        )
    lean = planner.smallest(request, machine, limit_bytes)
    if lean and lean.working_bytes > request.budget_bytes and lean.working_bytes < limit_bytes + room_bytes:
        return BudgetError(
            f"No plan for this {verb} fits in memory_gib = {request.budget_bytes / GIB:g}. The smallest that works "
            f"is {gib_text(lean.working_bytes + 2)}: raise it, or leave it automatic."
            + " To take less at the cost of repeated work, set host_gib."
            * (streaming and not machine.separate_memory)
        )
    lean = planner.smallest(request, machine, math.inf)
    if lean is None:
        return BudgetError(f"The frames of this {verb} are too large for any plan. Scale the clip down.")
    if machine.separate_memory and lean.working_bytes > room_bytes:
        return BudgetError(
            f"This {verb} needs at least {gib_text(lean.working_bytes + 2)} of working memory, but {machine.device} "
            f"has only {gib_text(room_bytes)} free. Close other programs, or use a smaller clip or another device."
        )
    held = "" if streaming else f", of which the result alone takes {gib_text(request.output_host_bytes)}"
    return BudgetError(
        f"This {verb} needs more host memory than the {gib_text(limit_bytes)} that this process can have, swap "
        f"included{held}. {'Add swap, or use a smaller clip.' if streaming else source.too_long_remedy}"
    )
