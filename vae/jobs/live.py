"""An encode or decode that runs as far as its input has arrived."""

import math
from collections.abc import Generator
from dataclasses import replace

from torch import Tensor

from ...notices import note
from ...tiling.device.shortage import Shortage
from ...tiling.graph.live import LIVE_UNITS, LiveAxis
from ...tiling.graph.ops.transformer import NeighbourhoodAttention
from ...tiling.planning.plan import Plan
from ...tiling.running import executor
from ...tiling.settings import Tiling
from ..sources.live import LiveSource
from ..sources.source import Sink
from .job import Compute, Job, OnPlan, check_finite
from .memory_provider import MemoryProvider


class LiveJob(Job):
    """A job whose one run of the executor waits between the steps in time. Results are [B, T, H, W, C]."""

    source: LiveSource

    def __init__(self, compute: Compute, source: LiveSource, tiling: Tiling, on_plan: OnPlan | None) -> None:
        super().__init__(compute, source, Sink(stream=True), tiling, MemoryProvider(compute.device), at_most=False)
        self._on_plan = on_plan
        self._result: Tensor | None = None  # of the call that runs now
        self._result_frames = range(0)  # its frames, or those of the last call
        if on_plan:
            on_plan(self.plan)
        self._start()

    def _for_the_user(self, plan: Plan) -> Plan:
        """Give the tiles and the work of one step in time, since the clip has no length."""
        frames = plan.segments[0].tile[0]
        steps = LIVE_UNITS / frames
        per_step = replace(
            plan, tiles=max(1, round(plan.tiles / steps)), flops=plan.flops / steps, seconds=plan.seconds / steps
        )
        told = note(f"These figures are for each step of {frames} latent frames.")
        return super()._for_the_user(per_step.with_notices(*plan.notices, told))

    def _start(self) -> None:
        """Set up the run. It prepares its weights and allocates its buffers in its first step."""
        self._kernels = dict(self.plan.kernels)
        plan = replace(self.plan, kernels=self._kernels)
        self._time = LiveAxis(plan.wiring, plan.request.boxes(), plan.request.first_live_cells)
        readers = [self.source.reader(item, plan.dtype) for item in self.source.items]
        bindings = self._bindings(plan, self.source.items)
        self._run = executor.run(plan, bindings, readers, self._part_of_the_result, time_axis=self._time)

    def advance(self) -> Tensor:
        """Run as far as the frames that have arrived allow, and return all that this makes final."""
        cells = self._time.whole_units_of(self.source.arrived_frames)
        self._result_frames = range(self._result_frames.stop, self._time.outputs_from(cells))
        # Until a frame has been let go of, the run can start again with a smaller plan.
        is_first = self._time.read_cells == 0
        while self._time.read_cells < cells:
            steps = self._steps_to(cells)
            for _ in self._until_memory_runs_out(steps, self._on_plan) if is_first else steps:
                pass
        self.source.drop_before(cells)
        return self._taken_result()

    def finish(self, input_frames: int) -> Tensor:
        """End the clip, whose graph reads so many frames, and return the rest of the result."""
        output_frames = self._time.end_at(input_frames)
        for _, value, span in self._time.edges:
            kernel = self._kernels[value]
            if isinstance(kernel.op, NeighbourhoodAttention):  # its neighbourhoods shift inward at the end
                self._kernels[value] = replace(kernel, op=replace(kernel.op, reach=(span, *kernel.op.reach[1:])))
        self._result_frames = range(self._result_frames.stop, output_frames)
        while self._time.outputs_from(self._time.read_cells) < output_frames:
            self._step(math.inf)
        return self._taken_result()

    def close(self) -> None:
        self._run.close()
        self._result = None

    def _steps_to(self, cells: int) -> Generator[None, None, None]:
        while self._time.read_cells < cells:
            self._step(cells)
            yield

    def _step(self, cells: float) -> None:
        self._time.step_towards(cells, self.plan.segments[0].tile[0])
        check_finite(next(self._run), self.plan.machine)

    def _shrink_plan(self, shortage: Shortage, reason: str) -> None:
        super()._shrink_plan(shortage, reason)
        self._start()

    def _part_of_the_result(self, lo: int, hi: int) -> Tensor:
        if self._result is None:
            self._result = self._empty(self.source.batch, len(self._result_frames))
        start = self._result_frames.start
        return self._result[:, lo - start : hi - start]

    def _taken_result(self) -> Tensor:
        result = self._empty(self.source.batch, 0) if self._result is None else self._result
        self._result = None
        return result
