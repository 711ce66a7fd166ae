"""One encode or decode: getting its plan and its memory, running it, and surviving a shortage."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import BudgetError, PrecisionError
from ..tiling.device import abilities, probe
from ..tiling.device.machine import Machine
from ..tiling.device.memory import GIB, Memory, gib_text, is_out_of_memory, release_cache, shares_host_memory
from ..tiling.graph.span import whole
from ..tiling.planning import planner
from ..tiling.planning.plan import Plan
from ..tiling.planning.request import Request
from ..tiling.running import executor
from ..tiling.running.executor import Bindings, Progress
from ..tiling.settings import OVERLAP_TILE_FRAMES, Tiling
from .lender import Lender
from .source import MAX_FRAMES, MAX_SIDE_PIXELS, Sink, Source, first_bad_frame
from .weights import Weights

ONE_TILE = Tiling(tile_frames=MAX_FRAMES, tile_size=MAX_SIDE_PIXELS)  # the untiled run, where it fits
_STREAM_SLAB_FRAMES = 64  # pixel frames
_RETRY_SHARES = 0.6, 0.95  # of the working memory that turned out not to fit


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
        self.engine, self.source = engine, source
        self.sink = sink._replace(device=sink.device or source.device, dtype=sink.dtype or source.dtype)
        self._together = source.batch if sink.stream and sink.lockstep else 1
        overlap, note = source.overlap(tiling.temporal_overlap)
        self._notes = tuple(filter(None, [*source.notes, note]))
        request = self._request(tiling, overlap, at_most)

        machine = abilities.describe(engine.device, engine.dtype, engine.optional_kernels)
        plan = self._try(request, machine, lender.offer())
        if plan is None and lender.release_host_memory():
            plan = self._try(request, machine, lender.offer())
        if plan and (lent := lender.lend(plan.working_bytes + request.output_device_bytes)):
            plan = self._try(request, replace(machine, weights_resident=lender.weights_resident), lent, plan)
        if plan is None:
            raise self._refusal(request, replace(machine, weights_resident=lender.weights_resident))
        self.plan = plan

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
        _, frames, height, width, _ = source.output_shape
        return Request(
            source.graph,
            whole((frames, height, width)),
            layout.space_ratio,
            budget_bytes=(tiling.memory_gib or math.inf) * GIB,
            tile_frames=tiling.tile_frames or (None if overlap is None else OVERLAP_TILE_FRAMES),
            tile_side=tiling.tile_size and max(1, tiling.tile_size // layout.space_ratio),
            at_most=at_most,
            overlap=overlap,
            slab_frames=_STREAM_SLAB_FRAMES // layout.time_ratio if sink.stream else None,
            streams=self._together,
            output_host_bytes=self.output_bytes if sink.device.type == "cpu" else 0,
            output_device_bytes=self.output_bytes if on_device(sink.device) and not sink.stream else 0,
            input_copy_bytes=source.copy_bytes * self._together,
            input_frame_bytes=source.frame_bytes,
            input_element_bytes=on_device(input_device)
            * source.tile_copies
            * max(4, self.engine.dtype.itemsize, source.dtype.itemsize),
        )

    def _try(self, request: Request, machine: Machine, memory: Memory, earlier: Plan | None = None) -> Plan | None:
        """An `earlier` plan stands if it still fits, and nothing new is known of the machine."""
        held = self.engine.weights.prepared.held_bytes * machine.is_cpu  # it is used again, or dropped
        self._memory = memory = replace(memory, device_bytes=memory.device_bytes + held)
        machine = probe.measured_for(request.graph, machine, min(request.budget_bytes, memory.device_bytes))
        if (
            earlier
            and earlier.machine == machine
            and earlier.working_bytes + request.output_device_bytes <= memory.device_bytes
        ):
            return earlier
        plan = planner.plan(request, machine, memory)
        return plan and replace(plan, notes=(*self._notes, *plan.notes))

    def _refusal(self, request: Request, machine: Machine) -> BudgetError:
        source, memory = self.source, self._memory
        lean = planner.smallest(request, machine, memory.host_bytes)
        if lean is None:
            held = "" if self.sink.stream else f", of which the result alone takes {gib_text(self.output_bytes)}"
            return BudgetError(
                f"This {source.verb} needs more than the {gib_text(memory.host_bytes)} of host memory that is "
                f"free{held}. {source.too_long_remedy}"
            )
        least = gib_text(lean.working_bytes + 2)
        room = memory.device_bytes + memory.reclaimable_bytes + memory.reserve_bytes - request.output_device_bytes
        if request.budget_bytes <= room:
            return BudgetError(
                f"No plan for this {source.verb} fits in memory_gib = {request.budget_bytes / GIB:g}. The smallest "
                f"that works is {least}: raise it, or leave it automatic."
            )
        return BudgetError(
            f"This {source.verb} needs at least {least} of working memory, but {machine.device} has only "
            f"{gib_text(room)} free. Close other programs, or use a smaller clip or another device. "
            + (source.too_long_remedy if machine.is_cpu else "")
        )

    def _empty(self, batch: int, frames: int) -> Tensor:
        _, _, height, width, channels = self.source.output_shape
        dtype, device = self.sink.dtype, self.sink.device
        if self.source.channels_first:
            return torch.empty(batch, channels, frames, height, width, dtype=dtype, device=device).movedim(1, 4)
        return torch.empty(batch, frames, height, width, channels, dtype=dtype, device=device)

    def run(self, progress: Progress | None = None, on_plan: Callable[[Plan], None] | None = None) -> Tensor:
        output = self._empty(self.source.batch, self.source.frames)
        try:
            for _ in self._slabs(lambda item, lo, hi: output[item : item + 1, lo:hi], progress, on_plan):
                pass
            return output
        finally:
            output = None  # type: ignore[assignment]  # or a traceback would hold it

    def stream(
        self, progress: Progress | None = None, on_plan: Callable[[Plan], None] | None = None
    ) -> Generator[Tensor, None, None]:
        return self._slabs(lambda _, lo, hi: self._empty(self._together, hi - lo), progress, on_plan)

    def _slabs(
        self,
        allocate: Callable[[int, int, int], Tensor],
        progress: Progress | None,
        on_plan: Callable[[Plan], None] | None,
    ) -> Generator[Tensor, None, None]:
        """If memory runs out, go on from the last finished frame with a smaller plan."""
        if on_plan:
            on_plan(self.plan)
        for first in range(0, self.source.batch, self._together):
            plan, done_frames = self.plan, 0
            while done_frames < self.source.frames:
                try:
                    with closing(self._attempt(plan, first, allocate, progress)) as slabs:
                        for lo, slab in slabs:
                            self._check_finite(lo, slab)
                            done_frames = lo + slab.shape[1]
                            yield slab
                    continue
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    reason = str(error).split("\n")[0][:200]
                # Only now, outside the handler, are the failed tile's tensors released.
                self.engine.weights.prepared.clear()
                release_cache(self.engine.device)
                self.plan = self._smaller(reason)
                if on_plan:
                    on_plan(self.plan)
                _, rows, columns = self.plan.request.box
                rest = replace(self.plan.request, box=(slice(done_frames, self.source.frames), rows, columns))
                plan = (done_frames and planner.plan(rest, self.plan.machine, self._memory)) or replace(
                    self.plan, request=rest
                )

    def _attempt(
        self, plan: Plan, first: int, allocate: Callable[[int, int, int], Tensor], progress: Progress | None
    ) -> Generator[tuple[int, Tensor], None, None]:
        """Run the batch items from `first` on that go together."""
        source, weights, groups = self.source, self.engine.weights, self.source.batch // self._together

        def report(done: int, total: int) -> None:
            if progress:
                progress(first // self._together * total + done, groups * total)

        readers = [source.reader(item, plan.dtype) for item in range(first, first + self._together)]
        bindings = Bindings(weights.tensor, asdict(source.conditioning), weights.prepared)
        return executor.run(plan, bindings, readers, lambda lo, hi: allocate(first, lo, hi), report)

    def _smaller(self, reason: str) -> Plan:
        plan = self.plan
        memory = replace(self._memory, reclaimable_bytes=0)  # not measured again: the output is allocated by now
        for share in _RETRY_SHARES:
            less = replace(plan.request, budget_bytes=plan.working_bytes * share, at_most=True)
            smaller = planner.plan(less, plan.machine, memory)
            if smaller and smaller.working_bytes <= less.budget_bytes:
                note = f"Memory ran out with a plan of {gib_text(plan.working_bytes)}, so the tiles were made smaller."
                logging.warning("Tiled Video VAE: %s", note)
                return replace(smaller, notes=(*self._notes, note))
        raise BudgetError(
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
