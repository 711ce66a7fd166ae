"""What is known about a family's latents, apart from any network."""

from dataclasses import dataclass, field
from fractions import Fraction

import torch
from torch import Tensor

from ...errors import InputError
from ...tiling.graph.weight import Weight

USUAL_FRAME_RATE = Fraction(24)  # for a latent whose family is unknown


@dataclass(frozen=True, kw_only=True)
class LatentFormat:
    """The channels, usual frame rate and statistics of one kind of latent.

    A LATENT holds "raw" values. Some diffusion models see "normalised" ones: (raw - mean) / deviation.
    """

    family: str  # every `Layout.family` that takes these latents starts with it
    channels: int
    frame_rate: Fraction  # the rate that most of the family's models make
    right_vae: str  # advice for someone who gives such a latent to another VAE
    has_frames: bool = True  # a LATENT is [B, C, t, h, w], or else a batch of stills [B, C, h, w]
    has_sound: bool = field(default=False, repr=False)  # its models can make sound together with the picture
    normalises: bool = False  # the diffusion model sees other values than a LATENT holds
    means: tuple[float, ...] = field(default=(), repr=False)  # for each channel, where they are published
    deviations: tuple[float, ...] = field(default=(), repr=False)

    def rescaled(self, latent: Tensor, to: str) -> Tensor:
        """Convert [B, C, ...] from normalised values to "raw" ones, or from raw to "normalised"."""
        if not self.normalises:
            return latent
        self._check_statistics()
        wide = latent.to(torch.promote_types(latent.dtype, torch.float32))
        trailing_axes = [1] * (latent.ndim - 2)
        gain = wide.new_tensor(self.deviations).view(-1, *trailing_axes)
        shift = wide.new_tensor(self.means).view(-1, *trailing_axes)
        return torch.addcmul(shift, wide, gain) if to == "raw" else (wide - shift).div_(gain)

    def gain_and_shift(self) -> tuple[Weight, Weight]:
        """Return the weights of a layer that goes from normalised values to raw ones."""
        self._check_statistics()
        gain = Weight("deviation", (self.channels,), _vector, (self.deviations,))
        shift = Weight("mean", (self.channels,), _vector, (self.means,))
        return gain, shift

    def _check_statistics(self) -> None:
        if len(self.means) != self.channels:
            raise InputError(
                f"No statistics are published for a {self.family} VAE of {self.channels} channels.",
                "Set latent_values to raw.",
            )


def _vector(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
