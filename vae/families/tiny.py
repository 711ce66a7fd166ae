"""The graphs of the tiny video VAEs (TAEHV): taew2_1, taew2_2, taeltx and lighttae."""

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

_SAME = Span(taps=3, before=1, after=1)
_PER_FRAME = (POINT, _SAME, _SAME)  # a 3x3 convolution on each frame
# The models that a tiny VAE may be made for, by their latent channels: the format, the time ratio and the patch size.
MODELS = {16: (WAN_21, 4, 1), 48: (WAN_22, 4, 2), 128: (LTX_LATENTS, 8, 4)}


@dataclass(frozen=True, kw_only=True)
class TinyLayout(Layout):
    encoder_width: int = 64
    decoder_widths: tuple[int, ...] = (256, 128, 64, 64)
    normalised: bool = True  # it takes latents as the diffusion model sees them; a Wan LATENT is raw

    @property
    def patch(self) -> int:
        """The side of the square of pixels that the outermost convolutions take as one cell."""
        return self.space_ratio // 8

    def decoder(self, net: Network) -> None:
        x = 0
        if statistics := self._statistics():
            x = net.add(Pointwise(self.latent_channels, inverse_affine, statistics), x)
        x = net.add(Pointwise(self.latent_channels, _soft_clamp), x)
        x = _relu(net, net.flat_conv(x, "decoder.1", self.decoder_widths[0], _PER_FRAME))
        for stage, output_width in enumerate(self.decoder_widths[1:]):
            first = 3 + 6 * stage  # the number of the stage's first module in the original's flat list
            width = net.width(x)
            for number in range(first, first + 3):
                x = _memory_block(net, x, f"decoder.{number}")
            # The original upsamples first. A 1x1 convolution before that is the same, at a quarter of the work.
            time_factor = 2 if stage > 0 or self.time_ratio == 8 else 1
            x = net.flat_conv(x, f"decoder.{first + 4}.conv", time_factor * width, POINTWISE, bias=False)
            if time_factor > 1:
                x = net.add(DepthToSpace(width, (Span(up=time_factor), POINT, POINT), "dt dy dx c"), x)
            x = net.upsample_conv(x, net.take(f"decoder.{first + 5}.weight", output_width, width, 3, 3), None)
            net.graph.allow_break()
        x = net.flat_conv(_relu(net, x), "decoder.22", 3 * self.patch**2, _PER_FRAME)
        spread = (Span(drop=self.time_ratio - 1), Span(up=self.patch), Span(up=self.patch))
        x = net.add(DepthToSpace(3, spread, "c dt dy dx"), x)
        net.add(Pointwise(3, _from_unit_range), x)

    def encoder(self, net: Network) -> None:
        width = self.encoder_width
        patch = Span(taps=self.patch, stride=self.patch)
        strided = replace(_SAME, stride=2)
        x = net.add(Pointwise(3, _to_unit_range), 0)
        x = net.add(SpaceToDepth(3 * self.patch**2, (POINT, patch, patch), "c dt dy dx"), x)
        x = _relu(net, net.flat_conv(x, "encoder.0", width, _PER_FRAME))
        for stage in range(3):
            first = 2 + 5 * stage  # the number of the stage's first module in the original's flat list
            time_factor = 2 if stage < 2 or self.time_ratio == 8 else 1
            gather = (Span(taps=time_factor, stride=time_factor), POINT, POINT)
            x = net.add(SpaceToDepth(time_factor * width, gather, "dt dy dx c"), x)
            x = net.flat_conv(x, f"encoder.{first}.conv", width, POINTWISE, bias=False)
            x = net.flat_conv(x, f"encoder.{first + 1}", width, (POINT, strided, strided), bias=False)
            net.graph.allow_break()
            for number in range(first + 2, first + 5):
                x = _memory_block(net, x, f"encoder.{number}")
        x = net.flat_conv(x, "encoder.17", self.latent_channels, _PER_FRAME)
        if statistics := self._statistics():
            net.add(Pointwise(self.latent_channels, affine, statistics), x)

    def _statistics(self) -> tuple[Weight, ...]:
        """Return the gain and shift from this VAE's latents to a LATENT's values, or nothing if those are the same."""
        if self.normalised and self.latent_format.normalises:
            return self.latent_format.gain_and_shift()
        return ()

    def narrowed(self, divisor: int) -> "TinyLayout":
        widths = tuple(width // divisor for width in self.decoder_widths)
        return replace(self, encoder_width=self.encoder_width // divisor, decoder_widths=widths)

    def named(self, file_name: str) -> "TinyLayout":
        """Take the latent scaling from the file's name, and refuse a name that shows another model's tiny VAE."""
        folded = unicodedata.normalize("NFKD", file_name).casefold()
        plain_name = "".join(letter for letter in folded if letter.isalnum())
        names_another_model = plain_name.startswith(("taehv", "taecvx", "taeos"))
        names_wan = re.search("taew|wan", plain_name)
        if self.latent_channels == 16 and names_another_model and not names_wan:
            raise FileError(
                "is, by its name, the tiny VAE of HunyuanVideo, CogVideoX or Open-Sora, whose shapes equal Wan's.",
                "Use taew2_1; if that is what this file holds, give it that name.",
            )
        scaling = "raw" if "lighttae" in plain_name else "normalised"
        return self._with_noted_scaling(scaling, "assumed from the file's name; latent_scaling overrides it")

    def as_stock_loads_it(self, takes_raw_latents: bool) -> "TinyLayout":
        # The stock loader takes an fp16 file of 16 channels for HunyuanVideo's. For Wan, that is taew2_1.
        # HunyuanVideo's own taehv looks the same, and only the note can warn of that.
        reason = "assumed, like Wan, as the stock loader hides the file's name; see VideoVAETiling"
        return self._with_noted_scaling("raw" if takes_raw_latents else "normalised", reason)

    def with_scaling(self, scaling: str) -> Layout:
        if self.latent_format.normalises:
            return self._with_noted_scaling(scaling, "as set by latent_scaling")
        return super().with_scaling(scaling)

    def _with_noted_scaling(self, scaling: str, reason: str) -> "TinyLayout":
        """Return a layout with this latent scaling, and with a note that shows the user the reason for it.

        LTX's latents have only one scaling, so there the note is about the version instead.
        """
        if self.latent_format.normalises:
            note = f"Latent scaling: {scaling} ({reason})."
        else:
            note = "A tiny VAE's file does not say which LTX version it belongs to: match it by its name."
        return replace(self, normalised=scaling == "normalised", assumptions=(note,))

    @property
    def latent_format(self) -> LatentFormat:
        latent_format, _, _ = MODELS[self.latent_channels]
        return latent_format

    def takes_latents_of(self, family: str) -> bool:
        """Say whether `family` is any version of this VAE's family, since its file does not name the version."""
        return family.startswith(self.family)

    @property
    def stock_takes_unit_range(self) -> bool:
        return True

    @property
    def stock_runs_it(self) -> bool:
        return False  # ComfyUI gets the ratios or the scaling wrong

    @property
    def stock_class_name(self) -> str:
        return "TAEHV"

    def encoder_frames(self, latent_frames: int) -> int:
        return latent_frames * self.time_ratio  # it pads the end of the clip, not the start


def _soft_clamp(block: Tensor, into: Tensor | None) -> Tensor:
    """Write 3 * tanh(block / 3), which keeps the values smoothly within [-3, 3]."""
    return torch.mul(torch.div(block, 3, out=into).tanh_(), 3, out=into)


def _from_unit_range(block: Tensor, into: Tensor | None) -> Tensor:
    """Map pixels from [0, 1] to [-1, 1]."""
    return torch.mul(block, 2, out=into).sub_(1)


def _to_unit_range(block: Tensor, into: Tensor | None) -> Tensor:
    """Map pixels from [-1, 1] to [0, 1]."""
    return torch.add(block, 1, out=into).div_(2)


def _relu(net: Network, x: int) -> int:
    return net.add(Pointwise(net.width(x), relu), x)


def _memory_block(net: Network, x: int, name: str) -> int:
    """Append a res block whose first convolution sees this frame and the one before.

    The original puts the two side by side in the channels, which is the same as a time kernel of 2.
    """
    width = net.width(x)
    spans = (Span(taps=2, before=1), _SAME, _SAME)
    inner = net.add(PairedConv(width, width, *net.weight_and_bias(f"{name}.conv.0", width, 2 * width, 3, 3), spans), x)
    for number in (2, 4):
        inner = net.flat_conv(_relu(net, inner), f"{name}.conv.{number}", width, _PER_FRAME)
    return net.add(Add(width, relu=True), inner, x)
