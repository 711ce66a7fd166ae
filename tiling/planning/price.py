"""What memory is worth in time. This one rule sets the size of every plan that is not limited by what fits."""

import math

import numpy as np

from ..device.memory import GIB
from ..graph.ops.base import Figure
from .request import Request

# These are the shares of a job's time that one more GiB has to save.
_WORKING_MEMORY_PRICE = 0.02
_PRICE_PAST_A_SMALL_PLAN = 0.2
_PRICE_WITHIN_A_BUDGET = 0.002  # the user has offered all of a budget for speed
_HOST_MEMORY_PRICE = 0.01

_SECONDS_PER_GIB = 0.15  # it has to save so much besides, or a short job would take memory to save a moment
_SMALL_PLAN_GIB = 3  # so much fits beside the weights on a small card, and evicts little on any other
_LONG_SLAB_PRICE = 0.08  # without it, a stream's slabs would grow with the clip for next to no gain


def with_working_memory(request: Request, seconds: Figure, working_bytes: Figure) -> Figure:
    """Return a plan's score, by which it is compared with others: its seconds, raised by the price of its memory."""
    working_gib = working_bytes / GIB
    if request.budget_bytes < math.inf:
        return seconds * (1 + _PRICE_WITHIN_A_BUDGET * working_gib)
    small_gib = np.minimum(working_gib, _SMALL_PLAN_GIB)
    share = _WORKING_MEMORY_PRICE * small_gib + _PRICE_PAST_A_SMALL_PLAN * (working_gib - small_gib)
    return seconds * (1 + share) + _SECONDS_PER_GIB * working_gib


def with_host_memory(request: Request, seconds: Figure, host_bytes: Figure) -> Figure:
    """Raise seconds by the price of the host memory that is held meanwhile. The result's own is free."""
    return seconds * (1 + _HOST_MEMORY_PRICE * (host_bytes - request.result_host_bytes) / GIB)


def with_slabs_of(request: Request, seconds: Figure, frames: Figure) -> Figure:
    """Raise a chained plan's seconds if it streams, and its time steps have many latent frames."""
    if request.stream is None:
        return seconds
    return seconds * np.where(frames > request.stream.short_slab_frames, 1 + _LONG_SLAB_PRICE, 1)
