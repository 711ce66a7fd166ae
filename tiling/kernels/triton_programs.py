"""Bias, skip, norm, modulation and SiLU in one pass over memory. Importing this file imports Triton.

Each instance of a program takes ROWS cells, one to a row of LANES elements: CHANNELS rounded up to a power of two. An
argument such as `into_t` or `into_y` is that tensor's stride along time or height. Strides are given in cells, so that
Triton sees that every row is aligned. No size is specialised, so that it compiles once for each number of channels. No
tensor has 2^31 elements.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..graph.span import Box
from .programs import Norm, bounds

_ELEMENTS_PER_PROGRAM = 4096


# Triton reads a program's annotations, so only its compile-time arguments have them.
@triton.jit
def _norm_silu(value, c, eps, gain, shift, CHANNELS: tl.constexpr, GAIN: tl.constexpr, SHIFT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the SiLU of the RMS norm of each row of `value`. `c` holds the channel numbers."""
    value = value / tl.sqrt(tl.sum(value * value, axis=1)[:, None] / CHANNELS + eps)
    if GAIN:
        value *= tl.load(gain + c, c < CHANNELS, 0.0).to(tl.float32)
    if SHIFT:
        value += tl.load(shift + c, c < CHANNELS, 0.0).to(tl.float32)
    return value * tl.sigmoid(value)


@triton.jit(do_not_specialize=["cells", "height", "width", "block_t", "block_y", "into_t", "into_y"])
def norm_program(  # type: ignore[no-untyped-def]
    block, into, bias, gain, shift, eps, cells, height, width, block_t, block_y, into_t, into_y,
    CHANNELS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
    BIAS: tl.constexpr, GAIN: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """Do the work of `norm_silu` for ROWS cells of `block`."""
    cell = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.arange(0, LANES)[None, :]
    t = cell // width // height
    y = cell // width % height
    x = cell % width
    inside = (cell < cells) & (c < CHANNELS)
    value = tl.load(block + (t * block_t + y * block_y + x) * CHANNELS + c, inside, 0.0).to(tl.float32)
    if BIAS:
        value += tl.load(bias + c, c < CHANNELS, 0.0).to(tl.float32)
    value = _norm_silu(value, c, eps, gain, shift, CHANNELS, GAIN, SHIFT)
    tl.store(into + (t * into_t + y * into_y + x) * CHANNELS + c, value.to(into.dtype.element_ty), inside)


_SIZES = [
    "cells",
    "height",
    "width",
    *(f"{name}_{axis}" for name in ("main", "skip", "total", "into") for axis in "ty"),
]
_BOUNDS = [f"{box}{axis}{end}" for box in "bn" for axis in "tyx" for end in "01"]


@triton.jit(do_not_specialize=[*_SIZES, *_BOUNDS])
def add_program(  # type: ignore[no-untyped-def]
    main, skip, total, into, bias, gain, shift, eps, cells, height, width,
    main_t, main_y, skip_t, skip_y, total_t, total_y, into_t, into_y,
    bt0, bt1, by0, by1, bx0, bx1, nt0, nt1, ny0, ny1, nx0, nx1,
    CHANNELS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
    BIAS: tl.constexpr, NORM: tl.constexpr, GAIN: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """Do the work of `add` for ROWS cells of `total`.

    bt0 to bx1 are the start and the stop, along t, y and x, of the block that is summed. nt0 to nx1 are those of the
    window that is normed.
    """
    cell = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.arange(0, LANES)[None, :]
    t = cell // width // height
    y = cell // width % height
    x = cell % width
    inside = (cell < cells) & (c < CHANNELS)
    new = inside & (t >= bt0) & (t < bt1) & (y >= by0) & (y < by1) & (x >= bx0) & (x < bx1)
    value = tl.load(main + ((t - bt0) * main_t + (y - by0) * main_y + x - bx0) * CHANNELS + c, new, 0.0).to(tl.float32)
    value += tl.load(skip + ((t - bt0) * skip_t + (y - by0) * skip_y + x - bx0) * CHANNELS + c, new, 0.0).to(tl.float32)
    if BIAS:
        value += tl.load(bias + c, c < CHANNELS, 0.0).to(tl.float32)
    place = total + (t * total_t + y * total_y + x) * CHANNELS + c
    rounded = value.to(total.dtype.element_ty)
    if NORM:
        wanted = inside & (t >= nt0) & (t < nt1) & (y >= ny0) & (y < ny1) & (x >= nx0) & (x < nx1)
        # The norm reads the rounded sum, which is what the next tile will see in its tail.
        value = tl.where(new, rounded.to(tl.float32), tl.load(place, wanted & (new == 0), 0.0).to(tl.float32))
        value = _norm_silu(value, c, eps, gain, shift, CHANNELS, GAIN, SHIFT)
        target = into + ((t - nt0) * into_t + (y - ny0) * into_y + x - nx0) * CHANNELS + c
        tl.store(target, value.to(into.dtype.element_ty), wanted)
    tl.store(place, rounded, new)


def norm_silu(block: Tensor, bias: Tensor | None, norm: Norm, into: Tensor) -> None:
    """Write the SiLU of the norm of block + bias to `into`."""
    grid, sizes, constants = _launch_sizes(block)
    norm_program[grid](
        block, into, *_pointers(block, bias, norm.gain, norm.shift), norm.eps, *sizes, *_cell_strides(block, into),
        *constants, bias is not None, norm.gain is not None, norm.shift is not None,
    )  # fmt: skip


def add(
    main: Tensor | None,
    skip: Tensor | None,
    bias: Tensor | None,
    total: Tensor,
    block: Box | None,
    norm: Norm | None = None,
    into: Tensor | None = None,
    window: Box | None = None,
) -> None:
    """Write main + skip + bias to total[block]. With `norm`, also write the norm and SiLU of total[window] to `into`.

    Either box may be left out.
    """
    grid, sizes, constants = _launch_sizes(total)
    eps, gain, shift = Norm(0.0, None, None) if norm is None else norm
    blocks = _pointers(total, main, skip, total, into)
    corners = [*bounds(block), *bounds(window)]
    add_program[grid](
        *blocks, *_pointers(total, bias, gain, shift), eps, *sizes, *_cell_strides(*blocks), *corners,
        *constants, bias is not None, norm is not None, gain is not None, shift is not None,
    )  # fmt: skip


def _launch_sizes(block: Tensor) -> tuple[tuple[int], tuple[int, int, int], tuple[int, int, int]]:
    """Return the grid that covers `block`, the arguments (cells, height, width), and (CHANNELS, LANES, ROWS)."""
    frames, height, width, channels = block.shape
    cells = frames * height * width
    padded_channels = 1 << (channels - 1).bit_length()
    rows = max(1, _ELEMENTS_PER_PROGRAM // padded_channels)
    instances = -(-cells // rows)
    return (instances,), (cells, height, width), (channels, padded_channels, rows)


def _cell_strides(*blocks: Tensor) -> list[int]:
    """Return the strides of each block along time and height, in cells."""
    return [stride // block.shape[3] for block in blocks for stride in block.stride()[:2]]


def _pointers(stand_in: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    """Replace each missing tensor by `stand_in`, because a program needs a pointer even for what it never reads."""
    return [stand_in if tensor is None else tensor for tensor in tensors]
