"""All that the planner needs to know about a job."""

import functools
import math
from dataclasses import dataclass, field

from ..graph.graph import Graph, demand, work_of
from ..graph.overlap import OverlapAxis
from ..graph.paced import PacedAxis
from ..graph.repeats import without_repeats
from ..graph.schedule import Axis
from ..graph.span import Box, whole
from ..graph.wiring import Wiring

_WORTH_LEAVING_OUT = 0.02  # of the work: restoring repeated frames takes a copy before each res block


@dataclass(frozen=True)
class Request:
    graph: Graph
    box: Box = field(hash=False)  # of the output
    cell_pixels: int  # the side of a latent cell
    repeated_frames: frozenset[int] = frozenset()  # of the input: each equals the one before it

    budget_bytes: float = math.inf
    host_budget_bytes: float = math.inf
    tile_frames: int | None = None  # latent cells
    tile_side: int | None = None
    at_most: bool = False  # those two are upper limits
    overlap: int | None = None  # with it, tile_frames is given and is never a limit

    slab_frames: int | None = None  # when streaming: the most latent frames to hand over at once, unless given
    short_slab_frames: int | None = None  # fewer, which are preferred where they cost little time
    progressive: bool = False  # a stream whose frames should come as it goes, so that a kill loses few
    streams: int = 1  # batch items that run in lockstep
    output_frame_bytes: int = 0  # of one frame of one batch item
    output_itemsize: int = 4
    sink_bytes: int = 0  # host memory that the output's taker holds
    output_host_bytes: int = 0  # of the whole output, where it lies in host memory
    output_device_bytes: int = 0  # of what is allocated for it on the device before the first tile
    input_copy_bytes: int = 0  # host memory that the source holds
    input_frame_bytes: int = 0  # and what it holds for each frame that one time step reads
    input_copies: int = 0  # that it makes of each tile before it hands it over
    input_element_bytes: int = 0  # what each element of such a copy takes on the device

    @functools.cached_property
    def computed_graph(self) -> Graph:
        """The graph that runs: without the repeated frames, where that saves enough."""
        if not self.repeated_frames:
            return self.graph
        short = without_repeats(self.graph, self.repeated_frames)
        return short if self._share_saved_by(short) >= _WORTH_LEAVING_OUT else self.graph

    @functools.cached_property
    def saved_share(self) -> float:
        """Of the work, by computing repeated frames once."""
        return 0.0 if self.computed_graph is self.graph else self._share_saved_by(self.computed_graph)

    def _share_saved_by(self, short: Graph) -> float:
        # Of the whole output, so that every part of it runs the same graph.
        everything = whole(self.graph.sizes[-1])
        return 1 - work_of(short, everything) / work_of(self.graph, everything)

    def boxes(self) -> list[Box]:
        """Of each value, the part that is computed."""
        return demand(self.computed_graph, self.box if self.overlap is None else whole(self.graph.sizes[-1]))

    def axes(self, wiring: Wiring) -> list[Axis]:
        boxes = self.boxes()
        time: Axis
        if self.overlap is not None:
            time = OverlapAxis(wiring, self.overlap)
        elif wiring.graph.frame_times:
            time = PacedAxis(wiring, boxes)
        else:
            time = Axis(wiring, boxes, 0)
        return [time, Axis(wiring, boxes, 1), Axis(wiring, boxes, 2)]
