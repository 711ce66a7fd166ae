"""What is held beside a running segment: the slabs at its two ends, and the memory that belongs to no one segment."""

from typing import NamedTuple

import numpy as np

from ..device.copier import PINNED_BYTES
from ..device.seconds import Seconds, transfer_seconds
from ..graph.span import extent
from ..kernels.base import MAX_TENSOR_ELEMENTS
from .layers import Layers
from .overhead import overhead_of
from .request import Request
from .routes import End
from .segments import Mode, Segments


class Baseline(NamedTuple):
    """The memory that is held whichever segment is running, as arrays [time tile]."""

    device_bytes: np.ndarray
    host_bytes: np.ndarray
    parked_bytes: np.ndarray


class Slab(NamedTuple):
    """The cost of the value between two segments. Its bytes are [time tile] when chained, and else [1]."""

    device_bytes: np.ndarray  # infinite where it is too large for one tensor
    host_bytes: np.ndarray
    reading_seconds: Seconds
    writing_seconds: Seconds  # its figures broadcast to [time tile, height tile, width tile]


class Slabs:
    """Prices the values at the boundaries between stages, the input and the output among them."""

    def __init__(self, request: Request, layers: Layers, segments: Segments) -> None:
        self.request = request
        self.layers = layers
        self.segments = segments
        self.machine = layers.machine
        self.graph = layers.graph
        self.boxes = request.boxes()
        output_frames = self._block_frames(self.graph.last).max() if request.is_live else extent(self.boxes[-1][0])
        self.overhead = overhead_of(self.graph, int(output_frames), self.machine)
        self._priced: dict[tuple[End, Mode], Slab] = {}

    def ends_at(self, boundary: int) -> list[End]:
        """Return the places in which the slab at this boundary can wait."""
        can_park = self.machine.separate_memory and self._is_between_stages(boundary)
        return [End(boundary, parked) for parked in ((False, True) if can_park else (False,))]

    def baseline(self, mode: Mode) -> Baseline:
        """Add up the memory that belongs to no one segment: constants, input, output and chained time tails."""
        request = self.request
        machine = self.machine
        zeros = np.zeros_like(self._block_frames(0))
        tail_bytes = self.segments.time_tail_bytes() * request.lockstep_items if mode.chained else zeros
        parked_bytes = tail_bytes if mode.parks_time else zeros

        streamed_bytes = zeros + (request.output.host_bytes if request.stream else 0)
        if mode.chained:  # the caller still holds one slab while the next is written
            streamed_bytes = streamed_bytes * 2 * self._block_frames(self.graph.last) / extent(self.boxes[-1][0])
        read_frames = self._block_frames(0) if mode.chained else self.graph.sizes[0][0]
        host_bytes = parked_bytes + streamed_bytes + request.input.copy_bytes + request.input.frame_bytes * read_frames

        device_bytes = self.overhead.held_bytes + tail_bytes - parked_bytes
        if not machine.separate_memory:
            device_bytes = device_bytes + host_bytes
        pinned_bytes = PINNED_BYTES if machine.pinned_copies else 0
        return Baseline(device_bytes, host_bytes + pinned_bytes + request.result_host_bytes, parked_bytes)

    def at(self, end: End, mode: Mode) -> Slab:
        """Return the cost of the slab at this end of a segment. It is priced only once."""
        if (end, mode) not in self._priced:
            self._priced[end, mode] = self._price(end, mode)
        return self._priced[end, mode]

    def _price(self, end: End, mode: Mode) -> Slab:
        machine = self.machine
        value = self.segments.stages[end.boundary - 1][-1] if end.boundary else 0
        frames, height, width = map(extent, self.boxes[value])
        frame_bytes = float(height * width * self.graph.channels[value] * machine.itemsize)
        moved_bytes = frames * frame_bytes
        held_frames = self._block_frames(value) if mode.chained else np.array([frames])
        zeros = np.zeros(len(held_frames))
        # The input and the output are moved like any slab, but their memory is counted elsewhere.
        is_between_stages = self._is_between_stages(end.boundary)
        held_bytes = frame_bytes * held_frames if is_between_stages else zeros

        if machine.separate_memory and is_between_stages and not end.parked:
            too_large = held_bytes > MAX_TENSOR_ELEMENTS * machine.itemsize
            seconds = Seconds(device=moved_bytes / machine.memory_bytes_per_second)
            return Slab(np.where(too_large, np.inf, held_bytes), zeros, seconds, seconds)

        fresh_bytes = held_bytes.max()
        if value == self.graph.last:
            fresh_bytes = moved_bytes * self.request.output.itemsize / machine.itemsize
        reading = transfer_seconds(moved_bytes, 0, machine)
        writing = transfer_seconds(moved_bytes, fresh_bytes, machine)
        if machine.pinned_copies:
            writing += Seconds(device=self._awaited_share(value, mode) * writing.host)
        return Slab(zeros if end.parked else held_bytes, held_bytes, reading, writing)

    def _awaited_share(self, value: int, mode: Mode) -> np.ndarray:
        """Return the share of a value's copying in host memory that the device has to wait for, with each tile.

        It waits for the part of each block that the pinned buffers cannot hold, and for the last block of each slab.
        """
        work = self.layers.works[value]
        slab_count = work.lengths[0].boxes if mode.chained else 1
        return np.maximum(1 - PINNED_BYTES / self.layers.block_bytes(value), slab_count / work.calls)

    def _block_frames(self, value: int) -> np.ndarray:
        """Return the most frames of this value that one time step makes, for each time tile."""
        return np.ravel(self.layers.works[value].lengths[0].most)

    def _is_between_stages(self, boundary: int) -> bool:
        return 0 < boundary < len(self.segments.stages)
