"""From a decoded frame to RGB or RGBA, by its tags, by the user's word, or by a guess that is told."""

from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange
from torch import Tensor

from ..errors import FileError

# The weights of red and blue in luma.
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
RANGES = ("limited", "full")
_RARE_MATRICES = {"fcc": (0.3, 0.11), "smpte240m": (0.212, 0.087)}
_BY_TAG = {1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}
_BY_PRIMARIES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}
_UNTAGGED = 2  # FFmpeg's number, for the matrix, the primaries and the transfer curve alike
_HDR_TRANSFERS = (16, 18)  # PQ and HLG


class Colour(NamedTuple):
    """None leaves it to each frame's tags."""

    matrix: str | None = None
    range: str | None = None


class Converter:
    def __init__(self, first: av.VideoFrame, asked: Colour, by_comfyui: bool) -> None:
        """Errors are phrased to follow the file's name."""
        self.width, self.height, self.asked = first.width, first.height, asked
        self.notes, self.guess = list[str](), "bt601"
        if first.color_trc in _HDR_TRANSFERS:
            self.notes.append("The video is HDR, and is read without tone mapping: it will look flat.")
        elif first.color_primaries in (9, 11, 12):
            self.notes.append("The video has a wide gamut, which is not converted: its colours will look paler.")
        if not _is_yuv(first):
            return
        if not asked.matrix and first.colorspace not in _BY_TAG:
            if first.colorspace > 7:
                raise FileError(
                    f"has a colour matrix that this pack does not convert (number {first.colorspace}, such as YCgCo "
                    "or ICtCp). Export it in BT.709, or give --colour-matrix if the tag is wrong."
                )
            self.guess, reason = _guess(first, by_comfyui)
            self.notes.append(
                f"The video has no colour matrix tag, so {self.guess} is assumed, {reason}. "
                "--colour-matrix overrides it."
            )
        if not asked.range and first.color_range == ColorRange.UNSPECIFIED and not _is_full(first):
            self.notes.append("The video has no range tag, so limited is assumed. --colour-range overrides it.")

    def values(self, frame: av.VideoFrame, alpha: bool) -> Tensor:
        """[H, W, 3 + alpha] in [0, 1], at the size of the first frame."""
        if not _is_yuv(frame):
            return _packed(frame, self.width, self.height)[..., : 3 + alpha]

        # FFmpeg only upsamples the chroma: its own conversion is up to two 8-bit steps out.
        full = self.asked.range == "full" if self.asked.range else _is_full(frame)
        matrix = self.asked.matrix or _BY_TAG.get(frame.colorspace, self.guess)
        bits = frame.format.components[0].bits
        bits = bits if bits in (8, 10, 12) else 16
        y, u, v, *opacity = _planes(frame, self.width, self.height, alpha, bits)
        step, top = 2 ** (bits - 8), 2**bits - 1
        y = y / top if full else (y - 16 * step) / (219 * step)
        u, v = ((chroma - 128 * step) / (top if full else 224 * step) for chroma in (u, v))
        k_red, k_blue = (MATRICES | _RARE_MATRICES)[matrix]
        red, blue = y + 2 * (1 - k_red) * v, y + 2 * (1 - k_blue) * u
        green = (y - k_red * red - k_blue * blue) / (1 - k_red - k_blue)
        return torch.stack([red, green, blue, *(plane / top for plane in opacity)], dim=2).clamp_(0, 1)


def is_transparent(frame: av.VideoFrame) -> bool:
    """Anywhere. Many files, and every GIF, have an alpha channel that they do not use."""
    may_be = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    if not may_be:
        return False
    size = frame.width, frame.height
    opacity = _planes(frame, *size, alpha=True, bits=8)[3] / 255 if _is_yuv(frame) else _packed(frame, *size)[..., 3]
    return bool(opacity.min() < 0.995)


def _guess(frame: av.VideoFrame, by_comfyui: bool) -> tuple[str, str]:
    if frame.color_primaries in _BY_PRIMARIES:
        return _BY_PRIMARIES[frame.color_primaries], "from its primaries"
    if by_comfyui:
        return "bt601", "as ComfyUI writes it"
    if max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) >= 720:
        return "bt709", "as players do for HD"
    return "bt601", "as players do below HD"


def _is_yuv(frame: av.VideoFrame) -> bool:
    form = frame.format
    return not (form.is_rgb or form.has_palette or len(form.components) < 3 or form.name.startswith("xyz"))


def _is_full(frame: av.VideoFrame) -> bool:
    return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")


def reformatted(frame: av.VideoFrame, **target: Any) -> av.VideoFrame:
    """In one thread: with more, PyAV 17 now and then leaves rows unwritten."""
    return frame.reformat(**target, threads=1)


def _untagged(frame: av.VideoFrame) -> av.VideoFrame:
    """FFmpeg refuses to scale frames with some tags."""
    frame.colorspace = frame.color_primaries = frame.color_trc = _UNTAGGED
    return frame


def _planes(frame: av.VideoFrame, width: int, height: int, alpha: bool, bits: int) -> list[Tensor]:
    """Y, U, V and perhaps alpha, each [H, W], in the range that they are stored in."""
    form = f"yuv{'a' * alpha}444p{'' if bits == 8 else f'{bits}le'}"
    same = ColorRange.JPEG if _is_full(frame) else ColorRange.MPEG
    ranges = {"src_color_range": same, "dst_color_range": same}
    planes = reformatted(_untagged(frame), width=width, height=height, format=form, **ranges).planes
    rows = (np.frombuffer(bytes(plane), "u1" if bits == 8 else "<u2").reshape(height, -1) for plane in planes)
    return [torch.from_numpy(values[:, :width].astype(np.float32)) for values in rows]


def _packed(frame: av.VideoFrame, width: int, height: int) -> Tensor:
    form, top = ("rgba", 255) if frame.format.components[0].bits <= 8 else ("rgba64le", 65535)
    values = reformatted(_untagged(frame), width=width, height=height, format=form).to_ndarray()
    return torch.from_numpy(values / np.float32(top))
