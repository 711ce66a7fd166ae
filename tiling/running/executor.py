"""Running a plan. All state belongs to the call."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device.abilities import own_settings
from ..device.copier import Copier, copier_for
from ..graph.live import LiveAxis
from ..graph.ops.noise import NOISE
from ..graph.span import Box, extent, size_of, within
from ..kernels.prepared import MAX_PREPARED_BYTES, PreparedStore
from ..planning.plan import Plan, prepares_by_segment
from .slab import Slab
from .tensors import Tensors
from .tiles import Fill, SegmentRun, Tails, Write

Reader = Callable[[Box], Tensor]  # the input's [T, H, W, C] values in a box, on any device, in any float type
Allocate = Callable[[int, int], Tensor]  # the [items, hi - lo, H, W, C] tensor that output frames [lo, hi) go to
Progress = Callable[[int, int], None]  # tiles done, tiles in all. It may raise to cancel
OnFrame = Callable[[Callable[[], Tensor]], None]  # is given a function that fetches a finished [H, W, C] frame


class Bindings(NamedTuple):
    """The tensors and settings that a graph's names stand for."""

    stored: Callable[[str], Tensor]
    settings: Mapping[str, Any]
    store: PreparedStore
    noises: Sequence[Tensor] = ()  # `NOISE` for each reader, where the graph has any


class Finished(NamedTuple):
    """Frames of the output that can be read."""

    first_frame: int
    slab: Tensor  # [items, frames, H, W, C]
    is_finite: bool  # as computed. If this is False, the values may still be finite but large


def run(
    plan: Plan,
    bindings: Bindings,
    readers: Sequence[Reader],
    allocate: Allocate,
    progress: Progress | None = None,
    on_frame: OnFrame | None = None,
    time_axis: LiveAxis | None = None,
) -> Generator[Finished, None, None]:
    """Yield the slabs of the request's box, in order. Each reader is a batch item, run in lockstep.

    With a `time_axis`, it yields after every step, even with no frames, so that the caller can set the next one.
    """
    # Buffers made under inference mode can be written only there, and a stream's caller may leave it.
    inference = torch.is_inference_mode_enabled()
    with closing(_slabs(plan, bindings, readers, allocate, progress, on_frame, time_axis)) as slabs:
        while True:
            with own_settings(plan.device), torch.inference_mode(inference), torch.no_grad():
                ready = [next(slabs, None)]
            if ready[0] is None:
                return
            # No variable here holds the slab while the caller has it, so the caller can free it.
            yield ready.pop()  # type: ignore[misc]


def _slabs(
    plan: Plan,
    bindings: Bindings,
    readers: Sequence[Reader],
    allocate: Allocate,
    progress: Progress | None,
    on_frame: OnFrame | None,
    time_axis: LiveAxis | None,
) -> Generator[Finished, None, None]:
    """Yield what `run` yields. `run` resumes this generator only under our own torch settings."""
    call = _Call(plan, bindings, time_axis)
    try:
        call.start()
        tails: list[list[Tails]] = [[{} for _ in call.runs] for _ in readers]
        tiles_done = 0
        tile_count = len(readers) * sum(segment_run.tile_count for segment_run in call.runs)
        if progress:
            progress(0, tile_count)
        for steps in call.time_steps_by_slab():
            box = call.output_box(steps)
            call.output = allocate(box[0].start, box[0].stop)
            for item, reader in enumerate(readers):
                for _ in call.through_segments(steps, tails[item], reader, item, box):
                    tiles_done += 1
                    if progress:
                        progress(tiles_done, tile_count)
                    if on_frame and call.finished_frame is not None:
                        on_frame(call.fetch_finished_frame)
                    call.finished_frame = None
            call.copier.flush()
            if extent(box[0]) or plan.request.is_live:
                yield call.finished(box[0].start)
    finally:
        # A traceback keeps this frame alive for as long as anyone holds the exception.
        tails = []
        call.close()


