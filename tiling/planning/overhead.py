"""The device memory that a job takes whatever its tiles, with or without a backward pass."""

from typing import NamedTuple

from ..device.copier import STAGING_BYTES
from ..device.machine import Machine
from ..graph.graph import Graph


class Overhead(NamedTuple):
    held_bytes: int  # for the whole call
    making_bytes: int  # on top of that, while a weight is computed


def overhead_of(graph: Graph, output_frames: int, machine: Machine) -> Overhead:
    made_weight_bytes = [
        weight.elements * (8 if weight.indices else machine.itemsize) for weight in graph.made_weights()
    ]
    norm_constant_bytes = 16 * len(graph.ops)
    nan_check_bytes = 24 * (output_frames + 1)
    staging_bytes = STAGING_BYTES if machine.pinned_copies else 0
    return Overhead(
        held_bytes=sum(made_weight_bytes) + norm_constant_bytes + nan_check_bytes + staging_bytes,
        making_bytes=4 * max(made_weight_bytes, default=0),
    )
