"""What the planner assumes about a device."""

import math
from dataclasses import dataclass

import torch

from .courier import STAGING_BYTES
from .devices import shares_host_memory


@dataclass(frozen=True)
class Machine:
    """The speeds are nominal, and only their ratios matter. The defaults are a GPU's."""

    flops_per_second: float = 1e14
    seconds_per_launch: float = 1e-5
    memory_bytes_per_second: float = 8e11
    bus_bytes_per_second: float = 1e10
    separate_memory: bool = True  # from the host's, so that parking helps
    usable_share: float = 1.0  # of the budget; the rest is left for library workspace and fragmentation
    staging_bytes: int = 0
    slow_block_bytes: float = math.inf  # the C allocator maps larger blocks afresh each time, and every page faults
    unfolds: bool = False  # without cuDNN, as ComfyUI runs on AMD, a convolution copies out all its patches at once
    weights_resident: bool = True  # else each use uploads them, as under ComfyUI's --novram

    @staticmethod
    def of(device: torch.device, weights_resident: bool = True) -> "Machine":
        if device.type == "cpu":
            return Machine(1.5e11, 2e-5, 1.5e10, 1.5e10, separate_memory=False, slow_block_bytes=32 * 2**20)
        return Machine(
            separate_memory=not shares_host_memory(device),
            usable_share=1.0 if device.type == "meta" else 0.85,
            staging_bytes=STAGING_BYTES if device.type == "cuda" else 0,
            unfolds=device.type == "cuda" and not torch.backends.cudnn.enabled,
            weights_resident=weights_resident,
        )
