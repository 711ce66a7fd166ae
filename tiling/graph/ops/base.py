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
    """Holds no tensor and no state. Its box is in whole-clip coordinates, so first-frame rules need no flags."""

    channels: int  # of the output

    in_place: ClassVar[bool] = False  # it may be given its first window to write into
    whole_frames: ClassVar[bool] = False  # it cannot be tiled in space
    special_frames: ClassVar[float] = 0  # so many first frames depend on their place in the clip, not on inputs alone

    @property
    def spans(self) -> tuple[Spans, ...]:
        """One for each input."""
        return (POINTWISE,)

    @property
    def cell_flops(self) -> float:
        """Roughly: each matrix is used once for each place of its last input."""
        places = math.prod(span.up for span in self.spans[-1])
        return self.channels + sum(2 * weight.elements for weight in self.weights if len(weight.shape) > 1) / places

    @property
    def weights(self) -> list[Weight]:
        fields = (field if isinstance(field, tuple) else [field] for field in vars(self).values())
        return [item for field in fields for item in field if isinstance(item, Weight)]


@dataclass(frozen=True)
class SimpleOp(Op, ABC):
    """An operation with only one way to run, which it brings along. The others have theirs in `kernels/`."""

    launches: ClassVar[int] = 1
    passes: ClassVar[int] = 2  # reads and writes of a tensor the size of its result

    @abstractmethod
    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        """Fill `into` with the values of one box, from exactly the padded input cells that the spans name."""

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        """An upper bound on what `write` allocates. `window_cells` are those of the last input."""
        return 0
