"""The graphs of HunyuanVideo 1.5."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from ....notices import Notice, note
from ....tiling.graph.ops.attention import Attention
from ....tiling.graph.ops.pointwise import Add
from ....tiling.graph.ops.resample import DepthToSpace, SpaceToDepth
from ....tiling.graph.ops.time_resample import RestoreFirstFrame
from ....tiling.graph.span import POINT, GlobalSpan, Span
from ...network import Network
from ..latent_format import LatentFormat
from ..layout import Layout, StockNetwork
from ..rms_norm import norm_silu, rms_eps
from .latents import HUNYUAN_15
from .skips import AddMeans, AddRepeated, AddRepeatedBeforeDoubling

STAGES = 5  # in each half; all but the last end in a resampler
_TIME_STAGES = 2  # the resamplers nearest to the latent, which change the length too
_SAME = Span(taps=3, before=1, after=1, mode="replicate")
_CAUSAL = (Span(taps=3, before=2, mode="replicate"), _SAME, _SAME)
_HALVE = Span(taps=2, stride=2)
_HALVE_TIME = Span(taps=2, stride=2, before=1, mode="replicate")  # the first frame is paired with itself
_ORDER = "dt dy dx c"


@dataclass(frozen=True, kw_only=True)
class HunyuanLayout(Layout):
    """If it is not `causal`, each frame's attention sees later frames too, in both halves."""

    widths: tuple[int, ...] = (128, 256, 512, 1024, 1024)  # of the encoder's stages. The decoder's are in reverse
    depth: int = 2  # res blocks in each of the encoder's stages. The decoder's have one more
    latent_channels: int = 32
    time_ratio: int = 4
    space_ratio: int = 16
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)

    def decoder(self, net: Network) -> None:
        widths = self.widths[::-1]
        x = net.add(AddRepeated(widths[0]), net.conv(0, "decoder.conv_in.conv", widths[0], _CAUSAL), 0)
        x = self._middle(net, x, "decoder")
        for stage in range(STAGES):
            for block in range(self.depth + 1):
                x = _res_block(net, x, f"decoder.up.{stage}.block.{block}")
            if stage < STAGES - 1:
                x = _upsampler(net, x, f"decoder.up.{stage}.upsample", widths[stage + 1], stage < _TIME_STAGES)
        net.conv(norm_silu(net, x, "decoder.norm_out"), "decoder.conv_out.conv", self.output_channels, _CAUSAL)

    def encoder(self, net: Network) -> None:
        x = net.conv(0, "encoder.conv_in.conv", self.widths[0], _CAUSAL)
        for stage in range(STAGES):
            for block in range(self.depth):
                x = _res_block(net, x, f"encoder.down.{stage}.block.{block}")
            if stage < STAGES - 1:
                halves_time = stage >= STAGES - 1 - _TIME_STAGES
                x = _downsampler(net, x, f"encoder.down.{stage}.downsample", self.widths[stage + 1], halves_time)
        x = self._middle(net, x, "encoder")
        moment_channels = 2 * self.latent_channels  # the mean, then the log-variance
        kept = moment_channels if self.moments else self.latent_channels
        head = net.conv(norm_silu(net, x, "encoder.norm_out"), "encoder.conv_out.conv", moment_channels, _CAUSAL, kept)
        net.add(AddMeans(kept, averaged=net.width(x) // moment_channels), head, x)

    def _middle(self, net: Network, x: int, half: str) -> int:
        """Append a half's layers at the lowest resolution: a res block, attention across frames, and a res block."""
        width = net.width(x)
        name = f"{half}.mid.attn_1"
        x = _res_block(net, x, f"{half}.mid.block_1")
        frames = net.graph.sizes[x][0]
        attention = Attention(
            width,
            rms_eps(width),
            net.take(f"{name}.norm.gamma", width, 1, 1, 1),
            tuple(each for part in "qkv" for each in net.weight_and_bias(f"{name}.{part}", width, width, 1, 1, 1)),
            net.weight_and_bias(f"{name}.proj_out", width, width, 1, 1, 1),
            time=GlobalSpan(frames, causal=self.causal) if frames > 1 else POINT,
        )
        return _res_block(net, net.add(attention, x), f"{half}.mid.block_2")

    def narrowed(self, divisor: int) -> "HunyuanLayout":
        divisor = min(divisor, self.widths[-1] // (2 * self.latent_channels))  # the encoder's last skip only averages
        return replace(self, widths=tuple(width // divisor for width in self.widths))

    def as_stock_loads_it(self, scaled_as: str | None, file_name: str = "") -> "HunyuanLayout":
        assumption = "As in ComfyUI, each frame's attention sees later frames too. In its makers' code it does not."
        return replace(self, causal=False, assumptions=(assumption,))

    def notices(self) -> list[Notice]:
        """Add which program this VAE follows, since the two differ."""
        if self.causal:
            whose = "This is the result of Tencent's own code."
            other = "ComfyUI's differs for a clip: the stock Load VAE gives it."
        else:
            whose = "This is ComfyUI's result."
            other = "That of Tencent's own code differs for a clip: Load Tiled Video VAE gives it."
        return [*super().notices(), note(whose, other)]

    @property
    def stock(self) -> StockNetwork:
        return StockNetwork("AutoencodingEngine", is_right=not self.causal, takes_ragged_sides=False)

    @property
    def has_whole_skips(self) -> bool:
        """Whether each skip connection between two widths repeats, or averages, a whole number of channels."""
        resamplers_fit = all(wide % 8 == 0 and 4 * narrow % wide == 0 for narrow, wide in pairwise(self.widths))
        return resamplers_fit and self.widths[-1] % (2 * self.latent_channels) == 0

    @property
    def latent_format(self) -> LatentFormat:
        return replace(HUNYUAN_15, channels=self.latent_channels)

    def ignores(self, tensor_name: str) -> bool:
        """Say whether this is a timestep projection, which ComfyUI's middle blocks have, and save, but never use."""
        return ".temb_proj." in tensor_name

    @property
    def why_no_overlap(self) -> str | None:
        return "this VAE's attention spans the clip"


def _res_block(net: Network, x: int, name: str) -> int:
    width = net.width(x)
    inner = x
    for number in 1, 2:
        normed = norm_silu(net, inner, f"{name}.norm{number}")
        inner = net.conv(normed, f"{name}.conv{number}.conv", width, _CAUSAL, tolerant=True)
    return net.add(Add(width), inner, x)


def _upsampler(net: Network, x: int, name: str, width: int, doubles_time: bool) -> int:
    """Append a convolution and a depth-to-space. The skip connection is added between them, on fewer cells."""
    deep_width = width * (8 if doubles_time else 4)
    add = AddRepeatedBeforeDoubling(deep_width) if doubles_time else AddRepeated(deep_width)
    deep = net.add(add, net.conv(x, f"{name}.conv.conv", deep_width, _CAUSAL), x)
    time = Span(up=2, drop=1) if doubles_time else POINT
    x = net.add(DepthToSpace(width, (time, Span(up=2), Span(up=2)), _ORDER), deep)
    net.graph.allow_break()
    return x


def _downsampler(net: Network, x: int, name: str, width: int, halves_time: bool) -> int:
    """Append a convolution and a space-to-depth, with a skip connection that averages channels."""
    spans = (_HALVE_TIME if halves_time else POINT, _HALVE, _HALVE)
    places = 8 if halves_time else 4  # the cells that become one
    averaged = places * net.width(x) // width
    main = net.add(SpaceToDepth(width, spans, _ORDER), net.conv(x, f"{name}.conv.conv", width // places, _CAUSAL))
    skip = net.add(SpaceToDepth(width, spans, _ORDER, averaged), x)
    if halves_time:  # the first frame's skip has half the values, so half as many are averaged
        unpaired = net.add(SpaceToDepth(width, (POINT, _HALVE, _HALVE), _ORDER, averaged // 2), x)
        skip = net.add(RestoreFirstFrame(width), skip, unpaired)
    x = net.add(Add(width), main, skip)
    net.graph.allow_break()
    return x
