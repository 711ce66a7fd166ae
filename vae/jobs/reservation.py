"""Getting a job's plan, and the memory for it from a `MemoryProvider`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import BudgetError
from ...tiling.device import mapped
from ...tiling.device.machine import Machine
from ...tiling.device.memory import Memory, host_limit_bytes
from ...tiling.kernels.probing import speeds
from ...tiling.planning import policy
from ...tiling.planning.plan import Plan
from ...tiling.planning.request import Request
from ..sources.source import Source
from ..weights import Weights
from .memory_provider import MemoryProvider
from .refusals import why_nothing_fits

_NEGLIGIBLE_SHARE = 0.1  # of the RAM. If the result takes less, something else is what does not fit


class Reservation:
    """A plan, and the memory that it was made for. Raises a `BudgetError` if no plan fits.

    If RAM is too short for the result, it is planned to lie in a file in one of the `folders`, and `request` then
    leaves it out.
    """

    plan: Plan
    memory: Memory

    @policy.sharing_searches()
    def __init__(
        self,
        request: Request,
        machine: Machine,
        provider: MemoryProvider,
        source: Source,
        weights: Weights,
        folders: Sequence[Path],
    ) -> None:
        self.result_folder: Path | None = None
        self.request = request
        self._provider = provider
        self._weights = weights
        self._reusable_bytes = weights.prepared.held_bytes if machine.is_cpu else 0  # the job may take them over
        self._host_limit_bytes = host_limit_bytes()
        most = policy.available(request, machine, Memory(), self._host_limit_bytes)
        probe_bytes = min(request.budget_bytes, most.device_bytes)
        self._measured = speeds.measured_for(request.computed_graph, machine, probe_bytes, provider.make_room)

        plan = self._plan_and_reserve()
        lacks_host_memory = plan is None or plan.overdrawn or plan.stretch_frames
        if lacks_host_memory and not request.has_host_budget and self._release_host_memory():
            plan = self._plan_and_reserve()
        if folders and self._crowds_the_ram(plan):
            plan = self._with_the_result_in_a_file(plan, folders)
        if plan is None:
            raise why_nothing_fits(self.request, self._machine(), self.memory, source, self._host_limit_bytes)
        self.plan = plan

    def _crowds_the_ram(self, plan: Plan | None) -> bool:
        """Say whether the result leaves too little RAM for the job, or for whatever takes the result next."""
        result_bytes = self.request.result_host_bytes
        room_bytes = self.memory.host_bytes
        if result_bytes <= _NEGLIGIBLE_SHARE * room_bytes:
            return False
        if plan is None or plan.overdrawn or plan.stretch_frames:
            return True
        return not self.request.has_host_budget and mapped.crowds_the_ram(result_bytes, room_bytes)

    def _with_the_result_in_a_file(self, in_ram: Plan | None, folders: Sequence[Path]) -> Plan | None:
        """Plan without the result. If no disk has room for it, keep the plan in RAM, unless that needs swapping."""
        output = self.request.output
        try:
            self.result_folder = mapped.folder_for(output.host_bytes, folders)
        except BudgetError:
            if output.host_bytes > self.memory.host_bytes:
                raise
            return in_ram
        self.request = replace(self.request, output=replace(output, host_bytes=0, device_bytes=0))
        return self._plan_and_reserve()

    def _machine(self) -> Machine:
        """Return the machine as it is now known. Only reserving shows whether the weights reach the device."""
        machine = self._measured
        if self._provider.will_load_weights or self._weights.are_resident(machine.device, machine.dtype):
            return machine
        return replace(machine, weights_resident=False)

    def _plan_and_reserve(self) -> Plan | None:
        """Plan for what is offered and reserve that. Plan again if less was granted, or the weights stayed behind.

        Host memory counts too, because what was moved off the device to make room now lies there.
        """
        self.memory = self._usable(self._provider.offer())
        plan = self._choose()
        if plan is None:
            return None
        granted = self._provider.reserve(plan.working_bytes + self.request.output.device_bytes)
        if granted is None:
            return plan
        self.memory = self._usable(granted)
        if plan.machine == self._machine() and policy.fits(plan, self.memory):
            return plan
        return self._choose()

    def _usable(self, free: Memory) -> Memory:
        """Return what the job may use of the free memory, with the bytes that it can take over."""
        free = replace(free, device_bytes=free.device_bytes + self._reusable_bytes)
        return policy.available(self.request, self._measured, free, self._host_limit_bytes)

    def _choose(self) -> Plan | None:
        return policy.choose(self.request, self._machine(), self.memory, self._host_limit_bytes)

    def _release_host_memory(self) -> bool:
        """Ask for the host memory of the best plan, if that would help. Returns whether any may have been freed."""
        wanted = policy.with_ample_host_memory(self.request, self._machine(), self.memory)
        if wanted is None:
            return False
        shared_bytes = 0 if wanted.machine.separate_memory else wanted.working_bytes
        return self._provider.release_host_memory(wanted.host_bytes + shared_bytes)
