"""What the planner decides."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...notices import Audience, Notice, warning_texts
from ..device.machine import Machine
from ..device.memory import gib_text
from ..graph.graph import Graph
from ..graph.ops.conv import Conv
from ..graph.ops.transformer import NeighbourhoodAttention
from ..graph.span import Size
from ..graph.wiring import Wiring
from ..kernels.adjoints import Adjoint
from ..kernels.base import Kernel
from .request import Request

_WASTEFUL_WORK_FACTOR = 2


@dataclass(frozen=True)
class Segment:
    """A run of layers that is tiled together."""

    values: range
    tile: Size  # latent cells
    order: Size  # the axes of its loops, outermost first
    parked_axes: int = 0  # how many of those, from the outermost, keep their tails in host memory
    parked_slab: bool = False  # its result waits for the next segment in host memory


def prepares_by_segment(machine: Machine, chained: bool) -> bool:
    """Say whether only the running segment's weights are held prepared. A CPU keeps all of them for the next call."""
    return not (chained or machine.is_cpu)


@dataclass(frozen=True)
class Backward:
    """What a plan adds for a backward pass."""

    adjoints: Mapping[int, Adjoint]  # by layer
    parked: bool  # the values between the segments, and the sums that wait, are in host memory
    kept_items: int  # the last so many batch items keep those values. The backward pass computes the others' again
    work_factor: float  # the work of all its overlapping tiles, over that of one tile that covers everything


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job will run, and what it is predicted to take."""

    request: Request = field(repr=False)
    machine: Machine = field(repr=False)
    wiring: Wiring = field(repr=False)
    segments: tuple[Segment, ...]
    kernels: Mapping[int, Kernel[Any]] = field(repr=False)  # by layer
    chained: bool = False  # each time step passes through all segments, so that frames come out as it goes
    keeps_buffers: bool = False  # a segment holds on to its buffers while the others run
    stretch_frames: int | None = None  # it starts afresh after so many frames
    backward: Backward | None = field(default=None, repr=False)

    # These are predictions. All but the memory figures are for one batch item.
    working_bytes: int  # all that the call allocates on its device apart from its result, and never less
    host_bytes: int  # parked tails and slabs, and the output
    parked_bytes: int
    prepared_bytes: int  # the part of the working memory that holds weights rearranged for a faster kernel
    flops: float
    tiles: int  # of the segment that has most
    seconds: float  # good for comparing plans, not for telling the time
    saved_share: float = 0.0  # of the work, by computing repeated frames once
    overdrawn: bool = False  # it takes more host memory than was free

    why_inexact: str = ""
    notices: tuple[Notice, ...] = field(default=(), repr=False)

    @property
    def graph(self) -> Graph:
        return self.wiring.graph

    @property
    def device(self) -> torch.device:
        return self.machine.device

    @property
    def dtype(self) -> torch.dtype:
        return self.machine.dtype

    @property
    def exact(self) -> bool:
        """Whether the result is that of the given VAE run in one tile, apart from rounding."""
        return not self.why_inexact

    @property
    def is_wasteful(self) -> bool:
        """Whether its tiles overlap so much that more memory is worth taking. Only those of a backward pass overlap."""
        return self.backward is not None and self.backward.work_factor > _WASTEFUL_WORK_FACTOR

    @property
    def notes(self) -> tuple[str, ...]:
        """All the notices, worded for Python."""
        return tuple(notice.text() for notice in self.notices)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The notes on what is lost, or may be a mistake."""
        return tuple(warning_texts(self.notices))

    def with_notices(self, *notices: Notice) -> "Plan":
        """Return this plan with these notices in place of its own."""
        return replace(self, notices=notices)

    def __str__(self) -> str:
        return self.text(Audience.PYTHON)

    def text(self, audience: Audience) -> str:
        """Return the description and the notices, worded for this audience."""
        return "\n".join([*self.description(), *(notice.text(audience) for notice in self.notices)])

    def description(self) -> list[str]:
        """Describe the result, the memory, the tiles and the kernels, in lines of text."""
        result = "Exact" if self.exact else f"Approximate ({self.why_inexact})"
        precision = str(self.dtype).removeprefix("torch.")
        tiles = "1 tile" if self.tiles == 1 else f"{self.tiles} tiles"
        lines = [f"{result}: {tiles}, {_flops_text(self.flops)}, {precision} on {self.device}"]
        memory = f"Working memory {gib_text(self.working_bytes)}"
        if self.prepared_bytes:
            memory += f" ({gib_text(self.prepared_bytes)} of prepared weights)"
        memory += f", host memory {gib_text(self.host_bytes)}"
        if self.parked_bytes:
            memory += f" ({gib_text(self.parked_bytes)} parked)"
        lines.append(memory)
        if self.saved_share:
            lines.append(f"Repeated frames are computed once, which saves {self.saved_share:.0%} of the work.")
        return [*lines, *map(self._segment_text, self.segments), self._kernel_text()]

    def _segment_text(self, segment: Segment) -> str:
        first, last = segment.values[0], segment.values[-1]
        if first == last and self.graph.ops[first].whole_frames:
            return f"Layer {first}: attention, in whole frames"
        frames, height, width = segment.tile
        cell_pixels = self.request.cell_pixels
        size = f"{frames} latent frames x {height * cell_pixels} x {width * cell_pixels} px"
        axes = [("time", "height", "width")[axis] for axis in segment.order]
        text = f"Layers {first}-{last}: tiles of {size}, along {', then '.join(reversed(axes))}"
        if segment.parked_axes:
            text += f"; the edges in {' and '.join(axes[: segment.parked_axes])} wait in RAM"
        return text

    def _kernel_text(self) -> str:
        """Describe how many layers use each kernel, and whether their speeds were measured."""
        parts = []
        for label, kind in ("Convolutions", Conv), ("Attention", NeighbourhoodAttention):
            counts = collections.Counter(kernel.name for kernel in self.kernels.values() if isinstance(kernel.op, kind))
            if counts:
                parts.append(f"{label}: " + ", ".join(f"{count} {name}" for name, count in counts.most_common()))
        if any(kernel.name == "compiled" for kernel in self.kernels.values()):
            parts.append("norms compiled by NVRTC")
        if self.machine.why_no_programs:
            parts.append(f"norms not compiled, since {self.machine.why_no_programs}")
        if self.machine.is_dry:
            parts.append("a typical card's speeds")
        else:
            parts.append("measured speeds" if self.machine.rates else "nominal speeds")
        return "; ".join(parts)


def _flops_text(flops: float) -> str:
    """Write a count of FLOPs in MFLOP, GFLOP or TFLOP."""
    power = min(4, max(2, int(math.log10(max(flops, 1)) // 3)))
    return f"{flops / 1000**power:,.1f} {'MGT'[power - 2]}FLOP"
