"""The convolutional LTX VAEs, from 0.9.0 to 2.5: a list of blocks on each side."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...tiling.ops.activation import NormSiLU
from ...tiling.ops.pointwise import Add, AddPlane, Pointwise, affine, inverse_affine
from ...tiling.ops.resample import AddUpsampled, DepthToSpace, SpaceToDepth
from ...tiling.span import POINT, POINTWISE, Size, Span, Spans
from ...tiling.weight import Weight
from ..network import Conditioning, Network
from ..noise import block_noise
from .layout import Layout

MEAN, DEVIATION = "per_channel_statistics.mean-of-means", "per_channel_statistics.std-of-means"
MULTIPLIER = "decoder.timestep_scale_multiplier"
_PATCH = 4
_PATCH_ORDER = "c dt dx dy"  # the transpose of torch's pixel shuffle
_EPS = 1e-8
_SINUSOIDS = 256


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
    encoder_head: int  # the latent's mean, then log-variances that nobody samples from
    decoder_stem: int
    decoder_blocks: tuple[Block, ...]
    encoder_padding: str = "zeros"
    decoder_padding: str = "reflect"
    stores_multiplier: bool = True  # early diffusers conversions lost the timestep's factor of 1000
    latent_channels: int = 128
    time_ratio: int = 8
    space_ratio: int = 32
    causal: bool = False

    def decoder(self, net: Network, conditioning: Conditioning) -> None:
        spans = _spans(self.causal, self.decoder_padding)
        timestep = _Timestep(net, conditioning.timestep, self.stores_multiplier) if self.timestep_conditioned else None
        x = net.add(Pointwise(self.latent_channels, affine, *self._statistics(net)), 0)
        x = net.conv(x, "decoder.conv_in.conv", self.decoder_stem, spans)
        for number, block in enumerate(self.decoder_blocks):
            name = f"decoder.up_blocks.{number}"
            if block.kind == "up":
                x = _up(net, x, name, block, spans)
                net.graph.allow_break(x)
            else:
                x = _res_blocks(net, x, name, block, spans, timestep, conditioning.seed)
        norm = NormSiLU(_EPS)
        if timestep:
            embedding = timestep.embed("decoder.last_time_embedder", 2 * net.width(x))
            (norm,) = _modulated_norms(net, net.take("decoder.last_scale_shift_table", 2, net.width(x)), embedding)
        x = net.conv(x, "decoder.conv_out.conv", self.output_channels * _PATCH**2, spans, norm)
        net.add(DepthToSpace(net.width(x), (POINT, Span(up=_PATCH), Span(up=_PATCH)), _PATCH_ORDER), x)

    def encoder(self, net: Network) -> None:
        spans, patch = _spans(True, self.encoder_padding), Span(kernel=_PATCH, stride=_PATCH)
        x = net.add(SpaceToDepth(self.input_channels, (POINT, patch, patch), _PATCH_ORDER), 0)
        x = net.conv(x, "encoder.conv_in.conv", self.encoder_stem, spans)
        for number, block in enumerate(self.encoder_blocks):
            name = f"encoder.down_blocks.{number}"
            if block.kind == "down":
                x = _down(net, x, name, block, spans)
                net.graph.allow_break(x)
            elif block.kind == "stride":
                x = net.conv(x, f"{name}.conv", block.width, _spans(True, self.encoder_padding, block.factors))
                net.graph.allow_break(x)
            else:
                x = _res_blocks(net, x, name, block, spans)
        x = net.conv(x, "encoder.conv_out.conv", self.encoder_head, spans, NormSiLU(_EPS), keep=self.latent_channels)
        net.add(Pointwise(self.latent_channels, inverse_affine, *self._statistics(net)), x)

    def _statistics(self, net: Network) -> tuple[Weight, Weight]:
        return net.take(DEVIATION, self.latent_channels), net.take(MEAN, self.latent_channels)


def _spans(causal: bool, padding: str, strides: Size = (1, 1, 1)) -> Spans:
    time = Span(3, strides[0], before=2 if causal else 1, after=0 if causal else 1, mode="replicate")
    return time, Span(3, strides[1], 1, 1, padding), Span(3, strides[2], 1, 1, padding)


class _Timestep:
    def __init__(self, net: Network, timestep: float, stores_multiplier: bool) -> None:
        self.net, self.timestep = net, timestep
        self.multiplier = net.take(MULTIPLIER) if stores_multiplier else None

    def embed(self, name: str, width: int) -> Weight:
        first = self.net.pair(f"{name}.timestep_embedder.linear_1", width, _SINUSOIDS)
        second = self.net.pair(f"{name}.timestep_embedder.linear_2", width, width)
        timestep, multiplier, half = self.timestep, self.multiplier, _SINUSOIDS // 2

        def make() -> Tensor:
            weight, bias = (part.get() for part in first)
            wide = torch.promote_types(weight.dtype, torch.float32)
            frequencies = 10000 ** (-torch.arange(half, dtype=wide, device=weight.device) / half)
            angles = frequencies * timestep * (multiplier.get().to(wide) if multiplier else 1000)
            hidden = functional.linear(torch.cat([angles.cos(), angles.sin()]).to(weight.dtype), weight, bias)
            return functional.linear(functional.silu(hidden), *(part.get() for part in second))

        return self.net.computed(name, (width,), make)


def _modulated_norms(net: Network, table: Weight, embedding: Weight) -> list[NormSiLU]:
    """The table's rows, plus the embedding, are a shift and a scale for each norm in turn."""

    def row(index: int, offset: int) -> Weight:
        def make() -> Tensor:
            return table.get()[index] + embedding.get().view(table.shape)[index] + offset

        return net.computed(f"{table.name}[{index}]", table.shape[1:], make)

    return [NormSiLU(_EPS, gain=row(index + 1, 1), shift=row(index, 0)) for index in range(0, table.shape[0], 2)]


