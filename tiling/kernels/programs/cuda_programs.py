"""Launching `cuda_programs.cu`, which is compiled once for each number of channels. It needs nothing besides torch."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...device.nvrtc import Program
from ...graph.span import Box, whole

SOURCE = Path(__file__).with_suffix(".cu")
_ELEMENT_TYPES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_ARGUMENTS = struct.Struct("Pqq" * 4 + "PPP" + "6i" * 2 + "IIIf")  # the source's `Arguments`
_LOAD_BYTES = 16  # the most that a thread loads at once
_VECTORS_PER_THREAD = 4  # this many loads in flight keep the memory busy
_THREADS_PER_BLOCK = 256
_WARP_THREADS = 32


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    eps: float
    gain: Tensor | None
    shift: Tensor | None


def norm_silu(block: Tensor, bias: Tensor | None, norm: Norm, into: Tensor) -> None:
    """Write the SiLU of the norm of block + bias to `into`."""
    frames, height, width, _ = block.shape
    everything = whole((frames, height, width))
    _launch(block, (block, None, None, into), bias, norm, everything, everything)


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
    _launch(total, (main, skip, total, into), bias, norm or Norm(0.0, None, None), block, window)


def source_for(dtype: torch.dtype, channels: int, lanes: int) -> str:
    """Return the source with its constants defined."""
    threads = _threads_per_cell(channels, lanes)
    constants = {"ELEMENT": _ELEMENT_TYPES[dtype], "CHANNELS": channels, "LANES": lanes, "THREADS": threads}
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + SOURCE.read_text("utf-8")


def _threads_per_cell(channels: int, lanes: int) -> int:
    threads = 1
    while threads < _WARP_THREADS and threads * _VECTORS_PER_THREAD * lanes < channels:
        threads *= 2
    return threads


@functools.cache
def _program(device: torch.device, dtype: torch.dtype, channels: int, lanes: int) -> tuple[Program, int]:
    """Return the compiled kernel, and the number of cells that one block of threads takes."""
    program = Program(source_for(dtype, channels, lanes), "add_and_norm", device)
    return program, _THREADS_PER_BLOCK // _threads_per_cell(channels, lanes)


def _launch(
    covered: Tensor,
    blocks: tuple[Tensor | None, ...],
    bias: Tensor | None,
    norm: Norm,
    summed: Box | None,
    normed: Box | None,
) -> None:
    """Run the kernel on every cell of `covered`. `blocks` are the source's main, skip, total and into."""
    if covered.is_meta:  # a dry run has only to count one launch
        covered.zero_()
        return
    frames, height, width, channels = covered.shape
    cells = frames * height * width
    pointers_and_strides: list[int] = []
    for block in blocks:
        pointers_and_strides += (0, 0, 0) if block is None else (block.data_ptr(), *block.stride()[:2])
    weight_pointers = [0 if weight is None else weight.data_ptr() for weight in (bias, norm.gain, norm.shift)]

    # A load must be aligned to its size, and a weight may be a view into a larger tensor.
    itemsize = covered.itemsize
    load_bytes = math.gcd(_LOAD_BYTES, channels * itemsize, *pointers_and_strides[::3], *weight_pointers)
    program, cells_per_block = _program(covered.device, covered.dtype, channels, load_bytes // itemsize)
    arguments = _ARGUMENTS.pack(
        *pointers_and_strides, *weight_pointers, *_bounds(summed), *_bounds(normed), cells, height, width, norm.eps
    )
    program.launch(-(-cells // cells_per_block), _THREADS_PER_BLOCK, arguments)


def _bounds(box: Box | None) -> list[int]:
    """Return the start and the stop of a box along each axis. A missing box is an empty one."""
    if box is None:
        return [0] * 6
    return [end for part in box for end in (part.start, part.stop)]
