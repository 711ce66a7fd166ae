"""How much memory a device has free, and what running out of it looks like."""

import math

import psutil
import torch

from .errors import TiledVAEError

GIB = 2**30
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def free_host_bytes() -> float:
    return float(psutil.virtual_memory().available)


def free_bytes(device: torch.device) -> float:
    """What tensors could still take on `device`, counting torch's idle cache. A dry run has no limit."""
    if device.type == "meta":
        return math.inf
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        idle = backend.memory_reserved(device) - backend.memory_allocated(device)
        return float(backend.mem_get_info(device)[0] + idle)
    return free_host_bytes()


def release_cache(device: torch.device) -> None:
    if device.type in ("cuda", "xpu", "mps"):
        getattr(torch, device.type).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU, MPS and cuDNN report it as a plain RuntimeError."""
    if isinstance(error, TiledVAEError):
        return False
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY_TEXTS)


def gib_text(size_bytes: float) -> str:
    """Three digits, rounded up, so that a budget typed in from a message is enough."""
    if size_bytes <= 0:
        return "0 GiB"
    decimals = max(0, 2 - math.floor(math.log10(size_bytes / GIB)))
    return f"{math.ceil(round(size_bytes / GIB * 10**decimals, 6)) / 10**decimals:.{decimals}f} GiB"
