"""The error for a job that no plan fits. It names the memory that is short, and what would work."""

import math

from ...errors import BudgetError
from ...tiling.device.machine import Machine
from ...tiling.device.memory import GIB, Memory, gib_text
from ...tiling.planning import policy
from ...tiling.planning.request import Request
from ..sources.source import Source


def why_nothing_fits(
    request: Request, machine: Machine, memory: Memory, source: Source, host_limit_bytes: float
) -> BudgetError:
    """Return the error to raise. It blames the user's own limits first, then the device, and then the host."""
    verb = _subject(source)
    if request.host_budget_bytes < host_limit_bytes:
        workable_bytes = policy.host_budget_that_works(request, machine, memory)
        if workable_bytes is not None and (workable_bytes <= host_limit_bytes or machine.is_dry):
            return _host_budget_is_too_small(request, source, workable_bytes)

    room_bytes = memory.device_bytes + memory.reserve_bytes - request.output.device_bytes
    least_bytes = policy.budget_that_works(request, machine, math.inf if machine.is_dry else host_limit_bytes)
    if least_bytes and request.budget_bytes < least_bytes < host_limit_bytes + room_bytes:
        which = "A value" if request.backward_items else "The smallest"
        remedy = [f"{which} that works is {gib_text(least_bytes)}: raise it, or leave it automatic."]
        if request.stream and not (machine.separate_memory or request.is_live):
            remedy.append("To take less at the cost of repeated work, set host_gib.")
        return BudgetError(f"No plan for this {verb} fits in memory_gib = {request.budget_bytes / GIB:g}.", *remedy)

    least_bytes = policy.budget_that_works(request, machine, math.inf)
    if least_bytes is None and request.graph.attends_across_frames:
        return BudgetError(
            f"The clip of this {verb} is too large for this VAE, whose attention holds all its frames at once.",
            "Split the clip into shorter ones, or scale it down.",
        )
    if least_bytes is None:
        return BudgetError(f"The frames of this {verb} are too large for any plan.", "Scale the clip down.")
    if machine.separate_memory and least_bytes > room_bytes:
        return BudgetError(
            f"This {verb} needs at least {gib_text(least_bytes)} of working memory, but {machine.device} "
            f"has only {gib_text(room_bytes)} free.",
            "Close other programs, or use a smaller clip or another device.",
        )

    cause = f"This {verb} needs more host memory than the {gib_text(host_limit_bytes)} that this process can have"
    if request.stream:
        return BudgetError(f"{cause}, swap included.", "Add swap, or use a smaller clip.")
    result = gib_text(request.output.host_bytes)
    return BudgetError(f"{cause}, swap included, of which the result alone takes {result}.", source.too_long_remedy)


def _subject(source: Source) -> str:
    return f"{source.verb} with its backward pass" if source.is_differentiable else source.verb


def _host_budget_is_too_small(request: Request, source: Source, workable_bytes: float) -> BudgetError:
    cause = f"No plan for this {_subject(source)} fits in host_gib = {request.host_budget_bytes / GIB:g}"
    if request.result_host_bytes:
        cause += f", of which the result takes {gib_text(request.result_host_bytes)}"
    if request.output.sink_bytes:
        cause += f", of which the video encoder takes {gib_text(request.output.sink_bytes)}"
    remedy = f"A value that works is {gib_text(workable_bytes)}: raise it, or leave it automatic."
    if source.verb == "decode" and request.result_host_bytes and not source.is_differentiable:  # a stream would do
        return BudgetError(f"{cause}.", remedy, source.too_long_remedy)
    return BudgetError(f"{cause}.", remedy)
