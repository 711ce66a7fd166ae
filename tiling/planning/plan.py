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
from ..kernels.base import Kernel
from .request import Request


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
class Plan:
    """How a job will run, and what it is predicted to take."""

    graph: Graph = field(repr=False)
    device: torch.device
    dtype: torch.dtype
    segments: tuple[Segment, ...]
    chained: bool  # each time step passes through all segments, so that frames come out as it goes
    overlap: int | None
    cell_pixels: int  # the side of a latent cell

    # These are predictions. All but the memory figures are for one batch item.
    working_bytes: int  # all that the call allocates on its device apart from its result, and never less
    host_bytes: int  # parked tails and slabs, and the output
    parked_bytes: int
    prepared_bytes: int  # the part of the working memory that holds weights rearranged for a faster kernel
    flops: float
    tiles: int  # of the segment that has most
    seconds: float  # good for comparing plans, not for telling the time
    notes: tuple[str, ...] = ()  # all of `notices`, worded for Python

    kernels: Mapping[int, Kernel[Any]] = field(kw_only=True, repr=False)  # by layer
    keeps_buffers: bool = field(kw_only=True)  # a segment holds on to its buffers while the others run
    stretch_frames: int | None = field(kw_only=True, default=None)  # it starts afresh after so many frames
    saved_share: float = field(kw_only=True, default=0.0)  # of the work, by computing repeated frames once
    overdrawn: bool = field(kw_only=True, default=False)  # it takes more host memory than was free
    departure: str = field(kw_only=True, default="")  # why the result is not that of the VAE as it was given
    warnings: tuple[str, ...] = field(kw_only=True, default=())  # the notes on what is lost, or may be a mistake
    notices: tuple[Notice, ...] = field(kw_only=True, default=(), repr=False)
    request: Request = field(kw_only=True, repr=False)
    machine: Machine = field(kw_only=True, repr=False)
    wiring: Wiring = field(kw_only=True, repr=False)

    @property
    def exact(self) -> bool:
        """Whether the result is that of the given VAE run in one tile, apart from rounding."""
        return self.overlap is None and not self.departure

    def with_notices(self, *notices: Notice) -> "Plan":
        """Return this plan with these notices in place of its own."""
        notes = tuple(notice.text() for notice in notices)
        return replace(self, notices=notices, notes=notes, warnings=tuple(warning_texts(notices)))

    def __str__(self) -> str:
        return self.text(Audience.PYTHON)

    def text(self, audience: Audience) -> str:
        """Return the description and the notices, worded for this audience."""
        return "\n".join([*self.description(), *(notice.text(audience) for notice in self.notices)])

    def description(self) -> list[str]:
        """Describe the result, the memory, the tiles and the kernels, in lines of text."""
        result = "Exact" if self.exact else f"Approximate ({self.departure or f'temporal_overlap {self.overlap}'})"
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
        size = f"{frames} latent frames x {height * self.cell_pixels} x {width * self.cell_pixels} px"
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
            parts.append(f"norms compiled by {self.machine.compiler}")
        if self.machine.why_no_compiler:
            parts.append(f"norms not compiled, since {self.machine.why_no_compiler}")
        if self.machine.is_dry:
            parts.append("a typical card's speeds")
        else:
            parts.append("measured speeds" if self.machine.rates else "nominal speeds")
        return "; ".join(parts)


def _flops_text(flops: float) -> str:
    """Write a count of FLOPs in MFLOP, GFLOP or TFLOP."""
    power = min(4, max(2, int(math.log10(max(flops, 1)) // 3)))
    return f"{flops / 1000**power:,.1f} {'MGT'[power - 2]}FLOP"
