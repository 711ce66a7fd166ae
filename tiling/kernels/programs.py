"""The arguments that the CUDA programs and the Triton programs share."""

from typing import NamedTuple

from torch import Tensor

from ..graph.span import Box


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    eps: float
    gain: Tensor | None
    shift: Tensor | None


def bounds(box: Box | None) -> list[int]:
    """Return the start and the stop of a box along each axis. A missing box is an empty one."""
    if box is None:
        return [0] * 6
    return [end for part in box for end in (part.start, part.stop)]
