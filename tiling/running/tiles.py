"""Running one segment, tile by tile."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..device.copier import Copier
from ..graph.ops.norm import NormSiLU
from ..graph.schedule import Axis
from ..graph.span import Box, size_of
from ..graph.weight import Lookup
from ..kernels.programs.compiled import CompiledAdd
from ..planning.plan import Plan, Segment
from .steps import Step, Steps
from .views import Buffers, TileViews, Unbuffered

Fill = Callable[[Tensor, Box], None]  # fills a tensor with the segment's input in a box
Write = Callable[[Tensor, Box], None]  # takes a block of the segment's output, with its box
Tails = dict[tuple[int, ...], dict[int, Tensor]]  # by a loop's depth and the steps of those inside it, then by value


class SegmentRun:
    """Runs the tiles of one segment, and owns its buffers. Batch items share it, each with its own tails."""

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        axes: list[Axis],
        lookup: Lookup,
        prepared: Mapping[int, Any],
        copier: Copier,
    ) -> None:
        self.plan = plan
        self.segment = segment
        self.lookup = lookup
        self.prepared = prepared
        self.copier = copier
        self.axis_steps = [Steps(axis, tile, segment.values) for axis, tile in zip(axes, segment.tile, strict=True)]
        self.values = range(segment.values.start - 1, segment.values.stop)  # its input, and those that it makes
        self.tile_count = math.prod(len(steps.busy) for steps in self.axis_steps)
        wiring = plan.wiring
        self._freed_after = [[], *map(wiring.freed_after, segment.values)]  # an entry for each of `values`
        self._overwriting = set(filter(wiring.overwrites, segment.values))
        self._joined_norms = {value + 1 for value in wiring.joined}  # the sum before each one writes it
        self._buffers: Buffers | None = None
        # Each value's views are cached by the indices of its placements along time, height and width.
        self._view_caches: list[dict[tuple[int, int, int], TileViews]] = [{} for _ in self.values]

    def release(self) -> None:
        """Free the buffers and all views of them. The next tile allocates them again."""
        self._buffers = None
        for cache in self._view_caches:
            cache.clear()

    def run(self, time_steps: range, tails: Tails, read: Fill, write: Write) -> Iterator[None]:
        """Run all the tiles of these time steps in the segment's loop order, and yield after each tile."""
        time, height, width = (steps.busy for steps in self.axis_steps)
        ranges = [range(max(time.start, time_steps.start), min(time.stop, time_steps.stop)), height, width]
        order = self.segment.order
        depths = [order.index(axis) for axis in range(3)]  # of each axis's loop
        for outer in ranges[order[0]]:  # `product` would list all of a long clip's steps first
            for inner in itertools.product(ranges[order[1]], ranges[order[2]]):
                position = outer, *inner
                tile_tails = [tails.setdefault((depth, *position[depth + 1 :]), {}) for depth in range(3)]
                tile_steps = [steps[position[depth]] for steps, depth in zip(self.axis_steps, depths, strict=True)]
                self._run_tile(tile_steps, tile_tails, read, write)
                yield

    def _make_views(self, value: int, placement_indices: tuple[int, int, int]) -> TileViews:
        """Return a value's views for these placements. The buffers are allocated first if there are none."""
        plan = self.plan
        if self._buffers is None:
            lengths = [steps.buffer_lengths for steps in self.axis_steps]
            self._buffers = Buffers(plan.wiring, self.values[:-1], lengths, plan.device, plan.dtype)
        if value in self._joined_norms:
            return TileViews([], [], None, None, None, [], [])
        placements = [steps.placements[index] for steps, index in zip(self.axis_steps, placement_indices, strict=True)]
        return self._buffers.tile_views(value, placements, self.segment.order)

    def _run_tile(self, steps: Sequence[Step], tails: list[dict[int, Tensor]], read: Fill, write: Write) -> None:
        """Take one tile through all the segment's layers. `steps` is by axis, and `tails` is [loop depth][value]."""
        time, height, width = steps
        keys = zip(time.placement_indices, height.placement_indices, width.placement_indices, strict=True)
        boxes = zip(time.blocks, height.blocks, width.blocks, strict=True)
        parked_axes = self.segment.parked_axes
        unbuffered: dict[int, Tensor] = {}
        for value, key, box, cache, freed in zip(
            self.values, keys, boxes, self._view_caches, self._freed_after, strict=True
        ):
            if 0 not in key:  # placement 0 along any axis means that there is nothing to do
                views = cache.get(key)
                if views is None:
                    views = self._make_views(value, key)
                    cache[key] = views
                for depth, view in views.tails_to_load:
                    if depth < parked_axes:
                        self.copier.upload(view, tails[depth][value])
                    else:
                        view.copy_(tails[depth][value])
                if views.windows is not None or views.joined:
                    self._compute(value, box, views, unbuffered, read)
                for depth, view in views.tails_to_save:
                    self._save_tail(tails[depth], value, view, parked=depth < parked_axes)
                for depth in views.tails_to_drop:
                    del tails[depth][value]
            for source in freed:
                unbuffered.pop(source, None)
        if value in unbuffered:  # the loop has ended on the segment's output, and on its box
            write(unbuffered.pop(value), box)

    def _compute(self, value: int, box: Box, views: TileViews, unbuffered: dict[int, Tensor], read: Fill) -> None:
        """Make one block of a value, in its buffer or as a new entry of `unbuffered`. The segment's input is read."""
        plan = self.plan
        into = views.into
        if value == self.values.start:
            if into is None:
                into = torch.empty(*size_of(box), plan.graph.channels[value], device=plan.device, dtype=plan.dtype)
                unbuffered[value] = into
            read(into, box)
            return
        for fill in views.padding:
            fill()
        windows: list[Any] = []
        for window in views.windows or ():
            if type(window) is not Unbuffered:
                windows.append(window)
            elif window.part is None:
                windows.append(unbuffered[window.value])
            else:
                windows.append(unbuffered[window.value][window.part])
        kernel = plan.kernels[value]
        prepared = self.prepared[value]
        if views.joined:
            buffer, block, norm_into, norm_window = views.joined
            norm = plan.graph.ops[value + 1]
            assert isinstance(kernel, CompiledAdd) and isinstance(norm, NormSiLU)
            kernel.run_joined(self.lookup, buffer, block, norm, norm_into, norm_window, *windows)
        elif into is not None:
            kernel.run(self.lookup, prepared, box, into, *windows)
        else:
            target = windows[0] if value in self._overwriting else None
            unbuffered[value] = kernel.run(self.lookup, prepared, box, target, *windows)

    def _save_tail(self, tails: dict[int, Tensor], value: int, view: Tensor, parked: bool) -> None:
        """Copy `view` to `tails[value]`, in host memory if it is parked. A tensor of the same shape is used again."""
        if value in tails and tails[value].shape != view.shape:
            del tails[value]  # it is freed before its replacement is allocated
        if value not in tails:
            tails[value] = torch.empty(view.shape, dtype=view.dtype, device="cpu" if parked else view.device)
        if parked:
            self.copier.download(tails[value], view)
        else:
            tails[value].copy_(view)
