"""One encode or decode: making its request, running its plan, and surviving a shortage."""

import collections
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import BudgetError, PrecisionError
from ..tiling.device import abilities
from ..tiling.device.memory import GIB, Memory, gib_text, release_cache, shares_host_memory
from ..tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ..tiling.graph.span import Box, extent
from ..tiling.planning import planner, stretches
from ..tiling.planning.plan import Plan
from ..tiling.planning.request import Request
from ..tiling.running import executor
from ..tiling.running.executor import Bindings, OnFrame, Progress
from ..tiling.settings import Tiling, overlap_tile_frames
from .agreement import agree
from .lender import Lender
from .meter import Meter
from .source import MAX_FRAMES, MAX_SIDE_PIXELS, Sink, Source, first_bad_frame
from .weights import Weights

ONE_TILE = Tiling(tile_frames=MAX_FRAMES, tile_size=MAX_SIDE_PIXELS)  # the untiled run, where it fits
_SLAB_FRAMES, _SHORT_SLAB_FRAMES = 64, 16  # pixel frames
_RETRY_SHARES = 0.6, 0.95  # of the memory that turned out not to fit


class Engine(NamedTuple):
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    optional_kernels: bool


class Job:
    """Results are [B, T, H, W, C]. `plan` is the one that will run, and afterwards the one that ran."""

    def __init__(
        self, engine: Engine, source: Source, sink: Sink, tiling: Tiling, lender: Lender, at_most: bool
    ) -> None:
        self.engine, self.source, self.lender = engine, source, lender
        self.sink = sink._replace(device=sink.device or source.device, dtype=sink.dtype or source.dtype)
        self._together = source.batch if sink.stream and sink.lockstep else 1
        self._repeated_in_all = self._repeated_in(source.items)
        overlap, note = source.overlap(tiling.temporal_overlap)
        self._warnings = tuple(filter(None, [*source.warnings, note]))
        request = self._request(tiling, overlap, at_most)

        with abilities.own_settings(engine.device):
            machine = abilities.describe(engine.device, engine.dtype, engine.optional_kernels)
            machine = replace(machine, pinned_copies=machine.pinned_copies and lender.allows_pinning)
            reused_bytes = engine.weights.prepared.held_bytes * machine.is_cpu
            plan, self._memory = agree(request, machine, lender, source, reused_bytes)
        self.plan = self._as_told(plan, *plan.notes)

    def _as_told(self, plan: Plan, *notes: str) -> Plan:
        host_bytes, departure = plan.host_bytes + self.sink.held_bytes, self.source.departure
        warnings = *self._warnings, *notes[-1:] * plan.overdrawn
        notes = *self.source.notes, *self._warnings, *notes
        return replace(
            plan,
            notes=notes,
            warnings=warnings,
            host_bytes=host_bytes,
            departure=departure,
            saved_share=self._saved_share(plan),
        )

    @property
    def output_bytes(self) -> int:
        assert self.sink.dtype is not None
        return math.prod(self.source.output_shape) * self.sink.dtype.itemsize

    def _request(self, tiling: Tiling, overlap: int | None, at_most: bool) -> Request:
        source, sink, layout, device = self.source, self.sink, self.source.layout, self.engine.device
        assert sink.device is not None

        def on_device(other: torch.device) -> bool:
            return other.type == device.type or (shares_host_memory(other) and shares_host_memory(device))

        # A placeholder on `meta` stands for an input in host memory.
        input_device = torch.device("cpu") if source.device.type == "meta" else source.device
        copy_itemsize = max(4, self.engine.dtype.itemsize, source.dtype.itemsize)
        return Request(
            source.graph,
            source.box,
            layout.space_ratio,
            repeated_frames=self._repeated_in_all,
            budget_bytes=(tiling.memory_gib or math.inf) * GIB,
            host_budget_bytes=(tiling.host_gib or math.inf) * GIB,
            tile_frames=tiling.tile_frames or (None if overlap is None else overlap_tile_frames(overlap)),
            tile_side=tiling.tile_size and max(1, tiling.tile_size // layout.space_ratio),
            at_most=at_most,
            overlap=overlap,
            slab_frames=max(2, _SLAB_FRAMES // layout.time_ratio) if sink.stream else None,
            short_slab_frames=max(2, _SHORT_SLAB_FRAMES // layout.time_ratio),
            progressive=sink.progressive,
            streams=self._together,
            output_frame_bytes=self.output_bytes // (source.batch * source.frames),
            output_itemsize=self.output_bytes // math.prod(source.output_shape),
            sink_bytes=sink.held_bytes,
            output_host_bytes=self.output_bytes if sink.device.type == "cpu" else 0,
            output_device_bytes=self.output_bytes if on_device(sink.device) and not sink.stream else 0,
            input_copy_bytes=source.copy_bytes * self._together,
            input_frame_bytes=source.frame_bytes,
            input_copies=source.tile_copies,
            input_element_bytes=copy_itemsize if on_device(input_device) else 0,
        )

    def _repeated_in(self, items: range) -> frozenset[int]:
        """The frames that equal the one before in all these batch items."""
        return frozenset.intersection(*map(self.source.repeated_frames, items))

    def _group(self, number: int) -> range:
        """The batch items that run together."""
        return self.source.items[number * self._together : (number + 1) * self._together]

    def _saved_share(self, plan: Plan) -> float:
        """Over the whole batch. The plan itself leaves out only the frames that repeat in every item."""
        groups = range(self.source.batch // self._together)
        counts = collections.Counter(self._repeated_in(self._group(number)) for number in groups)
        if len(counts) == 1:
            return plan.saved_share
        shares = {frames: replace(plan.request, repeated_frames=frames).saved_share for frames in counts}
        return sum(shares[frames] * count for frames, count in counts.items()) / len(groups)

    def _empty(self, batch: int, frames: int, dtype: torch.dtype | None = None) -> Tensor:
        _, _, height, width, channels = self.source.output_shape
        dtype, device = dtype or self.sink.dtype, self.sink.device
        if self.source.channels_first:
            return torch.empty(batch, channels, frames, height, width, dtype=dtype, device=device).movedim(1, 4)
        return torch.empty(batch, frames, height, width, channels, dtype=dtype, device=device)

    def _whole_output(self) -> Tensor:
        for again in False, True:
            if again:
                self._release(Shortage.HOST)
            try:
                return self._empty(self.source.batch, self.source.frames)
            except (RuntimeError, MemoryError) as error:
                if (shortage := shortage_in(error)) is None:
                    raise
        place = "host memory" if shortage is Shortage.HOST else f"memory on {self.sink.device}"
        raise (BudgetError if shortage is Shortage.HOST else DeviceFullError)(
            f"The result takes {gib_text(self.output_bytes)}, and there is not that much {place}. "
            + self.source.too_long_remedy
        )

    def _release(self, shortage: Shortage) -> None:
        self.engine.weights.prepared.clear()
        release_cache(self.engine.device)
        if shortage is Shortage.HOST:
            self.lender.release_host_memory(self.plan.host_bytes)

    def run(
        self,
        progress: Progress | None = None,
        on_plan: Callable[[Plan], None] | None = None,
        on_frame: OnFrame | None = None,
    ) -> Tensor:
        output, first = self._whole_output(), self.source.box[0].start
        try:
            for _ in self._slabs(
                lambda item, lo, hi: output[item : item + 1, lo - first : hi - first], progress, on_plan, on_frame
            ):
                pass
            return output
        finally:
            output = None  # type: ignore[assignment]  # or a traceback would hold it

    def stream(
        self,
        progress: Progress | None = None,
        on_plan: Callable[[Plan], None] | None = None,
        on_frame: OnFrame | None = None,
    ) -> Generator[Tensor, None, None]:
        assert self.sink.dtype is not None
        narrow = min(self.sink.dtype, self.engine.dtype, key=lambda dtype: dtype.itemsize)

        def allocate(_: int, lo: int, hi: int) -> Tensor:
            return self._empty(self._together, hi - lo, narrow if self.plan.stretch_frames else None)

        with closing(self._slabs(allocate, progress, on_plan, on_frame)) as slabs:
            for slab in slabs:
                if self.plan.stretch_frames:  # in copies, so that the caller does not hold it during the next one
                    yield from map(self._copied, slab.split(stretches.HANDED_FRAMES, dim=1))
                else:
                    yield slab
                del slab

    def _copied(self, frames: Tensor) -> Tensor:
        result = self._empty(*frames.shape[:2])
        return result if self.engine.device.type == "meta" else result.copy_(frames)

    def _slabs(
        self,
        allocate: Callable[[int, int, int], Tensor],
        progress: Progress | None,
        on_plan: Callable[[Plan], None] | None,
        on_frame: OnFrame | None,
    ) -> Generator[Tensor, None, None]:
        """If memory runs out, go on from the last finished frame with a smaller plan."""
        if on_plan:
            on_plan(self.plan)
        meter, suspected, (time, rows, columns) = Meter(progress), False, self.source.box
        groups, frames = self.source.batch // self._together, self.source.frames
        for group in range(groups):
            next_frame = time.start
            while next_frame < time.stop:
                plan = self._plan_for(self._group(group), (slice(next_frame, time.stop), rows, columns))
                report = meter.up_to(group * frames + plan.request.box[0].stop - time.start, groups * frames)
                try:
                    with closing(self._attempt(plan, group * self._together, allocate, report, on_frame)) as slabs:
                        for lo, slab in slabs:
                            self._check_finite(lo, slab)
                            next_frame = lo + slab.shape[1]
                            yield slab
                            del slab
                    continue
                except Exception as error:
                    shortage = shortage_in(error)
                    if shortage is None or (shortage is Shortage.SUSPECTED and suspected):
                        raise
                    reason, suspected = str(error).split("\n")[0][:200], suspected or shortage is Shortage.SUSPECTED
                # Only now, outside the handler, are the failed tile's tensors released.
                self._release(shortage)
                self.plan = self._smaller(shortage, reason)
                if on_plan:
                    on_plan(self.plan)

    def _plan_for(self, items: range, rest: Box) -> Plan:
        """For what is left of these batch items, or for its first stretch, within the memory of `plan`."""
        plan, request = self.plan, self.plan.request
        repeated_frames = self._repeated_in(items)
        if repeated_frames == self._repeated_in_all:
            repeated_frames = request.repeated_frames  # the planner may have given them up, for lack of memory
        if plan.stretch_frames:
            rest = next(stretches.stretches(rest, plan.stretch_frames))
        elif rest == request.box and repeated_frames == request.repeated_frames:
            return plan
        own = replace(request, box=rest, budget_bytes=plan.working_bytes + 2)
        if not plan.stretch_frames and self.sink.stream:
            own = replace(own, output_host_bytes=own.output_host_bytes * extent(rest[0]) // extent(request.box[0]))
        memory = Memory(host_bytes=plan.host_bytes - self.sink.held_bytes + 2)
        found = planner.plan(replace(own, repeated_frames=repeated_frames), plan.machine, memory)
        return found or replace(plan, request=own)

    def _attempt(
        self,
        plan: Plan,
        first: int,
        allocate: Callable[[int, int, int], Tensor],
        progress: Progress,
        on_frame: OnFrame | None,
    ) -> Generator[tuple[int, Tensor], None, None]:
        """Run the batch items from `first` on that go together."""
        source, weights = self.source, self.engine.weights
        items = source.items[first : first + self._together]
        readers = [source.reader(item, plan.dtype, plan.graph.frame_times.get(0)) for item in items]
        noises = source.noises[items.start : items.stop]
        bindings = Bindings(weights.tensor, asdict(source.conditioning), weights.prepared, noises)
        return executor.run(plan, bindings, readers, lambda lo, hi: allocate(first, lo, hi), progress, on_frame)

    def _smaller(self, shortage: Shortage, reason: str) -> Plan:
        """With less of what ran out. What is free is not measured again: the output is allocated by now."""
        plan = replace(self.plan, host_bytes=self.plan.host_bytes - self.sink.held_bytes)
        request = replace(plan.request, at_most=True)
        parks_less = shortage is Shortage.HOST and plan.machine.separate_memory
        output_bytes = 0 if request.slab_frames else request.output_host_bytes
        room_bytes = max(self._memory.device_bytes, plan.working_bytes + request.output_device_bytes)
        for share in _RETRY_SHARES:
            if parks_less:
                less, host_bytes = request, output_bytes + share * (plan.host_bytes - output_bytes)
            else:
                less = replace(request, budget_bytes=plan.working_bytes * share)
                host_bytes = max(self._memory.host_bytes, plan.host_bytes)
            memory = replace(self._memory, device_bytes=room_bytes, host_bytes=host_bytes, reclaimable_bytes=0)
            smaller = planner.plan(less, plan.machine, memory)
            if smaller and (
                smaller.host_bytes < plan.host_bytes if parks_less else smaller.working_bytes <= less.budget_bytes
            ):
                note = f"Memory ran out with a plan of {gib_text(plan.working_bytes)}, so the tiles were made smaller."
                if parks_less:
                    note = f"Host memory ran out with a plan of {gib_text(plan.host_bytes)} there, so less is parked."
                logging.warning("Tiled Video VAE: %s", note)
                self._memory = memory
                return self._as_told(replace(smaller, stretch_frames=plan.stretch_frames), note)
        if parks_less:
            raise BudgetError(f"Host memory ran out even with the leanest plan ({reason}). Close other programs.")
        raise DeviceFullError(
            f"{plan.device} ran out of memory even with the smallest tiles ({reason}). "
            "Close other programs, or use a smaller clip or another device."
        )

    def _check_finite(self, first_frame: int, slab: Tensor) -> None:
        machine = self.plan.machine
        if machine.device.type != "meta" and (bad := first_bad_frame(slab, 1)) is not None:
            remedy = "The weights may be damaged, or the input far out of range."
            if machine.itemsize < 4:
                wider = "bfloat16 or float32" if machine.dtype == torch.float16 and machine.has_bfloat16 else "float32"
                remedy = f"Try the precision {wider}."
            raise PrecisionError(
                f"The input is finite, but the VAE made NaN or infinity in {machine.dtype}, first in frame "
                f"{first_frame + bad} of its output. {remedy}"
            )
