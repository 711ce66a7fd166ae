"""The LTX-2.5 diffusion decoder: four stages of local attention make a context, on which a fifth denoises pixels in one
step. Its encoder is the convolutional one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ...tiling.graph.ops.noise import PixelNoise
from ...tiling.graph.ops.pointwise import Pointwise, affine
from ...tiling.graph.ops.transformer import AddLinear, GatedMLP, Linear, NeighbourhoodAttention, Norm
from ...tiling.graph.span import POINT, Size, Span, Spans
from ...tiling.graph.weight import Weight
from ..network import Network
from .ltx import PATCH_ORDER, SINUSOIDS, LTXLayout, embed

_EPS = 1e-6
_TABLE_ROWS = 7  # of which 0 and 1 are the attention's scale and shift, and 3 and 4 the MLP's


@dataclass(frozen=True)
class Stage:
    width: int
    depth: int
    neighbourhood: Size
    factors: Size = (1, 1, 1)  # of the upsampler after it


@dataclass(frozen=True, kw_only=True)
class DiffusionLayout(LTXLayout):
    stages: tuple[Stage, ...]  # the last one denoises
    head_width: int = 64
    embedding_width: int = 384
    patch: int = 4
    timestep_multiplier: float = 1000.0
    decoder_stem: int = 0
    decoder_blocks: tuple[()] = ()
    takes_noise: bool = True

    def decoder_frames(self, latent_frames: int) -> int:
        """The last frame is repeated, which moves the shifted neighbourhoods past the frames that are kept."""
        return latent_frames + self.stages[0].neighbourhood[0] // 2 * 2

    def decoder(self, net: Network) -> None:
        x = net.add(Pointwise(self.latent_channels, affine, self._statistics(net)), 0)
        x = net.add(Linear(self.stages[0].width, *net.pair("decoder.conv_in", self.stages[0].width, net.width(x))), x)
        for number, (stage, following) in enumerate(zip(self.stages, self.stages[1:], strict=False)):
            for block in range(stage.depth):
                x = self._block(net, x, f"decoder.det_stages.{number}.{block}", stage)
            net.graph.allow_break()  # before the upsampler, where there are fewest values
            (dt, dy, dx), width = stage.factors, following.width
            spans = Span(up=dt, drop=int(dt == 2)), Span(up=dy), Span(up=dx)
            upsampler = net.pair(f"decoder.upsamples.{number}.proj", dt * dy * dx * width, stage.width)
            if following is not self.stages[-1]:
                x = net.add(Linear(width, *upsampler, spans, "c dt dy dx"), x)
        repeated = self.decoder_frames(0) * self.time_ratio
        self._denoise(net, x, upsampler, (replace(spans[0], drop_after=repeated), *spans[1:]))

    def _denoise(self, net: Network, context: int, upsampler: tuple[Weight, Weight], spans: Spans) -> None:
        """Every block adds a linear map of the upsampled context. The two maps are folded into one, so that the
        context is kept for the later blocks at an eighth of the cells."""
        stage, patches = self.stages[-1], self.output_channels * self.patch**2
        width, places = stage.width, math.prod(span.up for span in spans)
        first = net.pair("decoder.t_embedder.mlp.0", self.embedding_width, SINUSOIDS)
        second = net.pair("decoder.t_embedder.mlp.2", self.embedding_width, self.embedding_width)
        last = net.pair("decoder.shared_adaln.proj", _TABLE_ROWS * width, self.embedding_width)
        shared = Weight(
            "modulation", (_TABLE_ROWS, width), _modulation, (self.timestep_multiplier, *first, *second, *last)
        )

        x = net.add(PixelNoise(patches, spans, self.patch), context)
        x = net.add(Linear(width, *net.pair("decoder.conv_in_x_t", width, patches)), x)
        for block in range(stage.depth):
            name = f"decoder.diff_blocks.{block}"
            weight, bias = net.pair(f"{name}.context_proj", width, width)
            folded = Weight(f"{name} context", (places * width, net.width(context)), _folded, (weight, upsampler[0]))
            folded_bias = Weight(f"{name} context bias", (places * width,), _folded_bias, (weight, bias, upsampler[1]))
            x = net.add(AddLinear(width, folded, folded_bias, spans), x, context)
            x = self._block(net, x, name, stage, (net.take(f"{name}.scale_shift_table", _TABLE_ROWS, width), shared))
        norm, pixels = Norm(_EPS, net.take("decoder.norm_out.weight", width)), Span(up=self.patch)
        head = net.pair("decoder.conv_out", patches, width)
        net.add(Linear(self.output_channels, *head, (POINT, pixels, pixels), PATCH_ORDER, norm), x)

    def _block(self, net: Network, x: int, name: str, stage: Stage, tables: tuple[Weight, Weight] | None = None) -> int:
        width, hidden = stage.width, -(-4 * stage.width // 16) * 16

        def norm(number: int, row: int) -> Norm:
            gain = net.take(f"{name}.norm{number}.weight", width)
            if tables is None:
                return Norm(_EPS, gain)
            scaled = Weight(f"{gain.name} scaled", (width,), _scaled, (gain, *tables, row))
            return Norm(_EPS, scaled, Weight(f"{gain.name} shift", (width,), _row, (*tables, row + 1)))

        t, h, w = map(Span.shifted, stage.neighbourhood, net.graph.sizes[x])
        attention = NeighbourhoodAttention(
            width,
            (t, h, w),
            norm(1, 0),
            net.pair(f"{name}.attn.qkv", 3 * width, width),
            net.take(f"{name}.attn.q_norm.weight", self.head_width),
            net.take(f"{name}.attn.k_norm.weight", self.head_width),
            net.pair(f"{name}.attn.proj", width, width),
        )
        gate, up = (net.take(f"{name}.mlp.w_{part}.weight", hidden, width) for part in ("gate", "up"))
        mlp = GatedMLP(width, norm(2, 3), gate, up, net.take(f"{name}.mlp.w_down.weight", width, hidden))
        return net.add(mlp, net.add(attention, x))

    def narrowed(self, divisor: int) -> "DiffusionLayout":
        stages = tuple(replace(stage, width=stage.width // divisor) for stage in self.stages)
        head_width = min(self.head_width, stages[-1].width)
        return replace(super().narrowed(divisor), stages=stages, head_width=head_width)  # type: ignore[call-arg,return-value]

    @property
    def stock_class_name(self) -> str:
        return "CausalDiffusionVAE"

    def facts(self) -> dict[str, str]:
        sizes = (f"{s.depth} blocks of {s.width}, seeing {' x '.join(map(str, s.neighbourhood))}" for s in self.stages)
        return {"Stages": "; ".join(sizes), "Noise": "on the pixels, from the seed"}


def _modulation(multiplier: float, *weights: Tensor) -> Tensor:
    embedding = functional.silu(embed(1.0, multiplier, *weights[:4]))  # its one step starts from pure noise
    return functional.linear(embedding, *weights[4:]).view(_TABLE_ROWS, -1)


def _row(table: Tensor, shared: Tensor, row: int) -> Tensor:
    return table[row] + shared[row]


def _scaled(gain: Tensor, table: Tensor, shared: Tensor, row: int) -> Tensor:
    return torch.addcmul(gain, gain, _row(table, shared, row))


def _folded(second: Tensor, first: Tensor) -> Tensor:
    """`first`'s rows run by channel, then place. The result's run the other way, which is cheaper to spread."""
    wide = torch.promote_types(first.dtype, torch.float32)
    result = first.new_empty(len(first) // len(second), len(second), first.shape[1])
    for place, rows in enumerate(first.unflatten(0, (len(second), -1)).unbind(1)):
        result[place] = second.to(wide) @ rows.to(wide)
    return result.flatten(0, 1)


def _folded_bias(second: Tensor, second_bias: Tensor, first_bias: Tensor) -> Tensor:
    return (_folded(second, first_bias[:, None]).view(-1, len(second)) + second_bias).flatten()
