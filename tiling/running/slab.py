"""A value that is held outside any tile."""

from typing import NamedTuple

from torch import Tensor

from ..graph.span import Box, within


class Slab(NamedTuple):
    """Whole frames of a value between two segments, of its gradient or of the output, and the box that they cover."""

    tensor: Tensor  # [T, H, W, C], on the host or on the device
    box: Box

    def part(self, box: Box) -> Tensor:
        """Return a view of this box, which is in whole-clip coordinates."""
        return self.tensor[within(box, self.box)]
