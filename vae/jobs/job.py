"""One encode or decode: getting its plan, running it, and carrying on if memory runs out."""

import collections
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...errors import BudgetError, PrecisionError
from ...tiling.device import abilities, mapped
from ...tiling.device.machine import Machine
from ...tiling.device.memory import gib_text, release_cache
from ...tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ...tiling.graph.span import Box
from ...tiling.kernels.programs.trial import with_programs
from ...tiling.planning import policy, stretches
from ...tiling.planning.plan import Plan
from ...tiling.running import executor
from ...tiling.running.executor import Bindings, Finished, OnFrame, Progress
from ...tiling.settings import Tiling
from ..sources import temporal_overlap
from ..sources.source import MAX_FRAMES, MAX_SIDE_PIXELS, Sink, Source, first_bad_frame
from ..weights import Weights
from .memory_provider import MemoryProvider
from .progress import JobProgress
from .request import request_for
from .reservation import Reservation

ONE_TILE = Tiling(tile_frames=MAX_FRAMES, tile_size=MAX_SIDE_PIXELS)  # the untiled run, where it fits

OnPlan = Callable[[Plan], None]
_Piece = TypeVar("_Piece")
AllocateForItem = Callable[[int, int, int], Tensor]  # from a batch item and output frames [lo, hi) to where those go


class Compute(NamedTuple):
    """The weights that a job runs with, and where and how it computes."""

    weights: Weights
    device: torch.device
    dtype: torch.dtype
    optional_kernels: bool

    def machine(self) -> Machine:
        """Ask torch what the device can do. Call it under `abilities.own_settings`."""
        machine = with_programs(abilities.describe(self.device, self.dtype, self.optional_kernels))
        return machine if self.weights.have_channels_last else replace(machine, filters_channels_last=False)


