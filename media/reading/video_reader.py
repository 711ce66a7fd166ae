"""Reading a video file, or numbered pictures, in pieces, as a player would show it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import FileError
from ...notices import warning
from ...pixel_range import to_signed_range_
from ..sequences import ClipPath, listed
from .colour import Colour, Converter
from .survey import survey
from .video_file import frames_of


class VideoReader:
    """Reads a video's frames upright, as RGB, or as RGBA if any pixel is transparent. Use it in a `with` block.

    It ends after `max_frames`, or with the first frame from `max_seconds` on. `on_frame` may raise to cancel.
    """

    def __init__(
        self,
        path: ClipPath,
        max_frames: int = 2**62,
        colour: Colour | None = None,
        max_seconds: float = math.inf,
        on_frame: Callable[[], None] = lambda: None,
    ) -> None:
        self.path = Path(path)
        self._clip = listed(path)
        found = survey(self._clip, max_frames, max_seconds, on_frame)
        try:
            self._converter = Converter(found.first, colour or Colour(), found.by_comfyui)
        except FileError as error:
            raise error.about(self.path) from None
        self.frame_rate = found.frame_rate
        self.notices = found.notices + self._converter.notices
        self.uneven_frame_seconds = found.seconds  # the time of each frame and of the end, or [] at an even rate
        self.repeated_frames = found.repeated_frames
        self._on_frame = on_frame
        self._stored_size = found.first.width, found.first.height
        self._fitted_sizes = found.fitted_sizes

        self._transposed, self._flipped_axes, is_tilted = _orientation(found.first)
        self.is_upright = not (self._transposed or self._flipped_axes)  # as it is stored
        if is_tilted:
            self.notices.append(warning("The video is to be shown tilted, and is turned by whole right angles only."))
        size = found.first.height, found.first.width
        height, width = size[::-1] if self._transposed else size
        self.pixel_aspect = 1 / found.pixel_aspect if self._transposed else found.pixel_aspect
        self.facts = replace(self._converter.facts, frame_rate=self.frame_rate, pixel_aspect=self.pixel_aspect)
        channels = 4 if found.transparent else 3
        self.shape = found.frames, height, width, channels
        self._frames = frames_of(self._clip)
        self._next_number = 0

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._frames.close()

    def frames(self, lo: int, hi: int) -> Tensor:
        """Return the frames from `lo` up to `hi`, as [hi - lo, H, W, C] in [-1, 1]."""
        result = torch.empty(hi - lo, *self.shape[1:])
        for number, target in enumerate(result, lo):
            target.copy_(self.picture(number))
        return to_signed_range_(result)

    def pictures(self) -> Iterator[Tensor]:
        """Iterate over all frames, each [H, W, C] in [0, 1]."""
        return map(self.picture, range(self.shape[0]))

    def picture(self, number: int) -> Tensor:
        """Return one frame as [H, W, C] in [0, 1]. Going backwards decodes from the start again."""
        if number < self._next_number:
            self._frames.close()
            self._frames = frames_of(self._clip)
            self._next_number = 0
        try:
            while self._next_number <= number:
                self._on_frame()
                frame = next(self._frames)
                self._next_number += 1
            values = self._fitted(frame)
        except (FileError, StopIteration, av.FFmpegError) as error:
            raise FileError(f"{self.path} changed or broke while it was read ({error}). Try again.") from error
        if self._transposed:
            values = values.transpose(0, 1)
        return values.flip(self._flipped_axes)

    def _fitted(self, frame: av.VideoFrame) -> Tensor:
        """Return a frame's values at the first frame's size. One of another shape lies between black bars."""
        width, height = self._fitted_sizes.get((frame.width, frame.height), self._stored_size)
        values = self._converter.values(frame, width, height, alpha=self.shape[3] == 4)
        if (width, height) == self._stored_size:
            return values
        columns = self._stored_size[0] - width
        rows = self._stored_size[1] - height
        return functional.pad(values, (0, 0, columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def _orientation(frame: av.VideoFrame) -> tuple[bool, list[int], bool]:
    """Return how to turn a frame upright: whether to transpose it, which axes to flip then, and whether a tilt remains.

    The frame's display matrix shows the pixel (x, y) at (a x + c y, b x + d y).
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return False, [], False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    signs = (b, c) if transposed else (d, a)  # along the height and the width
    flipped_axes = [axis for axis, sign in enumerate(signs) if sign < 0]
    angle_degrees = math.degrees(math.atan2(abs(b), abs(a)))
    return transposed, flipped_axes, 1 < angle_degrees < 89
