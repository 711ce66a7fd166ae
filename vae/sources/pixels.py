"""The source of an encode: fitting a clip to the VAE's ratios, and reading it tile by tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, check_choice, warn_the_caller
from ...media.latent_files.facts import LATENT_VALUES, ClipFacts
from ...notices import Notice, Wording, note, warning
from ...pixel_range import to_signed_range_
from ...tiling.graph.graph import Graph
from ...tiling.graph.ops.pointwise import Pointwise, inverse_affine
from ...tiling.graph.span import Box
from ...tiling.kernels.base import rounded_up
from ...tiling.running.executor import Reader
from ..families.layout import Layout
from ..network import Network
from .repeated_frames import repeated_frames_in
from .source import NO_GRADIENT, Source, check_size, first_bad_frame, needs_gradient, pad_by_repeating, plain_floats

EXTRA_FRAMES = ("trim", "pad", "error")
EXTRA_PIXELS = ("crop", "pad")
_MAX_PLAUSIBLE_PIXEL = 4  # no overshoot of resizing or sharpening reaches this magnitude
_Fetch = Callable[[tuple[range, ...]], list[Tensor]]  # gives [F, H, W, C] for each of these ranges of frames


class FrameReader(Protocol):
    """A clip that is not held in memory.

    It is read only once, so it is not searched for equal frames. If it knows of any, it may have an attribute
    `repeated_frames`: the numbers of the frames that equal the one before.
    """

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The clip's frames, height, width and channels."""

    def frames(self, lo: int, hi: int) -> Tensor:
        """Return [hi - lo, H, W, C], as floats in [-1, 1] or as uint8. Calls mostly move forward through the clip."""


