"""What the engine asks of an operation."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from ..span import POINTWISE, Box, Spans
from ..weight import Lookup, Weight

Figure = np.ndarray | float  # one number, or one for each candidate tile


@dataclass(frozen=True)
class Op:
    """What one layer computes. It holds no tensor and no state.

    The boxes that it is given are in whole-clip coordinates, so first-frame rules need no flags.
    """

    channels: int  # of the output

    in_place: ClassVar[bool] = False  # it may be given its first window to write into
    whole_frames: ClassVar[bool] = False  # it cannot be tiled in space
    special_frames: ClassVar[float] = 0  # so many first frames depend on their place in the clip, not on inputs alone
    formula_copies: ClassVar[int] = 12  # `formula` and its backward pass hold at most so many of its largest tensor

    @property
    def spans(self) -> tuple[Spans, ...]:
        """The spans along time, height and width, for each input."""
        return (POINTWISE,)

    @property
    def linear(self) -> bool:
        """Whether its gradient is the same for all inputs, so that a backward pass need not keep them."""
        return False

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        """Return the values of one box in plain torch, which autograd can go back through.

        The windows are exactly the padded input cells that the spans name, and must not be written to.
        """
        raise NotImplementedError(f"{type(self).__name__} has no gradient.")

    @property
    def cell_flops(self) -> float:
        """A rough count of the FLOPs for one output cell. Each matrix is used once for each cell of the last input."""
        outputs_per_input = math.prod(span.up for span in self.spans[-1])
        matrix_flops = sum(2 * weight.elements for weight in self.weights if len(weight.shape) > 1)
        return self.channels + matrix_flops / outputs_per_input

    @property
    def weights(self) -> list[Weight]:
        """The weights in the operation's fields, including those inside tuples."""
        fields = (field if isinstance(field, tuple) else [field] for field in vars(self).values())
        return [item for field in fields for item in field if isinstance(item, Weight)]


@dataclass(frozen=True)
class SimpleOp(Op, ABC):
    """An operation with only one way to run, which is its `write`. The others have their kernels in `kernels/`."""

    launches: ClassVar[int] = 1
    passes: ClassVar[int] = 2  # reads and writes of a tensor the size of its result

    @abstractmethod
    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        """Fill `into` with the values of one box, from exactly the padded input cells that the spans name."""

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        """Return an upper bound on what `write` allocates. `window_cells` are those of the last input."""
        return 0
