"""Reading a video file, or numbered pictures, in pieces, as a player would show it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from ..errors import FileError
from ..notices import warning
from ..pixel_range import to_signed_range_
from .colour import Colour, Converter
from .video_file import frames_of, survey


class VideoReader:
    """Upright frames in [-1, 1]: RGB, or RGBA if any pixel is transparent. Use it in a `with` block.

    It ends after `max_frames`, or with the first frame from `max_seconds` on. `on_frame` may raise to cancel.
    """

    def __init__(
        self,
        path: Path,
        max_frames: int = 2**62,
        colour: Colour | None = None,
        max_seconds: float = math.inf,
        on_frame: Callable[[], None] = lambda: None,
    ) -> None:
        found = survey(path, max_frames, max_seconds, on_frame)
        try:
            self._converter = Converter(found.first, colour or Colour(), found.by_comfyui)
        except FileError as error:
            raise error.about(path) from None
        self.path, self.frame_rate, self.notices = path, found.frame_rate, found.notices + self._converter.notices
        self.seconds, self._on_frame = found.seconds, on_frame
        self.repeated_frames = found.repeated_frames

        # The display matrix shows the pixel (x, y) at (a x + c y, b x + d y).
        matrix = found.first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        self._flipped = [axis for axis, sign in enumerate((b, c) if self._transposed else (d, a)) if sign < 0]
        self.is_upright = not (self._transposed or self._flipped)  # as it is stored
        if 1 < math.degrees(math.atan2(abs(b), abs(a))) < 89:
            self.notices.append(warning("The video is to be shown tilted, and is turned by whole right angles only."))
        size = found.first.height, found.first.width
        height, width = size[::-1] if self._transposed else size
        self.pixel_aspect = 1 / found.pixel_aspect if self._transposed else found.pixel_aspect
        self.facts = replace(self._converter.facts, frame_rate=self.frame_rate, pixel_aspect=self.pixel_aspect)
        self.shape = found.frames, height, width, 3 + found.transparent
        self._frames, self._position = frames_of(path), 0

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._frames.close()

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, C]"""
        result = torch.empty(hi - lo, *self.shape[1:])
        for number, target in enumerate(result, lo):
            target.copy_(self.picture(number))
        return to_signed_range_(result)

    def pictures(self) -> Iterator[Tensor]:
        return map(self.picture, range(self.shape[0]))

    def picture(self, number: int) -> Tensor:
        """[H, W, C] in [0, 1]. Going backwards decodes from the start again."""
        if number < self._position:
            self._frames.close()
            self._frames, self._position = frames_of(self.path), 0
        try:
            while self._position <= number:
                self._on_frame()
                frame, self._position = next(self._frames), self._position + 1
            values = self._converter.values(frame, alpha=self.shape[3] == 4)
        except (FileError, StopIteration, av.FFmpegError) as error:
            raise FileError(f"{self.path} changed or broke while it was read ({error}). Try again.") from error
        return (values.transpose(0, 1) if self._transposed else values).flip(self._flipped)