class Pixels(Source):
    """Checked clips, trimmed, cropped or padded to the VAE's ratios, and their encoder's graph."""

    verb = "encode"
    too_long_remedy = Wording(
        python="Encode from a file with encode_file (Tiled Encode Video in ComfyUI), or free memory.",
        editor="Encode from a file with Tiled Encode Video, or free memory.",
    )
    channels_first = True

    def __init__(
        self,
        layout: Layout,
        clips: Tensor | FrameReader,
        extra_frames: str = "trim",
        extra_pixels: str = "crop",
        latent_values: str = "raw",
        unit_range: bool = False,
        first_frame: int = 0,
    ) -> None:
        """Check the arguments and build the graph.

        `clips` is [B, F, H, W, C], in [0, 1] if `unit_range` and else in [-1, 1], or a reader of one clip.
        `first_frame` is a tensor's place in a longer clip.
        """
        check_choice("extra_frames", extra_frames, EXTRA_FRAMES)
        check_choice("extra_pixels", extra_pixels, EXTRA_PIXELS)
        check_choice("latent_values", latent_values, LATENT_VALUES)
        self.clips = plain_floats(clips) if isinstance(clips, Tensor) else clips
        self.unit_range = unit_range
        shape = clips.shape if isinstance(clips, Tensor) else (1, *clips.shape)
        _check_clip(layout, shape, extra_frames, extra_pixels)
        self._given_shape = tuple(shape)
        batch, self.length, height, width, channels = shape

        # Work out what is kept of the clip, and the size that this is padded to.
        ratio = layout.space_ratio
        latent_frames = latent_frames_for(layout, self.length, extra_frames)
        kept_frames = min(self.length, layout.pixel_frames(latent_frames))
        self.height = height - height % ratio if extra_pixels == "crop" else height
        self.width = width - width % ratio if extra_pixels == "crop" else width
        self.top = (height - self.height) // 2
        self.left = (width - self.width) // 2

        self.layout = layout
        self._latent_values = latent_values
        graph = self.graph_for(layout.encoder_frames(latent_frames))
        size = graph.sizes[0]
        like = self.clips if isinstance(self.clips, Tensor) else torch.empty(0, dtype=torch.float32)
        super().__init__(layout, graph, batch, like.device, like.dtype)
        self.facts = ClipFacts(
            frames=kept_frames, height=self.height, width=self.width, family=layout.family, latent_values=latent_values
        )

        if isinstance(clips, Tensor) and needs_gradient(clips):
            self.notices.append(NO_GRADIENT)
        if isinstance(self.clips, Tensor):
            self.notices += range_warnings(check_pixels(self.clips, 1, first_frame), unit_range)
        else:
            self.frame_bytes = height * width * channels * 4
            self.too_long_remedy = Wording("Encode fewer frames at a time, or free memory.")
        self.notices += self._changes_to_the_clip(height, width, channels, kept_frames, latent_frames)

        # Rescaling, filling up and adding alpha each copy a tile.
        if unit_range or not isinstance(clips, Tensor):
            self.tile_copies += 1
        if size[0] > self.length or size[1] > height or size[2] > width:
            self.tile_copies += 2
        if channels < layout.input_channels:
            self.tile_copies += 2
        self._repeated_frames = [self._find_repeated_frames(item) for item in self.items]

    def graph_for(self, frames: int) -> Graph:
        layout = self.layout
        ratio = layout.space_ratio
        size = frames, rounded_up(self.height, ratio), rounded_up(self.width, ratio)
        net = Network(size, layout.input_channels, (layout.time_ratio, ratio, ratio))
        layout.encoder(net)
        if self._latent_values == "normalised" and layout.latent_format.normalises:
            statistics = layout.latent_format.gain_and_shift()
            net.add(Pointwise(layout.latent_channels, inverse_affine, statistics), net.graph.last)
        return net.graph

    def _changes_to_the_clip(
        self, height: int, width: int, channels: int, kept_frames: int, latent_frames: int
    ) -> Iterator[Notice]:
        """Yield a warning for all that is left out of a clip of this size, and a note for all that is added."""
        layout = self.layout
        if channels > layout.input_channels:
            yield alpha_left_out(layout.name)
        if kept_frames < self.length:
            yield dropped_frames(f"{layout.time_ratio}n + 1", self.length, kept_frames)
        yield from changes_of_size(layout.space_ratio, (height, width), (self.height, self.width))
        if (added := layout.pixel_frames(latent_frames) - self.length) > 0:
            yield added_frames(added, self.length)

    def _find_repeated_frames(self, item: int) -> frozenset[int]:
        """Find the frames of one item's padded clip that equal the one before."""
        read_frames = self.graph.sizes[0][0]
        if isinstance(self.clips, Tensor):
            found = repeated_frames_in(self._kept_pixels(self.clips[item, :read_frames]))
        else:
            known = getattr(self.clips, "repeated_frames", ())
            found = frozenset(int(frame) for frame in known if 0 < frame < read_frames)
        return found.union(range(self.length, read_frames))  # past the end, the last frame repeats

    def repeated_frames(self, item: int) -> frozenset[int]:
        return self._repeated_frames[item]

    def _kept_pixels(self, frames: Tensor) -> Tensor:
        """Return a view of the rows, columns and channels of [F, H, W, C] that are encoded."""
        rows = slice(self.top, self.top + self.height)
        columns = slice(self.left, self.left + self.width)
        return frames[:, rows, columns, : self.layout.input_channels]

    def with_file_facts(self, facts: ClipFacts, notices: list[Notice]) -> "Pixels":
        """Add what is known about the file or video that the frames come from, and return this source."""
        self.facts = replace(facts, **self.facts.known())
        self.notices = notices + self.notices
        return self

    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        """Return a reader of one item's pixels, which crops them, scales them to [-1, 1] and pads them."""
        clips = self.clips
        channels = self.layout.input_channels
        fetch = _fetch_from_tensor(clips[item]) if isinstance(clips, Tensor) else _fetch_from_reader(clips)
        wide_dtype = torch.promote_types(dtype, torch.float32)

        def read(box: Box) -> Tensor:
            time, rows, columns = box
            numbers = np.arange(time.start, time.stop) if frames is None else frames[time]
            # Past the end of the clip its last frame repeats, and so does its edge.
            ranges = _consecutive_ranges(np.unique(np.minimum(numbers, self.length - 1)))
            top = min(rows.start, self.height - 1)
            left = min(columns.start, self.width - 1)
            pieces = [self._kept_pixels(each)[:, top : rows.stop, left : columns.stop] for each in fetch(ranges)]
            pixels = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            if self.unit_range or pixels.dtype == torch.uint8:
                white = 255 if pixels.dtype == torch.uint8 else 1
                pixels = to_signed_range_(pixels.to(torch.float32 if pixels.is_mps else wide_dtype, copy=True), white)
            pixels = pad_by_repeating(pixels, box)
            if pixels.shape[3] < channels:
                pixels = torch.cat([pixels, torch.ones_like(pixels[..., :1])], dim=3)  # the added alpha is opaque
            return pixels

        return read

    @property
    def gradient_shape(self) -> tuple[int, ...]:
        padded = self.batch, *self.graph.sizes[0], self.graph.channels[0]
        return tuple(map(max, padded, self._given_shape))

    def graph_input_in(self, gradient: Tensor) -> Tensor:
        frames, height, width = self.graph.sizes[0]
        rows = slice(self.top, self.top + height)
        columns = slice(self.left, self.left + width)
        return gradient[:, :frames, rows, columns, : self.graph.channels[0]]

    def input_gradient(self, gradient: Tensor) -> Tensor:
        for axis in 1, 2, 3:  # the padding repeats the last frame, row and column, so their gradients gain its own
            length = self._given_shape[axis]
            for padding in range(length, gradient.shape[axis]):
                gradient.select(axis, length - 1).add_(gradient.select(axis, padding))
        return gradient[tuple(map(slice, self._given_shape))]


