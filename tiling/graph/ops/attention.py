"""Attention over all positions of a frame, or of several frames: the only operation that is not local."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..span import POINT, Box, Span, Spans
from ..weight import Lookup, Weight
from .base import Op


class Projections(NamedTuple):
    """The linear maps of one head, arranged so that the normed tokens serve as both its keys and its values.

    A score q . (K n + k) is (K^T q) . n plus a term that the softmax cancels, and the weighted mean of V n + v is V
    times that of n, plus v. This takes the same multiplies as keys and values would, and neither has to be held.
    """

    query: Tensor
    query_bias: Tensor
    key: Tensor
    value: Tensor
    value_bias: Tensor
    output: Tensor
    output_bias: Tensor

    def queries(self, tokens: Tensor) -> Tensor:
        """Return the vectors [n, channels] whose products with any normed tokens are these tokens' scores."""
        return functional.linear(tokens, self.query, self.query_bias) @ self.key

    def results(self, means: Tensor, into: Tensor | None = None) -> Tensor:
        """Return the attention's results [n, channels], given each query's weighted mean of the normed tokens."""
        values = functional.linear(means, self.value, self.value_bias)
        return torch.addmm(self.output_bias, values, self.output.T, out=into)


@dataclass(frozen=True)
class Attention(Op):
    """Computes x + output(attend(norm(x))), with one head and an RMS norm."""

    eps: float
    gain: Weight
    qkv: tuple[Weight, ...]  # a matrix and its bias for all three projections together, or for each in turn
    output: tuple[Weight, Weight]
    time: Span = POINT  # the frames that a frame attends to

    whole_frames = True

    @property
    def spans(self) -> tuple[Spans, ...]:
        return ((self.time, POINT, POINT),)

    @property
    def formula_copies(self) -> int:  # type: ignore[override]
        """Autograd's temporaries, counted in copies of the window, of which the queries are only one frame."""
        for_keys_and_values = 10
        for_queries = 12
        return for_keys_and_values + math.ceil(for_queries / self.time.taps)

    def projections(self, lookup: Lookup, dtype: torch.dtype) -> Projections:
        """Return views of the weights, or copies if they have another dtype."""
        *qkv, output, output_bias = (lookup(weight).to(dtype) for weight in (*self.qkv, *self.output))
        query, key, value = (part.flatten(1) for matrix in qkv[0::2] for part in matrix.split(self.channels))
        query_bias, _, value_bias = (part for bias in qkv[1::2] for part in bias.split(self.channels))
        return Projections(query, query_bias, key, value, value_bias, output.flatten(1), output_bias)

    def frames_in_window(self, box: Box) -> list[tuple[int, slice]]:
        """Return, for each frame of a box, its index in the box's window, and the frames there that it attends to."""
        first, _ = self.time.needs(box[0].start, box[0].stop)
        attended = {frame: self.time.needs(frame, frame + 1) for frame in range(box[0].start, box[0].stop)}
        return [(frame - first, slice(lo - first, hi - first)) for frame, (lo, hi) in attended.items()]

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        (window,) = windows
        projections = self.projections(lookup, window.dtype)
        tokens = functional.rms_norm(window.flatten(1, 2), [self.channels], lookup(self.gain).view(-1), self.eps)
        frames = []
        for frame, attended in self.frames_in_window(box):
            means = _WeightedMeans.apply(projections.queries(tokens[frame]), tokens[attended].flatten(0, 1))
            frames.append(window[frame] + projections.results(means).view(window.shape[1:]))
        return torch.stack(frames)


class _WeightedMeans(torch.autograd.Function):
    """The attention of queries [n, channels] to tokens [m, channels], which never holds all its scores.

    It takes as many queries at a time as there are channels, so that their scores are no larger than the tokens.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(queries, tokens)
        channels = tokens.shape[1]
        return torch.cat([(chunk * channels**-0.5 @ tokens.T).softmax(1) @ tokens for chunk in queries.split(channels)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, tokens = ctx.saved_tensors
        channels = tokens.shape[1]
        scale = channels**-0.5
        to_queries = []
        to_tokens = torch.zeros_like(tokens)
        for chunk, to_means in zip(queries.split(channels), gradient.split(channels), strict=True):
            shares = (chunk * scale @ tokens.T).softmax(1)
            to_tokens.addmm_(shares.T, to_means)
            to_scores = (to_means @ tokens.T).mul_(shares)
            to_scores.addcmul_(shares, to_scores.sum(1, keepdim=True), value=-1)
            to_tokens.addmm_(to_scores.T, chunk, alpha=scale)
            to_queries.append((to_scores @ tokens).mul_(scale))
        return torch.cat(to_queries), to_tokens
