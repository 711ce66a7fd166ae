"""What the engine asks of an operation."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from ..span import POINTWISE, Box, Size, Spans
from ..weight import Weight


class Op(ABC):
    """Holds weights and no state. Its box is in whole-clip coordinates, so first-frame rules need no flags."""

    channels: int  # of the output
    spans: tuple[Spans, ...] = (POINTWISE,)  # one per input
    weights: tuple[Weight, ...] = ()
    in_place = False  # the result is its first window, overwritten: that input must have no other consumer
    whole_frames = False  # it cannot be tiled in space

    # The rest is for the planner.
    flops_per_cell: float = 0
    launches = 1
    unfolded_per_cell = 0  # the input elements under its kernel, which a library without workspace limits copies out
    quantum: Size = (1, 1, 1)  # a box costs as much as the next multiple of this

    @abstractmethod
    def run(self, box: Box, *windows: Tensor) -> Tensor:
        """The values of one output box, from exactly the padded input cells that its spans name."""

    def result_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray:
        """The size of the result's storage. `window_cells` are those of the last input."""
        return box_cells * self.channels

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        """An upper bound on what `run` holds besides its windows and its result."""
        return 0


class Activation(ABC):
    """A pointwise function on an edge. It writes straight into the consumer's window, which saves a copy."""

    weights: tuple[Weight, ...] = ()
    launches = 1
    scratch_per_cell = 0

    @abstractmethod
    def write(self, block: Tensor, into: Tensor) -> None:
        """Fill `into`, leaving `block` as it was."""
