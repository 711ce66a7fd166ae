"""Where a job's input comes from, and where its result goes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...errors import InputError
from ...notices import Wording, warning
from ...tiling.graph.graph import Graph
from ...tiling.graph.span import Box, extent, size_of, whole
from ...tiling.running.executor import Reader
from ..families.layout import Layout

MAX_FRAMES = 100_000
MAX_SIDE_PIXELS = 16_384
NO_GRADIENT = warning(
    "The input requires a gradient, but none flows through this call. In Python, give decode or encode "
    "differentiable=True."
)


class Sink(NamedTuple):
    """Where a job's result goes, and how it is handed over."""

    device: torch.device | None = None  # by default, the input's
    dtype: torch.dtype | None = None
    stream: bool = False  # it takes slabs of frames as they come
    lockstep: bool = True  # a stream's slabs carry all batch items, or else one item after another
    held_bytes: int = 0  # host memory that it takes itself
    progressive: bool = False  # it wants a stream's frames as they come, even where all at once would be cheaper
    folders: tuple[Path, ...] = ()  # a whole result that does not fit in RAM may lie in a file in one of these


class Source(ABC):
    """A checked input, and the graph that it goes through."""

    verb: str
    too_long_remedy: Wording  # for a result that does not fit in memory
    channels_first = False  # the memory order that the result's users expect

    def __init__(self, layout: Layout, graph: Graph, batch: int, device: torch.device, dtype: torch.dtype) -> None:
        self.layout = layout
        self.graph = graph
        self.device = device
        self.dtype = dtype
        self.items = range(batch)  # the batch items that are wanted
        self.box = whole(graph.sizes[-1])  # the part of the result that is wanted
        self.conditioning = layout.conditioning
        self.noises: Sequence[Tensor] = ()  # one for each batch item, as in `Bindings`
        self.notices = layout.notices()
        self.live_tile_frames = 0  # where the input arrives piece by piece, the most latent frames worth a step
        self.is_differentiable = False  # a backward pass will follow
        self.why_inexact = ""  # set where the result is not that of the VAE as it was given

        # These say what a reader allocates, as in `InputMemory`.
        self.copy_bytes = 0
        self.frame_bytes = 0
        self.tile_copies = 0

    @property
    def batch(self) -> int:
        return len(self.items)

    @property
    def frames(self) -> int:
        """The number of frames in the wanted part of the result."""
        return extent(self.box[0])

    def part(self, item: int, frames: slice) -> "Source":
        """Return a source for one batch item and some frames of this one, both counted from this source's first."""
        time, rows, columns = self.box
        part = copy.copy(self)
        part.items = self.items[item : item + 1]
        part.box = slice(time.start + frames.start, time.start + frames.stop), rows, columns
        return part

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the wanted result, [B, T, H, W, C]."""
        return self.batch, *size_of(self.box), self.graph.channels[-1]

    @abstractmethod
    def graph_for(self, frames: int) -> Graph:
        """Build the graph for an input of this source's height and width, of which it reads so many frames."""

    @abstractmethod
    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        """Return a function that reads boxes of one batch item, for a network that runs in `dtype`.

        A graph that leaves repeated frames out of its input gives the `frames` that remain, and its boxes count those
        alone.
        """

    @property
    def gradient_shape(self) -> tuple[int, ...]:
        """The shape [B, T, H, W, C] that holds both the input as it was given and the graph's input."""
        return self.batch, *self.graph.sizes[0], self.graph.channels[0]

    def graph_input_in(self, gradient: Tensor) -> Tensor:
        """Return the view of a tensor of `gradient_shape` that stands for the graph's input."""
        return gradient

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """Take the gradient of the graph's input back through what a reader does, in place.

        `gradient` has `gradient_shape`. The result is a view of it with the shape of the input as it was given.
        """
        return gradient

    def repeated_frames(self, item: int) -> frozenset[int]:
        """Return the frames of the graph's input that are known to equal the one before."""
        return frozenset()

    def repeated_in_all(self, items: range) -> frozenset[int]:
        """Return the frames that are computed once in all these batch items. With a gradient, each has its own."""
        return frozenset() if self.is_differentiable else frozenset.intersection(*map(self.repeated_frames, items))


def check_size(frames: int, height: int, width: int, padding_frames: int = 0, batch: int = 1) -> None:
    """Refuse clips that are too long or too large. Up to `padding_frames` of each one's frames may be padding."""
    if batch > 1 and batch * max(1, frames - padding_frames) > MAX_FRAMES:
        raise InputError(
            f"A batch of {batch:,} times {frames} frames is past the limits of {MAX_FRAMES:,} frames in all. Split it."
        )
    if frames > MAX_FRAMES + padding_frames or max(height, width) > MAX_SIDE_PIXELS:
        raise InputError(
            f"A clip of {frames} frames of {width} x {height} pixels is past the limits of {MAX_FRAMES:,} frames and "
            f"{MAX_SIDE_PIXELS:,} pixels a side. Split it or scale it down."
        )


def needs_gradient(values: Tensor) -> bool:
    return (values.requires_grad and torch.is_grad_enabled()) or has_a_tangent(values)


def has_a_tangent(values: Tensor) -> bool:
    """Say whether forward-mode AD carries a derivative along with these values."""
    return forward_ad.unpack_dual(values).tangent is not None


def plain_floats(values: Tensor) -> Tensor:
    """Detach a tensor, and widen float8 to float32, because torch can do nothing with float8 but convert it."""
    is_float8 = values.is_floating_point() and values.element_size() == 1
    return values.detach().float() if is_float8 else values.detach()


def pad_by_repeating(values: Tensor, box: Box) -> Tensor:
    """Fill [F, H, W, C] up to the size of a box that reaches past the clip, with its last frame, row and column."""
    for axis, span in enumerate(box):
        if (held := values.shape[axis]) < extent(span):
            values = values.index_select(axis, torch.arange(extent(span), device=values.device).clamp_(max=held - 1))
    return values


def first_bad_frame(clip: Tensor, time_axis: int) -> int | None:
    """Return the first frame that holds NaN or infinity, or None if all are finite. It makes no copy of the clip."""
    if clip.is_meta or not clip.is_floating_point():
        return None
    other_axes = [axis for axis in range(clip.ndim) if axis != time_axis]
    is_bad = ~(clip.amin(other_axes).isfinite() & clip.amax(other_axes).isfinite())
    bad_frames = is_bad.nonzero()
    return int(bad_frames[0]) if len(bad_frames) else None
