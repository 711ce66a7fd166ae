"""The interface by which a job learns how much memory it may have, and gets it."""

import math

import torch

from ...tiling.device.memory import Memory, free_bytes, free_host_bytes


class MemoryProvider:
    """Offers whatever is free. ComfyUI manages the device itself, so the nodes use a subclass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.will_load_weights = False  # it has yet to move the weights to the device, which `reserve` does
        self.allows_pinning = True  # host memory may be pinned, for faster copies

    def offer(self) -> Memory:
        """Return the memory that a job could have."""
        return Memory(free_bytes(self.device), math.inf if self.device.type == "meta" else free_host_bytes())

    def reserve(self, device_bytes: float) -> Memory | None:
        """Make room for a plan. Returns the memory that the job then has, or None if the offer stands."""
        return None

    def make_room(self, device_bytes: float) -> bool:
        """Make room for timing the kernels. Returns whether so much is now really free, not merely on offer."""
        self.reserve(device_bytes)
        return free_bytes(self.device) >= device_bytes

    def release_host_memory(self, wanted_bytes: float) -> bool:
        """Try to free host memory. Returns whether any may have been freed."""
        return False
