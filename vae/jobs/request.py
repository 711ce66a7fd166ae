"""Turning a job's source, sink and settings into the planner's `Request`."""

import math

import torch

from ...tiling.device.machine import Machine
from ...tiling.device.memory import GIB, shares_host_memory
from ...tiling.planning.request import InputMemory, OutputMemory, Request, Stream
from ...tiling.settings import Tiling
from ..sources.source import Sink, Source

# The most pixel frames that a stream hands over at once, and how many it prefers.
_SLAB_FRAMES = 64
_SHORT_SLAB_FRAMES = 16


def request_for(source: Source, sink: Sink, tiling: Tiling, machine: Machine, at_most: bool) -> Request:
    """Describe a job to the planner. The sink's device and dtype must be filled in."""
    layout = source.layout
    lockstep_items = source.batch if sink.stream and sink.lockstep else 1
    stream = None
    if sink.stream:
        slab_frames = max(2, _SLAB_FRAMES // layout.time_ratio)
        short_slab_frames = max(2, _SHORT_SLAB_FRAMES // layout.time_ratio)
        stream = Stream(min(slab_frames, source.live_tile_frames or slab_frames), short_slab_frames, sink.progressive)
    first_live_cells = 0
    if source.live_tile_frames:
        first_live_cells = layout.encoder_frames(1) if source.verb == "encode" else 1
    return Request(
        source.graph,
        source.box,
        layout.space_ratio,
        repeated_frames=source.repeated_in_all(source.items),
        budget_bytes=(tiling.memory_gib or math.inf) * GIB,
        host_budget_bytes=(tiling.host_gib or math.inf) * GIB,
        tile_frames=tiling.tile_frames,
        tile_side=max(1, tiling.tile_size // layout.space_ratio) if tiling.tile_size else None,
        at_most=at_most,
        overlap=tiling.temporal_overlap,
        stream=stream,
        lockstep_items=lockstep_items,
        backward_items=source.batch if source.is_differentiable else 0,
        first_live_cells=first_live_cells,
        output=_output_memory(source, sink, machine),
        input=_input_memory(source, lockstep_items, machine),
    )


def _output_memory(source: Source, sink: Sink, machine: Machine) -> OutputMemory:
    assert sink.device is not None and sink.dtype is not None
    size_bytes = math.prod(source.output_shape) * sink.dtype.itemsize
    frame_bytes = size_bytes // (source.batch * source.frames)
    if source.is_differentiable:  # the input's gradient is a part of the result
        size_bytes += math.prod(source.gradient_shape) * sink.dtype.itemsize
    return OutputMemory(
        frame_bytes=frame_bytes,
        itemsize=sink.dtype.itemsize,
        host_bytes=size_bytes if sink.device.type == "cpu" else 0,
        device_bytes=size_bytes if _share_memory(sink.device, machine.device) and not sink.stream else 0,
        sink_bytes=sink.held_bytes,
    )


def _input_memory(source: Source, lockstep_items: int, machine: Machine) -> InputMemory:
    # A placeholder on `meta` stands for an input in host memory.
    device = torch.device("cpu") if source.device.type == "meta" else source.device
    copy_itemsize = max(4, machine.itemsize, source.dtype.itemsize)
    return InputMemory(
        copy_bytes=source.copy_bytes * lockstep_items,
        frame_bytes=source.frame_bytes,
        tile_copies=source.tile_copies,
        element_bytes=copy_itemsize if _share_memory(device, machine.device) else 0,
    )


def _share_memory(first: torch.device, second: torch.device) -> bool:
    """Say whether tensors on these two devices draw on the same memory."""
    return first.type == second.type or (shares_host_memory(first) and shares_host_memory(second))
