"""The convolutional LTX VAEs, from 0.9.0 to 2.5: a list of blocks on each side."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional

from ...tiling.graph.ops.norm import NormSiLU
from ...tiling.graph.ops.pointwise import Add, AddPlane, LayerNorm, Pointwise, affine, inverse_affine
from ...tiling.graph.ops.resample import AddUpsampled, DepthToSpace, SpaceToDepth
from ...tiling.graph.span import POINT, POINTWISE, Size, Span, Spans
from ...tiling.graph.weight import Weight
from ..network import SEED, TIMESTEP, Network
from ..noise import block_noise
from .latent_format import LatentFormat
from .layout import Layout

MEAN, DEVIATION = "per_channel_statistics.mean-of-means", "per_channel_statistics.std-of-means"
MULTIPLIER = "decoder.timestep_scale_multiplier"
PATCH_ORDER = "c dt dx dy"  # the transpose of torch's pixel shuffle
_EPS = 1e-8
SINUSOIDS = 256
_USUAL_MULTIPLIER = 1000.0

LTX_LATENTS = LatentFormat(
    family="LTX",
    channels=128,
    frame_rate=Fraction(24),
    right_vae="Use the LTX video VAE that was released with the model that made it.",
)


@dataclass(frozen=True)
class Block:
    kind: str  # "res": `depth` res blocks; "widen": one that changes the width; "stride", "down" and "up" resample
    width: int  # of its output
    depth: int = 1
    factors: Size = (1, 1, 1)
    skip: bool = False  # an "up" block has a skip connection
    noise: bool = False  # noise is added after each convolution


@dataclass(frozen=True, kw_only=True)
class LTXLayout(Layout):
    encoder_stem: int  # the width of the first convolution
    encoder_blocks: tuple[Block, ...]  # in execution order
    encoder_head: int  # the latent's mean, then the log-variance
    decoder_stem: int
    decoder_blocks: tuple[Block, ...]
    conv_patch: int = 4  # the side of the pixels that the outermost convolutions take as one cell
    encoder_padding: str = "zeros"
    decoder_padding: str = "reflect"
    stores_multiplier: bool = True  # early diffusers conversions lost the timestep's factor of 1000
    latent_channels: int = 128
    time_ratio: int = 8
    space_ratio: int = 32
    causal: bool = False

    def decoder(self, net: Network) -> None:
        spans = _spans(self.causal, self.decoder_padding)
        multiplier = None
        if self.timestep_conditioned:
            multiplier = net.take(MULTIPLIER) if self.stores_multiplier else _USUAL_MULTIPLIER
        x = net.add(Pointwise(self.latent_channels, affine, self._statistics(net)), 0)
        x = net.conv(x, "decoder.conv_in.conv", self.decoder_stem, spans)
        for number, block in enumerate(self.decoder_blocks):
            name = f"decoder.up_blocks.{number}"
            if block.kind == "up":
                x = _up(net, x, name, block, spans)
                net.graph.allow_break()
            else:
                x = _res_blocks(net, x, name, block, spans, multiplier)
        norm = NormSiLU(net.width(x), _EPS)
        if multiplier:
            embedding = _embedding(net, "decoder.last_time_embedder", 2 * net.width(x), multiplier)
            (norm,) = _modulated_norms(net.take("decoder.last_scale_shift_table", 2, net.width(x)), embedding)
        x = net.conv(net.add(norm, x), "decoder.conv_out.conv", self.output_channels * self.conv_patch**2, spans)
        net.add(
            DepthToSpace(
                self.output_channels, (POINT, Span(up=self.conv_patch), Span(up=self.conv_patch)), PATCH_ORDER
            ),
            x,
        )

    def encoder(self, net: Network) -> None:
        spans, patch = _spans(True, self.encoder_padding), Span(kernel=self.conv_patch, stride=self.conv_patch)
        x = net.add(SpaceToDepth(self.input_channels * self.conv_patch**2, (POINT, patch, patch), PATCH_ORDER), 0)
        x = net.conv(x, "encoder.conv_in.conv", self.encoder_stem, spans)
        for number, block in enumerate(self.encoder_blocks):
            name = f"encoder.down_blocks.{number}"
            if block.kind == "down":
                x = _down(net, x, name, block, spans)
                net.graph.allow_break()
            elif block.kind == "stride":
                x = net.conv(x, f"{name}.conv", block.width, _spans(True, self.encoder_padding, block.factors))
                net.graph.allow_break()
            else:
                x = _res_blocks(net, x, name, block, spans)
        x = net.add(NormSiLU(net.width(x), _EPS), x)
        x = net.conv(
            x, "encoder.conv_out.conv", self.encoder_head, spans, keep=None if self.moments else self.latent_channels
        )
        if not self.moments:
            net.add(Pointwise(self.latent_channels, inverse_affine, self._statistics(net)), x)

    def _statistics(self, net: Network) -> tuple[Weight, Weight]:
        return net.take(DEVIATION, self.latent_channels), net.take(MEAN, self.latent_channels)

    def narrowed(self, divisor: int) -> "LTXLayout":
        def thinner(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
            return tuple(replace(block, width=block.width // divisor) for block in blocks)

        return replace(
            self,
            encoder_stem=self.encoder_stem // divisor,
            encoder_blocks=thinner(self.encoder_blocks),
            decoder_stem=self.decoder_stem // divisor,
            decoder_blocks=thinner(self.decoder_blocks),
        )

    @property
    def family(self) -> str:
        return "LTX-2.3 or 2.5" if self.name.startswith(("LTX-2.3", "LTX-2.5")) else self.name

    @property
    def latent_format(self) -> LatentFormat:
        return replace(LTX_LATENTS, channels=self.latent_channels)

    def takes_latents_of(self, family: str) -> bool:
        """A tiny VAE does not know which LTX version it is for, so its latents name none."""
        return family in (self.family, LTX_LATENTS.family)

    def ignores(self, tensor_name: str) -> bool:
        """Older files carry more statistics than anything reads, and LTX-2.5's a tag for keyframes."""
        return tensor_name.startswith("per_channel_statistics.") or tensor_name == "decoder.type_emb"

    def without_noise(self) -> "LTXLayout":
        return replace(self, decoder_blocks=tuple(replace(block, noise=False) for block in self.decoder_blocks))

    def as_diffusers_runs_it(self, encoder_padding: str, decoder_padding: str) -> "LTXLayout":
        return replace(self, encoder_padding=encoder_padding, decoder_padding=decoder_padding)

    @property
    def statistics(self) -> tuple[str, str]:
        return DEVIATION, MEAN

    def implied_tensors(self) -> dict[str, float]:
        return {MULTIPLIER: _USUAL_MULTIPLIER} if self.timestep_conditioned else {}

    def facts(self) -> dict[str, str]:
        return {
            "Padding": f"{self.encoder_padding} when encoding, {self.decoder_padding} when decoding",
            "Upsampler skips": ", ".join("yes" if b.skip else "no" for b in self.decoder_blocks if b.kind == "up"),
        }


