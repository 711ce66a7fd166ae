"""How much memory a device has free, and what running out of it looks like."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ...errors import TiledVAEError

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # versions 2 and 1
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


@dataclass(frozen=True)
class Memory:
    """What a call may take, in bytes."""

    device_bytes: float = math.inf
    host_bytes: float = math.inf
    reclaimable_bytes: float = 0  # more on the device, which costs the eviction of another model
    reserve_bytes: float = 0  # more still, to be used only rather than refuse


def free_host_bytes() -> float:
    """In a container psutil sees the whole machine, but the kernel kills the process at the container's limit."""
    free = float(psutil.virtual_memory().available)
    for limit, used, statistics, cache in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(
                free, int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text()) + int(counts[cache])
            )
    return free


def shares_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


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


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
