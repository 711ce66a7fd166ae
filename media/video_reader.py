"""Reading a video file in pieces, as a player would show it."""

import itertools
from collections.abc import Generator
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange
from torch import Tensor

from ..errors import FileError

# The weights of red and blue in luma, by FFmpeg's matrix tag.
_BT709, _BT601, _BT2020 = (0.2126, 0.0722), (0.299, 0.114), (0.2627, 0.0593)
_MATRICES = {1: _BT709, 4: (0.3, 0.11), 5: _BT601, 6: _BT601, 7: (0.212, 0.087), 9: _BT2020, 10: _BT2020}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG


class VideoReader:
    """Upright RGB frames in [-1, 1]. Use it in a `with` block."""

    def __init__(self, path: Path, max_frames: int) -> None:
        """Counts up to `max_frames` by decoding: headers often miscount, and a damaged file then fails at once."""
        self.path, self.notes = path, list[str]()
        self.frame_rate: Fraction | None = None
        with closing(self._decode()) as frames:
            first = next(frames, None)
            if first is None:
                raise FileError(f"{path} holds no video frames. Give a video file.")
            count = 1 + sum(1 for _ in itertools.islice(frames, max_frames - 1))
        self._stored_size = first.width, first.height
        self._quarter_turns = round(first.rotation / 90) % 4
        width, height = self._stored_size[::-1] if self._quarter_turns % 2 else self._stored_size
        self.shape = count, height, width, 3
        self._frames, self._position = self._decode(), 0

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._frames.close()

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, 3]. Going backwards decodes from the start again."""
        if lo < self._position:
            self._frames.close()
            self._frames, self._position = self._decode(), 0
        result = torch.empty(hi - lo, *self.shape[1:])
        wanted = itertools.islice(self._frames, lo - self._position, hi - self._position)
        try:
            for target, frame in zip(result, wanted, strict=True):
                target.copy_(_rgb(frame, *self._stored_size).rot90(self._quarter_turns))
        except ValueError as error:
            raise FileError(f"{self.path} changed or broke while it was read ({error}). Try again.") from error
        self._position = hi
        return result.mul_(2).sub_(1)

    def _decode(self) -> Generator[av.VideoFrame, None, None]:
        try:
            # An open file, so that a name is never taken for a URL or one of FFmpeg's protocols.
            with self.path.open("rb") as file, av.open(file, "r") as container:
                streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
                if streams:
                    self.frame_rate = streams[0].average_rate or streams[0].guessed_rate
                    if streams[0].codec_context.color_trc in _HDR_TRANSFERS and not self.notes:
                        self.notes.append("The video is HDR, and is read without tone mapping: it will look flat.")
                    yield from container.decode(streams[0])
        except (av.FFmpegError, OSError) as error:
            raise FileError(
                f"{self.path} cannot be read as a video ({error.strerror}). Check the path, and that the file is whole."
            ) from error


def _rgb(frame: av.VideoFrame, width: int, height: int) -> Tensor:
    """[H, W, 3] in [0, 1]. FFmpeg only upsamples the chroma: its own conversion is up to two 8-bit steps out."""
    bits = frame.format.components[0].bits
    if frame.format.is_rgb or frame.format.has_palette or len(frame.format.components) < 3:
        form, top = ("rgb24", 255) if bits <= 8 else ("rgb48le", 65535)
        return torch.from_numpy(frame.reformat(width, height, form).to_ndarray() / np.float32(top))

    full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    bits = bits if bits in (8, 10, 12) else 16
    same = ColorRange.JPEG if full else ColorRange.MPEG
    form = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
    planes = frame.reformat(width, height, form, src_color_range=same, dst_color_range=same).planes
    rows = (np.frombuffer(bytes(plane), "u1" if bits == 8 else "<u2").reshape(height, -1) for plane in planes)
    y, u, v = (torch.from_numpy(values[:, :width].astype(np.float32)) for values in rows)
    step, top = 2 ** (bits - 8), 2**bits - 1
    y = y / top if full else (y - 16 * step) / (219 * step)
    u, v = ((chroma - 128 * step) / (top if full else 224 * step) for chroma in (u, v))
    # Players take an untagged picture for BT.709 if it is HD, else for BT.601.
    k_red, k_blue = _MATRICES.get(frame.colorspace, _BT709 if width >= 1280 or height > 576 else _BT601)
    red, blue = y + 2 * (1 - k_red) * v, y + 2 * (1 - k_blue) * u
    green = (y - k_red * red - k_blue * blue) / (1 - k_red - k_blue)
    return torch.stack([red, green, blue], dim=2).clamp_(0, 1)
