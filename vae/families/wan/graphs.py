"""The graphs of Wan 2.1 and 2.2, and of the VAEs that share their layouts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....errors import FileError
from ....tiling.graph.ops.attention import Attention
from ....tiling.graph.ops.pointwise import Add
from ....tiling.graph.ops.resample import AddUpsampled, DepthToSpace, SpaceToDepth
from ....tiling.graph.ops.time_resample import BlankFirstFrame, DoubleTime, RestoreFirstFrame
from ....tiling.graph.span import POINT, POINTWISE, Span
from ....tiling.graph.weight import Weight
from ...network import Network
from ..latent_format import LatentFormat
from ..layout import Layout
from ..rms_norm import norm_silu, rms_eps
from .latents import WAN_21, WAN_22, family_in_2d

_CAUSAL = (Span(taps=3, before=2), Span(taps=3, before=1, after=1), Span(taps=3, before=1, after=1))
_HALVE = Span(taps=2, stride=2)
_PATCH_ORDER = "c dt dx dy"  # the transpose of torch's pixel shuffle


@dataclass(frozen=True, kw_only=True)
class WanLayout(Layout):
    nested: bool  # as in Wan 2.2, each stage has a skip connection around it
    encoder_widths: tuple[int, ...]  # of the first convolution, then of each stage
    decoder_widths: tuple[int, ...]
    depth: int = 2  # res blocks in each of the encoder's stages. The decoder's have one more
    time_ratio: int = 4
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)

    diffusers_clamps = True

    @property
    def resamplers(self) -> int:
        """How many each half has. Every stage but the last ends in one."""
        return len(self.decoder_widths) - 2

    @property
    def patch(self) -> int:
        """The side of the square of pixels that the first and the last convolution see as one cell."""
        return self.space_ratio >> self.resamplers

    def _halves_time(self, stage: int) -> bool:
        """Say whether this stage of the encoder halves time. The decoder's upsamplers mirror the encoder's."""
        return 0 < stage < self.resamplers

    def decoder(self, net: Network) -> None:
        x = net.conv(0, "conv2", self.latent_channels, POINTWISE)
        x = net.conv(x, "decoder.conv1", self.decoder_widths[0], _CAUSAL)
        x = _middle(net, x, "decoder")
        for stage, width in enumerate(self.decoder_widths[1:]):
            x = self._decoder_stage(net, x, stage, width)
        patch = self.patch * self.output_scale
        x = norm_silu(net, x, "decoder.head.0")
        x = net.conv(x, "decoder.head.2", self.output_channels * patch**2, _CAUSAL)
        if patch > 1:
            order = _PATCH_ORDER if self.nested else "c dt dy dx"
            net.add(DepthToSpace(self.output_channels, (POINT, Span(up=patch), Span(up=patch)), order), x)

    def _decoder_stage(self, net: Network, x: int, stage: int, width: int) -> int:
        """Append one stage's res blocks and, unless it is the last stage, its upsampler."""
        stage_input = x
        for block in range(self.depth + 1):
            x = _res_block(net, x, block_name("decoder", self.nested, self.depth, stage, block), width)
        if stage == self.resamplers:
            return x
        name = block_name("decoder", self.nested, self.depth, stage, self.depth + 1)
        doubles_time = self._halves_time(self.resamplers - 1 - stage)
        if doubles_time and self.has_time_axis and net.graph.sizes[x][0] > 1:
            history = net.add(BlankFirstFrame(width), x)
            pairs = net.conv(history, f"{name}.time_conv", 2 * width, (_CAUSAL[0], POINT, POINT))
            x = net.add(DoubleTime(width), pairs, x)
        output_width = width if self.nested else width // 2
        x = net.upsample_conv(x, *net.weight_and_bias(f"{name}.resample.1", output_width, width, 3, 3))
        if self.nested:
            x = _add_upsampled_skip(net, x, stage_input, doubles_time, self.has_time_axis)
        net.graph.allow_break()
        return x

    def encoder(self, net: Network) -> None:
        x = 0
        if self.patch > 1:
            x = net.add(SpaceToDepth(4 * self.input_channels, (POINT, _HALVE, _HALVE), _PATCH_ORDER), x)
        x = net.conv(x, "encoder.conv1", self.encoder_widths[0], _CAUSAL)
        for stage, width in enumerate(self.encoder_widths[1:]):
            x = self._encoder_stage(net, x, stage, width)
        x = _middle(net, x, "encoder")
        moment_channels = 2 * self.latent_channels  # the mean, then the log-variance
        x = norm_silu(net, x, "encoder.head.0")
        x = net.conv(x, "encoder.head.2", moment_channels, _CAUSAL)
        net.conv(x, "conv1", moment_channels, POINTWISE, keep=None if self.moments else self.latent_channels)

    def _encoder_stage(self, net: Network, x: int, stage: int, width: int) -> int:
        """Append one stage's res blocks, its downsampler unless it is the last stage, and Wan 2.2's skip connection."""
        stage_input = x
        halves_space = stage < self.resamplers
        halves_time = self._halves_time(stage)
        for block in range(self.depth):
            x = _res_block(net, x, block_name("encoder", self.nested, self.depth, stage, block), width)
        if halves_space:
            name = block_name("encoder", self.nested, self.depth, stage, self.depth)
            strided = Span(taps=3, stride=2, after=1)
            x = net.flat_conv(x, f"{name}.resample.1", width, (POINT, strided, strided))
            if halves_time and self.has_time_axis and net.graph.sizes[x][0] > 1:
                halved = net.conv(x, f"{name}.time_conv", width, (Span(taps=3, stride=2, before=2), POINT, POINT))
                x = net.add(RestoreFirstFrame(width), halved, x)
        if self.nested:
            x = net.add(Add(width), x, self._averaged_skip(net, stage_input, width, halves_space, halves_time))
        if halves_space:
            net.graph.allow_break()
        return x

    def _averaged_skip(self, net: Network, x: int, width: int, halves_space: bool, halves_time: bool) -> int:
        """Append the skip connection around a stage of the encoder, which averages its way to `width` channels."""
        space = _HALVE if halves_space else POINT
        time = Span(taps=2, stride=2, before=1) if halves_time else POINT
        averaged = net.width(x) * time.stride * space.stride**2 // width
        return net.add(SpaceToDepth(width, (time, space, space), "c dt dy dx", averaged), x)

    def narrowed(self, divisor: int) -> "WanLayout":
        return replace(
            self,
            encoder_widths=tuple(width // divisor for width in self.encoder_widths),
            decoder_widths=tuple(width // divisor for width in self.decoder_widths),
        )

    def as_diffusers_builds_it(self, config: Mapping[str, Any], encoder_padding: str, decoder_padding: str) -> Layout:
        """Refuse a patch size other than the released one, which the tensors do not show."""
        if (config.get("patch_size") or 1) != self.patch:
            raise FileError(f"has the layers of {self.name}, but a patch_size of {config.get('patch_size')}.")
        return self

    @property
    def latent_format(self) -> LatentFormat:
        return replace(WAN_22 if self.nested else WAN_21, channels=self.latent_channels)

    def mismatch_warning(self, family: str | None, latent_frames: int) -> str | None:
        """A still has the same latent whether this VAE or its 2-D conversion has encoded it."""
        is_still_in_2d = latent_frames == 1 and family == family_in_2d(self.latent_format)
        return None if is_still_in_2d else super().mismatch_warning(family, latent_frames)

    def ignores(self, tensor_name: str) -> bool:
        """Say whether this is the convolution after the encoder, which a file with only the decoder may still hold."""
        return not self.has_encoder and tensor_name.startswith("conv1.")


def block_name(half: str, nested: bool, depth: int, stage: int, block: int) -> str:
    """Return the original name of a block in the "encoder" or "decoder" half.

    A stage's resampler counts as the block after its res blocks. Wan 2.1 numbers all of a half's blocks in one list.
    """
    group = "upsamples" if half == "decoder" else "downsamples"
    if nested:
        return f"{half}.{group}.{stage}.{group}.{block}"
    blocks_per_stage = depth + 2 if half == "decoder" else depth + 1
    return f"{half}.{group}.{stage * blocks_per_stage + block}"


def _res_block(net: Network, x: int, name: str, width: int) -> int:
    skip = x if net.width(x) == width else net.conv(x, f"{name}.shortcut", width, POINTWISE)
    x = net.conv(norm_silu(net, x, f"{name}.residual.0"), f"{name}.residual.2", width, _CAUSAL, tolerant=True)
    x = net.conv(norm_silu(net, x, f"{name}.residual.3"), f"{name}.residual.6", width, _CAUSAL, tolerant=True)
    return net.add(Add(width), x, skip)


def _middle(net: Network, x: int, half: str) -> int:
    """Append a half's layers at the lowest resolution: a res block, attention within each frame, and a res block."""
    width = net.width(x)
    x = _res_block(net, x, f"{half}.middle.0", width)
    attention = Attention(
        width,
        rms_eps(width),
        net.take(f"{half}.middle.1.norm.gamma", width, 1, 1),
        net.weight_and_bias(f"{half}.middle.1.to_qkv", 3 * width, width, 1, 1),
        net.weight_and_bias(f"{half}.middle.1.proj", width, width, 1, 1),
    )
    x = net.add(attention, x)
    return _res_block(net, x, f"{half}.middle.2", width)


def _add_upsampled_skip(net: Network, x: int, skip: int, doubles_time: bool, has_time_axis: bool) -> int:
    """Append Wan 2.2's skip connection, which repeats each channel until there are enough for a depth-to-space.

    A clip's first frame keeps only the later of the two that it becomes. With no time axis, every frame is a first one.
    """
    width = net.width(x)
    places = 8 if doubles_time else 4  # the cells that each cell of the skip becomes
    time = Span(up=2, drop=1) if doubles_time and has_time_axis else POINT
    kept = 4 * time.up
    table = Weight(f"skip {x}", (width * kept,), _repeating_table, (width, places, kept, net.width(skip)), indices=True)
    return net.add(AddUpsampled(width, (time, Span(up=2), Span(up=2)), table), x, skip)


def _repeating_table(width: int, places: int, kept: int, skip_width: int) -> torch.Tensor:
    """Return which channel of the skip goes to each of the last `kept` places and each channel, as [kept * width]."""
    repeated = torch.arange(width * places) * skip_width // (width * places)
    return repeated.view(width, places).T[-kept:].flatten()
