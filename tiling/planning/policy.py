"""Which plan a job gets: what is preferred, and what is given up first when memory is short.

Read it from the top. `choose` gives a job its plan, in three steps that each call the next:

1. `choose` plans as if memory had no limit, so that `price` alone sets the plan's size. It looks at what is free only
   if that plan does not fit.
2. `_within_host_memory` falls back on stretches of time, and then on swapping.
3. `within` falls back on smaller tiles, and on the reserve of device memory.

`shrink` gives a smaller plan after memory has run out, and `for_the_rest` plans what is then left to do.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...notices import note, warning
from ..device.machine import Machine
from ..device.memory import GIB, Memory, gib_text, rounded_up_gib
from ..graph.span import Box, extent
from . import optimiser, stretches
from .backward import search as backward_search
from .plan import Plan
from .request import Request
from .search import Search

# How many times slower than the best a plan may be, for what it spares.
_SLOWDOWN_TO_AVOID_STRETCHES = 1.1
_SLOWDOWN_TO_AVOID_SWAPPING = 1.5
_SLOWDOWN_TO_SAVE_MEMORY = 3

_RETRY_SHARES = 0.6, 0.95  # of the memory that turned out not to fit, in the order in which they are tried

# A search takes up to a second, and workflows are run again and again.
_REMEMBERED_PLANS = 32
_search_for = functools.lru_cache(2)(Search)


@contextmanager
def sharing_searches() -> Iterator[None]:
    """Let the fallbacks within one decision share their searches, which are too large to be kept afterwards."""
    try:
        yield
    finally:
        _search_for.cache_clear()


def choose(request: Request, machine: Machine, memory: Memory, host_limit_bytes: float) -> Plan | None:
    """Choose a job's plan. None means that nothing fits.

    `memory` is what `available` gives. `host_limit_bytes` is all that the process could have, swap included.
    """
    unlimited = available(request, machine, Memory(), host_limit_bytes)
    plan = _within_host_memory(request, machine, unlimited, host_limit_bytes)
    if plan is None or fits(plan, memory):
        return plan
    plan = within(request, machine, rounded_down(request, memory))
    plan = plan or _within_host_memory(request, machine, memory, host_limit_bytes)
    if plan and plan.overdrawn:
        swapping = warning(
            f"Only {gib_text(memory.host_bytes)} of host memory was free, so this is the leanest plan, and the system "
            "may swap. Close other programs to make it faster."
        )
        return plan.with_notices(*plan.notices, swapping)
    return plan


def fits(plan: Plan, memory: Memory) -> bool:
    device_bytes = plan.working_bytes + plan.request.output.device_bytes
    return device_bytes <= memory.device_bytes and plan.host_bytes <= memory.host_bytes


def rounded_down(request: Request, memory: Memory) -> Memory:
    """Round what is free beside the result down by up to 29%, so that a small change in it seldom changes a plan.

    The steps are 2^(k/2 + 1/4) for whole k, which lie between the round figures of cards and containers.
    """

    def rounded(free_bytes: float, result_bytes: int) -> float:
        if not 1 <= free_bytes - result_bytes < math.inf:
            return free_bytes
        k = math.floor(2 * (math.log2(free_bytes - result_bytes) - 1 / 4))
        return result_bytes + math.floor(2 ** (k / 2 + 1 / 4))

    host_bytes = memory.host_bytes if request.has_host_budget else rounded(memory.host_bytes, request.result_host_bytes)
    return Memory(rounded(memory.device_bytes, request.output.device_bytes), host_bytes, memory.reserve_bytes)


def available(request: Request, machine: Machine, free: Memory, host_limit_bytes: float) -> Memory:
    """Return what the engine may use of the free memory. A host budget stands in for the free host memory."""
    if not request.has_host_budget:
        return _without_the_sink(request, machine, free)
    if machine.is_dry:  # a dry run may plan for a larger computer
        host_limit_bytes = math.inf
    return _with_host_memory(min(request.host_budget_bytes, host_limit_bytes), request, machine, free)


def _with_host_memory(host_bytes: float, request: Request, machine: Machine, memory: Memory) -> Memory:
    """Return what the engine could use if so much host memory were free."""
    if machine.separate_memory:
        return _without_the_sink(request, machine, replace(memory, host_bytes=host_bytes))
    return _without_the_sink(request, machine, Memory(host_bytes, host_bytes))


def _without_the_sink(request: Request, machine: Machine, memory: Memory) -> Memory:
    """Subtract the host memory that the output's consumer holds, such as a video encoder."""
    memory = replace(memory, host_bytes=memory.host_bytes - request.output.sink_bytes)
    if machine.separate_memory:
        return memory
    return replace(memory, device_bytes=memory.device_bytes - request.output.sink_bytes)


