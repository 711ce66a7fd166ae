"""One pure function from a request, a machine and the free memory to a plan. What counts as good enough is here."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..device.machine import MIB, Machine
from ..device.memory import Memory
from ..kernels.patch_conv import matmul_scratch_bytes
from ..running.prepared import MAX_PREPARED_BYTES
from .layers import Allowance
from .plan import Plan
from .request import Request
from .search import Search
from .segments import Mode

# Twice the memory must save this share of the time:
_WITHIN_A_BUDGET, _AUTOMATIC, _EVICTING = 0.002, 0.02, 0.05
_SMALL_BYTES = 8 * MIB  # less than this is not worth saving
_WORTH_EVICTING = 1.1  # how much slower a plan may be, if it leaves another model where it is
_WORTH_LONG_SLABS = 1.08  # how much slower a stream may be, if it hands over fewer frames at once
_SHARES = (1 / 3, 1 / 4), (1 / 3, 1 / 32), (1 / 10, 1 / 32)  # of a tight room: for scratch, and for prepared weights
_LEAST_SCRATCH_SHARE = 1 / 64  # with less, kernels would work cell by cell to save next to nothing
_AMPLE_BYTES = 2.0**40
_REMEMBERED_PLANS = 32  # a search takes up to a second, and workflows are run again and again


class _Found(NamedTuple):
    score: float  # its seconds, with the price of its memory
    plan: Plan
    allowance: Allowance
    mode: Mode


@functools.lru_cache(_REMEMBERED_PLANS)
def plan(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """Tiles, loop orders, parking and a kernel for each layer. None if nothing fits."""
    found, short_frames = _plan(request, machine, memory), request.short_slab_frames
    if not (found and request.slab_frames and short_frames) or (request.tile_frames and not request.at_most):
        return found
    # Else a longer clip would be given longer slabs, and so more memory, for next to no gain.
    if found.chained and max(segment.tile[0] for segment in found.segments) > short_frames:
        short = _plan(replace(request, slab_frames=short_frames), machine, memory)
        if short and short.seconds <= _WORTH_LONG_SLABS * found.seconds:
            return replace(short, request=replace(short.request, slab_frames=request.slab_frames))
    return found


def _plan(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    requests = _with_and_without_repeats(request)
    if not request.at_most and (request.tile_frames or request.tile_side):
        requests += [replace(each, at_most=True) for each in requests]
    searches = functools.cache(lambda number: Search(requests[number], machine))
    for reserve_bytes in dict.fromkeys([0, memory.reserve_bytes]):
        free_bytes = memory.device_bytes + reserve_bytes - request.output_device_bytes
        for number in range(len(requests)):
            if found := _sparing_others(searches(number), free_bytes, memory):
                note = "The tiles asked for do not fit in memory, so smaller ones are used."
                return found if requests[number].at_most == request.at_most else replace(found, notes=(note,))
    return _just_over_budget(request, machine, memory)


def _with_and_without_repeats(request: Request) -> list[Request]:
    """A frame that is to be restored has to be held, so in the smallest budgets only the whole graph may fit."""
    return [request, replace(request, repeated_frames=frozenset())] if request.saved_share else [request]


def overdrawn(request: Request, machine: Machine, memory: Memory, limit_bytes: float) -> Plan | None:
    """A plan that takes about as little as it can beyond the free host memory, and no more than `limit_bytes` in all.

    What is free is no reason to refuse: systems swap, and ComfyUI fills memory with caches that it drops on demand.
    """

    def within(host_bytes: float) -> Plan | None:
        shared = {} if machine.separate_memory else {"device_bytes": host_bytes, "reclaimable_bytes": 0}
        return plan(request, machine, replace(memory, host_bytes=host_bytes, **shared))

    if limit_bytes <= memory.host_bytes and machine.separate_memory:
        return None
    if (found := within(limit_bytes)) is None:
        return None
    least_bytes, extra_bytes = (0 if request.slab_frames else request.output_host_bytes), _SMALL_BYTES
    while extra_bytes < found.host_bytes - least_bytes + found.working_bytes * (not machine.separate_memory):
        if leaner := within(min(limit_bytes, least_bytes + extra_bytes)):
            found = leaner
            break
        extra_bytes *= 2
    return replace(found, overdrawn=True)


@functools.lru_cache(_REMEMBERED_PLANS)
def smallest(request: Request, machine: Machine, host_bytes: float) -> Plan | None:
    """The plan that takes the least working memory. None if the host's memory is what is short."""
    plans = []
    for each in _with_and_without_repeats(replace(request, at_most=True)):
        search = Search(each, machine)
        if allowance := _least_allowance(search, host_bytes):
            plans.append(_leanest(search, allowance, host_bytes))
    return min(filter(None, plans), key=lambda plan: plan.working_bytes, default=None)


