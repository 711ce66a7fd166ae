"""The best plan within a given memory, and the leanest plan. Which memory to ask about is decided in `policy`.

A `Search` needs to be told how much the kernels may take, and whether the segments are chained. This module tries the
few choices of those that are worth trying.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..device.machine import MIB
from ..kernels.prepared import MAX_PREPARED_BYTES
from . import price
from .layers import Allowance
from .plan import Plan
from .search import Search
from .segments import Mode

SMALL_BYTES = 8 * MIB  # less than this is not worth saving
_AMPLE_BYTES = 2.0**40
_TIGHT_SHARES = (1 / 3, 1 / 4), (1 / 3, 1 / 8), (1 / 10, 1 / 32)  # of the memory: for scratch, and prepared weights
_MODEST_BYTES = 256 * MIB  # the price of a smaller plan is not worth a longer search
_LEAST_SCRATCH_SHARE = 1 / 64  # with less, kernels would work cell by cell to save next to nothing


class _Found(NamedTuple):
    score: float  # the plan's seconds, raised by the price of its memory
    plan: Plan
    mode: Mode


def best(search: Search, room_bytes: float, host_bytes: float) -> Plan | None:
    """Find the plan that best weighs time against memory, among those that fit."""
    found = _Optimiser(search, room_bytes, host_bytes).in_the_better_mode() if room_bytes > 0 else None
    return found.plan if found else None


def leanest(search: Search, host_bytes: float) -> Plan | None:
    """Find the plan that takes the least working memory. Returns None if no plan fits in the host memory."""
    allowance = _least_allowance(search, host_bytes)
    return _leanest_with(allowance, search, host_bytes) if allowance else None


class _Optimiser:
    """Tries allowances and modes for one amount of memory, and keeps the plan with the best score."""

    def __init__(self, search: Search, room_bytes: float, host_bytes: float) -> None:
        self.search = search
        self.room_bytes = room_bytes
        self.host_bytes = host_bytes

    def in_the_better_mode(self) -> _Found | None:
        """Find the best plan, searching both with and without chaining only where either could win."""
        return self._for_a_stream() if self.search.request.stream else self._for_a_whole_result()

    def _for_a_stream(self) -> _Found | None:
        """Find the best plan for a stream, which is chained unless its tails would outweigh the clip itself."""
        request = self.search.request
        assert request.stream is not None
        chained = self._best_with(chained=True)
        wants_frames_early = request.tile_frames or request.stream.progressive
        if chained and (wants_frames_early or chained.plan.host_bytes < request.output.host_bytes):
            return chained
        unchained = self._best_with(chained=False)
        if chained and unchained and unchained.plan.host_bytes > chained.plan.host_bytes:
            return chained
        return _best([chained, unchained])

    def _for_a_whole_result(self) -> _Found | None:
        """Find the best plan for a result that is returned whole.

        Chaining restricts the segments' tiles, so it is tried only where their slabs are what fills the memory.
        """
        unchained = self._best_with(chained=False)
        if unchained:
            if self.search.machine.separate_memory:
                return unchained
            plan = unchained.plan
            slab_bytes = plan.host_bytes - self.search.request.output.host_bytes
            if slab_bytes < max(SMALL_BYTES, (plan.working_bytes - plan.prepared_bytes) / 4):
                return unchained
        return _best([unchained, self._best_with(chained=True)])

    def _best_with(self, chained: bool) -> _Found | None:
        """Try an ample allowance for the kernels, then tight ones if memory is dear, then the least there is."""
        room_bytes = min(self.room_bytes, _AMPLE_BYTES)
        modes = [mode for mode in self.search.modes() if mode.chained == chained]
        if not modes:
            return None
        found = self._best_of([Allowance(_AMPLE_BYTES, min(MAX_PREPARED_BYTES, room_bytes))], modes)
        if found and found.plan.working_bytes <= room_bytes / 2:
            return _best([found, self._best_of(self._worth_their_price(found.plan), [found.mode])])
        if found := _best([found, self._best_of(_tight_allowances(room_bytes), [found.mode] if found else modes)]):
            return found

        if least := _least_allowance(self.search, self.host_bytes):
            for scratch_bytes in dict.fromkeys([room_bytes / 32, least.scratch_bytes, 0]):
                if found := self._best_of([Allowance(scratch_bytes, 0)], modes):
                    return found
        return None

    def _worth_their_price(self, plan: Plan) -> list[Allowance]:
        """Return the allowances that could make a plan cheaper, although it fits with ease.

        An allowance changes nothing if it holds the plan's prepared weights, and the largest chunk of any kernel.
        """
        if plan.request.budget_bytes < math.inf or plan.working_bytes < _MODEST_BYTES:
            return []
        return [
            allowance
            for allowance in _tight_allowances(plan.working_bytes)
            if allowance.prepared_bytes < plan.prepared_bytes or allowance.scratch_bytes < plan.machine.chunk_bytes
        ]

    def _best_of(self, allowances: list[Allowance], modes: list[Mode]) -> _Found | None:
        """Search with every pair of an allowance and a mode, and return the best that is found."""
        found = []
        for allowance, mode in itertools.product(allowances, modes):
            if plan := self.search.best(allowance, mode, self.room_bytes, self.host_bytes):
                found.append(_Found(_score(plan), plan, mode))
        return _best(found)


def _tight_allowances(room_bytes: float) -> list[Allowance]:
    return [
        Allowance(room_bytes * scratch_share, min(MAX_PREPARED_BYTES, room_bytes * prepared_share))
        for scratch_share, prepared_share in _TIGHT_SHARES
    ]


def _score(plan: Plan) -> float:
    request = plan.request
    seconds = price.with_host_memory(request, plan.seconds, plan.host_bytes)
    if plan.chained:
        seconds = price.with_slabs_of(request, seconds, plan.segments[0].tile[0])
    return float(price.with_working_memory(request, seconds, plan.working_bytes))


def _best(found: Iterable[_Found | None]) -> _Found | None:
    return min(filter(None, found), key=lambda each: each.score, default=None)


def _leanest_with(allowance: Allowance, search: Search, host_bytes: float) -> Plan | None:
    """Find the leanest plan in any mode, with this allowance for the kernels."""
    plans = (search.leanest(allowance, mode, host_bytes) for mode in search.modes())
    return min(filter(None, plans), key=lambda plan: plan.working_bytes, default=None)


def _least_allowance(search: Search, host_bytes: float) -> Allowance | None:
    """Return the smallest allowance that is worth running with, or None if no plan fits in the host memory."""
    floor = _leanest_with(Allowance(0, 0), search, host_bytes)
    return Allowance(floor.working_bytes * _LEAST_SCRATCH_SHARE, 0) if floor else None
