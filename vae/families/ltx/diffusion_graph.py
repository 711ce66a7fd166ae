"""The graph of the LTX-2.5 diffusion decoder.

Four stages of local attention make a context, on which a fifth denoises pixels in one step. The encoder is the
convolutional one.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ....tiling.graph.ops.noise import PixelNoise
from ....tiling.graph.ops.pointwise import Pointwise, affine
from ....tiling.graph.ops.transformer import AddLinear, GatedMLP, Linear, NeighbourhoodAttention, Norm
from ....tiling.graph.span import POINT, Size, Span, Spans
from ....tiling.graph.weight import Weight
from ...network import Network
from ..layout import StockNetwork
from .graphs import PATCH_ORDER, SINUSOIDS, LTXLayout, embed_timestep

_EPS = 1e-6
_TABLE_ROWS = 7  # in a table that modulates a block's norms
# Each of these rows holds a norm's scale, and the row after it holds the shift.
_ATTENTION_SCALE_ROW = 0
_MLP_SCALE_ROW = 3


@dataclass(frozen=True)
class Stage:
    """A run of transformer blocks at one width and resolution."""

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

    def decoder(self, net: Network) -> None:
        first_width = self.stages[0].width
        x = net.add(Pointwise(self.latent_channels, affine, self._statistics(net)), 0)
        x = net.add(Linear(first_width, *net.weight_and_bias("decoder.conv_in", first_width, net.width(x))), x)
        for number, (stage, following) in enumerate(itertools.pairwise(self.stages)):
            for block in range(stage.depth):
                x = self._transformer_block(net, x, f"decoder.det_stages.{number}.{block}", stage)
            net.graph.allow_break()  # a segment ends before the upsampler, where there are fewest values
            dt, dy, dx = stage.factors
            spans = Span(up=dt, drop=1 if dt == 2 else 0), Span(up=dy), Span(up=dx)
            upsampler = net.weight_and_bias(
                f"decoder.upsamples.{number}.proj", dt * dy * dx * following.width, stage.width
            )
            if following is not self.stages[-1]:
                x = net.add(Linear(following.width, *upsampler, spans, "c dt dy dx"), x)
        # The last upsampler runs inside the denoising stage, and drops what the repeated latent frames would become.
        repeated_frames = self.decoder_frames(0) * self.time_ratio
        self._denoise(net, x, upsampler, (replace(spans[0], drop_after=repeated_frames), *spans[1:]))

    def _denoise(self, net: Network, context: int, upsampler: tuple[Weight, Weight], spans: Spans) -> None:
        """Append the last stage, which turns noise into pixels. `upsampler` and `spans` upsample its context.

        Every block adds a linear map of the upsampled context. The two maps are folded into one, so that the context is
        kept for the later blocks at an eighth of the cells.
        """
        stage = self.stages[-1]
        width = stage.width
        patch_channels = self.output_channels * self.patch**2
        places = math.prod(span.up for span in spans)  # the cells that each cell of the context becomes
        upsampler_weight, upsampler_bias = upsampler
        shared_table = self._shared_table(net, width)

        x = net.add(PixelNoise(patch_channels, spans, self.patch), context)
        x = net.add(Linear(width, *net.weight_and_bias("decoder.conv_in_x_t", width, patch_channels)), x)
        for block in range(stage.depth):
            name = f"decoder.diff_blocks.{block}"
            weight, bias = net.weight_and_bias(f"{name}.context_proj", width, width)
            rows = places * width
            folded = Weight(f"{name} context", (rows, net.width(context)), _folded_weight, (weight, upsampler_weight))
            folded_bias = Weight(f"{name} context bias", (rows,), _folded_bias, (weight, bias, upsampler_bias))
            x = net.add(AddLinear(width, folded, folded_bias, spans), x, context)
            table = net.take(f"{name}.scale_shift_table", _TABLE_ROWS, width)
            x = self._transformer_block(net, x, name, stage, (table, shared_table))
        norm = Norm(_EPS, net.take("decoder.norm_out.weight", width))
        head = net.weight_and_bias("decoder.conv_out", patch_channels, width)
        patch = Span(up=self.patch)
        net.add(Linear(self.output_channels, *head, (POINT, patch, patch), PATCH_ORDER, norm), x)

    def _shared_table(self, net: Network, width: int) -> Weight:
        """Return the table of scales and shifts that the timestep gives, which each denoising block adds to its own."""
        first = net.weight_and_bias("decoder.t_embedder.mlp.0", self.embedding_width, SINUSOIDS)
        second = net.weight_and_bias("decoder.t_embedder.mlp.2", self.embedding_width, self.embedding_width)
        last = net.weight_and_bias("decoder.shared_adaln.proj", _TABLE_ROWS * width, self.embedding_width)
        arguments = (self.timestep_multiplier, *first, *second, *last)
        return Weight("modulation", (_TABLE_ROWS, width), _modulation, arguments)

    def _transformer_block(
        self, net: Network, x: int, name: str, stage: Stage, tables: tuple[Weight, Weight] | None = None
    ) -> int:
        """Append neighbourhood attention and a gated MLP.

        `tables` are the block's own table and the shared one. If they are given, their sum modulates both norms.
        """
        width = stage.width
        hidden_width = (4 * width + 15) // 16 * 16  # four times the width, rounded up to a multiple of 16

        def norm(number: int, scale_row: int) -> Norm:
            gain = net.take(f"{name}.norm{number}.weight", width)
            if tables is None:
                return Norm(_EPS, gain)
            scaled = Weight(f"{gain.name} scaled", (width,), _scaled_gain, (gain, *tables, scale_row))
            shift = Weight(f"{gain.name} shift", (width,), _summed_row, (*tables, scale_row + 1))
            return Norm(_EPS, scaled, shift)

        time_span, height_span, width_span = map(Span.shifted, stage.neighbourhood, net.graph.sizes[x])
        attention = NeighbourhoodAttention(
            width,
            (time_span, height_span, width_span),
            norm(1, _ATTENTION_SCALE_ROW),
            net.weight_and_bias(f"{name}.attn.qkv", 3 * width, width),
            net.take(f"{name}.attn.q_norm.weight", self.head_width),
            net.take(f"{name}.attn.k_norm.weight", self.head_width),
            net.weight_and_bias(f"{name}.attn.proj", width, width),
        )
        gate = net.take(f"{name}.mlp.w_gate.weight", hidden_width, width)
        up = net.take(f"{name}.mlp.w_up.weight", hidden_width, width)
        mlp_norm = norm(2, _MLP_SCALE_ROW)
        down = net.take(f"{name}.mlp.w_down.weight", width, hidden_width)
        x = net.add(attention, x)
        return net.add(GatedMLP(width, mlp_norm, gate, up, down), x)

    def narrowed(self, divisor: int) -> "DiffusionLayout":
        stages = tuple(replace(stage, width=stage.width // divisor) for stage in self.stages)
        head_width = min(self.head_width, stages[-1].width)
        return replace(super().narrowed(divisor), stages=stages, head_width=head_width)  # type: ignore[call-arg,return-value]

    @property
    def stock(self) -> StockNetwork:
        return super().stock._replace(class_name="CausalDiffusionVAE")

    @property
    def why_no_overlap(self) -> str | None:
        return "it is for the convolutional LTX decoders"

    def facts(self) -> dict[str, str]:
        descriptions = []
        for stage in self.stages:
            neighbourhood = " x ".join(map(str, stage.neighbourhood))
            descriptions.append(f"{stage.depth} blocks of {stage.width}, seeing {neighbourhood}")
        return {"Stages": "; ".join(descriptions), "Noise": "on the pixels, from the seed"}

    def decoder_frames(self, latent_frames: int) -> int:
        """Return how many frames the decoder reads, with the repeats of the last one.

        Those repeats move the shifted neighbourhoods past the frames that are kept.
        """
        reach_frames = self.stages[0].neighbourhood[0] // 2
        return latent_frames + 2 * reach_frames


def _modulation(multiplier: float, *weights: Tensor) -> Tensor:
    """Compute the shared table, as [rows, width], from the weight and the bias of each of three linear layers."""
    timestep = 1.0  # the one step starts from pure noise
    embedding = functional.silu(embed_timestep(timestep, multiplier, *weights[:4]))
    return functional.linear(embedding, *weights[4:]).view(_TABLE_ROWS, -1)


def _summed_row(table: Tensor, shared: Tensor, row: int) -> Tensor:
    return table[row] + shared[row]


def _scaled_gain(gain: Tensor, table: Tensor, shared: Tensor, row: int) -> Tensor:
    """Return gain * (1 + scale), where the scale is the sum of this row of the two tables."""
    return torch.addcmul(gain, gain, _summed_row(table, shared, row))


def _folded_weight(projection: Tensor, upsampler: Tensor) -> Tensor:
    """Return the weight of one linear map that does the upsampler's and then the projection's.

    The upsampler's rows run by channel, then place. The result's run the other way, which is cheaper to spread.
    """
    wide_dtype = torch.promote_types(upsampler.dtype, torch.float32)
    width = len(projection)
    places = len(upsampler) // width
    result = upsampler.new_empty(places, width, upsampler.shape[1])
    for place, rows in enumerate(upsampler.unflatten(0, (width, -1)).unbind(1)):
        result[place] = projection.to(wide_dtype) @ rows.to(wide_dtype)
    return result.flatten(0, 1)


def _folded_bias(projection: Tensor, projection_bias: Tensor, upsampler_bias: Tensor) -> Tensor:
    """Return the bias that goes with `_folded_weight`, as [places * width]."""
    width = len(projection)
    return (_folded_weight(projection, upsampler_bias[:, None]).view(-1, width) + projection_bias).flatten()
