"""Reading a video file in pieces, as a player would show it."""

import itertools
import math
from collections.abc import Generator
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from ..errors import FileError
from .colour import Colour, Converter
from .video_file import opened, survey


class VideoReader:
    """Upright frames in [-1, 1]: RGB, or RGBA if any pixel is transparent. Use it in a `with` block."""

    def __init__(self, path: Path, max_frames: int, colour: Colour | None = None) -> None:
        found = survey(path, max_frames)
        try:
            self._converter = Converter(found.first, colour or Colour(), found.by_comfyui)
        except FileError as error:
            raise FileError(f"{path} {error}") from None
        self.path, self.frame_rate, self.notes = path, found.frame_rate, found.notes + self._converter.notes

        # The display matrix shows the pixel (x, y) at (a x + c y, b x + d y).
        matrix = found.first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        self._flipped = [axis for axis, sign in enumerate((b, c) if self._transposed else (d, a)) if sign < 0]
        self.is_upright = not (self._transposed or self._flipped)  # as it is stored
        if 1 < math.degrees(math.atan2(abs(b), abs(a))) < 89:
            self.notes.append("The video is to be shown tilted, and is turned by whole right angles only.")
        size = found.first.height, found.first.width
        height, width = size[::-1] if self._transposed else size
        self.pixel_aspect = 1 / found.pixel_aspect if self._transposed else found.pixel_aspect
        self.shape = found.frames, height, width, 3 + found.transparent
        self._frames, self._position = self._decode(), 0

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._frames.close()

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, C]. Going backwards decodes from the start again."""
        if lo < self._position:
            self._frames.close()
            self._frames, self._position = self._decode(), 0
        result = torch.empty(hi - lo, *self.shape[1:])
        wanted = itertools.islice(self._frames, lo - self._position, hi - self._position)
        try:
            for target, frame in zip(result, wanted, strict=True):
                values = self._converter.values(frame, alpha=self.shape[3] == 4)
                target.copy_((values.transpose(0, 1) if self._transposed else values).flip(self._flipped))
        except (ValueError, av.FFmpegError) as error:
            raise FileError(f"{self.path} changed or broke while it was read ({error}). Try again.") from error
        self._position = hi
        return result.mul_(2).sub_(1)

    def _decode(self) -> Generator[av.VideoFrame, None, None]:
        with opened(self.path) as file:
            yield from file.frames()
