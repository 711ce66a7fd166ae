"""The graphs of the image VAEs that are made of Wan's blocks: Qwen-Image 2.1's, and 2-D conversions of Wan's.

Each is the network that Wan's layout runs on a clip's first frame. Here every frame is such a first one.
"""

from dataclasses import dataclass, replace

import torch

from ....tiling.graph.ops.conv import Conv
from ....tiling.graph.span import POINT, POINTWISE, Spans
from ....tiling.graph.weight import Weight
from ...network import Network
from ..latent_format import LatentFormat
from .graphs import WanLayout
from .latents import family_in_2d
from .qwen_latents import QWEN_IMAGE_21


class _FrameByFrame(Network):
    """Appends to another network's graph, and leaves the time axis out of every filter."""

    def __init__(self, net: Network) -> None:
        self.graph = net.graph
        self.expected = net.expected

    def conv(
        self, x: int, name: str, channels: int, spans: Spans, keep: int | None = None, tolerant: bool = False
    ) -> int:
        return super().conv(x, name, channels, (POINT, spans[1], spans[2]), keep, tolerant)


@dataclass(frozen=True, kw_only=True)
class WanImageLayout(WanLayout):
    """A 2-D conversion of a Wan VAE. It keeps the one frame of each filter that a still meets."""

    # The encoder's stages that would halve time in a video VAE. It decides which channels their skips connect.
    time_stages: tuple[int, ...]
    time_ratio: int = 1

    has_time_axis = False

    def decoder(self, net: Network) -> None:
        super().decoder(_FrameByFrame(net))

    def encoder(self, net: Network) -> None:
        super().encoder(_FrameByFrame(net))

    def _halves_time(self, stage: int) -> bool:
        return stage in self.time_stages

    def _averaged_skip(self, net: Network, x: int, width: int, halves_space: bool, halves_time: bool) -> int:
        """Where a video VAE would halve time, the skip pairs the still with a frame of zeros before it."""
        if not halves_time:
            return super()._averaged_skip(net, x, width, halves_space, halves_time)
        channels = net.width(x)
        means = super()._averaged_skip(net, x, channels, halves_space, halves_time=False)
        matrix = Weight(f"skip {means}", (width, channels, 1, 1), _pairing_matrix, (width, channels))
        return net.add(Conv(width, channels, matrix, None, POINTWISE), means)

    @property
    def family(self) -> str:
        return family_in_2d(self.latent_format)

    def takes_latents_of(self, family: str) -> bool:
        return family in (self.family, self.latent_format.family)

    def mismatch_warning(self, family: str | None, latent_frames: int) -> str | None:
        """Wan's video latents have the same channels, but each frame after the first stands for four."""
        if latent_frames > 1 and self.family != self.latent_format.family and family != self.family:
            return (
                f"This is an image VAE, so the latent's {latent_frames} frames are decoded as {latent_frames} stills. "
                f"If the latent is a video, that picture is wrong: use the whole {self.latent_format.family} VAE."
            )
        return super().mismatch_warning(family, latent_frames)

    def ignores(self, tensor_name: str) -> bool:
        """The resamplers' convolutions along time never see a first frame, but most files still hold them."""
        return tensor_name.endswith((".time_conv.weight", ".time_conv.bias")) or super().ignores(tensor_name)

    def facts(self) -> dict[str, str]:
        return {"Decoder": "for images; it takes each frame as a still"}


@dataclass(frozen=True, kw_only=True)
class QwenImage21Layout(WanImageLayout):
    """Wan 2.2's stages in 2-D, with a fifth stage in place of its patches, and with latents of its own."""

    @property
    def latent_format(self) -> LatentFormat:
        return replace(QWEN_IMAGE_21, channels=self.latent_channels)

    @property
    def family(self) -> str:
        return self.latent_format.family


def _pairing_matrix(width: int, channels: int) -> torch.Tensor:
    """Return the filters [width, channels, 1, 1] that put a zero before each channel, and average runs of those."""
    run = 2 * channels // width
    matrix = torch.zeros(width, channels, 1, 1, dtype=torch.float64)
    sources = torch.arange(channels)
    matrix[(2 * sources + 1) // run, sources] = 1 / run
    return matrix