def _res_blocks(
    net: Network, x: int, name: str, block: Block, spans: Spans, timestep: _Timestep | None = None, seed: int = 0
) -> int:
    width, stacked = block.width, block.kind == "res"
    embedding = timestep.embed(f"{name}.time_embedder", 4 * width) if timestep and stacked else None
    for prefix in [f"{name}.res_blocks.{number}" for number in range(block.depth)] if stacked else [name]:
        skip = x
        if not stacked:
            norm = Pointwise(net.width(x), _layer_norm, *net.pair(f"{prefix}.norm3.norm", net.width(x)))
            skip = net.conv(net.add(norm, x), f"{prefix}.conv_shortcut", width, POINTWISE)
        norms = [NormSiLU(_EPS)] * 2
        if embedding:
            norms = _modulated_norms(net, net.take(f"{prefix}.scale_shift_table", 4, width), embedding)
        for number, activation in enumerate(norms, start=1):
            x = net.conv(x, f"{prefix}.conv{number}.conv", width, spans, activation)
            if block.noise:
                x = _add_noise(net, x, f"{prefix}.per_channel_scale{number}", seed)
        x = net.add(Add(width), x, skip)
    return x


def _layer_norm(block: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(block, weight.shape, weight, bias, eps=1e-6)


def _add_noise(net: Network, x: int, name: str, seed: int) -> int:
    _, height, width = net.graph.sizes[x]
    plane = net.computed(f"{name} noise", (height, width, 1), lambda: block_noise(seed, name, height, width)[..., None])
    return net.add(AddPlane(plane, net.take(name, net.width(x), 1, 1)), x)


def _up(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    places, (dt, dy, dx), width = math.prod(block.factors), block.factors, block.width
    spread = (Span(up=dt, drop=dt - 1), Span(up=dy), Span(up=dx))
    deep = net.conv(x, f"{name}.conv.conv", places * width, spans)
    main = net.add(DepthToSpace(places * width, spread, "c dt dy dx"), deep)
    if not block.skip:
        return main
    skip_width = net.width(x)

    def table() -> Tensor:  # depth-to-space of the input, its channels then repeated as a whole
        return (torch.arange(places * width) % skip_width).view(width, places).T.flatten()

    return net.add(AddUpsampled(width, spread, net.computed(f"{name} skip", (places * width,), table)), main, x)


def _down(net: Network, x: int, name: str, block: Block, spans: Spans) -> int:
    # The original doubles the first frame before its causal convolution. Doubling the first output is the same.
    dt, dy, dx = block.factors
    gather = (Span(dt, dt, before=dt - 1, mode="replicate"), Span(dy, dy), Span(dx, dx))
    skip = net.add(SpaceToDepth(net.width(x), gather, "c dt dy dx", average_to=block.width), x)
    main = net.conv(x, f"{name}.conv.conv", block.width // math.prod(block.factors), spans)
    return net.add(Add(block.width), net.add(SpaceToDepth(net.width(main), gather, "c dt dy dx"), main), skip)
