"""Attention over all positions of one frame: the only operation that is not local."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..span import Box
from ..weight import Lookup, Weight
from .base import Op


@dataclass(frozen=True)
class FrameAttention(Op):
    """Computes x + project(attend(norm(x))), with one head."""

    eps: float
    gain: Weight
    qkv: tuple[Weight, Weight]  # the matrix and its bias
    project: tuple[Weight, Weight]

    whole_frames = True
    formula_copies = 24

    def formula(self, lookup: Lookup, box: Box, *windows: Tensor) -> Tensor:
        (block,) = windows
        qkv, qkv_bias, project, project_bias = map(lookup, (*self.qkv, *self.project))
        tokens = functional.rms_norm(block.flatten(1, 2), [self.channels], lookup(self.gain).view(-1), self.eps)
        frames = functional.linear(tokens, qkv.flatten(1), qkv_bias)
        attended = torch.stack([Attend.apply(*frame.chunk(3, dim=1)) for frame in frames])
        return block + functional.linear(attended, project.flatten(1), project_bias).view(block.shape)


class Attend(torch.autograd.Function):
    """The attention of queries [n, channels] to keys and values [m, channels], which never holds all its scores.

    It takes as many queries at a time as there are channels, so that their scores are no larger than the keys.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        channels = keys.shape[1]
        return torch.cat([(chunk * channels**-0.5 @ keys.T).softmax(1) @ values for chunk in queries.split(channels)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = ctx.saved_tensors
        channels = keys.shape[1]
        scale = channels**-0.5
        to_queries = []
        to_keys = torch.zeros_like(keys)
        to_values = torch.zeros_like(values)
        for chunk, to_result in zip(queries.split(channels), gradient.split(channels), strict=True):
            shares = (chunk * scale @ keys.T).softmax(1)
            to_values.addmm_(shares.T, to_result)
            to_scores = (to_result @ values.T).mul_(shares)
            to_scores.addcmul_(shares, to_scores.sum(1, keepdim=True), value=-1)
            to_keys.addmm_(to_scores.T, chunk, alpha=scale)
            to_queries.append((to_scores @ keys).mul_(scale))
        return torch.cat(to_queries), to_keys, to_values
