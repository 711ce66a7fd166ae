"""The graphs of the tiny video VAEs (TAEHV), which are made for Wan, LTX and HunyuanVideo."""

import re
import unicodedata
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ....errors import FileError
from ....tiling.graph.ops.conv import PairedConv
from ....tiling.graph.ops.pointwise import Add, Pointwise, affine, inverse_affine, relu
from ....tiling.graph.ops.resample import DepthToSpace, SpaceToDepth
from ....tiling.graph.span import POINT, POINTWISE, Span
from ....tiling.graph.weight import Weight
from ...network import Network
from ..hunyuan.latents import HUNYUAN_10, HUNYUAN_15
from ..latent_format import LatentFormat
from ..layout import Layout, StockNetwork
from ..wan.latents import WAN_21

_SAME = Span(taps=3, before=1, after=1)
_PER_FRAME = (POINT, _SAME, _SAME)  # a 3x3 convolution on each frame
_NEGATIVE_SLOPE = 0.2  # of the leaky ReLU
_TELLING_NAME = re.compile("lighttae|taew|wan|taehv|hunyuan")
_FROM_THE_NAME = "assumed from the file's name; latent_scaling overrides it"


@dataclass(frozen=True, kw_only=True)
class TinyLayout(Layout):
    made_for: LatentFormat
    encoder_width: int = 64
    decoder_widths: tuple[int, ...] = (256, 128, 64, 64)
    normalised: bool = True  # it takes latents as the diffusion model sees them; a LATENT is raw
    leaky: bool = False  # its ReLUs are leaky
    unit_range: bool = True  # its outermost convolutions have pixels in [0, 1], not in [-1, 1]
    may_be_wans: bool = False  # only the stock loader's guess says that it is made for HunyuanVideo 1.0

    @property
    def patch(self) -> int:
        """The side of the square of pixels that the outermost convolutions take as one cell."""
        return self.space_ratio // 8

    def decoder(self, net: Network) -> None:
        x = 0
        if statistics := self._statistics():
            x = net.add(Pointwise(self.latent_channels, inverse_affine, statistics), x)
        x = net.add(Pointwise(self.latent_channels, _soft_clamp), x)
        x = self._activated(net, net.flat_conv(x, "decoder.1", self.decoder_widths[0], _PER_FRAME))
        for stage, output_width in enumerate(self.decoder_widths[1:]):
            first = 3 + 6 * stage  # the number of the stage's first module in the original's flat list
            width = net.width(x)
            for number in range(first, first + 3):
                x = self._memory_block(net, x, f"decoder.{number}")
            # The original upsamples first. A 1x1 convolution before that is the same, at a quarter of the work.
            time_factor = 2 if stage > 0 or self.time_ratio == 8 else 1
            x = net.flat_conv(x, f"decoder.{first + 4}.conv", time_factor * width, POINTWISE, bias=False)
            if time_factor > 1:
                x = net.add(DepthToSpace(width, (Span(up=time_factor), POINT, POINT), "dt dy dx c"), x)
            x = net.upsample_conv(x, net.take(f"decoder.{first + 5}.weight", output_width, width, 3, 3), None)
            net.graph.allow_break()
        x = net.flat_conv(self._activated(net, x), "decoder.22", 3 * self.patch**2, _PER_FRAME)
        spread = (Span(drop=self.time_ratio - 1), Span(up=self.patch), Span(up=self.patch))
        x = net.add(DepthToSpace(3, spread, "c dt dy dx"), x)
        if self.unit_range:
            net.add(Pointwise(3, _from_unit_range), x)

    def encoder(self, net: Network) -> None:
        width = self.encoder_width
        patch = Span(taps=self.patch, stride=self.patch)
        strided = replace(_SAME, stride=2)
        x = net.add(Pointwise(3, _to_unit_range), 0) if self.unit_range else 0
        x = net.add(SpaceToDepth(3 * self.patch**2, (POINT, patch, patch), "c dt dy dx"), x)
        x = self._activated(net, net.flat_conv(x, "encoder.0", width, _PER_FRAME))
        for stage in range(3):
            first = 2 + 5 * stage  # the number of the stage's first module in the original's flat list
            time_factor = 2 if stage < 2 or self.time_ratio == 8 else 1
            gather = (Span(taps=time_factor, stride=time_factor), POINT, POINT)
            x = net.add(SpaceToDepth(time_factor * width, gather, "dt dy dx c"), x)
            x = net.flat_conv(x, f"encoder.{first}.conv", width, POINTWISE, bias=False)
            x = net.flat_conv(x, f"encoder.{first + 1}", width, (POINT, strided, strided), bias=False)
            net.graph.allow_break()
            for number in range(first + 2, first + 5):
                x = self._memory_block(net, x, f"encoder.{number}")
        x = net.flat_conv(x, "encoder.17", self.latent_channels, _PER_FRAME)
        if statistics := self._statistics():
            net.add(Pointwise(self.latent_channels, affine, statistics), x)

    def _activated(self, net: Network, x: int) -> int:
        return net.add(Pointwise(net.width(x), _leaky_relu if self.leaky else relu), x)

    def _memory_block(self, net: Network, x: int, name: str) -> int:
        """Append a res block whose first convolution sees this frame and the one before.

        The original puts the two side by side in the channels, which is the same as a time kernel of 2.
        """
        width = net.width(x)
        weight, bias = net.weight_and_bias(f"{name}.conv.0", width, 2 * width, 3, 3)
        inner = net.add(PairedConv(width, width, weight, bias, (Span(taps=2, before=1), _SAME, _SAME)), x)
        for number in (2, 4):
            inner = net.flat_conv(self._activated(net, inner), f"{name}.conv.{number}", width, _PER_FRAME)
        return net.add(Add(width, relu=True, negative_slope=_NEGATIVE_SLOPE if self.leaky else 0), inner, x)

    def _statistics(self) -> tuple[Weight, ...]:
        """Return the gain and shift from this VAE's latents to a LATENT's values, or nothing if those are the same."""
        if self.normalised and self.latent_format.normalises:
            return self.latent_format.gain_and_shift()
        return ()

    def narrowed(self, divisor: int) -> "TinyLayout":
        widths = tuple(width // divisor for width in self.decoder_widths)
        return replace(self, encoder_width=self.encoder_width // divisor, decoder_widths=widths)

    def for_model(self, latent_format: LatentFormat) -> "TinyLayout":
        """Return this layout, for another model whose latents have as many channels."""
        return replace(self, name=name_for(latent_format), made_for=latent_format, may_be_wans=False)

    def as_lighttaehy(self) -> "TinyLayout":
        """Return the network of LightX2V's lighttaehy1_5, which has the shapes of taehv1_5."""
        return replace(self, leaky=True, unit_range=False)

    def named(self, file_name: str) -> "TinyLayout":
        """Tell from the file's name which of the tiny VAEs with these shapes it holds."""
        plain_name = _plain(file_name)
        is_light = "lighttae" in plain_name
        layout = self
        if self.made_for == WAN_21 and not re.search("taew|wan", plain_name):
            if plain_name.startswith(("taecvx", "taeos")):
                raise FileError(
                    "is, by its name, the tiny VAE of CogVideoX or Open-Sora, whose shapes equal Wan's.",
                    "Use taew2_1 or taehv; if that is what this file holds, give it that name.",
                )
            if re.search("^taehv|hunyuan", plain_name):
                layout = self.for_model(HUNYUAN_10)
        if self.made_for == HUNYUAN_15:
            if is_light:
                layout = self.as_lighttaehy()
            elif "taehv" not in plain_name:
                return self._as_stocks_lighttaehy("normalised", "If it is taehv1_5, give it that name.")._as_a_guess()
        layout = layout._with_noted_scaling("raw" if is_light else "normalised", _FROM_THE_NAME)
        return layout if _TELLING_NAME.search(plain_name) else layout._as_a_guess()

    def as_stock_loads_it(self, scaled_as: str | None, file_name: str = "") -> "TinyLayout":
        plain_name = _plain(file_name)
        if not _TELLING_NAME.search(plain_name):
            return self._as_stock_guesses(scaled_as)._as_a_guess()
        if self.made_for == HUNYUAN_15 and "lighttae" in plain_name:  # ComfyUI has this one right
            return self._as_stock_guesses(scaled_as)
        return replace(self, leaky=False, unit_range=True, guess="").named(file_name)  # it had no name so far

    def _as_a_guess(self) -> "TinyLayout":
        """Warn that nothing has said which of the tiny VAEs with these shapes this is. LTX's are all run alike."""
        if not self.latent_format.normalises:
            return self
        guess = (
            f"It is a guess that this tiny VAE takes {self.latent_format.family}'s "
            f"{'normalised' if self.normalised else 'raw'} latents. If the colours are washed out or burnt, give its "
            "file the name that it was released under, or set latent_scaling."
        )
        return replace(self, guess=guess)

    def _as_stock_guesses(self, scaled_as: str | None) -> "TinyLayout":
        scaling = "normalised" if scaled_as else "raw"
        if self.made_for == HUNYUAN_15:
            return self._as_stocks_lighttaehy(scaling, "If it is taehv1_5, load it with Load Tiled Video VAE.")
        if scaled_as == "HunyuanVideo":  # the stock loader's guess for any float16 file of 16 channels
            note = "Taken for taehv, as ComfyUI takes it. If it is Wan's taew2_1, set latent_scaling to normalised."
            return replace(self.for_model(HUNYUAN_10), normalised=True, may_be_wans=True, assumptions=(note,))
        reason = "as ComfyUI takes it"
        return self._with_noted_scaling(scaling, reason)

    def _as_stocks_lighttaehy(self, scaling: str, remedy: str) -> "TinyLayout":
        """Return what ComfyUI makes of every tiny VAE of 32 channels, for a file whose name does not say more."""
        note = f"Taken for lighttaehy1_5 with {scaling} latents, as ComfyUI takes it. {remedy}"
        return replace(self.as_lighttaehy(), normalised=scaling == "normalised", assumptions=(note,))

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
        return self.made_for

    def takes_latents_of(self, family: str) -> bool:
        """Say whether `family` is any version of this VAE's family, since its file does not name the version."""
        return family.startswith(self.family)

    @property
    def stock(self) -> StockNetwork:
        is_right = self.leaky and self.normalised  # else ComfyUI has other ratios or scaling, or leaves out the clamp
        return StockNetwork("TAEHV", is_right, takes_unit_range=self.unit_range, takes_frames_first=True)

    def encoder_frames(self, latent_frames: int) -> int:
        return latent_frames * self.time_ratio  # it pads the end of the clip, not the start


def _plain(file_name: str) -> str:
    """Return a name without its case, its accents and all that is no letter or digit."""
    return "".join(letter for letter in unicodedata.normalize("NFKD", file_name).casefold() if letter.isalnum())


def with_scaling(layout: Layout, scaling: str) -> Layout:
    """Return a layout that takes "raw" or "normalised" latents, or with a note where it leaves no such choice.

    The setting overrules the stock loader's guess of taehv, which needs none.
    """
    if scaling == "auto":
        return layout
    if not (isinstance(layout, TinyLayout) and layout.latent_format.normalises):
        note = "latent_scaling is ignored: it applies to tiny Wan and HunyuanVideo VAEs only."
        return replace(layout, assumptions=tuple(dict.fromkeys((*layout.assumptions, note))))
    tiny = layout.for_model(WAN_21) if layout.may_be_wans else layout
    return replace(tiny._with_noted_scaling(scaling, "as set by latent_scaling"), guess="")


def name_for(latent_format: LatentFormat) -> str:
    """Return the name under which users see a tiny VAE for these latents."""
    return f"Tiny VAE for {latent_format.family}"


def _soft_clamp(block: Tensor, into: Tensor | None) -> Tensor:
    """Write 3 * tanh(block / 3), which keeps the values smoothly within [-3, 3]."""
    return torch.mul(torch.div(block, 3, out=into).tanh_(), 3, out=into)


def _from_unit_range(block: Tensor, into: Tensor | None) -> Tensor:
    """Map pixels from [0, 1] to [-1, 1]."""
    return torch.mul(block, 2, out=into).sub_(1)


def _to_unit_range(block: Tensor, into: Tensor | None) -> Tensor:
    """Map pixels from [-1, 1] to [0, 1]."""
    return torch.add(block, 1, out=into).div_(2)


def _leaky_relu(block: Tensor, into: Tensor | None) -> Tensor:
    if into is None:
        return functional.leaky_relu(block, _NEGATIVE_SLOPE)
    return torch.ops.aten.leaky_relu.out(block, _NEGATIVE_SLOPE, out=into)
