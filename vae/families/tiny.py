"""The tiny video VAEs (TAEHV): taew2_1, taew2_2, taeltx and lighttae."""

import re
import unicodedata
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...tiling.errors import FileError
from ...tiling.ops.activation import ReLU
from ...tiling.ops.conv import Conv, channels_last
from ...tiling.ops.pointwise import Add, Pointwise, affine, inverse_affine
from ...tiling.ops.resample import DepthToSpace, SpaceToDepth
from ...tiling.span import POINT, POINTWISE, Span
from ...tiling.weight import Weight
from ..network import Conditioning, Network
from .layout import Layout, Shapes, agreed_width, elements
from .wan_statistics import DEVIATIONS, MEANS

_SAME = Span(kernel=3, before=1, after=1)
_FRAME = (POINT, _SAME, _SAME)
_KNOWN = {16: ("Wan 2.1", 4, 1), 48: ("Wan 2.2", 4, 2), 128: ("LTX", 8, 4)}  # channels: model, time ratio, patch


@dataclass(frozen=True, kw_only=True)
class TinyLayout(Layout):
    encoder_width: int = 64
    decoder_widths: tuple[int, ...] = (256, 128, 64, 64)
    normalised: bool = True  # it takes latents as the diffusion model sees them; a Wan LATENT is raw

    @property
    def patch(self) -> int:
        return self.space_ratio // 8

    @property
    def has_statistics(self) -> bool:
        """An LTX LATENT is normalised already, so only Wan leaves a choice."""
        return self.latent_channels in MEANS

    def encoder_frames(self, latent_frames: int) -> int:
        return latent_frames * self.time_ratio  # it pads the end of the clip, not the start

    def decoder(self, net: Network, conditioning: Conditioning) -> None:
        x, channels = 0, self.latent_channels
        if statistics := self._statistics(net):
            x = net.add(Pointwise(channels, inverse_affine, *statistics), x)
        x = net.add(Pointwise(channels, lambda block: (block / 3).tanh_().mul_(3)), x)
        x = net.add(Conv(*net.pair("decoder.1", self.decoder_widths[0], channels, 3, 3), _FRAME), x)
        x = net.add(Pointwise(net.width(x), torch.relu), x)
        for stage, after in enumerate(self.decoder_widths[1:]):
            first, width = 3 + 6 * stage, net.width(x)
            for number in range(first, first + 3):
                x = _memory_block(net, x, f"decoder.{number}")
            # The original upsamples first. A 1x1 convolution before that is the same, at a quarter of the work.
            growth = 2 if stage > 0 or self.time_ratio == 8 else 1
            grow = net.take(f"decoder.{first + 4}.conv.weight", growth * width, width, 1, 1)
            x = net.add(Conv(grow, None, POINTWISE), x)
            if growth > 1:
                x = net.add(DepthToSpace(net.width(x), (Span(up=growth), POINT, POINT), "dt dy dx c"), x)
            x = net.upsample_conv(x, net.take(f"decoder.{first + 5}.weight", after, width, 3, 3), None)
            net.graph.allow_break(x)
        head = net.pair("decoder.22", 3 * self.patch**2, net.width(x), 3, 3)
        x = net.add(Conv(*head, _FRAME), x, activation=ReLU())
        spread = (Span(drop=self.time_ratio - 1), Span(up=self.patch), Span(up=self.patch))
        x = net.add(DepthToSpace(net.width(x), spread, "c dt dy dx"), x)
        net.add(Pointwise(3, lambda block: (block * 2).sub_(1)), x)

    def encoder(self, net: Network) -> None:
        width, patch = self.encoder_width, Span(kernel=self.patch, stride=self.patch)
        x = net.add(Pointwise(3, lambda block: (block + 1).div_(2)), 0)
        x = net.add(SpaceToDepth(3, (POINT, patch, patch), "c dt dy dx"), x)
        x = net.add(Conv(*net.pair("encoder.0", width, net.width(x), 3, 3), _FRAME), x)
        for stage in range(3):
            first, pool = 2 + 5 * stage, 2 if stage < 2 or self.time_ratio == 8 else 1
            x = net.add(
                SpaceToDepth(width, (Span(pool, pool), POINT, POINT), "dt dy dx c"),
                x,
                activation=None if stage else ReLU(),
            )
            x = net.add(Conv(net.take(f"encoder.{first}.conv.weight", width, pool * width, 1, 1), None, POINTWISE), x)
            down = replace(_SAME, stride=2)
            x = net.add(Conv(net.take(f"encoder.{first + 1}.weight", width, width, 3, 3), None, (POINT, down, down)), x)
            net.graph.allow_break(x)
            for number in range(first + 2, first + 5):
                x = _memory_block(net, x, f"encoder.{number}")
        x = net.add(Conv(*net.pair("encoder.17", self.latent_channels, width, 3, 3), _FRAME), x)
        if statistics := self._statistics(net):
            net.add(Pointwise(self.latent_channels, affine, *statistics), x)

    def _statistics(self, net: Network) -> list[Weight]:
        """The gain and shift from this VAE's latents to a LATENT's values, where they differ."""
        channels = self.latent_channels
        if not (self.normalised and self.has_statistics):
            return []

        def vector(name: str, values: tuple[float, ...]) -> Weight:
            return net.computed(name, (channels,), lambda: torch.tensor(values, dtype=torch.float64))

        return [vector("deviation", DEVIATIONS[channels]), vector("mean", MEANS[channels])]

    def with_scaling(self, scaling: str, reason: str) -> "TinyLayout":
        """`scaling` is "raw" or "normalised". `reason` is shown to the user."""
        note = f"Latent scaling: {scaling} ({reason})."
        if not self.has_statistics:
            note = "A tiny VAE's file does not say which LTX version it belongs to: match it by its name."
        return replace(self, normalised=scaling == "normalised", assumptions=(note,))

    def scaled_by_name(self, file_name: str) -> "TinyLayout":
        plain = "".join(letter for letter in unicodedata.normalize("NFKD", file_name).casefold() if letter.isalnum())
        if (
            self.latent_channels == 16
            and plain.startswith(("taehv", "taecvx", "taeos"))
            and not re.search("taew|wan", plain)
        ):
            raise FileError(
                "is, by its name, the tiny VAE of HunyuanVideo, CogVideoX or Open-Sora, whose shapes equal Wan's. "
                "Use taew2_1; if that is what this file holds, give it that name."
            )
        scaling = "raw" if "lighttae" in plain else "normalised"
        return self.with_scaling(scaling, "assumed from the file's name; latent_scaling overrides it")


