"""Running a plan. All state belongs to the call."""

import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device.abilities import own_settings
from ..device.copier import Copier, copier_for
from ..graph.ops.noise import NOISE
from ..graph.span import Box, extent, size_of
from ..kernels.prepared import MAX_PREPARED_BYTES, PreparedStore
from ..planning.plan import Plan
from .tensors import Tensors
from .tiles import Fill, SegmentRun, Tails

Reader = Callable[[Box], Tensor]  # the input's [T, H, W, C] values in a box, on any device, in any float type
Allocate = Callable[[int, int], Tensor]  # the [items, hi - lo, H, W, C] tensor that output frames [lo, hi) go to
Progress = Callable[[int, int], None]  # tiles done, tiles in all. It may raise to cancel
OnFrame = Callable[[Callable[[], Tensor]], None]  # a frame is finished. What it is given fetches it, as [H, W, C]


class Bindings(NamedTuple):
    """What a graph's names stand for."""

    stored: Callable[[str], Tensor]
    settings: Mapping[str, Any]
    store: PreparedStore
    noises: Sequence[Tensor] = ()  # `NOISE` for each source, where the graph has any


def run(
    plan: Plan,
    bindings: Bindings,
    sources: Sequence[Reader],
    allocate: Allocate,
    progress: Progress | None = None,
    on_frame: OnFrame | None = None,
) -> Generator[tuple[int, Tensor], None, None]:
    """Yield (first frame, slab) for the request's box, in order. The sources are batch items, run in lockstep."""
    # Buffers made under inference mode can be written only there, and a stream's caller may leave it.
    inference = torch.is_inference_mode_enabled()
    with closing(_slabs(plan, bindings, sources, allocate, progress, on_frame)) as slabs:
        while True:
            with own_settings(plan.device), torch.inference_mode(inference), torch.no_grad():
                ready = [next(slabs, None)]
            if ready[0] is None:
                return
            yield ready.pop()  # type: ignore[misc]  # not named, so that only the caller holds it


def _slabs(
    plan: Plan,
    bindings: Bindings,
    sources: Sequence[Reader],
    allocate: Allocate,
    progress: Progress | None,
    on_frame: OnFrame | None,
) -> Generator[tuple[int, Tensor], None, None]:
    call = _Call(plan, bindings)
    try:
        call.start()
        tails: list[list[Tails]] = [[{} for _ in call.runs] for _ in sources]
        done, total = 0, len(sources) * sum(segment_run.tiles for segment_run in call.runs)
        if progress:
            progress(0, total)
        count = call.axes[0].count(plan.segments[0].tile[0])
        for steps in (range(step, step + 1) for step in range(count)) if plan.chained else [None]:
            box = call.output_box(steps)
            call.output = allocate(box[0].start, box[0].stop)
            for item, source in enumerate(sources):
                for _ in call.through_segments(steps, tails[item], source, item, box):
                    done += 1
                    if progress:
                        progress(done, total)
                    if on_frame and call.finished is not None:
                        on_frame(call.fetch_finished)
                    call.finished = None
            call.copier.flush()
            if extent(box[0]):
                yield box[0].start, call.output
    finally:
        # A traceback keeps this frame alive for as long as anyone holds the exception.
        tails = []
        call.close()


class _Slab(NamedTuple):
    """A value between two segments, or the output."""

    tensor: Tensor
    box: Box

    def part(self, box: Box) -> Tensor:
        return self.tensor[_within(box, self.box)]


