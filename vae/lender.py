"""Who decides how much memory a job gets."""

import math

import torch

from ..tiling.device.memory import Memory, free_bytes, free_host_bytes


class Lender:
    """Lends what is free. ComfyUI, which manages the device, puts its own in place of this one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights_resident = True  # on the device, once `lend` has been called
        self.allows_pinning = True  # of host memory, for faster copies

    def offer(self) -> Memory:
        """What a job could have."""
        return Memory(free_bytes(self.device), math.inf if self.device.type == "meta" else free_host_bytes())

    def release_host_memory(self, wanted_bytes: float) -> bool:
        """Called when host memory is short. Whether anything may have been given back."""
        return False

    def make_room(self, device_bytes: float) -> bool:
        """For timing the kernels. Whether so much is now really free on the device, not merely reclaimable."""
        self.lend(device_bytes)
        return free_bytes(self.device) >= device_bytes

    def lend(self, device_bytes: float) -> Memory | None:
        """Make room for a plan. What the job then has, if that may differ from the offer."""
        return None