def _spans(causal: bool, padding: str, strides: Size = (1, 1, 1)) -> Spans:
    time = Span(3, strides[0], before=2 if causal else 1, after=0 if causal else 1, mode="replicate")
    return time, Span(3, strides[1], 1, 1, padding), Span(3, strides[2], 1, 1, padding)


def _embedding(net: Network, name: str, width: int, multiplier: Weight | float) -> Weight:
    first = net.pair(f"{name}.timestep_embedder.linear_1", width, SINUSOIDS)
    second = net.pair(f"{name}.timestep_embedder.linear_2", width, width)
    return Weight(name, (width,), embed, (TIMESTEP, multiplier, *first, *second))


def embed(timestep: float, multiplier: Tensor | float, weight: Tensor, bias: Tensor, *second: Tensor) -> Tensor:
    half, wide = SINUSOIDS // 2, torch.promote_types(weight.dtype, torch.float32)
    frequencies = 10000 ** (-torch.arange(half, dtype=wide, device=weight.device) / half)
    angles = frequencies * timestep * multiplier
    hidden = functional.linear(torch.cat([angles.cos(), angles.sin()]).to(weight.dtype), weight, bias)
    return functional.linear(functional.silu(hidden), *second)


def _modulated_norms(table: Weight, embedding: Weight) -> list[NormSiLU]:
    """The table's rows, plus the embedding, are a shift and a scale for each norm in turn."""
    rows, width = table.shape

    def row(index: int) -> Weight:
        return Weight(f"{table.name}[{index}]", (width,), _modulation, (table, embedding, index))

    return [NormSiLU(width, _EPS, gain=row(index + 1), shift=row(index)) for index in range(0, rows, 2)]