def with_ample_host_memory(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """Plan as if host memory had no limit. None means that it is not host memory that is short."""
    return within(request, machine, _with_host_memory(math.inf, request, machine, memory))


def host_budget_that_works(request: Request, machine: Machine, memory: Memory) -> float | None:
    """Return a small host budget, in bytes, in which the request can be planned. None means that no such budget helps.

    It is not the very smallest, in which stretches of a frame or two would repeat nearly all the work.
    """
    ample = with_ample_host_memory(request, machine, memory)
    if ample is None:
        return None
    enough_bytes = (
        ample.host_bytes + request.output.sink_bytes + (0 if machine.separate_memory else ample.working_bytes)
    )

    def is_enough(host_bytes: float) -> bool:
        limited = _with_host_memory(host_bytes, request, machine, memory)
        plan_part = functools.partial(within, machine=machine, memory=limited)
        found = stretches.shortest_fit(request, machine, plan_part) or plan_part(request)
        return found is not None and (ample.is_wasteful or not found.is_wasteful)

    fixed_bytes = request.result_host_bytes + request.output.sink_bytes
    spare_bytes = max(request.host_budget_bytes - fixed_bytes, (enough_bytes - fixed_bytes) / 64)
    while fixed_bytes + 2 * spare_bytes < enough_bytes:
        if is_enough(fixed_bytes + spare_bytes):
            return fixed_bytes + 2 * spare_bytes
        spare_bytes *= 2
    return enough_bytes


def _within_host_memory(request: Request, machine: Machine, memory: Memory, host_limit_bytes: float) -> Plan | None:
    """Plan the whole clip at once if the host memory allows, and else in stretches, or with swapping."""
    whole = within(request, machine, memory)
    if request.has_host_budget:
        ample = with_ample_host_memory(request, machine, memory)
        if whole and ample and whole.seconds <= _SLOWDOWN_TO_AVOID_STRETCHES * ample.seconds:
            return whole
        plans = [whole, _in_stretches(request, machine, memory)]
        return min(filter(None, plans), key=lambda plan: plan.seconds, default=None)
    if whole or memory == Memory():
        return whole

    ample = with_ample_host_memory(request, machine, memory)
    if ample is None:
        return None
    # What is free may be only what a cache has left, so much repeated work is worse than taking more.
    stretched = _in_stretches(request, machine, memory)
    if stretched and stretched.seconds <= _SLOWDOWN_TO_AVOID_SWAPPING * ample.seconds:
        return stretched
    everything = _with_host_memory(host_limit_bytes, request, machine, memory)
    swapping = _beyond_free_host_memory(request, machine, memory, everything.host_bytes)
    return swapping or stretched or _in_stretches(request, machine, everything)


def _in_stretches(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """Plan the clip as stretches of time that each fit in this memory."""
    return stretches.best_plan(request, machine, lambda stretch: within(stretch, machine, memory))


def _beyond_free_host_memory(request: Request, machine: Machine, memory: Memory, limit_bytes: float) -> Plan | None:
    """Find a plan that takes about as little host memory as it can, and no more than `limit_bytes`.

    What is free is no reason to refuse: systems swap, and ComfyUI fills memory with caches that it drops on demand.
    """

    def plan_in(host_bytes: float) -> Plan | None:
        allowed = replace(memory, host_bytes=host_bytes) if machine.separate_memory else Memory(host_bytes, host_bytes)
        return within(request, machine, allowed)

    if limit_bytes <= memory.host_bytes and machine.separate_memory:
        return None
    found = plan_in(limit_bytes)
    if found is None:
        return None
    taken_bytes = found.host_bytes - request.result_host_bytes
    if not machine.separate_memory:
        taken_bytes += found.working_bytes
    trial_bytes = optimiser.SMALL_BYTES
    while trial_bytes < taken_bytes:
        leaner = plan_in(min(limit_bytes, request.result_host_bytes + trial_bytes))
        if leaner and not leaner.is_wasteful:
            return replace(leaner, overdrawn=True)
        trial_bytes *= 2
    return replace(found, overdrawn=True)


@functools.lru_cache(_REMEMBERED_PLANS)
def within(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """Plan the whole request within this memory, or return None. The plan depends on nothing but the arguments.

    It takes the device's reserve only if no plan fits without it, or only a wasteful one.
    """
    found = None
    for reserve_bytes in dict.fromkeys([0, memory.reserve_bytes]):
        room_bytes = min(request.budget_bytes, memory.device_bytes + reserve_bytes - request.output.device_bytes)
        found = _with_concessions(request, machine, room_bytes, memory.host_bytes) or found
        if found and not found.is_wasteful:
            break
    return found


def _with_concessions(request: Request, machine: Machine, room_bytes: float, host_bytes: float) -> Plan | None:
    """Return the best plan for the first of the request's concessions that has one."""
    for conceded in _concessions(request):
        if conceded.backward_items:
            found = backward_search.best(conceded, machine, room_bytes, host_bytes)
        else:
            found = optimiser.best(_search_for(conceded, machine), room_bytes, host_bytes)
        if found and conceded.at_most != request.at_most:
            return found.with_notices(note("The tiles asked for do not fit in memory, so smaller ones are used."))
        if found:
            return found
    return None


def _concessions(request: Request) -> Iterator[Request]:
    """Yield the request itself, and then with more and more given up."""
    yield request
    if request.saved_share:  # a frame that is to be repeated has to be held, which the smallest budgets cannot do
        yield replace(request, repeated_frames=frozenset())
    if not request.at_most and (request.tile_frames or request.tile_side):
        yield from _concessions(replace(request, at_most=True))


@functools.lru_cache(_REMEMBERED_PLANS)
def budget_that_works(request: Request, machine: Machine, host_bytes: float) -> float | None:
    """Return the least working memory, in bytes, that is worth running in. None means that the host's is too short.

    A forward pass does the same work in any tiles, so this is its leanest plan's. With a backward pass, the leanest
    plan would take a hundred times as long, so the budget is halved only until it costs too much time.
    """
    if not request.backward_items:
        requests = _concessions(replace(request, at_most=True))
        plans = (optimiser.leanest(_search_for(each, machine), host_bytes) for each in requests)
        return min((plan.working_bytes for plan in plans if plan), default=None)

    memory = Memory(host_bytes=host_bytes)
    ample = within(replace(request, budget_bytes=math.inf), machine, memory)
    if ample is None:
        return None
    advised_bytes = None
    for halvings in range(-1, 20):
        typed_bytes = rounded_up_gib(ample.working_bytes / 2**halvings) * GIB  # as a user would type it in
        found = within(replace(request, budget_bytes=typed_bytes), machine, memory)
        if advised_bytes and (found is None or found.seconds > _SLOWDOWN_TO_SAVE_MEMORY * ample.seconds):
            break
        if found:
            advised_bytes = typed_bytes
    return advised_bytes


@sharing_searches()
def shrink(plan: Plan, memory: Memory, in_host_memory: bool) -> tuple[Plan, Memory] | None:
    """Plan again with less of the memory that ran out. Returns the plan and its memory, or None if none is smaller.

    `memory` is what `plan` was made for. It is not measured again, because the output is allocated by now.
    """
    request = replace(plan.request, at_most=True)
    room_bytes = max(memory.device_bytes, plan.working_bytes + request.output.device_bytes)
    memory = replace(memory, device_bytes=room_bytes)
    for share in _RETRY_SHARES:
        if in_host_memory:
            parked_bytes = plan.host_bytes - request.result_host_bytes
            less = replace(memory, host_bytes=request.result_host_bytes + share * parked_bytes)
            smaller = within(request, plan.machine, less)
            is_smaller = smaller is not None and smaller.host_bytes < plan.host_bytes
            text = f"Host memory ran out with a plan of {gib_text(plan.host_bytes)} there, so less is parked."
        else:
            less = replace(memory, host_bytes=max(memory.host_bytes, plan.host_bytes))
            smaller = within(replace(request, budget_bytes=share * plan.working_bytes), plan.machine, less)
            is_smaller = smaller is not None
            text = f"Memory ran out with a plan of {gib_text(plan.working_bytes)}, so the tiles were made smaller."
        if smaller and is_smaller:
            return replace(smaller, stretch_frames=plan.stretch_frames).with_notices(note(text)), less
    return None


@sharing_searches()
def for_the_rest(plan: Plan, rest: Box, repeated_frames: frozenset[int]) -> Plan:
    """Plan the part `rest` of the output, or its first stretch, within the memory of `plan`."""
    request = plan.request
    if plan.stretch_frames:
        rest = next(stretches.stretches(rest, plan.stretch_frames))
    elif rest == request.box and repeated_frames == request.repeated_frames:
        return plan
    part = replace(request, box=rest, budget_bytes=plan.working_bytes)
    if request.stream:
        output_bytes = request.output.host_bytes * extent(rest[0]) // extent(request.box[0])
        part = replace(part, output=replace(request.output, host_bytes=output_bytes))
    found = within(replace(part, repeated_frames=repeated_frames), plan.machine, Memory(host_bytes=plan.host_bytes))
    return found or replace(plan, request=part)
