"""The cheapest way through a network's stages within each of many limits on memory, by dynamic programming.

Boundary n lies just before stage n, and the last boundary after the last stage. A route is a list of segments that
leads from boundary 0 to another. Its memory is that of its largest segment, so the best route within one limit says
nothing of the best within another. All limits are therefore worked out side by side, as are all tables, which stand for
whatever else the segments of a route must agree on. Costs are arrays [table, limit], and infinite where nothing fits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class End(NamedTuple):
    """Where a segment starts or stops."""

    boundary: int
    parked: bool  # the slab there waits in host memory


START = End(0, False)


class _Arrival(NamedTuple):
    """The best routes whose last segment starts at `start`."""

    start: End
    costs: np.ndarray


class Routes:
    """The best routes to every end. `combine` gives a route's cost from that of its last segment and of the rest."""

    def __init__(self, table_count: int, limits_bytes: np.ndarray, combine: Callable[..., np.ndarray]) -> None:
        self._limits_bytes = limits_bytes  # ascending
        self._combine = combine
        self._arrivals: dict[End, list[_Arrival]] = {}
        self.costs = {START: np.zeros((table_count, len(limits_bytes)))}

    def extend(self, start: End, stop: End, tables: np.ndarray, size_bytes: np.ndarray, costs: np.ndarray) -> None:
        """Add the ways to run one segment, each with its table, its memory and its cost. Earlier starts come first."""
        own_costs = np.full_like(self.costs[START], np.inf)
        least_limits = np.searchsorted(self._limits_bytes, size_bytes)
        np.minimum.at(own_costs.ravel(), tables * len(self._limits_bytes) + least_limits, costs)
        own_costs = np.minimum.accumulate(own_costs, axis=1)  # what fits in one limit fits in all higher ones
        totals = self._combine(self.costs[start], own_costs)
        self._arrivals.setdefault(stop, []).append(_Arrival(start, totals))
        self.costs[stop] = np.minimum(self.costs.get(stop, np.inf), totals)

    def ends_on_the_way_to(self, last: End, table: int, limit: int) -> list[End]:
        """Return the ends of the segments of the best route in this table and within this limit, from `START` on."""
        ends = [last]
        while ends[0] != START:
            best = min(self._arrivals[ends[0]], key=lambda arrival: arrival.costs[table, limit])
            ends.insert(0, best.start)
        return ends
