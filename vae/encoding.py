"""The source of an encode: fitting a clip to the VAE's ratios, and reading it tile by tile."""

import math
import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..errors import InputError
from ..tiling.graph.span import Box
from ..tiling.running.executor import Reader
from .families.layout import Layout
from .network import Network
from .source import Source, check_size, first_bad_frame, gradient_warnings, plain_floats, repeating_the_last

EXTRA_FRAMES = ("trim", "pad", "error")
PAD_REMEDY = "Set extra_frames to pad to keep them."
_FAR_OUT = 4  # past any overshoot of resizing or sharpening


class FrameReader(Protocol):
    """A clip that is not held in memory."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Frames, height, width, channels."""

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, C], as floats in [-1, 1] or as uint8. Calls mostly move forward through the clip."""


class Pixels(Source):
    verb = "encode"
    too_long_remedy = "Encode from a file with the command line, which streams, or free memory."
    channels_first = True

    def __init__(
        self, layout: Layout, clips: Tensor | FrameReader, extra_frames: str = "trim", unit_range: bool = False
    ) -> None:
        """`clips` is [B, F, H, W, C], in [0, 1] if `unit_range` and else in [-1, 1], or a reader of one clip."""
        found = gradient_warnings(clips) if isinstance(clips, Tensor) else []  # and what does not reach the latent
        clips = plain_floats(clips) if isinstance(clips, Tensor) else clips
        self.clips, self.unit_range = clips, unit_range
        if not layout.has_encoder:
            raise InputError(f"This file holds only the decoder of {layout.name}. Encode with the whole VAE.")
        batch, self.length, height, width, channels = clips.shape if isinstance(clips, Tensor) else (1, *clips.shape)
        check_size(self.length, height, width)
        if channels < min(3, layout.input_channels) or channels > 4:
            raise InputError(f"The clip has {channels} channels, but {layout.name} takes RGB or RGBA. Convert it.")
        if min(batch, self.length) < 1 or min(height, width) < layout.space_ratio:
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
                f"{layout.time_ratio}n + 1. {PAD_REMEDY}"
            )
        ratio = layout.space_ratio
        size = (layout.encoder_frames(latent_frames), height - height % ratio, width - width % ratio)
        self.top, self.left = height % ratio // 2, width % ratio // 2
        if size[1:] != (height, width):
            found.append(
                f"Cropped from {width} x {height} to {size[2]} x {size[1]} pixels, around the centre: "
                f"sides must be multiples of {ratio}."
            )
        net = Network(size, layout.input_channels, (layout.time_ratio, ratio, ratio))
        layout.encoder(net)
        like = clips if isinstance(clips, Tensor) else torch.empty(0, dtype=torch.float32)
        super().__init__(layout, net.graph, batch, like.device, like.dtype)
        self.warnings += found
        if self.padded:
            added = layout.pixel_frames(latent_frames) - self.length
            self.notes.append(f"The last frame was repeated {added} times; decoding gives {self.length} frames back.")
        self.frame_bytes = 0 if isinstance(clips, Tensor) else height * width * channels * 4
        # Rescaling, repeating the last frame and adding alpha each make a copy of a tile.
        self.tile_copies = (unit_range or not isinstance(clips, Tensor)) + (size[0] > self.length) * 2
        self.tile_copies += (channels < layout.input_channels) * 2

    def _fit_time(self, layout: Layout, extra_frames: str) -> int:
        if extra_frames not in EXTRA_FRAMES:
            raise InputError(f"extra_frames is {extra_frames!r}. Use one of {', '.join(EXTRA_FRAMES)}.")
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

    def reader(self, item: int, dtype: torch.dtype) -> Reader:
        clips, channels = self.clips, self.layout.input_channels
        frames = (lambda lo, hi: clips[item, lo:hi]) if isinstance(clips, Tensor) else _remembering(clips)
        wide = torch.promote_types(dtype, torch.float32)

        def read(box: Box) -> Tensor:
            time, rows, columns = box
            lo = min(time.start, self.length - 1)  # past the end, the last frame repeats
            pixels = frames(lo, min(time.stop, self.length))
            pixels = pixels[:, self.top :, self.left :][:, rows, columns, :channels]
            if self.unit_range or pixels.dtype == torch.uint8:
                gain = 2 / 255 if pixels.dtype == torch.uint8 else 2
                pixels = pixels.to(torch.float32 if pixels.is_mps else wide, copy=True).mul_(gain).sub_(1)
            pixels = repeating_the_last(pixels, box)
            if pixels.shape[3] < channels:
                pixels = torch.cat([pixels, torch.ones_like(pixels[..., :1])], dim=3)  # opaque
            return pixels

        return read


def _remembering(reader: FrameReader) -> Callable[[int, int], Tensor]:
    """All tiles of one time step ask for the same frames."""
    held: dict[tuple[int, int], Tensor] = {}
    warned: list[str] = []

    def frames(lo: int, hi: int) -> Tensor:
        if (lo, hi) not in held:
            held.clear()
            held[lo, hi] = _check_pixels(reader.frames(lo, hi), 0, lo)
            if not warned:
                warned.extend(_range_warnings(held[lo, hi], unit_range=False))
                for text in warned:
                    warnings.warn(text, stacklevel=2)
        return held[lo, hi]

    return frames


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