class _Call:
    def __init__(self, plan: Plan, bindings: Bindings) -> None:
        self.plan, self.bindings = plan, bindings
        self.axes, self.boxes = plan.request.axes(plan.wiring), plan.request.boxes()
        self.copier, self.runs = Copier(plan.device), list[SegmentRun]()
        self.output: Tensor = torch.empty(0)
        self.finished: Tensor | None = None  # the output's frame that the last tile completed
        self._slabs: list[_Slab] = []  # that the running segment reads, and that it writes
        self._prepared: dict[int, Any] = {}
        self._lookup: Tensors | None = None

    def start(self) -> None:
        """Weights are prepared before any buffer exists, so that their temporaries never add to a tile's memory."""
        plan, machine, store = self.plan, self.plan.machine, self.bindings.store
        lookup = self._lookup = Tensors(self.bindings.stored, self.bindings.settings, machine)
        for weight in plan.graph.made_weights():
            lookup(weight)
        sizes = {value: kernel.prepared_bytes(machine) * machine.is_cpu for value, kernel in plan.kernels.items()}
        keys = {value: (machine.dtype, plan.kernels[value].prepared_key) for value, size in sizes.items() if size}
        store.make_room({key: sizes[value] for value, key in keys.items()}, MAX_PREPARED_BYTES)
        for value, kernel in plan.kernels.items():
            make = functools.partial(kernel.prepare, lookup, machine)
            self._prepared[value] = store.fetch(keys[value], sizes[value], make) if value in keys else make()
        self.copier = copier_for(machine)
        self.runs = [
            SegmentRun(plan, segment, self.axes, lookup, self._prepared, self.copier) for segment in plan.segments
        ]

    def close(self) -> None:
        for segment_run in self.runs:
            segment_run.release()
        self.runs, self._slabs, self.output, self.finished = [], [], torch.empty(0), None
        self._prepared.clear()
        self._lookup = None
        self.copier.close()

    def output_box(self, steps: range | None) -> Box:
        wanted = self.plan.request.box
        if steps is None:
            return wanted
        handed = self.runs[-1].lanes[0][steps.start].handed
        lo, hi = (min(max(end, wanted[0].start), wanted[0].stop) for end in (handed.start, handed.stop))
        return slice(lo, hi), wanted[1], wanted[2]

    def through_segments(
        self, steps: range | None, tails: list[Tails], source: Reader, item: int, output_box: Box
    ) -> Iterator[None]:
        """Take one batch item through these time steps, or through all. Yields after each tile."""
        if self._lookup and self.bindings.noises:
            self._lookup.give(NOISE, self.bindings.noises[item])
        read: Fill = functools.partial(self._read_source, source)
        for segment_run, segment_tails in zip(self.runs, tails, strict=True):
            last = segment_run is self.runs[-1]
            self._slabs.append(_Slab(self.output[item], output_box) if last else self._new_slab(segment_run, steps))
            write = self._write_output if last else functools.partial(self._write_slab, segment_run.segment.parked_slab)
            yield from segment_run.run(steps or segment_run.lanes[0].busy, segment_tails, read, write)
            if not self.plan.keeps_buffers:
                segment_run.release()
            del self._slabs[: -1 if not last else None]
            read = functools.partial(self._read_slab, segment_run.segment.parked_slab)

    def _new_slab(self, segment_run: SegmentRun, steps: range | None) -> _Slab:
        plan, segment = self.plan, segment_run.segment
        time, height, width = self.boxes[segment.values[-1]]
        box = time if steps is None else segment_run.lanes[0][steps.start].blocks[-1], height, width
        device = "cpu" if segment.parked_slab else plan.device
        return _Slab(
            torch.empty(*size_of(box), plan.graph.channels[segment.values[-1]], dtype=plan.dtype, device=device), box
        )

    def _read_source(self, source: Reader, into: Tensor, box: Box) -> None:
        self.copier.copy(into, source(box))

    def _read_slab(self, parked: bool, into: Tensor, box: Box) -> None:
        (self.copier.upload if parked else Tensor.copy_)(into, self._slabs[0].part(box))

    def _write_slab(self, parked: bool, block: Tensor, box: Box) -> None:
        (self.copier.download if parked else Tensor.copy_)(self._slabs[-1].part(box), block)

    def _write_output(self, block: Tensor, box: Box) -> None:
        """A block may hold more than is wanted: look-ahead, or the rest of a frame."""
        output = self._slabs[-1]
        t, y, x = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, output.box, strict=True))
        if min(size_of((t, y, x))) > 0:
            self.copier.copy(output.part((t, y, x)), block[_within((t, y, x), box)])
            if (y.stop, x.stop) == (output.box[1].stop, output.box[2].stop):  # in any loop order, this corner is last
                self.finished = output.tensor[t.stop - 1 - output.box[0].start]

    def fetch_finished(self) -> Tensor:
        assert self.finished is not None
        self.copier.flush()
        return self.finished


def _within(box: Box, outer: Box) -> Box:
    t, y, x = (slice(part.start - whole.start, part.stop - whole.start) for part, whole in zip(box, outer, strict=True))
    return t, y, x
