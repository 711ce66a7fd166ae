"""Wan 2.1 and 2.2, and the VAEs that share their layouts."""

from dataclasses import dataclass, replace

import torch

from ...tiling.graph.ops.attention import FrameAttention
from ...tiling.graph.ops.norm import NormSiLU
from ...tiling.graph.ops.pointwise import Add
from ...tiling.graph.ops.resample import AddUpsampled, DepthToSpace, SpaceToDepth
from ...tiling.graph.ops.time_resample import BlankFirstFrame, DoubleTime, RestoreFirstFrame
from ...tiling.graph.span import POINT, POINTWISE, Span
from ...tiling.graph.weight import Weight
from ..network import Network
from .latent_format import LatentFormat
from .layout import Layout
from .wan_latents import WAN_21, WAN_22

_CAUSAL = (Span(kernel=3, before=2), Span(kernel=3, before=1, after=1), Span(kernel=3, before=1, after=1))
_HALVE = Span(kernel=2, stride=2)
_PATCH_ORDER = "c dt dx dy"  # the transpose of torch's pixel shuffle
STAGES = 4


@dataclass(frozen=True, kw_only=True)
class WanLayout(Layout):
    nested: bool  # Wan 2.2: 2x2 patches, and a skip connection around each stage
    encoder_widths: tuple[int, ...]  # of the first convolution, then of each stage
    decoder_widths: tuple[int, ...]
    depth: int = 2  # res blocks in each of the encoder's stages. The decoder's have one more
    time_ratio: int = 4
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)

    def decoder(self, net: Network) -> None:
        x = net.conv(0, "conv2", self.latent_channels, POINTWISE)
        x = _middle(net, net.conv(x, "decoder.conv1", self.decoder_widths[0], _CAUSAL), "decoder")
        for stage, width in enumerate(self.decoder_widths[1:]):
            entry = x
            for block in range(self.depth + 1):
                x = _res_block(net, x, block_name("decoder", self.nested, self.depth, stage, block), width)
            if stage < STAGES - 1:
                name, in_time = block_name("decoder", self.nested, self.depth, stage, self.depth + 1), stage < 2
                if in_time and net.graph.sizes[x][0] > 1:
                    history = net.add(BlankFirstFrame(width), x)
                    pairs = net.conv(history, f"{name}.time_conv", 2 * width, (_CAUSAL[0], POINT, POINT))
                    x = net.add(DoubleTime(width), pairs, x)
                after = width if self.nested else width // 2
                x = net.upsample_conv(x, *net.pair(f"{name}.resample.1", after, width, 3, 3))
                if self.nested:
                    x = _add_repeated(net, x, entry, in_time)
                net.graph.allow_break()
        patch = 2 if self.nested else self.output_scale
        x = net.conv(_norm(net, x, "decoder.head.0"), "decoder.head.2", self.output_channels * patch**2, _CAUSAL)
        if patch > 1:
            order = _PATCH_ORDER if self.nested else "c dt dy dx"
            net.add(DepthToSpace(self.output_channels, (POINT, Span(up=patch), Span(up=patch)), order), x)

    def encoder(self, net: Network) -> None:
        patches = (POINT, _HALVE, _HALVE)
        x = net.add(SpaceToDepth(4 * self.input_channels, patches, _PATCH_ORDER), 0) if self.nested else 0
        x = net.conv(x, "encoder.conv1", self.encoder_widths[0], _CAUSAL)
        for stage, width in enumerate(self.encoder_widths[1:]):
            entry, last = x, stage == STAGES - 1
            for block in range(self.depth):
                x = _res_block(net, x, block_name("encoder", self.nested, self.depth, stage, block), width)
            if not last:
                name, down = (
                    block_name("encoder", self.nested, self.depth, stage, self.depth),
                    Span(kernel=3, stride=2, after=1),
                )
                x = net.flat_conv(x, f"{name}.resample.1", width, (POINT, down, down))
                if stage > 0 and net.graph.sizes[x][0] > 1:
                    halved = net.conv(x, f"{name}.time_conv", width, (Span(kernel=3, stride=2, before=2), POINT, POINT))
                    x = net.add(RestoreFirstFrame(width), halved, x)
            if self.nested:
                space = POINT if last else _HALVE
                time = Span(kernel=2, stride=2, before=1) if stage in (1, 2) else POINT
                averaged = net.width(entry) * time.stride * space.stride**2 // width
                skip = net.add(SpaceToDepth(width, (time, space, space), "c dt dy dx", averaged), entry)
                x = net.add(Add(width), x, skip)
            if not last:
                net.graph.allow_break()
        x = _middle(net, x, "encoder")
        moments = 2 * self.latent_channels  # the mean, then the log-variance
        x = net.conv(_norm(net, x, "encoder.head.0"), "encoder.head.2", moments, _CAUSAL)
        net.conv(x, "conv1", moments, POINTWISE, keep=None if self.moments else self.latent_channels)

    @property
    def latent_format(self) -> LatentFormat:
        return replace(WAN_22 if self.nested else WAN_21, channels=self.latent_channels)

    @property
    def diffusers_clamps(self) -> bool:
        return True

    def ignores(self, tensor_name: str) -> bool:
        """A file with only the decoder may still hold the convolution that follows the encoder."""
        return not self.has_encoder and tensor_name.startswith("conv1.")

    def as_diffusers_runs_it(self, encoder_padding: str, decoder_padding: str) -> "WanLayout":
        """It leaves a 2x head's channels unshuffled."""
        return replace(self, output_channels=self.output_channels * self.output_scale**2, output_scale=1)

    def narrowed(self, divisor: int) -> "WanLayout":
        encoder, decoder = (tuple(w // divisor for w in half) for half in (self.encoder_widths, self.decoder_widths))
        return replace(self, encoder_widths=encoder, decoder_widths=decoder)


def block_name(half: str, nested: bool, depth: int, stage: int, block: int) -> str:
    group, per_stage = ("upsamples", depth + 2) if half == "decoder" else ("downsamples", depth + 1)
    return f"{half}.{group}.{stage}.{group}.{block}" if nested else f"{half}.{group}.{stage * per_stage + block}"


def _eps(width: int) -> float:
    return 1e-24 / width  # the original divides by max(L2 norm, 1e-12)


def _norm(net: Network, x: int, name: str) -> int:
    width = net.width(x)
    return net.add(NormSiLU(width, _eps(width), net.take(f"{name}.gamma", width, 1, 1, 1)), x)


def _res_block(net: Network, x: int, name: str, width: int) -> int:
    skip = x if net.width(x) == width else net.conv(x, f"{name}.shortcut", width, POINTWISE)
    x = net.conv(_norm(net, x, f"{name}.residual.0"), f"{name}.residual.2", width, _CAUSAL, tolerant=True)
    x = net.conv(_norm(net, x, f"{name}.residual.3"), f"{name}.residual.6", width, _CAUSAL, tolerant=True)
    return net.add(Add(width), x, skip)


def _middle(net: Network, x: int, half: str) -> int:
    width = net.width(x)
    x = _res_block(net, x, f"{half}.middle.0", width)
    attention = FrameAttention(
        width,
        _eps(width),
        net.take(f"{half}.middle.1.norm.gamma", width, 1, 1),
        net.pair(f"{half}.middle.1.to_qkv", 3 * width, width, 1, 1),
        net.pair(f"{half}.middle.1.proj", width, width, 1, 1),
    )
    return _res_block(net, net.add(attention, x), f"{half}.middle.2", width)


def _add_repeated(net: Network, x: int, skip: int, in_time: bool) -> int:
    """Wan 2.2's skip repeats each channel until there are enough for a depth-to-space."""
    width, places = net.width(x), 8 if in_time else 4
    table = Weight(f"skip {x}", (width * places,), _repeating_table, (width, places, net.width(skip)), indices=True)
    spans = (Span(up=2, drop=1) if in_time else POINT, Span(up=2), Span(up=2))
    return net.add(AddUpsampled(width, spans, table), x, skip)


def _repeating_table(width: int, places: int, skip_width: int) -> torch.Tensor:
    return (torch.arange(width * places) * skip_width // (width * places)).view(width, places).T.flatten()
