"""How much memory a device has free."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class _CgroupFiles(NamedTuple):
    """The files in which one version of cgroups reports memory."""

    controller: str  # as `_OWN_CGROUPS` names it. It is also the folder under `_CGROUP` that holds its groups
    limit: str
    used: str
    statistics_prefix: str
    swap_limit: str | None


_CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", "", "memory.swap.max")
_CGROUP_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", None)


@dataclass(frozen=True)
class Memory:
    """The memory that a call may take."""

    device_bytes: float = math.inf
    host_bytes: float = math.inf
    reserve_bytes: float = 0  # more on the device, to be used only rather than refuse


def free_host_bytes() -> float:
    """Return the host memory that is available without swapping, within any container's limit."""
    return min(float(psutil.virtual_memory().available), _container_free_bytes(["inactive_file"], swap_bytes=0))


def host_limit_bytes() -> float:
    """Return the most host memory that could be had if all else were swapped out, or given back by its holder."""
    swap_bytes = 0
    with suppress(RuntimeError):  # Windows raises it when its performance counters are off
        swap_bytes = psutil.swap_memory().total
    container_bytes = _container_free_bytes(["inactive_file", "active_file"], swap_bytes)
    return min(float(psutil.virtual_memory().total + swap_bytes), container_bytes)


def _container_free_bytes(caches: list[str], swap_bytes: float) -> float:
    """Return what is left under the container's memory limit, or infinity if there is no limit.

    The named file caches count as free, and so does as much of `swap_bytes` as the container may use. psutil sees the
    whole machine, but the kernel kills the process at its container's limit.
    """
    least_bytes = math.inf
    for files, folder in _own_cgroups():
        with suppress(OSError, ValueError):  # there is no such cgroup, or its limit is "max"
            unused_bytes = int((folder / files.limit).read_text()) - int((folder / files.used).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            if files.swap_limit:
                with suppress(OSError, ValueError):
                    swap_bytes = min(swap_bytes, int((folder / files.swap_limit).read_text()))
            cache_bytes = sum(int(statistics.get(files.statistics_prefix + cache, 0)) for cache in caches)
            least_bytes = min(least_bytes, unused_bytes + cache_bytes + swap_bytes)
    return least_bytes


def _own_cgroups() -> Iterator[tuple[_CgroupFiles, Path]]:
    """Yield the folder of this process's cgroup, and of each one above it. A limit on any of them applies."""
    paths = {}
    with suppress(OSError):  # it is not Linux
        paths = dict(line.split(":", 2)[1:] for line in _OWN_CGROUPS.read_text().splitlines())
    for files in _CGROUP_V2, _CGROUP_V1:
        own = Path(paths.get(files.controller, "").lstrip("/"))
        for group in own, *own.parents:
            yield files, _CGROUP / files.controller / group


def shares_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


def free_bytes(device: torch.device) -> float:
    """Return what tensors could still take on `device`, counting torch's idle cache. A dry run has no limit."""
    if device.type == "meta":
        return math.inf
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        idle_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
        return float(backend.mem_get_info(device)[0] + idle_bytes)
    return free_host_bytes()


def release_cache(device: torch.device) -> None:
    """Give torch's idle cache on a GPU back to the driver."""
    if device.type in ("cuda", "xpu", "mps"):
        getattr(torch, device.type).empty_cache()


def rounded_up_gib(size_bytes: float) -> float:
    """Return a size in GiB, rounded up so that a budget that is typed in from a message is enough."""
    steps_per_gib = 10 ** _decimals(size_bytes)
    steps = round(size_bytes / GIB * steps_per_gib, 6)  # a floating-point error alone must not round it up
    return math.ceil(steps) / steps_per_gib


def gib_text(size_bytes: float) -> str:
    return f"{rounded_up_gib(size_bytes):.{_decimals(size_bytes)}f} GiB" if size_bytes > 0 else "0 GiB"


def _decimals(size_bytes: float) -> int:
    """Return the decimals for three significant digits of a size in GiB, up to the four that the editor keeps."""
    return min(4, max(0, 2 - math.floor(math.log10(size_bytes / GIB))))


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all its queued work."""
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
