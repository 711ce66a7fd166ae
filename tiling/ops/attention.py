"""Attention over all positions of one frame: the only operation that is not local."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..span import Box
from ..weight import Weight
from .activation import inverse_rms
from .base import Op

_FUSED_QUERIES = 16384


class FrameAttention(Op):
    """x + project(attend(norm(x))), with one head. It runs on one frame at a time, its queries in chunks."""

    whole_frames = True

    def __init__(
        self, frame_cells: int, eps: float, gain: Weight, qkv: tuple[Weight, Weight], project: tuple[Weight, Weight]
    ) -> None:
        self.channels, self.eps, self.weights = gain.elements, eps, (gain, *qkv, *project)
        self.flops_per_cell = 8 * self.channels**2 + 4 * frame_cells * self.channels
        self.launches = 8 + 7 * (frame_cells // self.channels + 1)

    def run(self, box: Box, *windows: Tensor) -> Tensor:
        (frame,) = windows
        gain, qkv, qkv_bias, project, project_bias = (weight.get() for weight in self.weights)
        width = self.channels
        result = torch.mul(frame, inverse_rms(frame, self.eps), out=frame.new_empty(frame.shape)).mul_(gain.view(-1))
        tokens = result.view(-1, width)
        keys, values = functional.linear(tokens, qkv[width:].flatten(1), qkv_bias[width:])[None, None].chunk(2, dim=3)
        fused = _has_fused_attention(frame)
        # Unfused, the scores of `width` queries are as large as the frame.
        for chunk in tokens.split(_FUSED_QUERIES if fused else width):
            queries = functional.linear(chunk, qkv[:width].flatten(1), qkv_bias[:width])
            if fused:
                mixed = functional.scaled_dot_product_attention(queries[None, None], keys, values)[0, 0]
            else:
                mixed = (queries.mul_(width**-0.5) @ keys[0, 0].T).softmax(dim=1) @ values[0, 0]
            torch.addmm(project_bias, mixed, project.flatten(1).T, out=chunk)
            del queries, mixed
        return result.add_(frame)

    def scratch_elements(self, window_cells: np.ndarray, box_cells: np.ndarray) -> np.ndarray | int:
        queries = np.minimum(box_cells, self.channels)
        return box_cells * (4 * self.channels + 4) + 2 * queries * self.channels


def _has_fused_attention(frame: Tensor) -> bool:
    """Elsewhere torch would hold the whole score matrix or, on AMD, fail on a head this wide."""
    nvidia = frame.is_cuda and torch.version.cuda is not None
    return frame.is_cpu or (nvidia and frame.dtype != torch.float64 and frame.shape[-1] % 8 == 0)
