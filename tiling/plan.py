"""What the user asks for (`Tiling`), and what the planner decides (`Plan`)."""

import math
import numbers
from dataclasses import astuple, dataclass, field

import torch

from .devices import gib_text
from .errors import InputError
from .graph import Graph
from .schedule import Schedule, exact_schedule, overlap_schedule
from .span import Size

OVERLAP_TILE_FRAMES = 4  # stable-diffusion.cpp's default


@dataclass(frozen=True)
class Tiling:
    """The settings of one call. None lets the planner choose.

    Tile sizes are used as given where they fit the memory, and are upper limits where they do not.
    """

    memory_gib: float | None = None  # working memory on the compute device, apart from the weights
    tile_frames: int | None = None  # latent frames, for encoding too
    tile_size: int | None = None  # pixels, rounded down to whole latent cells
    temporal_overlap: int | None = None  # latent frames. Any value selects the approximate scheme

    def __post_init__(self) -> None:
        memory = self.memory_gib
        if memory is not None and not (isinstance(memory, numbers.Real) and memory > 0):
            raise InputError(f"memory_gib is {memory!r}. Give a number above 0, or leave it automatic.")
        for name, least in (("tile_frames", 1), ("tile_size", 1), ("temporal_overlap", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
                raise InputError(f"{name} is {value!r}. Give a whole number from {least} up, or leave it automatic.")
        window = self.tile_frames or OVERLAP_TILE_FRAMES
        if self.temporal_overlap is not None and self.temporal_overlap >= window:
            raise InputError(
                f"temporal_overlap ({self.temporal_overlap}) must be smaller than tile_frames ({window}). "
                "Lower it, raise tile_frames, or turn the overlap off for the exact result."
            )

    @staticmethod
    def from_inputs(
        memory_gib: float = 0, tile_frames: int = 0, tile_size: int = 0, temporal_overlap: int = -1
    ) -> "Tiling":
        """From widgets or flags, where 0 is automatic and an overlap of -1 is off."""
        overlap = None if temporal_overlap == -1 else temporal_overlap
        return Tiling(memory_gib or None, tile_frames or None, tile_size or None, overlap)

    def over(self, base: "Tiling") -> "Tiling":
        """These settings, with `base`'s where these are automatic."""
        return Tiling(
            *(theirs if ours is None else ours for ours, theirs in zip(astuple(self), astuple(base), strict=True))
        )


@dataclass(frozen=True)
class Segment:
    """A run of layers that is tiled together. What lies between two segments is held in host memory."""

    values: range
    tile: Size  # latent cells
    order: Size  # the axes of its loops, outermost first
    parked_axes: int = 0  # how many of those, from the outermost, keep their tails in host memory


@dataclass(frozen=True)
class Plan:
    graph: Graph = field(repr=False)
    device: torch.device
    dtype: torch.dtype
    segments: tuple[Segment, ...]
    chained: bool  # each time step passes through all segments, so that frames come out as it goes
    overlap: int | None
    cell_pixels: int  # the side of a latent cell

    # Predictions. All but the memory figures are for one batch item.
    working_bytes: int  # never below the counted peak
    host_bytes: int  # parked tails, what lies between segments, and the output
    parked_bytes: int
    prepared_bytes: int  # weights rearranged for a faster kernel, kept beside the loaded ones
    flops: float
    tiles: int  # of the segment that has most
    seconds: float  # on a nominal machine: good for comparing plans, not for telling the time
    notes: tuple[str, ...] = ()

    @property
    def exact(self) -> bool:
        return self.overlap is None

    def schedule(self, segment: Segment, axis: int, start: int = 0) -> Schedule:
        if axis == 0 and self.overlap is not None:
            return overlap_schedule(self.graph, segment.tile[0], self.overlap)
        return exact_schedule(self.graph, axis, segment.tile[axis], start if axis == 0 else 0)

    def prepare(self) -> None:
        """Make the prepared weights now, so that their temporaries never add to a tile's memory."""
        for weight in self.graph.weights():
            if weight.pending:
                weight.get()

    def __str__(self) -> str:
        result = "Exact" if self.exact else f"Approximate (temporal_overlap {self.overlap})"
        precision = str(self.dtype).removeprefix("torch.")
        tiles = "1 tile" if self.tiles == 1 else f"{self.tiles} tiles"
        lines = [f"{result}: {tiles}, {_flops_text(self.flops)}, {precision} on {self.device}"]
        memory = f"Working memory {gib_text(self.working_bytes)}, host memory {gib_text(self.host_bytes)}"
        if self.parked_bytes:
            memory += f" ({gib_text(self.parked_bytes)} parked)"
        if self.prepared_bytes:
            memory += f", prepared weights {gib_text(self.prepared_bytes)}"
        return "\n".join([*lines, memory, *map(self._segment_text, self.segments), *self.notes])

    def _segment_text(self, segment: Segment) -> str:
        first, last = segment.values[0], segment.values[-1]
        if self.graph.ops[first].whole_frames:
            return f"Layer {first}: attention, frame by frame"
        frames, height, width = segment.tile
        size = f"{frames} latent frames x {height * self.cell_pixels} x {width * self.cell_pixels} px"
        order = "".join("THW"[axis] for axis in segment.order)
        parked = f", {order[: segment.parked_axes]} parked" if segment.parked_axes else ""
        return f"Layers {first}-{last}: {size}, order {order}{parked}"


def _flops_text(flops: float) -> str:
    power = min(4, max(2, int(math.log10(max(flops, 1)) // 3)))
    return f"{flops / 1000**power:,.1f} {'MGT'[power - 2]}FLOP"