def _memory_block(net: Network, x: int, name: str) -> int:
    """Its first convolution sees this frame and the one before, side by side: a time kernel of 2."""
    width = net.width(x)
    weight, bias = net.pair(f"{name}.conv.0", width, 2 * width, 3, 3)

    def in_time(kernel: Tensor) -> Tensor:
        return channels_last(torch.stack([kernel[:, width:], kernel[:, :width]], dim=2))

    spans = (Span(kernel=2, before=1), _SAME, _SAME)
    inner = net.add(Conv(weight.derive("in time", (width, width, 2, 3, 3), in_time), bias, spans), x)
    for number in (2, 4):
        inner = net.add(Conv(*net.pair(f"{name}.conv.{number}", width, width, 3, 3), _FRAME), inner, activation=ReLU())
    return net.add(Add(width, relu=True), inner, x)


def matches(shapes: Shapes) -> bool:
    return "decoder.22.bias" in shapes or "decoder.19.conv.weight" in shapes


def recognise(shapes: Shapes) -> TinyLayout:
    def block_width(name: str) -> int:
        return agreed_width(shapes, *(f"{name}.conv.{number}.bias" for number in (0, 2, 4)))

    remedy = "Use taew2_1, taew2_2, taeltx_2, taeltx2_3 or a lighttae file."
    if "decoder.0.weight" in shapes or shapes.get("decoder.1.weight", (0,))[0] >= 1024:
        raise FileError(f"is a 'super' or 'wide' tiny VAE, whose blocks this pack does not have. {remedy}")
    widths = [block_width(f"decoder.{number}") for number in (3, 9, 15)]
    channels = elements(shapes, "decoder.1.weight") // (9 * widths[0])
    if channels not in _KNOWN:
        raise FileError(f"is a tiny VAE with {channels} latent channels, made for neither Wan nor LTX. {remedy}")
    model, time_ratio, patch = _KNOWN[channels]
    has_encoder = any(name.startswith("encoder.") for name in shapes)
    return TinyLayout(
        name=f"Tiny VAE for {model}",
        latent_channels=channels,
        time_ratio=time_ratio,
        space_ratio=8 * patch,
        has_encoder=has_encoder,
        encoder_width=block_width("encoder.4") if has_encoder else 0,
        decoder_widths=(*widths, elements(shapes, "decoder.20.weight") // (9 * widths[-1])),
    )