def _modulation(table: Tensor, embedding: Tensor, index: int) -> Tensor:
    return table[index] + embedding.view(table.shape)[index] + index % 2  # a gain is 1 + the scale


def _res_blocks(
    net: Network, x: int, name: str, block: Block, spans: Spans, multiplier: Weight | float | None = None
) -> int:
    width, stacked = block.width, block.kind == "res"
    embedding = _embedding(net, f"{name}.time_embedder", 4 * width, multiplier) if multiplier and stacked else None
    for prefix in [f"{name}.res_blocks.{number}" for number in range(block.depth)] if stacked else [name]:
        skip = x
        if not stacked:
            norm = LayerNorm(net.width(x), 1e-6, *net.pair(f"{prefix}.norm3.norm", net.width(x)))
            skip = net.conv(net.add(norm, x), f"{prefix}.conv_shortcut", width, POINTWISE)
        norms = [NormSiLU(net.width(x), _EPS), NormSiLU(width, _EPS)]
        if embedding:
            norms = _modulated_norms(net.take(f"{prefix}.scale_shift_table", 4, width), embedding)
        for number, activation in enumerate(norms, start=1):
            # With both convolutions rounding more, the error would come too near the bound for half precision.
            x = net.conv(net.add(activation, x), f"{prefix}.conv{number}.conv", width, spans, tolerant=number == 2)
            if block.noise:
                x = _add_noise(net, x, f"{prefix}.per_channel_scale{number}")
        x = net.add(Add(width), x, skip)
    return x


def _add_noise(net: Network, x: int, name: str) -> int:
    _, height, width = net.graph.sizes[x]
    plane = Weight(f"{name} noise", (height, width), block_noise, (SEED, name, height, width))
    return net.add(AddPlane(net.width(x), plane, net.take(name, net.width(x), 1, 1)), x)


def _up(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    places, (dt, dy, dx), width = math.prod(block.factors), block.factors, block.width
    spread = (Span(up=dt, drop=dt - 1), Span(up=dy), Span(up=dx))
    main = net.add(DepthToSpace(width, spread, "c dt dy dx"), net.conv(x, f"{name}.conv.conv", places * width, spans))
    if not block.skip:
        return main
    table = Weight(f"{name} skip", (places * width,), _cycling_table, (width, places, net.width(x)), indices=True)
    return net.add(AddUpsampled(width, spread, table), main, x)


def _cycling_table(width: int, places: int, skip_width: int) -> Tensor:
    """Depth-to-space of the skip, its channels then repeated as a whole."""
    return (torch.arange(places * width) % skip_width).view(width, places).T.flatten()


def _down(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    # The original doubles the first frame before its causal convolution. Doubling the first output is the same.
    places, (dt, dy, dx), width = math.prod(block.factors), block.factors, block.width
    gather = (Span(dt, dt, before=dt - 1, mode="replicate"), Span(dy, dy), Span(dx, dx))
    skip = net.add(SpaceToDepth(width, gather, "c dt dy dx", averaged=net.width(x) * places // width), x)
    main = net.conv(x, f"{name}.conv.conv", width // places, spans)
    return net.add(Add(width), net.add(SpaceToDepth(width, gather, "c dt dy dx"), main), skip)