def _check_clip(layout: Layout, shape: Sequence[int], extra_frames: str, extra_pixels: str) -> None:
    """Refuse a clip [B, F, H, W, C] that this VAE cannot encode with these settings."""
    batch, frames, height, width, channels = shape
    if not layout.has_encoder:
        raise InputError(f"This file holds only the decoder of {layout.name}. Encode with the whole VAE.")
    check_size(frames, height, width, batch=batch)
    if channels < min(3, layout.input_channels) or channels > 4:
        raise InputError(f"The clip has {channels} channels, but {layout.name} takes RGB or RGBA. Convert it.")
    check_not_too_small(layout.name, layout.space_ratio, (batch, frames, height, width), extra_pixels)
    check_frame_count(layout, frames, extra_frames)


def check_not_too_small(vae_name: str, ratio: int, shape: Sequence[int], extra_pixels: str) -> None:
    """Refuse clips [B, F, H, W] that hold no whole latent cell."""
    batch, frames, height, width = shape
    if min(batch, frames) < 1 or min(height, width) < (ratio if extra_pixels == "crop" else 1):
        raise InputError(
            f"The clip has {frames} frames of {width} x {height} pixels, but {vae_name} needs at least "
            f"one of {ratio} x {ratio}. Use a larger one."
        )


def check_frame_count(layout: Layout, frames: int, extra_frames: str) -> None:
    ratio = layout.time_ratio
    if (extra := (frames - 1) % ratio) and extra_frames == "error":
        raise InputError(
            f"The clip has {frames} frames, but {layout.name} takes {ratio}n + 1. Give it {frames - extra} or "
            f"{frames - extra + ratio}, or set extra_frames to trim or pad."
        )


def latent_frames_for(layout: Layout, frames: int, extra_frames: str) -> int:
    """Return the length of the latent of so many frames, whose last group is filled up or dropped."""
    groups = (frames - 1) / layout.time_ratio
    return 1 + (math.floor(groups) if extra_frames == "trim" else math.ceil(groups))


def alpha_left_out(vae_name: str) -> Notice:
    return warning(f"The alpha channel is left out: {vae_name} takes RGB. An RGBA VAE would keep it.")


