"""How much memory a device has free."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # versions 2 and 1: the limit, the use, the statistics and their prefix, the limit on swap
    ("memory.max", "memory.current", "memory.stat", "", "memory.swap.max"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_", None),
)


@dataclass(frozen=True)
class Memory:
    """What a call may take, in bytes."""

    device_bytes: float = math.inf
    host_bytes: float = math.inf
    reclaimable_bytes: float = 0  # more on the device, which costs the eviction of another model
    reserve_bytes: float = 0  # more still, to be used only rather than refuse


def free_host_bytes() -> float:
    return min(float(psutil.virtual_memory().available), _container_bytes(["inactive_file"], 0))


def host_limit_bytes() -> float:
    """What could not be had even if all else were swapped out, or given back by its holder."""
    swap_bytes = 0
    with suppress(RuntimeError):  # Windows with its performance counters off
        swap_bytes = psutil.swap_memory().total
    in_container = _container_bytes(["inactive_file", "active_file"], swap_bytes)
    return min(float(psutil.virtual_memory().total + swap_bytes), in_container)


def _container_bytes(caches: list[str], swap_bytes: float) -> float:
    """psutil sees the whole machine, but the kernel kills the process at its container's limit."""
    for limit, used, statistics, prefix, swap_limit in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            left = int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text())
            with suppress(OSError, ValueError):
                swap_bytes = min(swap_bytes, int((_CGROUP / swap_limit).read_text())) if swap_limit else swap_bytes
            return left + sum(int(counts.get(prefix + cache, 0)) for cache in caches) + swap_bytes
    return math.inf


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


def gib_text(size_bytes: float) -> str:
    """Three digits, rounded up, so that a budget typed in from a message is enough. The editor keeps four decimals."""
    if size_bytes <= 0:
        return "0 GiB"
    decimals = min(4, max(0, 2 - math.floor(math.log10(size_bytes / GIB))))
    return f"{math.ceil(round(size_bytes / GIB * 10**decimals, 6)) / 10**decimals:.{decimals}f} GiB"


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
