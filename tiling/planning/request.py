"""All that the planner needs to know about a job."""

import math
from dataclasses import dataclass

from ..graph.graph import Graph, demand
from ..graph.overlap import OverlapAxis
from ..graph.schedule import Axis
from ..graph.span import Box, whole
from ..graph.wiring import Wiring


@dataclass(frozen=True)
class Request:
    graph: Graph
    box: Box  # of the output
    cell_pixels: int  # the side of a latent cell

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
    input_element_bytes: int = 0  # what it allocates on the device for each element of a tile that it hands over

    def boxes(self) -> list[Box]:
        """Of each value, the part that is computed."""
        return demand(self.graph, self.box if self.overlap is None else whole(self.graph.sizes[-1]))

    def axes(self, wiring: Wiring) -> list[Axis]:
        boxes = self.boxes()
        time = Axis(wiring, boxes, 0) if self.overlap is None else OverlapAxis(wiring, self.overlap)
        return [time, Axis(wiring, boxes, 1), Axis(wiring, boxes, 2)]