def _just_over_budget(request: Request, machine: Machine, memory: Memory) -> Plan | None:
    """Release 1.0.0 left small tables and copies out of its count. So that every budget that it took still works,
    one that is a few mebibytes short gets the leanest plan, which says so."""
    if request.budget_bytes == math.inf or machine.device.type == "meta":
        return None
    lean = smallest(request, machine, memory.host_bytes)
    if lean is None or lean.working_bytes > memory.device_bytes + memory.reserve_bytes - request.output_device_bytes:
        return None
    excess = lean.working_bytes - request.budget_bytes
    note = f"No plan is leaner than this one, which takes {math.ceil(excess / 1024)} KiB more than memory_gib."
    library_bytes = matmul_scratch_bytes(machine, machine.dtype, 0)  # which can be most of so small a plan
    most = min(4 * MIB + library_bytes, (0.95 if library_bytes else 0.4) * lean.working_bytes)
    return replace(lean, notes=(note,)) if 0 < excess <= most else None


def _sparing_others(search: Search, free_bytes: float, memory: Memory) -> Plan | None:
    budget, host = search.request.budget_bytes, memory.host_bytes
    price = _AUTOMATIC if budget == math.inf else _WITHIN_A_BUDGET
    all_bytes = min(budget, free_bytes + memory.reclaimable_bytes)
    best = _fastest(search, all_bytes, host, price)
    if best is None or best.working_bytes <= free_bytes:
        return best
    sparing = _fastest(search, free_bytes, host, price)
    if sparing and sparing.seconds <= _WORTH_EVICTING * best.seconds:
        return sparing
    return _fastest(search, all_bytes, host, _EVICTING)


def _fastest(search: Search, room_bytes: float, host_bytes: float, price: float) -> Plan | None:
    if room_bytes <= 0:
        return None

    def score(seconds: np.ndarray, device_bytes: np.ndarray) -> np.ndarray:
        return seconds * (1 + price * np.log2(np.maximum(device_bytes / _SMALL_BYTES, 1), dtype=np.float32))

    def attempts(allowances: list[Allowance], modes: list[Mode]) -> Iterator[_Found]:
        for allowance, mode in itertools.product(allowances, modes):
            if plan := search.best(allowance, mode, room_bytes, host_bytes, score):
                scored = score(np.array(plan.seconds), np.array(plan.working_bytes - plan.prepared_bytes))
                yield _Found(float(scored), plan, allowance, mode)

    def best_of(modes: list[Mode]) -> _Found | None:
        ample = Allowance(_AMPLE_BYTES, min(MAX_PREPARED_BYTES, room_bytes / 4))
        found = _best(attempts([ample], modes))
        if room_bytes < _AMPLE_BYTES and (found is None or found.plan.working_bytes > room_bytes / 2):
            tight = [Allowance(room_bytes * a, min(MAX_PREPARED_BYTES, room_bytes * b)) for a, b in _SHARES]
            found = _best([found, *attempts(tight, [found.mode] if found else modes)])
            if found is None and (least := _least_allowance(search, host_bytes)):
                scratch = dict.fromkeys([room_bytes / 32, least.scratch_bytes, 0])
                found = next(filter(None, (_best(attempts([Allowance(each, 0)], modes)) for each in scratch)), None)
        return found

    found = _in_the_better_mode(search, best_of)
    if found is None or len(found.plan.segments) == 1:
        return found and found.plan
    # The largest segment sets the memory, so the others may take as much.
    best, room_bytes = found.plan, min(room_bytes, found.plan.working_bytes + 2)
    again = search.best(found.allowance, found.mode, room_bytes, best.host_bytes, lambda seconds, _: seconds)
    return again if again and again.seconds < best.seconds else best


def _in_the_better_mode(search: Search, best_of: Callable[[list[Mode]], _Found | None]) -> _Found | None:
    request = search.request
    chained_modes, unchained_modes = ([mode for mode in search.modes() if mode.chained == c] for c in (True, False))
    if request.slab_frames:
        # A stream is decoded whole only where its tails would outweigh the clip itself.
        chained = best_of(chained_modes)
        if chained and (
            request.tile_frames or request.progressive or chained.plan.host_bytes < request.output_host_bytes
        ):
            return chained
        whole = best_of(unchained_modes) if unchained_modes else None
        return (
            chained
            if chained and whole and whole.plan.host_bytes > chained.plan.host_bytes
            else _best([chained, whole])
        )
    # Chaining only ties the segments' hands, unless their slabs are what fills the memory.
    whole = best_of(unchained_modes) if unchained_modes else None
    slab_bytes = (
        whole.plan.host_bytes - request.output_host_bytes if whole and not search.machine.separate_memory else 0
    )
    if whole and slab_bytes < max(_SMALL_BYTES, (whole.plan.working_bytes - whole.plan.prepared_bytes) / 4):
        return whole
    return _best([whole, best_of(chained_modes)])


def _best(found: Iterable[_Found | None]) -> _Found | None:
    return min(filter(None, found), key=lambda each: each.score, default=None)


def _leanest(search: Search, allowance: Allowance, host_bytes: float) -> Plan | None:
    plans = (search.best(allowance, mode, math.inf, host_bytes, None) for mode in search.modes())
    return min(filter(None, plans), key=lambda plan: plan.working_bytes, default=None)


def _least_allowance(search: Search, host_bytes: float) -> Allowance | None:
    floor = _leanest(search, Allowance(0, 0), host_bytes)
    return Allowance(floor.working_bytes * _LEAST_SCRATCH_SHARE, 0) if floor else None
