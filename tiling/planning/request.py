"""All that the planner needs to know about a job."""

import functools
import math
from dataclasses import dataclass, field

from ..graph.graph import Graph, demand, work_of
from ..graph.live import LiveAxis
from ..graph.overlap import OverlapAxis
from ..graph.paced import PacedAxis
from ..graph.repeats import without_repeats
from ..graph.schedule import Axis
from ..graph.span import Box, whole
from ..graph.wiring import Wiring

# Repeated frames are left out only if that saves this share of the work. Restoring them takes a copy before each res
# block.
_WORTH_LEAVING_OUT = 0.02


@dataclass(frozen=True)
class Stream:
    """How the output is handed over, where it is streamed. Lengths are in latent frames."""

    slab_frames: int  # the most to hand over at once, unless the user gave a tile length
    short_slab_frames: int  # fewer, which are preferred where they cost little time
    progressive: bool  # frames should come as the job goes, so that a kill loses few


@dataclass(frozen=True)
class OutputMemory:
    """The memory that a job's result takes."""

    frame_bytes: int = 0  # one frame of one batch item
    itemsize: int = 4
    host_bytes: int = 0  # the whole output, where it lies in host memory
    device_bytes: int = 0  # what is allocated for it on the device before the first tile
    sink_bytes: int = 0  # host memory that the output's consumer holds, such as a video encoder


@dataclass(frozen=True)
class InputMemory:
    """The memory that reading a job's input takes."""

    copy_bytes: int = 0  # host memory that the source holds
    frame_bytes: int = 0  # what it holds besides, for each frame that one time step reads
    tile_copies: int = 0  # how often it copies each tile before it hands it over
    element_bytes: int = 0  # what each element of such a copy takes on the device


@dataclass(frozen=True)
class Request:
    """A job as the planner sees it: a graph, the wanted part of its output, and the user's limits."""

    graph: Graph
    box: Box = field(hash=False)  # the part of the output that is wanted
    cell_pixels: int  # the side of a latent cell
    repeated_frames: frozenset[int] = frozenset()  # the input frames that equal the one before

    budget_bytes: float = math.inf
    host_budget_bytes: float = math.inf
    tile_frames: int | None = None  # in latent cells
    tile_side: int | None = None
    at_most: bool = False  # tile_frames and tile_side are only upper limits
    overlap: int | None = None  # with it, tile_frames is given and is never a limit

    stream: Stream | None = None  # None where the output is returned whole
    lockstep_items: int = 1  # how many batch items run together
    backward_items: int = 0  # how many batch items wait for a backward pass, which the plan then covers too
    first_live_cells: int = 0  # where the input arrives piece by piece, the cells of its first unit in time
    output: OutputMemory = OutputMemory()
    input: InputMemory = InputMemory()

    @property
    def is_live(self) -> bool:
        return self.first_live_cells > 0

    @property
    def has_host_budget(self) -> bool:
        return self.host_budget_bytes < math.inf

    @property
    def result_host_bytes(self) -> int:
        """The host memory that the result takes under any plan. A stream is never held whole, so it takes none."""
        return 0 if self.stream else self.output.host_bytes

    @functools.cached_property
    def computed_graph(self) -> Graph:
        """The graph that runs. It leaves the repeated frames out, where that saves enough."""
        if not self.repeated_frames:
            return self.graph
        short = without_repeats(self.graph, self.repeated_frames)
        return short if self._share_saved_by(short) >= _WORTH_LEAVING_OUT else self.graph

    @functools.cached_property
    def saved_share(self) -> float:
        """The share of the work that is saved by computing repeated frames once."""
        return 0.0 if self.computed_graph is self.graph else self._share_saved_by(self.computed_graph)

    def _share_saved_by(self, short: Graph) -> float:
        # The share is that of the whole output, so that every part of it runs the same graph.
        everything = whole(self.graph.sizes[-1])
        return 1 - work_of(short, everything) / work_of(self.graph, everything)

    def boxes(self) -> list[Box]:
        """Return the part of each value that is computed."""
        return demand(self.computed_graph, self.box if self.overlap is None else whole(self.graph.sizes[-1]))

    def axes(self, wiring: Wiring) -> list[Axis]:
        """Return the schedules along time, height and width."""
        boxes = self.boxes()
        time: Axis
        if self.overlap is not None:
            time = OverlapAxis(wiring, self.overlap)
        elif self.is_live:
            time = LiveAxis(wiring, boxes, self.first_live_cells)
        elif wiring.graph.frame_times:
            time = PacedAxis(wiring, boxes)
        else:
            time = Axis(wiring, boxes, 0)
        return [time, Axis(wiring, boxes, 1), Axis(wiring, boxes, 2)]