class Job:
    """One encode or decode, which is planned as soon as it is made.

    `plan` is the one that will run, and afterwards the one that ran. Results are [B, T, H, W, C].
    """

    def __init__(
        self, compute: Compute, source: Source, sink: Sink, tiling: Tiling, provider: MemoryProvider, at_most: bool
    ) -> None:
        self.compute = compute
        self.source = source
        self.sink = sink._replace(device=sink.device or source.device, dtype=sink.dtype or source.dtype)
        self.provider = provider
        self._has_checked_the_weights = False
        tiling, overlap_notices = temporal_overlap.settled(tiling, source)
        self._why_inexact = source.why_inexact
        if tiling.temporal_overlap is not None:
            self._why_inexact = source.why_inexact or f"temporal_overlap {tiling.temporal_overlap}"
        self._has_suspected_a_shortage = False
        self._notices = sorted([*source.notices, *overlap_notices], key=lambda notice: notice.is_warning)

        with abilities.own_settings(compute.device):
            machine = compute.machine()
            machine = replace(machine, pinned_copies=machine.pinned_copies and provider.allows_pinning)
            request = request_for(source, self.sink, tiling, machine, at_most)
            reservation = Reservation(request, machine, provider, source, compute.weights, self.sink.folders)
        self._request = reservation.request
        self.result_folder = reservation.result_folder  # where the result lies in a file, if it does
        self._memory = reservation.memory
        self.plan = self._for_the_user(reservation.plan)

    def _for_the_user(self, plan: Plan) -> Plan:
        """Add what the planner does not know: the source's notices and why it is inexact, the sink's host memory,
        and the work that is saved over the whole batch."""
        notices = [*self._notices, *plan.notices]
        if self.result_folder:
            notices.append(mapped.note_on(self.result_folder))
        return replace(
            plan.with_notices(*notices),
            host_bytes=plan.host_bytes + self.sink.held_bytes,
            why_inexact=self._why_inexact,
            saved_share=self._saved_share(plan),
        )

    def _plan_without_the_sink(self) -> Plan:
        """Return the plan with its host memory as the planner counts it, which leaves out the sink's."""
        return replace(self.plan, host_bytes=self.plan.host_bytes - self.sink.held_bytes)

    def _groups(self) -> list[range]:
        """Return the batch items in the groups that run together."""
        size = self._request.lockstep_items
        return [self.source.items[first : first + size] for first in range(0, self.source.batch, size)]

    def _saved_share(self, plan: Plan) -> float:
        """Average the saved work over the batch. The plan itself counts only the frames that repeat in every item."""
        counts = collections.Counter(map(self.source.repeated_in_all, self._groups()))
        if len(counts) == 1:
            return plan.saved_share
        shares = {frames: replace(plan.request, repeated_frames=frames).saved_share for frames in counts}
        return sum(shares[frames] * count for frames, count in counts.items()) / counts.total()

    @property
    def output_bytes(self) -> int:
        return math.prod(self.source.output_shape) * self._request.output.itemsize

    def run(
        self, progress: Progress | None = None, on_plan: OnPlan | None = None, on_frame: OnFrame | None = None
    ) -> Tensor:
        """Run the job and return its whole result."""
        output = self._whole_output()
        first_frame = self.source.box[0].start

        def part_of_the_output(item: int, lo: int, hi: int) -> Tensor:
            return output[item : item + 1, lo - first_frame : hi - first_frame]

        try:
            for _ in self._slabs(part_of_the_output, progress, on_plan, on_frame):
                pass
            return output
        finally:
            output = None  # type: ignore[assignment]  # or a traceback would hold it

    def stream(
        self, progress: Progress | None = None, on_plan: OnPlan | None = None, on_frame: OnFrame | None = None
    ) -> Generator[Tensor, None, None]:
        """Run the job and yield its result in slabs of frames, in order."""
        assert self.sink.dtype is not None
        narrower = min(self.sink.dtype, self.compute.dtype, key=lambda dtype: dtype.itemsize)

        def new_slab(_: int, lo: int, hi: int) -> Tensor:
            return self._empty(self._request.lockstep_items, hi - lo, narrower if self.plan.stretch_frames else None)

        with closing(self._slabs(new_slab, progress, on_plan, on_frame)) as slabs:
            for slab in slabs:
                if self.plan.stretch_frames:  # in copies, so that the caller does not hold it during the next stretch
                    yield from map(self._copied, slab.split(stretches.HANDED_FRAMES, dim=1))
                else:
                    yield slab
                del slab

    def _empty(self, batch: int, frames: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate [B, T, H, W, C] for so much of the result, in the memory order that its users expect."""
        _, _, height, width, channels = self.source.output_shape
        dtype = dtype or self.sink.dtype
        assert dtype is not None
        if self.source.channels_first:
            return self._allocated((batch, channels, frames, height, width), dtype).movedim(1, 4)
        return self._allocated((batch, frames, height, width, channels), dtype)

    def _allocated(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.result_folder:
            return mapped.empty(shape, dtype, self.result_folder)
        return torch.empty(shape, dtype=dtype, device=self.sink.device)

    def _copied(self, frames: Tensor) -> Tensor:
        """Return a copy of these frames in the sink's dtype. A dry run only allocates it."""
        result = self._empty(*frames.shape[:2])
        return result if self.compute.device.type == "meta" else result.copy_(frames)

    def _whole_output(self) -> Tensor:
        """Allocate the result. If that fails, free what can be freed and try once more, and then try a file."""
        for is_retry in False, True:
            if is_retry:
                self._free_memory(Shortage.HOST)
            try:
                return self._empty(self.source.batch, self.source.frames)
            except (RuntimeError, MemoryError) as error:
                if (shortage := shortage_in(error)) is None:
                    raise
        if shortage is Shortage.HOST and self.sink.folders:  # a limit on the process, or on Windows' page file
            self.result_folder = mapped.folder_for(self.output_bytes, self.sink.folders)
            self.plan = self.plan.with_notices(*self.plan.notices, mapped.note_on(self.result_folder))
            return self._empty(self.source.batch, self.source.frames)
        cause = f"The result takes {gib_text(self.output_bytes)}, and there is not that much"
        if shortage is Shortage.HOST:
            raise BudgetError(f"{cause} host memory.", self.source.too_long_remedy)
        raise DeviceFullError(f"{cause} memory on {self.sink.device}.", self.source.too_long_remedy)

    def _slabs(
        self, allocate: AllocateForItem, progress: Progress | None, on_plan: OnPlan | None, on_frame: OnFrame | None
    ) -> Generator[Tensor, None, None]:
        """Yield each finished slab. If memory runs out, go on from the last finished frame with a smaller plan."""
        if on_plan:
            on_plan(self.plan)
        job_progress = JobProgress(progress)
        time, rows, columns = self.source.box
        groups = self._groups()
        frames = self.source.frames
        for number, items in enumerate(groups):
            next_frame = time.start
            while next_frame < time.stop:
                plan = self.plan_for(items, (slice(next_frame, time.stop), rows, columns))
                frames_done_after = number * frames + plan.request.box[0].stop - time.start
                report = job_progress.up_to(frames_done_after, len(groups) * frames)
                attempt = self._attempt(plan, items, allocate, report, on_frame)
                with closing(self._until_memory_runs_out(attempt, on_plan)) as slabs:
                    for finished in slabs:
                        check_finite(finished, plan.machine)
                        next_frame = finished.first_frame + finished.slab.shape[1]
                        yield finished.slab
                        del finished

    def _until_memory_runs_out(
        self, attempt: Generator[_Piece, None, None], on_plan: OnPlan | None
    ) -> Generator[_Piece, None, None]:
        """Yield what an attempt yields. If memory runs out, end early, with a smaller plan for the next attempt."""
        try:
            yield from attempt
            return
        except Exception as error:
            shortage = shortage_in(error)
            if shortage is None or (shortage is Shortage.SUSPECTED and self._has_suspected_a_shortage):
                raise
            self._has_suspected_a_shortage |= shortage is Shortage.SUSPECTED
            reason = str(error).split("\n")[0][:200]
        # Only now, outside the handler, are the failed tile's tensors released.
        self._free_memory(shortage)
        self._shrink_plan(shortage, reason)
        if on_plan:
            on_plan(self.plan)

    def plan_for(self, items: range, rest: Box) -> Plan:
        """Return the plan that runs the part `rest` of these batch items, or its first stretch."""
        repeated_frames = self.source.repeated_in_all(items)
        if repeated_frames == self._request.repeated_frames:
            repeated_frames = self.plan.request.repeated_frames  # the planner may have given them up, to save memory
        return policy.for_the_rest(self._plan_without_the_sink(), rest, repeated_frames)

    def _attempt(
        self, plan: Plan, items: range, allocate: AllocateForItem, progress: Progress, on_frame: OnFrame | None
    ) -> Generator[Finished, None, None]:
        """Run a plan on these batch items, and yield each slab."""
        source = self.source
        readers = [source.reader(item, plan.dtype, plan.graph.frame_times.get(0)) for item in items]
        bindings = self._bindings(plan, items)
        place = items.start - source.items.start
        yield from executor.run(plan, bindings, readers, lambda lo, hi: allocate(place, lo, hi), progress, on_frame)

    def _bindings(self, plan: Plan, items: range) -> Bindings:
        """Return the weights and the settings for these batch items. Stale prepared weights are dropped first."""
        weights = self.compute.weights
        if plan.machine.is_cpu and plan.prepared_bytes and not self._has_checked_the_weights:
            weights.drop_stale_preparations()
            self._has_checked_the_weights = True
        noises = self.source.noises[items.start : items.stop]
        return Bindings(weights.tensor, asdict(self.source.conditioning), weights.prepared, noises)

    def _free_memory(self, shortage: Shortage) -> None:
        """Drop the prepared weights and the allocator's cache, and ask for host memory if that is what ran out."""
        self.compute.weights.prepared.clear()
        release_cache(self.compute.device)
        if shortage is Shortage.HOST:
            self.provider.release_host_memory(self.plan.host_bytes)

    def _shrink_plan(self, shortage: Shortage, reason: str) -> None:
        """Replace the plan by one that takes less of the memory that ran out, or raise if there is none."""
        in_host_memory = shortage is Shortage.HOST and self.plan.machine.separate_memory
        shrunk = policy.shrink(self._plan_without_the_sink(), self._memory, in_host_memory)
        if shrunk is None and in_host_memory:
            raise BudgetError(f"Host memory ran out even with the leanest plan ({reason}).", "Close other programs.")
        if shrunk is None:
            raise DeviceFullError(
                f"{self.plan.device} ran out of memory even with the smallest tiles ({reason}).",
                "Close other programs, or use a smaller clip or another device.",
            )
        smaller, self._memory = shrunk
        logging.warning("Tiled Video VAE: %s", *smaller.notes)
        self.plan = self._for_the_user(smaller)


def check_finite(finished: Finished, machine: Machine) -> None:
    """Raise a `PrecisionError` if a slab of the result holds NaN or infinity."""
    first_frame, slab, is_finite = finished
    if is_finite and slab.dtype != torch.float16:  # which may have overflowed on its way
        return
    if machine.is_dry or not slab.numel() or (bad := first_bad_frame(slab, 1)) is None:
        return
    if machine.itemsize >= 4:
        remedy = "The weights may be damaged, or the input far out of range."
    elif machine.dtype == torch.float16 and machine.has_bfloat16:
        remedy = "Try the precision bfloat16 or float32."
    else:
        remedy = "Try the precision float32."
    raise PrecisionError(
        f"The input is finite, but the VAE made NaN or infinity in {machine.dtype}, first in frame "
        f"{first_frame + bad} of its output.",
        remedy,
    )
