"""The per-position norm, with modulation and SiLU."""

from dataclasses import dataclass

from ..weight import Weight
from .base import Op


@dataclass(frozen=True)
class NormSiLU(Op):
    """Computes silu(x / sqrt(mean over channels of x^2 + eps) * gain + shift). A shift needs a gain."""

    eps: float
    gain: Weight | None = None
    shift: Weight | None = None
    bias: Weight | None = None  # it is added to x first: see `Wiring`
