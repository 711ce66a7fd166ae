"""The per-position norm, with modulation and SiLU."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ..span import Box
from ..weight import Lookup, Weight
from .base import Op


@dataclass(frozen=True)
class NormSiLU(Op):
    """Computes silu(x / sqrt(mean over channels of x^2 + eps) * gain + shift). A shift needs a gain."""

    eps: float
    gain: Weight | None = None
    shift: Weight | None = None
    bias: Weight | None = None  # it is added to x first: see `Wiring`

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        gain = lookup(self.gain).view(-1) if self.gain else None
        normed = functional.rms_norm(windows[0], [self.channels], gain, self.eps)
        return functional.silu(normed + lookup(self.shift) if self.shift else normed)
