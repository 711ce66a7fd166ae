"""Attention over all positions of one frame: the only operation that is not local."""

from dataclasses import dataclass

from ..weight import Weight
from .base import Op


@dataclass(frozen=True)
class FrameAttention(Op):
    """Computes x + project(attend(norm(x))), with one head."""

    eps: float
    gain: Weight
    qkv: tuple[Weight, Weight]  # the matrix and its bias
    project: tuple[Weight, Weight]

    whole_frames = True
