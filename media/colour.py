"""From a decoded frame to RGB or RGBA, by its tags, by the user's word, or by a guess that is told."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange
from torch import Tensor

from ..errors import FileError, check_choice
from ..notices import Notice, naming, warning
from .facts import ClipFacts
from .tags import HDR_TRANSFERS, LUMA_WEIGHTS, MATRIX_TAGS, PRIMARIES_TAGS, TRANSFER_TAGS, name_of

MATRICES = {"bt601": "smpte170m", "bt709": "bt709", "bt2020": "bt2020nc"}  # the user's words, and their tags
RANGES = ("limited", "full")
_BY_TAG = {number: name for name, number in MATRIX_TAGS.items()} | {10: "bt2020nc"}
_BY_PRIMARIES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}
_TAGS_KEPT = "A video that this pack writes gets its tags back; elsewhere it will"
UNTAGGED = 2  # FFmpeg's number, for the matrix, the primaries and the transfer curve alike


class Colour(NamedTuple):
    """None leaves it to each frame's tags."""

    matrix: str | None = None
    range: str | None = None

    @staticmethod
    def checked(matrix: str | None, range: str | None) -> "Colour":
        for name, value, choices in ("colour_matrix", matrix, MATRICES), ("colour_range", range, RANGES):
            if value is not None:
                check_choice(name, value, choices)
        return Colour(matrix, range)


class Converter:
    def __init__(self, first: av.VideoFrame, asked: Colour, by_comfyui: bool) -> None:
        """Errors are phrased to follow the file's name."""
        self.width, self.height, self.asked = first.width, first.height, asked
        self.notices: list[Notice] = []
        self.guess = "bt601"
        primaries, transfer = name_of(first.color_primaries, PRIMARIES_TAGS), name_of(first.color_trc, TRANSFER_TAGS)
        if transfer == "linear" and first.format.is_rgb:  # FFmpeg says so of every EXR, and of its own DPX
            transfer = None
        self.facts = ClipFacts(colour_primaries=primaries, colour_transfer=transfer)
        if transfer in HDR_TRANSFERS:
            self.notices.append(warning(f"The video is HDR, and is read without tone mapping. {_TAGS_KEPT} look flat."))
        elif primaries in ("bt2020", "smpte431", "smpte432"):
            self.notices.append(
                warning(f"The video has a wide gamut, which is not converted. {_TAGS_KEPT} look paler.")
            )
        if "pf" in first.format.name:
            self.notices.append(
                warning("The pictures hold floats. They are clipped to 0 to 1, and not converted from linear light.")
            )
        if not _is_yuv(first):
            return
        matrix, full = self._coding(first)
        self.facts = replace(self.facts, colour_matrix=matrix, colour_range="pc" if full else "tv")
        if matrix is None:
            if first.colorspace > 7:
                raise FileError(
                    f"has a colour matrix that this pack does not convert (number {first.colorspace}, such as YCgCo "
                    "or ICtCp).",
                    naming("colour_matrix", "Export it in BT.709, or set {} if the tag is wrong."),
                )
            self.guess, reason = _guess(first, by_comfyui)
            self.notices.append(
                warning(
                    f"The video has no colour matrix tag, so {self.guess} is assumed, {reason}.",
                    naming("colour_matrix", "{} overrides it."),
                )
            )
        if not asked.range and first.color_range == ColorRange.UNSPECIFIED and not _is_full(first):
            self.notices.append(
                warning(
                    "The video has no range tag, so limited is assumed.", naming("colour_range", "{} overrides it.")
                )
            )

    def _coding(self, frame: av.VideoFrame) -> tuple[str | None, bool]:
        """Its matrix, if the user or its tag names one, and whether its range is full."""
        matrix = MATRICES[self.asked.matrix] if self.asked.matrix else _BY_TAG.get(frame.colorspace)
        return matrix, self.asked.range == "full" if self.asked.range else _is_full(frame)

    def values(self, frame: av.VideoFrame, alpha: bool) -> Tensor:
        """[H, W, 3 + alpha] in [0, 1], at the size of the first frame."""
        if not _is_yuv(frame):
            return _packed(frame, self.width, self.height)[..., : 3 + alpha]

        # FFmpeg only upsamples the chroma: its own conversion is up to two 8-bit steps out.
        matrix, full = self._coding(frame)
        bits = frame.format.components[0].bits
        bits = bits if bits in (8, 10, 12) else 16
        y, u, v, *opacity = _planes(frame, self.width, self.height, alpha, bits)
        step, top = 2 ** (bits - 8), 2**bits - 1
        y = y / top if full else (y - 16 * step) / (219 * step)
        u, v = ((chroma - 128 * step) / (top if full else 224 * step) for chroma in (u, v))
        k_red, k_blue = LUMA_WEIGHTS[matrix or MATRICES[self.guess]]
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
    frame.colorspace = frame.color_primaries = frame.color_trc = UNTAGGED
    return frame


def _planes(frame: av.VideoFrame, width: int, height: int, alpha: bool, bits: int) -> list[Tensor]:
    """Y, U, V and perhaps alpha, each [H, W], in the range that they are stored in."""
    form = f"yuv{'a' * alpha}444p{'' if bits == 8 else f'{bits}le'}"
    same = ColorRange.JPEG if _is_full(frame) else ColorRange.MPEG
    ranges = {"src_color_range": same, "dst_color_range": same}
    planes = reformatted(_untagged(frame), width=width, height=height, format=form, **ranges).planes
    return [_rows(plane, "u1" if bits == 8 else "<u2") for plane in planes]


def _rows(plane: Any, kind: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width].astype(np.float32))


def _packed(frame: av.VideoFrame, width: int, height: int) -> Tensor:
    """[H, W, 4]"""
    form = frame.format
    if re.fullmatch("gbra?pf(16|32)le", form.name) and (frame.width, frame.height) == (width, height):
        kind = f"<f{form.components[0].bits // 8}"  # FFmpeg would convert them with about 11 bits
        green, blue, red, *opacity = (_rows(plane, kind) for plane in frame.planes)
        return torch.stack([red, green, blue, *(opacity or [torch.ones_like(red)])], dim=2).nan_to_num_().clamp_(0, 1)
    name, top = ("rgba", 255) if form.components[0].bits <= 8 else ("rgba64le", 65535)
    values = reformatted(_untagged(frame), width=width, height=height, format=name).to_ndarray()
    return torch.from_numpy(values / np.float32(top))
