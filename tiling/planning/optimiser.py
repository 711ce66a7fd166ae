"""The fastest plan within a given memory, and the leanest plan. Which memory to ask about is decided in `policy`.

A `Search` needs to be told how much the kernels may take, and whether the segments are chained. This module tries the
few choices of those that are worth trying.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..device.machine import MIB
from ..kernels.prepared import MAX_PREPARED_BYTES
from .layers import Allowance
from .plan import Plan
from .search import Search
from .segments import Mode

SMALL_BYTES = 8 * MIB  # less than this is not worth saving
_AMPLE_BYTES = 2.0**40
_TIGHT_SHARES = (1 / 3, 1 / 4), (1 / 3, 1 / 32), (1 / 10, 1 / 32)  # of the memory: for scratch, and prepared weights
_LEAST_SCRATCH_SHARE = 1 / 64  # with less, kernels would work cell by cell to save next to nothing


class _Found(NamedTuple):
    score: float  # the plan's seconds, raised by the price of its memory
    plan: Plan
    allowance: Allowance
    mode: Mode


def fastest(search: Search, room_bytes: float, host_bytes: float, memory_price: float) -> Plan | None:
    """Find the fastest plan that fits, if twice the memory has to save the share `memory_price` of the time."""
    if room_bytes <= 0:
        return None
    found = _Optimiser(search, room_bytes, host_bytes, memory_price).in_the_better_mode()
    if found is None:
        return None
    best = found.plan
    if len(best.segments) == 1:
        return best
    # The largest segment sets the memory, so the others may take as much at no price.
    again = search.best(found.allowance, found.mode, best.working_bytes, best.host_bytes, lambda seconds, _: seconds)
    return again if again and again.seconds < best.seconds else best


def leanest(search: Search, host_bytes: float) -> Plan | None:
    """Find the plan that takes the least working memory. Returns None if no plan fits in the host memory."""
    allowance = _least_allowance(search, host_bytes)
    return _leanest_with(allowance, search, host_bytes) if allowance else None


class _Optimiser:
    """Tries allowances and modes for one amount of memory, and keeps the plan with the best score."""

    def __init__(self, search: Search, room_bytes: float, host_bytes: float, memory_price: float) -> None:
        self.search = search
        self.room_bytes = room_bytes
        self.host_bytes = host_bytes
        self.memory_price = memory_price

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
        """Try an ample allowance for the kernels, then tight ones if memory is scarce, then the least there is."""
        room_bytes = self.room_bytes
        modes = [mode for mode in self.search.modes() if mode.chained == chained]
        if not modes:
            return None
        found = self._best_of([Allowance(_AMPLE_BYTES, min(MAX_PREPARED_BYTES, room_bytes / 4))], modes)
        if room_bytes >= _AMPLE_BYTES or (found and found.plan.working_bytes <= room_bytes / 2):
            return found

        tight = [
            Allowance(room_bytes * scratch_share, min(MAX_PREPARED_BYTES, room_bytes * prepared_share))
            for scratch_share, prepared_share in _TIGHT_SHARES
        ]
        if found := _best([found, self._best_of(tight, [found.mode] if found else modes)]):
            return found

        if least := _least_allowance(self.search, self.host_bytes):
            for scratch_bytes in dict.fromkeys([room_bytes / 32, least.scratch_bytes, 0]):
                if found := self._best_of([Allowance(scratch_bytes, 0)], modes):
                    return found
        return None

    def _best_of(self, allowances: list[Allowance], modes: list[Mode]) -> _Found | None:
        """Search with every pair of an allowance and a mode, and return the best that is found."""
        found = []
        for allowance, mode in itertools.product(allowances, modes):
            if plan := self.search.best(allowance, mode, self.room_bytes, self.host_bytes, self._score):
                score = self._score(np.array(plan.seconds), np.array(plan.working_bytes - plan.prepared_bytes))
                found.append(_Found(float(score), plan, allowance, mode))
        return _best(found)

    def _score(self, seconds: np.ndarray, device_bytes: np.ndarray) -> np.ndarray:
        """Raise the seconds by the price of memory, once for each doubling past `SMALL_BYTES`."""
        doublings = np.log2(np.maximum(device_bytes / SMALL_BYTES, 1), dtype=np.float32)
        return seconds * (1 + self.memory_price * doublings)


def _best(found: Iterable[_Found | None]) -> _Found | None:
    return min(filter(None, found), key=lambda each: each.score, default=None)


def _leanest_with(allowance: Allowance, search: Search, host_bytes: float) -> Plan | None:
    """Find the leanest plan in any mode, with this allowance for the kernels."""
    plans = (search.best(allowance, mode, math.inf, host_bytes, None) for mode in search.modes())
    return min(filter(None, plans), key=lambda plan: plan.working_bytes, default=None)


def _least_allowance(search: Search, host_bytes: float) -> Allowance | None:
    """Return the smallest allowance that is worth running with, or None if no plan fits in the host memory."""
    floor = _leanest_with(Allowance(0, 0), search, host_bytes)
    return Allowance(floor.working_bytes * _LEAST_SCRATCH_SHARE, 0) if floor else None
