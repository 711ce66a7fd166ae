"""Adding up the gradients that overlapping tiles give to a segment's input."""

import torch
from torch import Tensor

from ...device.copier import Copier
from ...graph.schedule import Range
from ...graph.span import Box


class OverlapAdd:
    """Sums the tiles' gradients in at least float32, and hands each cell over once, when no later tile reads it.

    So a sum is rounded only once, and may be stored over the very value that the tiles read. Along each axis, the cells
    that the next tile shares wait on `waiting_device`, like the executor's tails.
    """

    def __init__(self, ranges: list[Range], copier: Copier, waiting_device: torch.device) -> None:
        self._ranges = ranges  # of the tiles, by axis
        self._copier = copier
        self._waiting_device = waiting_device
        self._waiting: dict[tuple[int, ...], Tensor] = {}  # by an axis and the steps of the loops inside it

    def add(self, steps: tuple[int, ...], block: Tensor) -> tuple[Tensor, Box] | None:
        """Take the next tile's gradient, which is overwritten. Return the cells that it completes, if there are any."""
        finished = []
        for axis in 2, 1, 0:
            lo, hi = self._ranges[axis]
            step = steps[axis]
            key = axis, *steps[axis + 1 :]
            if key in self._waiting:
                self._add_waiting(key, block)
            end = int(lo[step + 1] if step + 1 < len(lo) else hi[step])
            block, shared = block.split([end - int(lo[step]), int(hi[step]) - end], dim=axis)
            if shared.numel():
                self._waiting[key] = torch.empty(shared.shape, dtype=shared.dtype, device=self._waiting_device)
                self._copier.copy(self._waiting[key], shared)
            if not block.numel():
                return None
            finished.append(slice(int(lo[step]), end))
        return block, (finished[2], finished[1], finished[0])

    def _add_waiting(self, key: tuple[int, ...], block: Tensor) -> None:
        """Add what the tile before left along one axis to the first cells of this block."""
        axis = key[0]
        waiting = self._waiting.pop(key)
        if waiting.device != block.device:
            parked = waiting
            waiting = block.new_empty(parked.shape)
            self._copier.upload(waiting, parked)
        block.narrow(axis, 0, waiting.shape[axis]).add_(waiting)
