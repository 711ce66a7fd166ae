"""Predicted time on two clocks: that of the host, which launches work, and that of the device, which does it."""

from dataclasses import dataclass

import numpy as np

from ..graph.ops.base import Figure
from .machine import Machine


@dataclass(frozen=True)
class Seconds:
    """The time that some work takes on the host and on the device."""

    host: Figure = 0
    device: Figure = 0

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(self.host + other.host, self.device + other.device)

    def __mul__(self, factor: Figure) -> "Seconds":
        return Seconds(self.host * factor, self.device * factor)

    def take(self, indices: np.ndarray | np.intp) -> "Seconds":
        """Return these entries of both arrays, which are read as flat ones."""
        return Seconds(np.take(self.host, indices), np.take(self.device, indices))

    def elapsed(self, machine: Machine) -> Figure:
        """Return how long the work takes from start to end.

        A CPU is both host and device, so its times add up. A GPU works while the host launches, so the longer time
        counts. Neither is busy evenly, though, so the maximum is rounded off: where both are equal it is 19% more.
        """
        if machine.is_cpu:
            return self.host + self.device
        return np.sqrt(np.sqrt(np.square(np.square(self.host)) + np.square(np.square(self.device))))


def transfer_seconds(moved_bytes: Figure, fresh_bytes: Figure, machine: Machine) -> Seconds:
    """Return the time to move bytes to or from host memory, where `fresh_bytes` are written for the first time.

    The copy within host memory counts as the host's time even on the copier's own thread, which errs on the safe side.
    """
    in_ram_seconds = moved_bytes / machine.ram_bytes_per_second + fresh_bytes / machine.fresh_bytes_per_second
    bus_seconds = moved_bytes / machine.bus_bytes_per_second
    if machine.pinned_copies:
        return Seconds(in_ram_seconds, bus_seconds)
    return Seconds(device=in_ram_seconds + bus_seconds)  # the device waits for a blocking copy
