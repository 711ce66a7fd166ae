"""The tiny video VAEs (TAEHV): taew2_1, taew2_2, taeltx and lighttae."""

import re
import unicodedata
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...errors import FileError
from ...tiling.graph.ops.conv import PairedConv
from ...tiling.graph.ops.pointwise import Add, Pointwise, affine, inverse_affine, relu
from ...tiling.graph.ops.resample import DepthToSpace, SpaceToDepth
from ...tiling.graph.span import POINT, POINTWISE, Span
from ...tiling.graph.weight import Weight
from ..network import Network
from .latent_format import LatentFormat
from .layout import Layout
from .ltx import LTX_LATENTS
from .wan_latents import WAN_21, WAN_22

_SAME = Span(kernel=3, before=1, after=1)
_FRAME = (POINT, _SAME, _SAME)
# The models that a tiny VAE may be made for, by their latent channels: the format, the time ratio and the patch size.
MODELS = {16: (WAN_21, 4, 1), 48: (WAN_22, 4, 2), 128: (LTX_LATENTS, 8, 4)}


@dataclass(frozen=True, kw_only=True)
class TinyLayout(Layout):
    encoder_width: int = 64
    decoder_widths: tuple[int, ...] = (256, 128, 64, 64)
    normalised: bool = True  # it takes latents as the diffusion model sees them; a Wan LATENT is raw

    @property
    def patch(self) -> int:
        return self.space_ratio // 8

    @property
    def latent_format(self) -> LatentFormat:
        return MODELS[self.latent_channels][0]

    def takes_latents_of(self, family: str) -> bool:
        """Its file does not say which version of a family it is for."""
        return family.startswith(self.family)

    def encoder_frames(self, latent_frames: int) -> int:
        return latent_frames * self.time_ratio  # it pads the end of the clip, not the start

    def decoder(self, net: Network) -> None:
        x, channels = 0, self.latent_channels
        if statistics := self._statistics():
            x = net.add(Pointwise(channels, inverse_affine, statistics), x)
        x = net.add(Pointwise(channels, _soft_clamp), x)
        x = _relu(net, net.flat_conv(x, "decoder.1", self.decoder_widths[0], _FRAME))
        for stage, after in enumerate(self.decoder_widths[1:]):
            first, width = 3 + 6 * stage, net.width(x)
            for number in range(first, first + 3):
                x = _memory_block(net, x, f"decoder.{number}")
            # The original upsamples first. A 1x1 convolution before that is the same, at a quarter of the work.
            growth = 2 if stage > 0 or self.time_ratio == 8 else 1
            x = net.flat_conv(x, f"decoder.{first + 4}.conv", growth * width, POINTWISE, bias=False)
            if growth > 1:
                x = net.add(DepthToSpace(width, (Span(up=growth), POINT, POINT), "dt dy dx c"), x)
            x = net.upsample_conv(x, net.take(f"decoder.{first + 5}.weight", after, width, 3, 3), None)
            net.graph.allow_break()
        x = net.flat_conv(_relu(net, x), "decoder.22", 3 * self.patch**2, _FRAME)
        spread = (Span(drop=self.time_ratio - 1), Span(up=self.patch), Span(up=self.patch))
        net.add(Pointwise(3, _from_unit_range), net.add(DepthToSpace(3, spread, "c dt dy dx"), x))

    def encoder(self, net: Network) -> None:
        width, patch = self.encoder_width, Span(kernel=self.patch, stride=self.patch)
        x = net.add(Pointwise(3, _to_unit_range), 0)
        x = net.add(SpaceToDepth(3 * self.patch**2, (POINT, patch, patch), "c dt dy dx"), x)
        x = _relu(net, net.flat_conv(x, "encoder.0", width, _FRAME))
        for stage in range(3):
            first, pool = 2 + 5 * stage, 2 if stage < 2 or self.time_ratio == 8 else 1
            x = net.add(SpaceToDepth(pool * width, (Span(pool, pool), POINT, POINT), "dt dy dx c"), x)
            x = net.flat_conv(x, f"encoder.{first}.conv", width, POINTWISE, bias=False)
            down = replace(_SAME, stride=2)
            x = net.flat_conv(x, f"encoder.{first + 1}", width, (POINT, down, down), bias=False)
            net.graph.allow_break()
            for number in range(first + 2, first + 5):
                x = _memory_block(net, x, f"encoder.{number}")
        x = net.flat_conv(x, "encoder.17", self.latent_channels, _FRAME)
        if statistics := self._statistics():
            net.add(Pointwise(self.latent_channels, affine, statistics), x)

    def _statistics(self) -> tuple[Weight, ...]:
        """The gain and shift from this VAE's latents to a LATENT's values, where they differ."""
        return self.latent_format.gain_and_shift() if self.normalised and self.latent_format.normalises else ()

    def narrowed(self, divisor: int) -> "TinyLayout":
        widths = tuple(width // divisor for width in self.decoder_widths)
        return replace(self, encoder_width=self.encoder_width // divisor, decoder_widths=widths)

    @property
    def stock_runs_it(self) -> bool:
        return False  # it gets the ratios or the scaling wrong

    @property
    def stock_class_name(self) -> str:
        return "TAEHV"

    @property
    def stock_takes_unit_range(self) -> bool:
        return True

    def with_scaling(self, scaling: str) -> Layout:
        return (
            self._scaled(scaling, "as set by latent_scaling")
            if self.latent_format.normalises
            else super().with_scaling(scaling)
        )

    def as_stock_loads_it(self, takes_raw_latents: bool) -> "TinyLayout":
        # The stock loader takes an fp16 file of 16 channels for HunyuanVideo's. For Wan, that is taew2_1.
        # HunyuanVideo's own taehv looks the same, and only the note can warn of that.
        reason = "assumed, like Wan, as the stock loader hides the file's name; see VideoVAETiling"
        return self._scaled("raw" if takes_raw_latents else "normalised", reason)

    def _scaled(self, scaling: str, reason: str) -> "TinyLayout":
        """`reason` is shown to the user."""
        note = f"Latent scaling: {scaling} ({reason})."
        if not self.latent_format.normalises:
            note = "A tiny VAE's file does not say which LTX version it belongs to: match it by its name."
        return replace(self, normalised=scaling == "normalised", assumptions=(note,))

    def named(self, file_name: str) -> "TinyLayout":
        plain = "".join(letter for letter in unicodedata.normalize("NFKD", file_name).casefold() if letter.isalnum())
        if (
            self.latent_channels == 16
            and plain.startswith(("taehv", "taecvx", "taeos"))
            and not re.search("taew|wan", plain)
        ):
            raise FileError(
                "is, by its name, the tiny VAE of HunyuanVideo, CogVideoX or Open-Sora, whose shapes equal Wan's.",
                "Use taew2_1; if that is what this file holds, give it that name.",
            )
        scaling = "raw" if "lighttae" in plain else "normalised"
        return self._scaled(scaling, "assumed from the file's name; latent_scaling overrides it")


def _soft_clamp(block: Tensor, into: Tensor) -> None:
    torch.div(block, 3, out=into).tanh_().mul_(3)


def _from_unit_range(block: Tensor, into: Tensor) -> None:
    torch.mul(block, 2, out=into).sub_(1)


def _to_unit_range(block: Tensor, into: Tensor) -> None:
    torch.add(block, 1, out=into).div_(2)


def _relu(net: Network, x: int) -> int:
    return net.add(Pointwise(net.width(x), relu), x)


def _memory_block(net: Network, x: int, name: str) -> int:
    """Its first convolution sees this frame and the one before, side by side: a time kernel of 2."""
    width, spans = net.width(x), (Span(kernel=2, before=1), _SAME, _SAME)
    inner = net.add(PairedConv(width, width, *net.pair(f"{name}.conv.0", width, 2 * width, 3, 3), spans), x)
    for number in (2, 4):
        inner = net.flat_conv(_relu(net, inner), f"{name}.conv.{number}", width, _FRAME)
    return net.add(Add(width, relu=True), inner, x)
