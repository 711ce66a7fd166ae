"""The source of an encode: fitting a clip to the VAE's ratios, and reading it tile by tile."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, TiledVAEWarning, check_choice
from ..media.facts import LATENT_VALUES, ClipFacts
from ..tiling.graph.span import Box
from ..tiling.ops.pointwise import Pointwise, inverse_affine
from ..tiling.running.executor import Reader
from .families.layout import Layout
from .families.wan_statistics import statistics_of
from .network import Network
from .repeated_frames import repeated_frames_in
from .source import Source, check_size, first_bad_frame, gradient_warnings, plain_floats, repeating_the_last

if TYPE_CHECKING:  # tensors are encoded without PyAV
    from ..media.footage import Footage

EXTRA_FRAMES, EXTRA_PIXELS = ("trim", "pad", "error"), ("crop", "pad")
PAD_REMEDY = "Set {} to pad to keep them."
_FAR_OUT = 4  # past any overshoot of resizing or sharpening
_Fetch = Callable[[tuple[range, ...]], list[Tensor]]  # gives [F, H, W, C] for each of these ranges of frames


class FrameReader(Protocol):
    """A clip that is not held in memory.

    It is read only once, so it is not searched for equal frames. If it knows of any, it may have an attribute
    `repeated_frames`: the numbers of the frames that equal the one before.
    """

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Frames, height, width, channels."""

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, C], as floats in [-1, 1] or as uint8. Calls mostly move forward through the clip."""


class Pixels(Source):
    verb = "encode"
    too_long_remedy = "Encode from a file with Tiled Encode Video (encode_file in Python), or free memory."
    channels_first = True

    def __init__(
        self,
        layout: Layout,
        clips: Tensor | FrameReader,
        extra_frames: str = "trim",
        extra_pixels: str = "crop",
        latent_values: str = "raw",
        unit_range: bool = False,
    ) -> None:
        """`clips` is [B, F, H, W, C], in [0, 1] if `unit_range` and else in [-1, 1], or a reader of one clip."""
        check_choice("extra_frames", extra_frames, EXTRA_FRAMES)
        check_choice("extra_pixels", extra_pixels, EXTRA_PIXELS)
        check_choice("latent_values", latent_values, LATENT_VALUES)
        found = gradient_warnings(clips) if isinstance(clips, Tensor) else []  # and what does not reach the latent
        clips = plain_floats(clips) if isinstance(clips, Tensor) else clips
        self.clips, self.unit_range = clips, unit_range
        if not layout.has_encoder:
            raise InputError(f"This file holds only the decoder of {layout.name}. Encode with the whole VAE.")
        batch, self.length, height, width, channels = clips.shape if isinstance(clips, Tensor) else (1, *clips.shape)
        check_size(self.length, height, width)
        if channels < min(3, layout.input_channels) or channels > 4:
            raise InputError(f"The clip has {channels} channels, but {layout.name} takes RGB or RGBA. Convert it.")
        if min(batch, self.length) < 1 or min(height, width) < (layout.space_ratio if extra_pixels == "crop" else 1):
            raise InputError(
                f"The clip has {self.length} frames of {width} x {height} pixels, but {layout.name} needs at least "
                f"one of {layout.space_ratio} x {layout.space_ratio}. Use a larger one."
            )
        if isinstance(clips, Tensor):
            found += _range_warnings(_check_pixels(clips, 1, 0), unit_range)

        if channels > layout.input_channels:
            found.append(f"The alpha channel is left out: {layout.name} takes RGB. An RGBA VAE would keep it.")
        self.padded, self.dropped_frames = False, 0
        latent_frames = self._fit_time(layout, extra_frames)
        if self.dropped_frames:
            found.append(
                f"Dropped the last {self.dropped_frames} of {self.length} frames: this VAE takes "
                f"{layout.time_ratio}n + 1. {PAD_REMEDY.format('extra_frames')}"
            )
        ratio = layout.space_ratio
        self.height, self.width = (side - side % ratio * (extra_pixels == "crop") for side in (height, width))  # kept
        self.top, self.left = (height - self.height) // 2, (width - self.width) // 2
        size = (
            layout.encoder_frames(latent_frames),
            self.height + -self.height % ratio,
            self.width + -self.width % ratio,
        )
        if (self.height, self.width) != (height, width):
            found.append(
                f"Cropped from {width} x {height} to {size[2]} x {size[1]} pixels, around the centre: "
                f"sides must be multiples of {ratio}. {PAD_REMEDY.format('extra_pixels')}"
            )
        net = Network(size, layout.input_channels, (layout.time_ratio, ratio, ratio))
        layout.encoder(net)
        if latent_values == "normalised" and layout.normalises:
            statistics = statistics_of(layout.latent_channels)
            net.add(Pointwise(layout.latent_channels, inverse_affine, statistics), net.graph.last)
        like = clips if isinstance(clips, Tensor) else torch.empty(0, dtype=torch.float32)
        super().__init__(layout, net.graph, batch, like.device, like.dtype)
        self.warnings += found
        self.facts = ClipFacts(
            frames=self.length - self.dropped_frames,
            height=self.height,
            width=self.width,
            family=layout.family,
            latent_values=latent_values,
        )
        if size[1:] != (self.height, self.width):
            self.notes.append(f"Padded to {size[2]} x {size[1]} pixels; decoding gives {width} x {height} back.")
        if self.padded:
            added = layout.pixel_frames(latent_frames) - self.length
            self.notes.append(f"The last frame was repeated {added} times; decoding gives {self.length} frames back.")
        self.frame_bytes = 0 if isinstance(clips, Tensor) else height * width * channels * 4
        # Rescaling, filling up and adding alpha each make a copy of a tile.
        self.tile_copies = (unit_range or not isinstance(clips, Tensor)) + (
            size[0] > self.length or size[1] > height or size[2] > width
        ) * 2
        self.tile_copies += (channels < layout.input_channels) * 2
        self._repeated_frames = [self._find_repeated_frames(item) for item in self.items]

    def _find_repeated_frames(self, item: int) -> frozenset[int]:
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
        """What cropping leaves of [F, H, W, C]."""
        rows, columns = slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)
        return frames[:, rows, columns, : self.layout.input_channels]

    def taken_from(self, footage: "Footage") -> "Pixels":
        """Adds what is known of the source."""
        self.facts = replace(footage.facts, **self.facts.known())
        self.notes, self.warnings = footage.notes + self.notes, footage.warnings + self.warnings
        return self

    def _fit_time(self, layout: Layout, extra_frames: str) -> int:
        ratio = layout.time_ratio
        extra = (self.length - 1) % ratio
        fitting = self.length - extra
        if extra and extra_frames == "error":
            raise InputError(
                f"The clip has {self.length} frames, but {layout.name} takes {ratio}n + 1. Give it {fitting} or "
                f"{fitting + ratio}, or set extra_frames to trim or pad."
            )
        self.dropped_frames = extra * (extra_frames == "trim")
        self.padded = bool(extra) and extra_frames == "pad"
        return math.ceil(fitting / ratio) + self.padded

    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        clips, channels = self.clips, self.layout.input_channels
        fetch = _slicing(clips[item]) if isinstance(clips, Tensor) else _remembering(clips)
        wide = torch.promote_types(dtype, torch.float32)

        def read(box: Box) -> Tensor:
            time, rows, columns = box
            numbers = np.arange(time.start, time.stop) if frames is None else frames[time]
            # Past the end of the clip its last frame repeats, and so does its edge.
            ranges = _consecutive(np.unique(np.minimum(numbers, self.length - 1)))
            top, left = min(rows.start, self.height - 1), min(columns.start, self.width - 1)
            pieces = [self._kept_pixels(each)[:, top : rows.stop, left : columns.stop] for each in fetch(ranges)]
            pixels = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            if self.unit_range or pixels.dtype == torch.uint8:
                gain = 2 / 255 if pixels.dtype == torch.uint8 else 2
                pixels = pixels.to(torch.float32 if pixels.is_mps else wide, copy=True).mul_(gain).sub_(1)
            pixels = repeating_the_last(pixels, box)
            if pixels.shape[3] < channels:
                pixels = torch.cat([pixels, torch.ones_like(pixels[..., :1])], dim=3)  # opaque
            return pixels

        return read


def _consecutive(numbers: np.ndarray) -> tuple[range, ...]:
    """Rising numbers as the fewest ranges."""
    pieces = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return tuple(range(piece[0], piece[-1] + 1) for piece in pieces)


def _slicing(clip: Tensor) -> _Fetch:
    return lambda ranges: [clip[each.start : each.stop] for each in ranges]


def _remembering(reader: FrameReader) -> _Fetch:
    """All tiles of one time step ask for the same frames."""
    held: dict[tuple[range, ...], list[Tensor]] = {}
    warned: list[str] = []

    def read(frames: range) -> Tensor:
        pixels = _check_pixels(reader.frames(frames.start, frames.stop), 0, frames.start)
        if not warned:
            warned.extend(_range_warnings(pixels, unit_range=False))
            for text in warned:
                warnings.warn(text, TiledVAEWarning, stacklevel=2)
        return pixels

    def fetch(ranges: tuple[range, ...]) -> list[Tensor]:
        if ranges not in held:
            held.clear()
            held[ranges] = [read(frames) for frames in ranges]
        return held[ranges]

    return fetch


def _range_warnings(pixels: Tensor, unit_range: bool) -> list[str]:
    if pixels.is_meta or not pixels.is_floating_point():
        return []
    least, most = float(pixels.amin()), float(pixels.amax())
    wanted, scaling = ("[0, 1]", "x / 255") if unit_range else ("[-1, 1]", "x / 127.5 - 1")
    text = f"The pixels run from {least:.3g} to {most:.3g}, but the range is {wanted}. For 0 to 255, give {scaling}."
    return [text] if max(most, -least) > _FAR_OUT else []


def _check_pixels(pixels: Tensor, time_axis: int, first_frame: int) -> Tensor:
    if (bad := first_bad_frame(pixels, time_axis)) is not None:
        raise InputError(
            f"The input pixels hold NaN or infinity, first in frame {first_frame + bad} (counting from 0). "
            "The VAE is not the cause: check what made them."
        )
    return pixels
