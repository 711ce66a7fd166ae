"""One encode or decode: planning it within the memory there is, running it, and surviving a shortage."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..tiling import executor
from ..tiling.devices import (
    GIB,
    check_backend,
    free_bytes,
    free_host_bytes,
    gib_text,
    is_out_of_memory,
    release_cache,
    shares_host_memory,
)
from ..tiling.errors import BudgetError, InputError, PrecisionError
from ..tiling.executor import Progress, Source
from ..tiling.fast_paths import with_cpu_convs, with_still_convs
from ..tiling.graph import Graph
from ..tiling.plan import OVERLAP_TILE_FRAMES, Plan, Tiling
from ..tiling.planner import GOOD_ENOUGH, Planner, Task

if TYPE_CHECKING:
    from .video_vae import VideoVAE

MAX_FRAMES = 100_000
MAX_SIDE_PIXELS = 16_384
ONE_TILE = Tiling(tile_frames=MAX_FRAMES, tile_size=MAX_SIDE_PIXELS)  # the untiled run, where it fits
_STREAM_SLAB_FRAMES = 64  # pixel frames
_RETRY_SHARE = 0.6  # of the working memory that turned out not to fit


def check_size(frames: int, height: int, width: int) -> None:
    if frames > MAX_FRAMES or max(height, width) > MAX_SIDE_PIXELS:
        raise InputError(
            f"A clip of {frames} frames of {width} x {height} pixels is past the limits of {MAX_FRAMES:,} frames and "
            f"{MAX_SIDE_PIXELS:,} pixels a side. Split it or scale it down."
        )


def first_bad_frame(clip: Tensor, time_axis: int) -> int | None:
    """The first frame that holds NaN or infinity. It makes no copy of the clip."""
    if clip.is_meta or not clip.is_floating_point():
        return None
    others = [axis for axis in range(clip.ndim) if axis != time_axis]
    bad = (~(clip.amin(others).isfinite() & clip.amax(others).isfinite())).nonzero()
    return int(bad[0]) if len(bad) else None


class Job(ABC):
    """Results are [B, T, H, W, C], in `dtype` on `device`."""

    verb: str
    too_long_remedy: str

    def __init__(
        self, vae: "VideoVAE", graph: Graph, batch: int, device: torch.device, dtype: torch.dtype, stream: bool
    ) -> None:
        self.vae, self.batch, self.device, self.dtype, self.streamed = vae, batch, device, dtype, stream
        check_backend(vae.device)
        self.graph = with_still_convs(graph)
        self.lockstep = stream  # a stream carries all batch items at once, or else one after another
        self.frames = graph.sizes[-1][0]  # that the caller gets
        self.notes = list(vae.layout.assumptions)
        self.input_copy_bytes = self.input_frame_bytes = 0  # host memory that the source holds: see `Task`
        self.plan_used: Plan | None = None  # differs from the plan given if memory ran out
        self.weights_resident = True  # on the compute device
        self._last_request = Tiling(), math.inf, math.inf  # with the free bytes of the device and of the host
        self._planners: dict[tuple[object, ...], Planner] = {}

    @abstractmethod
    def source(self, item: int) -> Source:
        """The input of one batch item."""

    def overlap(self, tiling: Tiling) -> tuple[int | None, str | None]:
        """The temporal overlap that applies, and what to tell the user about it."""
        return None, None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, *self.graph.sizes[-1], self.graph.channels[-1]

    @property
    def output_bytes(self) -> int:
        return math.prod(self.output_shape) * self.dtype.itemsize

    def plan(self, tiling: Tiling, device_bytes: float | None = None, at_most: bool = False) -> Plan:
        """`device_bytes` is what the device has free, by default as measured now. With `at_most`, the tile sizes
        are only upper limits."""
        host_bytes = math.inf if self.vae.device.type == "meta" else free_host_bytes()
        room = (free_bytes(self.vae.device) if device_bytes is None else device_bytes) - self._output_device_bytes()
        self._last_request = tiling, room, host_bytes
        return self._plan_within(tiling, room, host_bytes, at_most)

    def _plan_within(self, tiling: Tiling, room: float, host_bytes: float, at_most: bool) -> Plan:
        vae, asked = self.vae, (tiling.memory_gib or math.inf) * GIB
        # Winograd's weights may take half of the free memory. If no plan fits beside them, do without.
        for weight_room in (min(room, host_bytes) / 2, -1):
            graph = with_cpu_convs(self.graph, vae.device, vae.dtype, weight_room, min(asked, room / 2))
            pending = self._pending_bytes(graph)
            for limits in sorted({at_most, True}):
                planner = self._planner(graph, tiling, limits)
                if plan := self._choose(planner, min(asked, room - pending), host_bytes):
                    notes = [*self.notes, self.overlap(tiling)[1]]
                    if limits and not at_most:
                        notes.append("The tiles asked for do not fit in memory, so smaller ones are used.")
                    return replace(plan, notes=tuple(filter(None, notes)))
        raise self._refusal(planner, asked, room - pending, host_bytes)

    def device_bytes(self, plan: Plan) -> int:
        """All that running `plan` will allocate on the compute device."""
        return plan.working_bytes + self._pending_bytes(plan.graph) + self._output_device_bytes()

    def _pending_bytes(self, graph: Graph) -> int:
        return sum(weight.elements for weight in graph.weights() if weight.pending) * self.vae.dtype.itemsize

    def _output_device_bytes(self) -> int:
        same_memory = self.device.type == self.vae.device.type or all(
            map(shares_host_memory, (self.device, self.vae.device))
        )
        return self.output_bytes if same_memory and not self.streamed else 0

    def _planner(self, graph: Graph, tiling: Tiling, at_most: bool) -> Planner:
        layout, (overlap, _) = self.vae.layout, self.overlap(tiling)
        frames = tiling.tile_frames or (None if overlap is None else OVERLAP_TILE_FRAMES)
        side = tiling.tile_size and max(1, tiling.tile_size // layout.space_ratio)
        at_most = at_most and bool(frames or side)
        kernels = tuple((type(op), getattr(op, "rows", 0)) for op in graph.ops.values())
        key = (kernels, frames, side, overlap, at_most, self.weights_resident)
        if key not in self._planners:
            task = Task(
                graph,
                self.vae.device,
                self.vae.dtype,
                layout.space_ratio,
                tile_frames=frames,
                tile_side=side,
                at_most=at_most,
                overlap=overlap,
                slab_frames=_STREAM_SLAB_FRAMES // layout.time_ratio if self.streamed else None,
                weights_resident=self.weights_resident,
                streams=self.batch if self.lockstep else 1,
                output_bytes=self.output_bytes if self.device.type == "cpu" else 0,
                input_copy_bytes=self.input_copy_bytes,
                input_frame_bytes=self.input_frame_bytes,
            )
            self._planners[key] = Planner(task)
        return self._planners[key]

    def _modes(self, planner: Planner) -> tuple[bool, ...]:
        """Whether the segments may be chained, and whether they may not."""
        return (True,) if planner.task.overlap is not None else (True, False)

    def _choose(self, planner: Planner, budget_bytes: float, host_bytes: float) -> Plan | None:
        plans = [plan for chained in self._modes(planner) if (plan := planner.plan(budget_bytes, host_bytes, chained))]
        if self.streamed and len(plans) == 2:
            # A short clip need not stream: where its tails outweigh the clip itself, decode it whole.
            chained, whole = plans
            short = planner.task.tile_frames is None and whole.host_bytes <= chained.host_bytes
            return whole if short and whole.seconds < chained.seconds else chained
        slowest = GOOD_ENOUGH * min((plan.seconds for plan in plans), default=0)
        return min(
            (plan for plan in plans if plan.seconds <= slowest), key=lambda plan: plan.working_bytes, default=None
        )

    def _refusal(self, planner: Planner, asked: float, room: float, host_bytes: float) -> BudgetError:
        plans = [plan for chained in self._modes(planner) if (plan := planner.smallest(host_bytes, chained))]
        if not plans:
            held = "" if self.streamed else f", of which the result alone takes {gib_text(self.output_bytes)}"
            return BudgetError(
                f"This {self.verb} needs more than the {gib_text(host_bytes)} of host memory that is free{held}. "
                + self.too_long_remedy
            )
        least = gib_text(min(plan.working_bytes for plan in plans))
        if asked <= room:
            return BudgetError(
                f"No plan for this {self.verb} fits in memory_gib = {asked / GIB:g}. The smallest that works is "
                f"{least}: raise it, or leave it automatic."
            )
        return BudgetError(
            f"This {self.verb} needs at least {least} of working memory, but {self.vae.device} has only "
            f"{gib_text(room)} free. Close other programs, or use a smaller clip or another device. "
            + (self.too_long_remedy if self.vae.device.type == "cpu" else "")
        )

    def run(self, plan: Plan, progress: Progress | None = None) -> Tensor:
        output = torch.empty(self.output_shape, dtype=self.dtype, device=self.device)
        try:
            for item in range(self.batch):
                for _ in self._slabs(plan, range(item, item + 1), lambda item, lo, hi: output[item, lo:hi], progress):
                    pass
                plan = self.plan_used or plan
            return output[:, : self.frames]
        finally:
            output = None  # type: ignore[assignment]  # or a traceback would hold it

    def stream(self, plan: Plan, progress: Progress | None = None) -> Generator[Tensor, None, None]:
        def allocate(_: int, lo: int, hi: int) -> Tensor:
            return torch.empty(hi - lo, *self.output_shape[2:], dtype=self.dtype, device=self.device)

        together = self.batch if self.lockstep else 1
        for first in range(0, self.batch, together):
            with closing(self._slabs(plan, range(first, first + together), allocate, progress)) as slabs:
                for lo, items in slabs:
                    if lo < self.frames:
                        yield (torch.stack(items) if together > 1 else items[0][None])[:, : self.frames - lo]
            plan = self.plan_used or plan

    def _slabs(
        self, plan: Plan, items: range, allocate: Callable[[int, int, int], Tensor], progress: Progress | None
    ) -> Generator[tuple[int, tuple[Tensor, ...]], None, None]:
        """Run `items` in lockstep. If memory runs out, go on from the last finished frame with smaller tiles."""
        start = 0

        def one(item: int) -> Generator[tuple[int, Tensor], None, None]:
            def report(done: int, total: int) -> None:
                if progress and item == items[0]:
                    progress(items[0] * total + done * len(items), self.batch * total)

            return executor.run(plan, self.source(item), lambda lo, hi: allocate(item, lo, hi), report, start)

        while True:
            self.plan_used = plan
            try:
                with ExitStack() as stack:
                    runs = [stack.enter_context(closing(one(item))) for item in items]
                    for results in zip(*runs, strict=True):
                        lo, slabs = results[0][0], tuple(slab for _, slab in results)
                        self._check_finite(lo, slabs)
                        start = lo + len(slabs[0])
                        yield lo, slabs
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error).split("\n")[0][:200]
            # Only now, outside the handler, are the failed tile's tensors released.
            release_cache(self.vae.device)
            plan = self._smaller(plan, reason)

    def _smaller(self, plan: Plan, reason: str) -> Plan:
        tiling, room, host_bytes = self._last_request  # not measured again: the output is allocated by now
        for share in (_RETRY_SHARE, 0.95):
            try:
                less = replace(tiling, memory_gib=plan.working_bytes * share / GIB)
                smaller = self._plan_within(less, room, host_bytes, at_most=True)
            except BudgetError:
                continue
            note = f"Memory ran out with a plan of {gib_text(plan.working_bytes)}, so the tiles were made smaller."
            logging.warning("Tiled Video VAE: %s", note)
            return replace(smaller, notes=(*smaller.notes, note))
        raise BudgetError(
            f"{self.vae.device} ran out of memory even with the smallest tiles ({reason}). "
            "Close other programs, or use a smaller clip or another device."
        )

    def _check_finite(self, first_frame: int, slabs: tuple[Tensor, ...]) -> None:
        if self.vae.device.type == "meta":
            return
        bad = [frame for slab in slabs if (frame := first_bad_frame(slab, 0)) is not None]
        if bad:
            remedy = {
                torch.float16: "Try the precision bfloat16 or float32.",
                torch.bfloat16: "Try the precision float32.",
            }
            raise PrecisionError(
                f"The input is finite, but the VAE made NaN or infinity in {self.vae.dtype}, first in frame "
                f"{first_frame + min(bad)} of its output. "
                + remedy.get(self.vae.dtype, "The weights may be damaged, or the input far out of range.")
            )
