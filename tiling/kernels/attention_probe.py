"""Where comfy_kitchen is installed: whether its neighbourhood attention agrees with ours, and how fast each is."""

import functools
import importlib.metadata
import importlib.util
import logging
import math
import time
from typing import Any

import torch

from ..device.machine import MIB, Machine, Rate
from ..device.memory import synchronize
from ..device.shortage import shortage_in
from ..graph.ops.transformer import NeighbourhoodAttention, Norm
from ..graph.span import Span, whole
from ..graph.weight import Weight
from .neighbourhood import BoxAttention, KitchenAttention

PEAK_BYTES = 448 * MIB
_HEAD_WIDTH, _NEIGHBOURS = 64, 11


def may_try(machine: Machine) -> bool:
    """It may compile with Triton, which aborts the process on a card that it does not know."""
    triton_is_safe = machine.triton or machine.device.type != "cuda" or not importlib.util.find_spec("triton")
    return triton_is_safe and machine.native and importlib.util.find_spec("comfy_kitchen") is not None


def library_version() -> str:
    return importlib.metadata.version("comfy-kitchen")


def probe(machine: Machine) -> dict[str, Any]:
    """The `rates` of `machine` for both kernels, or none if comfy_kitchen's fails or disagrees."""
    size, heads = ((12, 20, 20), 1) if machine.is_cpu else ((24, 48, 48), 4)
    gain, spans = Weight("gain", (_HEAD_WIDTH,)), tuple(Span.shifted(_NEIGHBOURS, length) for length in size)
    op = NeighbourhoodAttention(heads * _HEAD_WIDTH, spans, Norm(0, gain), (gain, gain), gain, gain, (gain, gain))  # type: ignore[arg-type]
    values = torch.randn(3, *size, heads, _HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
    values = values.to(machine.device, machine.dtype)
    ours, theirs = next(BoxAttention.offers(op, machine, 128 * MIB)), KitchenAttention.sized(op, machine, 0)

    def timed(kernel: BoxAttention | KitchenAttention) -> tuple[torch.Tensor, float]:
        seconds = math.inf
        for _ in range(1 if machine.is_cpu else 3):  # the first may compile
            attend = functools.partial(kernel.attend, values[0] / 4, values[1:], whole(size))
            synchronize(machine.device)
            started, result = time.perf_counter(), attend()
            synchronize(machine.device)
            seconds = min(seconds, time.perf_counter() - started)
        return result.float(), math.prod(size) * op.attending_flops / seconds

    try:
        if not _is_fused(values):
            return {}
        (expected, our_rate), (found, their_rate) = timed(ours), timed(theirs)
    except Exception as error:  # a release without it, or one that does not take this device
        if shortage_in(error):
            raise
        logging.info("Tiled Video VAE: not using comfy_kitchen's attention: %s", error)
        return {}
    if not (found - expected).norm() <= max(1e-5, 4 * torch.finfo(machine.dtype).eps) * expected.norm():
        logging.warning("Tiled Video VAE: comfy_kitchen's attention is wrong on %s, so it is not used.", machine.device)
        return {}
    weights = machine.memory_bytes_per_second / 2
    return {"rates": {ours.name: Rate(our_rate * ours.waste, weights), theirs.name: Rate(their_rate, weights)}}


def _is_fused(values: torch.Tensor) -> bool:
    """Or need not be. On CUDA its plain-torch fallback takes gigabytes, for boxes that waste more than ours."""
    if not values.is_cuda:
        return True
    from comfy_kitchen.registry import registry

    arguments = dict(zip("qkv", values[:, None], strict=True))
    arguments |= {"kernel_size": [_NEIGHBOURS] * 3, "is_causal": [False] * 3, "scale": 1.0}  # type: ignore[dict-item]
    return ".eager" not in registry.get_implementation("na3d", kwargs=arguments).__module__
