"""Checking that comfy_kitchen's neighbourhood attention agrees with ours, and timing both, where it is installed."""

import functools
import importlib.metadata
import importlib.util
import logging
import math
from typing import Any

import torch

from ...device.machine import MIB, Machine, Rate
from ...device.shortage import shortage_in
from ...graph.ops.transformer import NeighbourhoodAttention, Norm
from ...graph.span import Span, whole
from ...graph.weight import Weight
from ..attention.neighbourhood import BoxAttention, KitchenAttention
from .timing import best_timings

PEAK_BYTES = 448 * MIB
_HEAD_WIDTH = 64
_NEIGHBOURS = 11  # along each axis


# These give the first Triton release that is used on each compute capability. On AMD, (11, 0) is gfx110x, and so on.
_NVIDIA = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0)], (3, 0)),
    **dict.fromkeys([(10, 0), (12, 0)], (3, 3)),
    **dict.fromkeys([(10, 3), (11, 0), (12, 1)], (3, 6)),
}
_AMD = {
    **dict.fromkeys([(9, 0), (9, 4), (11, 0)], (3, 2)),
    **dict.fromkeys([(9, 5), (11, 5), (12, 0)], (3, 5)),
}


def _triton_is_safe(device: torch.device) -> bool:
    """Say whether Triton is missing, or is of a release that is known to compile for this card."""
    if device.type != "cuda":
        return True
    try:
        import triton
    except ImportError:
        return True
    first_releases = _NVIDIA if torch.version.hip is None else _AMD
    first_release = first_releases.get(torch.cuda.get_device_capability(device))
    release = tuple(int(part) for part in triton.__version__.split(".")[:2])
    return first_release is not None and release >= first_release


def may_try(machine: Machine) -> bool:
    """Say whether comfy_kitchen is installed and can safely be tried on this machine.

    It may compile with Triton, which aborts the process on a card that it does not know.
    """
    is_installed = importlib.util.find_spec("comfy_kitchen") is not None
    return is_installed and machine.native and _triton_is_safe(machine.device)


def library_version() -> str:
    return importlib.metadata.version("comfy-kitchen")


def probe(machine: Machine) -> dict[str, Any]:
    """Return both kernels' rates as the `rates` field of `Machine`, or no field if comfy_kitchen fails or disagrees."""
    size = (12, 20, 20) if machine.is_cpu else (24, 48, 48)
    heads = 1 if machine.is_cpu else 4
    gain = Weight("gain", (_HEAD_WIDTH,))  # only `attend` runs, which reads no weight, so this stands in for them all
    spans = tuple(Span.shifted(_NEIGHBOURS, length) for length in size)
    op = NeighbourhoodAttention(heads * _HEAD_WIDTH, spans, Norm(0, gain), (gain, gain), gain, gain, (gain, gain))  # type: ignore[arg-type]
    qkv = torch.randn(3, *size, heads, _HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
    qkv = qkv.to(machine.device, machine.dtype)
    ours = next(BoxAttention.offers(op, machine, 128 * MIB))
    theirs = KitchenAttention.sized(op, machine, 0)

    def attend(kernel: BoxAttention | KitchenAttention) -> torch.Tensor:
        queries = qkv[0] / 4  # each run needs its own copy, which the kernel may overwrite
        return kernel.attend(queries, qkv[1:], whole(size))

    try:
        if not _has_usable_backend(qkv):
            return {}
        expected = attend(ours).float()
        found = attend(theirs).float()
    except Exception as error:  # this release may lack the function, or may not take this device
        if shortage_in(error):
            raise
        logging.info("Tiled Video VAE: not using comfy_kitchen's attention: %s", error)
        return {}
    tolerance = max(1e-5, 4 * torch.finfo(machine.dtype).eps)
    agrees = (found - expected).norm() <= tolerance * expected.norm()  # a NaN makes this false
    if not agrees:
        logging.warning("Tiled Video VAE: comfy_kitchen's attention is wrong on %s, so it is not used.", machine.device)
        return {}
    del expected, found

    calls = [functools.partial(attend, kernel) for kernel in (ours, theirs)]
    useful_flops = math.prod(size) * op.attending_flops
    our_flops_per_second, their_flops_per_second = (
        useful_flops / timing.seconds for timing in best_timings(calls, machine.device, seconds=0).values()
    )
    weight_bytes_per_second = machine.memory_bytes_per_second / 2
    rates = {
        ours.name: Rate(our_flops_per_second * ours.work_per_useful_flop, weight_bytes_per_second),
        theirs.name: Rate(their_flops_per_second, weight_bytes_per_second),
    }
    return {"rates": rates}


def _has_usable_backend(qkv: torch.Tensor) -> bool:
    """Say whether the backend that comfy_kitchen would choose is worth timing. On CUDA only a fused one is.

    There its plain-torch fallback takes gigabytes, for boxes that waste more multiplies than ours.
    """
    if not qkv.is_cuda:
        return True
    from comfy_kitchen.registry import registry

    arguments = dict(zip("qkv", qkv[:, None], strict=True))
    arguments |= {"kernel_size": [_NEIGHBOURS] * 3, "is_causal": [False] * 3, "scale": 1.0}  # type: ignore[dict-item]
    return ".eager" not in registry.get_implementation("na3d", kwargs=arguments).__module__