def changes_of_size(ratio: int, size: tuple[int, int], kept_size: tuple[int, int]) -> Iterator[Notice]:
    """Tell of the cropping from a height and a width to those that are kept, and of the padding to whole cells."""
    height, width = size
    kept_height, kept_width = kept_size
    if kept_size != size:
        yield warning(
            f"Cropped from {width} x {height} to {kept_width} x {kept_height} pixels, around the centre: "
            f"sides must be multiples of {ratio}.",
            _pad_remedy("extra_pixels"),
        )
    if kept_height % ratio or kept_width % ratio:
        padded = f"{rounded_up(width, ratio)} x {rounded_up(height, ratio)}"
        yield note(f"Padded to {padded} pixels; decoding gives {width} x {height} back.")


def dropped_frames(rule: str, frames: int, kept_frames: int) -> Notice:
    return warning(
        f"Dropped the last {frames - kept_frames} of {frames} frames: this VAE takes {rule}.",
        _pad_remedy("extra_frames"),
    )


def added_frames(added: int, frames: int) -> Notice:
    return note(f"The last frame was repeated {added} times; decoding gives {frames} frames back.")


def _pad_remedy(setting: str) -> Wording:
    """Word the advice to set this setting to pad, which keeps what would be cut off."""
    return Wording(
        python=f"Set {setting} to pad to keep them.",
        stock_node=f"To keep them, encode with Tiled Spatial Encode and set its {setting} to pad.",
    )


def _consecutive_ranges(numbers: np.ndarray) -> tuple[range, ...]:
    """Group rising numbers into the fewest ranges."""
    pieces = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return tuple(range(piece[0], piece[-1] + 1) for piece in pieces)


def _fetch_from_tensor(clip: Tensor) -> _Fetch:
    return lambda ranges: [clip[each.start : each.stop] for each in ranges]


def _fetch_from_reader(reader: FrameReader) -> _Fetch:
    """Return a function that reads and checks ranges of frames.

    It holds on to its last answer, because all tiles of one time step ask for the same frames.
    """
    held: dict[tuple[range, ...], list[Tensor]] = {}
    warned: list[Notice] = []

    def read(frames: range) -> Tensor:
        pixels = check_pixels(reader.frames(frames.start, frames.stop), 0, frames.start)
        if not warned:
            warned.extend(range_warnings(pixels, unit_range=False))
            warn_the_caller(warned)
        return pixels

    def fetch(ranges: tuple[range, ...]) -> list[Tensor]:
        if ranges not in held:
            held.clear()
            held[ranges] = [read(frames) for frames in ranges]
        return held[ranges]

    return fetch


def range_warnings(pixels: Tensor, unit_range: bool) -> list[Notice]:
    """Return a warning if the pixels lie far outside their range, as values from 0 to 255 would."""
    if pixels.is_meta or not pixels.is_floating_point():
        return []
    least = float(pixels.amin())
    most = float(pixels.amax())
    wanted = "[0, 1]" if unit_range else "[-1, 1]"
    scaling = "x / 255" if unit_range else "x / 127.5 - 1"
    text = f"The pixels run from {least:.3g} to {most:.3g}, but the range is {wanted}. For 0 to 255, give {scaling}."
    return [warning(text)] if max(most, -least) > _MAX_PLAUSIBLE_PIXEL else []


def check_pixels(pixels: Tensor, time_axis: int, first_frame: int) -> Tensor:
    """Return the pixels, or raise if they hold NaN or infinity. `first_frame` is their place in the clip."""
    if (bad := first_bad_frame(pixels, time_axis)) is not None:
        place = f"frame {first_frame + bad}"
        if time_axis == 1 and len(pixels) > 1:
            place += f" of batch item {first_bad_frame(pixels[:, bad], 0)}"
        raise InputError(
            f"The input pixels hold NaN or infinity, first in {place} (counting from 0). "
            "The VAE is not the cause: check what made them."
        )
    return pixels
