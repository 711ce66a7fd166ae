"""The graphs of the convolutional LTX VAEs, from 0.9.0 to 2.5. Each half is a list of blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....errors import FileError
from ....tiling.graph.ops.norm import NormSiLU
from ....tiling.graph.ops.pointwise import Add, AddPlane, LayerNorm, Pointwise, affine, inverse_affine
from ....tiling.graph.ops.resample import AddUpsampled, DepthToSpace, SpaceToDepth
from ....tiling.graph.span import POINT, POINTWISE, Size, Span, Spans
from ....tiling.graph.weight import Weight
from ...network import SEED, TIMESTEP, Network
from ...noise import block_noise
from ..latent_format import LatentFormat
from ..layout import Layout, StockNetwork

# These three are the names of tensors.
MEAN = "per_channel_statistics.mean-of-means"
DEVIATION = "per_channel_statistics.std-of-means"
MULTIPLIER = "decoder.timestep_scale_multiplier"

PATCH_ORDER = "c dt dx dy"  # the transpose of torch's pixel shuffle
SINUSOIDS = 256  # how many cosines and sines in all encode a timestep
_EPS = 1e-8
_SKIP_EPS = 1e-6  # of the layer norm in a skip connection that changes the width
_USUAL_MULTIPLIER = 1000.0

# These three VAEs take the same latents.
LTX_23 = "LTX-2.3 or 2.5"
LTX_23_PRUNED = "LTX-2.3 (pruned decoder)"
LTX_25_DIFFUSION = "LTX-2.5 (diffusion decoder)"

LTX_LATENTS = LatentFormat(
    family="LTX",
    channels=128,
    frame_rate=Fraction(24),
    has_sound=True,
    right_vae="Use the LTX video VAE that was released with the model that made it.",
)


@dataclass(frozen=True)
class Block:
    """One entry in the encoder's or the decoder's list: a stack of res blocks, or a resampler."""

    kind: str  # "res": `depth` res blocks; "widen": one that changes the width; "stride", "down" and "up" resample
    width: int  # of its output
    depth: int = 1
    factors: Size = (1, 1, 1)  # by which it resamples time, height and width
    skip: bool = False  # an "up" block has a skip connection
    noise: bool = False  # noise is added after each convolution


@dataclass(frozen=True, kw_only=True)
class LTXLayout(Layout):
    encoder_stem: int  # the width of the first convolution
    encoder_blocks: tuple[Block, ...]  # in execution order
    encoder_head: int  # the width of the last convolution: the latent's mean, then the log-variance
    decoder_stem: int
    decoder_blocks: tuple[Block, ...]
    conv_patch: int = 4  # the side of the square of pixels that the outermost convolutions take as one cell
    encoder_padding: str = "zeros"
    decoder_padding: str = "reflect"
    stores_multiplier: bool = True  # early diffusers conversions lost the timestep's factor of 1000
    latent_channels: int = 128
    time_ratio: int = 8
    space_ratio: int = 32
    causal: bool = False

    def decoder(self, net: Network) -> None:
        spans = _conv_spans(self.causal, self.decoder_padding)
        multiplier = None
        if self.timestep_conditioned:
            multiplier = net.take(MULTIPLIER) if self.stores_multiplier else _USUAL_MULTIPLIER
        x = net.add(Pointwise(self.latent_channels, affine, self._statistics(net)), 0)
        x = net.conv(x, "decoder.conv_in.conv", self.decoder_stem, spans)
        for number, block in enumerate(self.decoder_blocks):
            name = f"decoder.up_blocks.{number}"
            if block.kind == "up":
                x = _upsampler(net, x, name, block, spans)
                net.graph.allow_break()
            else:
                x = _res_blocks(net, x, name, block, spans, multiplier)
        norm = NormSiLU(net.width(x), _EPS)
        if multiplier:
            embedding = _timestep_embedding(net, "decoder.last_time_embedder", 2 * net.width(x), multiplier)
            (norm,) = _modulated_norms(net.take("decoder.last_scale_shift_table", 2, net.width(x)), embedding)
        x = net.add(norm, x)
        x = net.conv(x, "decoder.conv_out.conv", self.output_channels * self.conv_patch**2, spans)
        patch = Span(up=self.conv_patch)
        net.add(DepthToSpace(self.output_channels, (POINT, patch, patch), PATCH_ORDER), x)

    def encoder(self, net: Network) -> None:
        spans = _conv_spans(causal=True, padding=self.encoder_padding)
        patch = Span(taps=self.conv_patch, stride=self.conv_patch)
        x = net.add(SpaceToDepth(self.input_channels * self.conv_patch**2, (POINT, patch, patch), PATCH_ORDER), 0)
        x = net.conv(x, "encoder.conv_in.conv", self.encoder_stem, spans)
        for number, block in enumerate(self.encoder_blocks):
            name = f"encoder.down_blocks.{number}"
            if block.kind == "down":
                x = _downsampler(net, x, name, block, spans)
                net.graph.allow_break()
            elif block.kind == "stride":
                strided = _conv_spans(causal=True, padding=self.encoder_padding, strides=block.factors)
                x = net.conv(x, f"{name}.conv", block.width, strided)
                net.graph.allow_break()
            else:
                x = _res_blocks(net, x, name, block, spans)
        x = net.add(NormSiLU(net.width(x), _EPS), x)
        kept_channels = None if self.moments else self.latent_channels
        x = net.conv(x, "encoder.conv_out.conv", self.encoder_head, spans, keep=kept_channels)
        if not self.moments:
            net.add(Pointwise(self.latent_channels, inverse_affine, self._statistics(net)), x)

    def _statistics(self, net: Network) -> tuple[Weight, Weight]:
        """Return the latent's stored deviation and mean, which serve as a gain and a shift."""
        return net.take(DEVIATION, self.latent_channels), net.take(MEAN, self.latent_channels)

    def narrowed(self, divisor: int) -> "LTXLayout":
        def narrowed_blocks(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
            return tuple(replace(block, width=block.width // divisor) for block in blocks)

        return replace(
            self,
            encoder_stem=self.encoder_stem // divisor,
            encoder_blocks=narrowed_blocks(self.encoder_blocks),
            decoder_stem=self.decoder_stem // divisor,
            decoder_blocks=narrowed_blocks(self.decoder_blocks),
        )

    def as_diffusers_builds_it(self, config: Mapping[str, Any], encoder_padding: str, decoder_padding: str) -> Layout:
        """Take the padding from the layers, because the class of LTX-Video 0.9 has no setting for it."""
        widens = any(block.kind == "widen" for block in self.encoder_blocks + self.decoder_blocks)
        if widens and config.get("resnet_norm_eps", _SKIP_EPS) != _SKIP_EPS:
            raise FileError(f"has a resnet_norm_eps of {config['resnet_norm_eps']}, not {_SKIP_EPS}.")
        return replace(self, encoder_padding=encoder_padding, decoder_padding=decoder_padding)

    @property
    def latent_format(self) -> LatentFormat:
        return replace(LTX_LATENTS, channels=self.latent_channels)

    @property
    def family(self) -> str:
        return LTX_23 if self.name in (LTX_23_PRUNED, LTX_25_DIFFUSION) else self.name

    @property
    def stock(self) -> StockNetwork:
        implied_tensors = {MULTIPLIER: _USUAL_MULTIPLIER} if self.timestep_conditioned else {}
        return StockNetwork(takes_ragged_sides=False, implied_tensors=implied_tensors)

    def takes_latents_of(self, family: str) -> bool:
        """Say whether `family` is this LTX version, or LTX with no version.

        A tiny VAE does not know which version it is for, so its latents name none.
        """
        return family in (self.family, LTX_LATENTS.family)

    def ignores(self, tensor_name: str) -> bool:
        """Say whether this is one of the extra statistics in older files, or LTX-2.5's tag for keyframes."""
        return tensor_name.startswith("per_channel_statistics.") or tensor_name == "decoder.type_emb"

    @property
    def statistics(self) -> tuple[str, str]:
        return DEVIATION, MEAN

    def facts(self) -> dict[str, str]:
        upsamplers = [block for block in self.decoder_blocks if block.kind == "up"]
        return {
            "Padding": f"{self.encoder_padding} when encoding, {self.decoder_padding} when decoding",
            "Upsampler skips": ", ".join("yes" if block.skip else "no" for block in upsamplers),
        }


def without_noise(layout: Layout) -> Layout:
    """Return a layout that adds no noise between the decoder's layers, as only LTX-Video 0.9.1's does."""
    if not isinstance(layout, LTXLayout):
        return layout
    return replace(layout, decoder_blocks=tuple(replace(block, noise=False) for block in layout.decoder_blocks))


def _conv_spans(causal: bool, padding: str, strides: Size = (1, 1, 1)) -> Spans:
    """Return the spans of a 3x3x3 convolution. `padding` is the mode in space; in time the end frames are repeated."""
    time_stride, height_stride, width_stride = strides
    return (
        Span(taps=3, stride=time_stride, before=2 if causal else 1, after=0 if causal else 1, mode="replicate"),
        Span(taps=3, stride=height_stride, before=1, after=1, mode=padding),
        Span(taps=3, stride=width_stride, before=1, after=1, mode=padding),
    )


def _res_blocks(
    net: Network, x: int, name: str, block: Block, spans: Spans, multiplier: Weight | float | None = None
) -> int:
    """Append a "res" block's stack of res blocks, or the single one of a "widen" block.

    `multiplier` is the timestep's factor. If it is given, the timestep modulates the norms of a stack.
    """
    if block.kind != "res":
        return _res_block(net, x, name, block, spans, None)
    embedding = None
    if multiplier:
        embedding = _timestep_embedding(net, f"{name}.time_embedder", 4 * block.width, multiplier)
    for number in range(block.depth):
        x = _res_block(net, x, f"{name}.res_blocks.{number}", block, spans, embedding)
    return x


def _res_block(net: Network, x: int, name: str, block: Block, spans: Spans, embedding: Weight | None) -> int:
    """Append two convolutions, each after a norm, and the skip connection around them."""
    width = block.width
    skip = x
    if block.kind != "res":  # the skip connection has to change its width too
        skip_norm = LayerNorm(net.width(x), _SKIP_EPS, *net.weight_and_bias(f"{name}.norm3.norm", net.width(x)))
        skip = net.conv(net.add(skip_norm, x), f"{name}.conv_shortcut", width, POINTWISE)
    if embedding:
        norms = _modulated_norms(net.take(f"{name}.scale_shift_table", 4, width), embedding)
    else:
        norms = [NormSiLU(net.width(x), _EPS), NormSiLU(width, _EPS)]
    for number, norm in enumerate(norms, start=1):
        x = net.add(norm, x)
        # With both convolutions rounding more, the error would come too near the bound for half precision.
        x = net.conv(x, f"{name}.conv{number}.conv", width, spans, tolerant=number == 2)
        if block.noise:
            x = _add_noise(net, x, f"{name}.per_channel_scale{number}")
    return net.add(Add(width), x, skip)


def _add_noise(net: Network, x: int, name: str) -> int:
    """Append a layer that adds the same plane of seeded noise to every frame, with a stored scale for each channel."""
    _, height, width = net.graph.sizes[x]
    plane = Weight(f"{name} noise", (height, width), block_noise, (SEED, name, height, width))
    return net.add(AddPlane(net.width(x), plane, net.take(name, net.width(x), 1, 1)), x)


def _upsampler(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    """Append a convolution and a depth-to-space, and the skip connection around them if the block has one."""
    width = block.width
    dt, dy, dx = block.factors
    places = dt * dy * dx  # the cells that each input cell becomes
    spread = (Span(up=dt, drop=dt - 1), Span(up=dy), Span(up=dx))
    main = net.conv(x, f"{name}.conv.conv", places * width, spans)
    main = net.add(DepthToSpace(width, spread, "c dt dy dx"), main)
    if not block.skip:
        return main
    table = Weight(f"{name} skip", (places * width,), _cycling_table, (width, places, net.width(x)), indices=True)
    return net.add(AddUpsampled(width, spread, table), main, x)


def _cycling_table(width: int, places: int, skip_width: int) -> Tensor:
    """Return which channel of the skip goes to each place and output channel, as [places * width].

    That is a depth-to-space of the skip, whose channels are then repeated as a whole.
    """
    cycled = torch.arange(places * width) % skip_width
    return cycled.view(width, places).T.flatten()


def _downsampler(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    """Append a convolution and a space-to-depth, and a skip connection that averages groups of channels."""
    width = block.width
    dt, dy, dx = block.factors
    places = dt * dy * dx  # the cells that make each output cell
    # The original doubles the first frame before its causal convolution. Doubling the first output is the same.
    time = Span(taps=dt, stride=dt, before=dt - 1, mode="replicate")
    gather = (time, Span(taps=dy, stride=dy), Span(taps=dx, stride=dx))
    skip = net.add(SpaceToDepth(width, gather, "c dt dy dx", averaged=net.width(x) * places // width), x)
    main = net.conv(x, f"{name}.conv.conv", width // places, spans)
    main = net.add(SpaceToDepth(width, gather, "c dt dy dx"), main)
    return net.add(Add(width), main, skip)


def _timestep_embedding(net: Network, name: str, width: int, multiplier: Weight | float) -> Weight:
    """Return a weight that is made in each call by embedding that call's timestep."""
    first = net.weight_and_bias(f"{name}.timestep_embedder.linear_1", width, SINUSOIDS)
    second = net.weight_and_bias(f"{name}.timestep_embedder.linear_2", width, width)
    return Weight(name, (width,), embed_timestep, (TIMESTEP, multiplier, *first, *second))


def embed_timestep(
    timestep: float, multiplier: Tensor | float, weight: Tensor, bias: Tensor, *second_layer: Tensor
) -> Tensor:
    """Pass the sinusoids of `timestep * multiplier` through two linear layers, with a SiLU between them."""
    count = SINUSOIDS // 2
    wide_dtype = torch.promote_types(weight.dtype, torch.float32)
    frequencies = 10000 ** (-torch.arange(count, dtype=wide_dtype, device=weight.device) / count)
    angles = frequencies * timestep * multiplier
    hidden = functional.linear(torch.cat([angles.cos(), angles.sin()]).to(weight.dtype), weight, bias)
    return functional.linear(functional.silu(hidden), *second_layer)


def _modulated_norms(table: Weight, embedding: Weight) -> list[NormSiLU]:
    """Return a norm for each pair of the table's rows. Added to the embedding, a pair is a shift and then a scale."""
    rows, width = table.shape

    def row(index: int) -> Weight:
        return Weight(f"{table.name}[{index}]", (width,), _modulation, (table, embedding, index))

    return [NormSiLU(width, _EPS, gain=row(index + 1), shift=row(index)) for index in range(0, rows, 2)]


def _modulation(table: Tensor, embedding: Tensor, index: int) -> Tensor:
    """Return a norm's shift from an even row of the table, or its gain from an odd one."""
    offset = 1 if index % 2 else 0  # a gain is 1 + the scale
    return table[index] + embedding.view(table.shape)[index] + offset