class _Call:
    """The state of one run of a plan: its weights, its segments' buffers and its slabs."""

    def __init__(self, plan: Plan, bindings: Bindings, time_axis: LiveAxis | None) -> None:
        self.plan = plan
        self.bindings = bindings
        self.axes = plan.request.axes(plan.wiring)
        self.axes[0] = time_axis or self.axes[0]
        self.boxes = plan.request.boxes()
        self.copier = Copier(plan.device)
        self.runs: list[SegmentRun] = []
        self.output: Tensor = torch.empty(0)
        # Any NaN or infinity shows in a sum. Taken on the device, it saves the host a pass over the whole result.
        self.output_sum = torch.zeros((), device=plan.device, dtype=plan.machine.wide)
        self.finished_frame: Tensor | None = None  # the output's frame that the last tile completed
        self._slabs: list[Slab] = []  # the one that the running segment reads, if any, and the one that it writes
        self._prepared: dict[int, Any] = {}
        self._lookup: Tensors | None = None
        self._prepares_by_segment = prepares_by_segment(plan.machine, plan.chained) and not plan.keeps_buffers

    def start(self) -> None:
        """Make and prepare the weights, and then set up the copier and the segments.

        Weights are prepared before any buffer exists, so that their temporaries never add to a tile's memory.
        """
        plan = self.plan
        lookup = Tensors(self.bindings.stored, self.bindings.settings, plan.machine)
        self._lookup = lookup
        for weight in plan.graph.made_weights():
            lookup(weight)
        if not self._prepares_by_segment:
            self._prepare_kernels(plan.kernels)
        self.copier = copier_for(plan.machine)
        self.runs = [
            SegmentRun(plan, segment, self.axes, lookup, self._prepared, self.copier) for segment in plan.segments
        ]

    def _prepare_kernels(self, layers: Iterable[int]) -> None:
        """Prepare these layers' kernels. A CPU's prepared weights go through the store, which keeps them for later."""
        assert self._lookup is not None
        kernels = {value: self.plan.kernels[value] for value in layers}
        machine = self.plan.machine
        store = self.bindings.store
        size_bytes: dict[int, int] = {}
        if machine.is_cpu:
            size_bytes = {value: kernel.prepared_bytes(machine) for value, kernel in kernels.items()}
        keys = {value: (machine.dtype, kernels[value].prepared_key) for value, size in size_bytes.items() if size}
        store.make_room({key: size_bytes[value] for value, key in keys.items()}, MAX_PREPARED_BYTES)
        for value, kernel in kernels.items():
            make = functools.partial(kernel.prepare, self._lookup, machine)
            self._prepared[value] = store.fetch(keys[value], size_bytes[value], make) if value in keys else make()

    def close(self) -> None:
        """Let go of every tensor that the call holds."""
        for segment_run in self.runs:
            segment_run.release()
        self.runs = []
        self._slabs = []
        self.output = self.output_sum = torch.empty(0)
        self.finished_frame = None
        self._prepared.clear()
        self._lookup = None
        self.copier.close()

    def time_steps_by_slab(self) -> Iterator[range | None]:
        """Yield the time steps that make each slab of the output: one by one if chained, or else None for all."""
        if not self.plan.chained:
            yield None
            return
        for step in range(self.axes[0].count(self.plan.segments[0].tile[0])):
            yield range(step, step + 1)

    def output_box(self, steps: range | None) -> Box:
        """Return the part of the requested box that this time step finishes, or all of it if `steps` is None."""
        wanted = self.plan.request.box
        if steps is None:
            return wanted
        frames, height, width = wanted
        final = self.runs[-1].axis_steps[0][steps.start].final
        lo = min(max(final.start, frames.start), frames.stop)
        hi = min(max(final.stop, frames.start), frames.stop)
        return slice(lo, hi), height, width

    def through_segments(
        self, steps: range | None, tails: list[Tails], reader: Reader, item: int, output_box: Box
    ) -> Iterator[None]:
        """Take one batch item through every segment, for these time steps or for all, and yield after each tile."""
        if self._lookup and self.bindings.noises:
            self._lookup.give(NOISE, self.bindings.noises[item])
        read: Fill = functools.partial(self._read_input, reader)
        write: Write
        for segment_run, segment_tails in zip(self.runs, tails, strict=True):
            is_last = segment_run is self.runs[-1]
            parked = segment_run.segment.parked_slab
            if self._prepares_by_segment:
                self._prepare_kernels(segment_run.segment.values)
            if is_last:
                self._slabs.append(Slab(self.output[item], output_box))
                write = self._write_output
            else:
                self._slabs.append(self._new_slab(segment_run, steps))
                write = functools.partial(self._write_slab, parked)
            time_steps = segment_run.axis_steps[0].busy if steps is None else steps
            yield from segment_run.run(time_steps, segment_tails, read, write)
            if not self.plan.keeps_buffers:
                segment_run.release()
            if self._prepares_by_segment:
                self._prepared.clear()
            if is_last:
                self._slabs.clear()
            else:
                del self._slabs[:-1]  # the next segment reads only the slab that was just written
            read = functools.partial(self._read_slab, parked)

    def _new_slab(self, segment_run: SegmentRun, steps: range | None) -> Slab:
        """Allocate the slab for what a segment makes in this time step, or in all if `steps` is None."""
        plan = self.plan
        segment = segment_run.segment
        value = segment.values[-1]
        time, height, width = self.boxes[value]
        if steps is not None:
            time = segment_run.axis_steps[0][steps.start].blocks[-1]
        box = time, height, width
        device = "cpu" if segment.parked_slab else plan.device
        return Slab(torch.empty(*size_of(box), plan.graph.channels[value], dtype=plan.dtype, device=device), box)

    def _read_input(self, reader: Reader, into: Tensor, box: Box) -> None:
        """Fill `into` with a box of the call's input."""
        self.copier.copy(into, reader(box))

    def _read_slab(self, parked: bool, into: Tensor, box: Box) -> None:
        """Fill `into` with a box of the slab that the segment before wrote."""
        part = self._slabs[0].part(box)
        if parked:
            self.copier.upload(into, part)
        else:
            into.copy_(part)

    def _write_slab(self, parked: bool, block: Tensor, box: Box) -> None:
        """Copy a block to the slab that the next segment will read."""
        part = self._slabs[-1].part(box)
        if parked:
            self.copier.download(part, block)
        else:
            part.copy_(block)

    def _write_output(self, block: Tensor, box: Box) -> None:
        """Copy the wanted part of a block to the output, and note the last frame that this completes.

        A block may hold more than is wanted: look-ahead, or the rest of a frame.
        """
        output = self._slabs[-1]
        wanted = _intersection(box, output.box)
        if min(size_of(wanted)) > 0:
            # Only CUDA widens as it sums. Elsewhere that would copy the block.
            self.output_sum += block.sum(dtype=self.output_sum.dtype if block.is_cuda else None)
            self.copier.copy(output.part(wanted), block[within(wanted, box)])
            t, y, x = wanted
            if (y.stop, x.stop) == (output.box[1].stop, output.box[2].stop):  # in any loop order, this corner is last
                self.finished_frame = output.tensor[t.stop - 1 - output.box[0].start]

    def finished(self, first_frame: int) -> Finished:
        """Hand over the output's slab. The call lets go of it, so that the caller can free it."""
        slab = self.output
        self.output = torch.empty(0)
        return Finished(first_frame, slab, self.plan.machine.is_dry or bool(self.output_sum.isfinite()))

    def fetch_finished_frame(self) -> Tensor:
        """Wait for the copies to the host, and return the [H, W, C] frame that the last tile completed."""
        assert self.finished_frame is not None
        self.copier.flush()
        return self.finished_frame


def _intersection(first: Box, second: Box) -> Box:
    """Return the cells that lie in both boxes. If there are none, some extent is zero or negative."""
    t, y, x = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return t, y, x
