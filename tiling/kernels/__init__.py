"""Kernels: the ways to run each operation, each with what it needs and what it costs."""

from typing import Any

from ..device.machine import Machine
from ..graph.ops.base import Op
from .attention.neighbourhood import BoxAttention, KitchenAttention
from .attention.whole_frames import ChunkedAttention, FusedAttention
from .base import Kernel
from .conv.library_conv import LibraryConv
from .conv.onednn_winograd import GroupedWinograd
from .conv.patch_conv import PatchConv, WidePatchConv
from .conv.time_winograd import TimeWinograd
from .conv.winograd import Winograd
from .direct import Direct
from .linear import ChunkedLinear, ChunkedMLP
from .norm import FusedNorm, TorchNorm, WideNorm
from .programs.compiled import CompiledAdd, CompiledNorm

KERNELS: tuple[type[Kernel[Any]], ...] = (
    Direct,
    LibraryConv,
    PatchConv,
    WidePatchConv,
    Winograd,
    GroupedWinograd,
    TimeWinograd,
    TorchNorm,
    WideNorm,
    FusedNorm,
    CompiledNorm,
    CompiledAdd,
    FusedAttention,
    ChunkedAttention,
    ChunkedLinear,
    ChunkedMLP,
    BoxAttention,
    KitchenAttention,
)


def offers(op: Op, machine: Machine, scratch_bytes: float) -> list[Kernel[Any]]:
    """Return every kernel that can run `op` on this machine, whether or not its speed is known."""
    allowed = (kind for kind in KERNELS if machine.optional_kernels or not kind.optional)
    return [kernel for kind in allowed for kernel in kind.offers(op, machine, scratch_bytes)]
