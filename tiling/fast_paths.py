"""Swapping convolutions for cheaper ones, by shape and device."""

import math
from dataclasses import replace

import torch

from .graph import Graph
from .ops.conv import Conv
from .ops.matmul_conv import MatmulConv
from .ops.winograd import PATCH, WinogradConv

_WINOGRAD_MIN_CHANNELS = 32  # below this the transforms cost more than they save
_WINOGRAD_MIN_CELLS = 1024  # below this one call does not repay preparing the weights
_SCRATCH_SHARE = 0.25  # of the budget, for Winograd's chunks
_MATMUL_MIN_WEIGHTS = 2**20


def with_still_convs(graph: Graph) -> Graph:
    """Wherever a convolution maps one frame to one frame, make it 2-D."""
    ops, edges = dict(graph.ops), list(graph.edges)
    for value, op in graph.ops.items():
        number = graph.inputs[value][0]
        if type(op) is Conv and op.kernel[0] > 1 and graph.sizes[edges[number].source][0] == 1:
            ops[value] = op.for_one_frame()
            edges[number] = edges[number]._replace(spans=ops[value].spans[0])
    return replace(graph, ops=ops, edges=edges)


def with_cpu_convs(
    graph: Graph, device: torch.device, dtype: torch.dtype, weight_bytes: float, budget_bytes: float
) -> Graph:
    """Use Winograd in the layers that gain most from it, while their larger weights fit in `weight_bytes`."""
    if device.type != "cpu" or dtype.itemsize < 4:  # a GPU's library picks its own algorithm
        return graph
    ops = dict(graph.ops)
    for value in sorted(ops, key=lambda value: -math.prod(graph.sizes[value])):
        op, size = ops[value], graph.sizes[value]
        if type(op) is not Conv or not WinogradConv.suits(op):
            continue
        fast = WinogradConv(op, _SCRATCH_SHARE * budget_bytes / dtype.itemsize)
        new_bytes = fast.weight.elements * dtype.itemsize if fast.weight.pending else 0
        wide = min(op.channels, op.in_channels) >= _WINOGRAD_MIN_CHANNELS
        large = math.prod(size) >= _WINOGRAD_MIN_CELLS and min(size[1:]) >= PATCH
        if wide and large and new_bytes <= weight_bytes:
            ops[value] = fast
            weight_bytes -= new_bytes
        elif op.weight.elements >= _MATMUL_MIN_WEIGHTS:
            ops[value] = MatmulConv(op)
    return replace(graph, ops=ops)
