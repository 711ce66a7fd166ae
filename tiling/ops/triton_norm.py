"""Norm, modulation and SiLU as one Triton kernel: one read and one write in place of seven passes."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_PROGRAM = 4096


# Triton reads a kernel's annotations, so only its compile-time arguments have them.
@triton.jit(do_not_specialize=["cells", "height", "width"])
def _kernel(  # type: ignore[no-untyped-def]
    block, into, gain, shift, eps, cells, height, width,
    block_t, block_y, block_x, block_c, into_t, into_y, into_x,
    CHANNELS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, GAIN: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.arange(0, LANES)[None, :]
    t, y, x = cell // width // height, cell // width % height, cell % width
    inside = (cell < cells) & (c < CHANNELS)
    value = tl.load(block + t * block_t + y * block_y + x * block_x + c * block_c, inside, 0.0).to(tl.float32)
    value = value / tl.sqrt(tl.sum(value * value, axis=1)[:, None] / CHANNELS + eps)
    if GAIN:
        value *= tl.load(gain + c, c < CHANNELS, 0.0).to(tl.float32)
    if SHIFT:
        value += tl.load(shift + c, c < CHANNELS, 0.0).to(tl.float32)
    value *= tl.sigmoid(value)
    tl.store(into + t * into_t + y * into_y + x * into_x + c, value.to(into.dtype.element_ty), inside)


def fused_norm_silu(block: Tensor, into: Tensor, eps: float, gain: Tensor | None, shift: Tensor | None) -> None:
    frames, height, width, channels = block.shape
    cells = frames * height * width
    lanes = triton.next_power_of_2(channels)
    rows = max(1, _ELEMENTS_PER_PROGRAM // lanes)
    with torch.cuda.device(block.device) if block.is_cuda else nullcontext():
        _kernel[(triton.cdiv(cells, rows),)](
            block, into, block if gain is None else gain, block if shift is None else shift,
            eps, cells, height, width, *block.stride(), *into.stride()[:3],
            channels, lanes, rows, gain is not None, shift is not None,
        )  # fmt: skip
