"""Converting a decoded frame to RGB or RGBA, by the user's settings, by its tags, or by a guess with a warning."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange
from torch import Tensor

from ...errors import FileError, check_choice
from ...notices import Notice, naming, warning
from ..latent_files.facts import ClipFacts
from ..tags import HDR_TRANSFERS, LUMA_WEIGHTS, MATRIX_TAGS, PRIMARIES_TAGS, TRANSFER_TAGS, is_hd, name_of

MATRICES = {"bt601": "smpte170m", "bt709": "bt709", "bt2020": "bt2020nc"}  # the user's words, and their tags
RANGES = ("limited", "full")
_MATRIX_BY_NUMBER = {number: name for name, number in MATRIX_TAGS.items()} | {10: "bt2020nc"}
_MATRIX_BY_PRIMARIES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}
_TAGS_KEPT = "A video that this pack writes gets its tags back; elsewhere it will"
UNTAGGED = 2  # FFmpeg's number for "unspecified", for the matrix, the primaries and the transfer curve alike


class Colour(NamedTuple):
    """The colour matrix and range that the user asks for. Where one is None, each frame's tags decide."""

    matrix: str | None = None
    range: str | None = None

    @staticmethod
    def checked(matrix: str | None, range: str | None) -> "Colour":
        """Return the settings as a `Colour`, or raise if one of them is not among the choices."""
        if matrix is not None:
            check_choice("colour_matrix", matrix, MATRICES)
        if range is not None:
            check_choice("colour_range", range, RANGES)
        return Colour(matrix, range)


class Converter:
    """Converts one video's frames to RGB or RGBA. Its first frame gives the colour facts and the warnings.

    Errors are phrased to follow the file's name.
    """

    def __init__(self, first: av.VideoFrame, asked: Colour, by_comfyui: bool) -> None:
        self.asked = asked
        self.notices: list[Notice] = []
        self.guessed_matrix = "bt601"
        primaries = name_of(first.color_primaries, PRIMARIES_TAGS)
        transfer = name_of(first.color_trc, TRANSFER_TAGS)
        if transfer == "linear" and first.format.is_rgb:  # FFmpeg says so of every EXR, and of its own DPX
            transfer = None
        self.facts = ClipFacts(colour_primaries=primaries, colour_transfer=transfer)
        if transfer in HDR_TRANSFERS:
            self.notices.append(warning(f"The video is HDR, and is read without tone mapping. {_TAGS_KEPT} look flat."))
        elif primaries in ("bt2020", "smpte431", "smpte432"):
            self.notices.append(
                warning(f"The video has a wide gamut, which is not converted. {_TAGS_KEPT} look paler.")
            )
        if "pf" in first.format.name:  # FFmpeg's names for planar floats have these letters
            self.notices.append(
                warning("The pictures hold floats. They are clipped to 0 to 1, and not converted from linear light.")
            )
        if _is_yuv(first):
            self._choose_matrix_and_range(first, by_comfyui)

    def _choose_matrix_and_range(self, first: av.VideoFrame, by_comfyui: bool) -> None:
        """Add a YUV video's matrix and range to the facts, and warn of whichever has to be assumed."""
        matrix = self._known_matrix(first)
        colour_range = "pc" if self._is_full_range(first) else "tv"
        self.facts = replace(self.facts, colour_matrix=matrix, colour_range=colour_range)
        if matrix is None:
            if first.colorspace > 7:
                raise FileError(
                    f"has a colour matrix that this pack does not convert (number {first.colorspace}, such as YCgCo "
                    "or ICtCp).",
                    naming("colour_matrix", "Export it in BT.709, or set {} if the tag is wrong."),
                )
            self.guessed_matrix, reason = _guess_matrix(first, by_comfyui)
            self.notices.append(
                warning(
                    f"The video has no colour matrix tag, so {self.guessed_matrix} is assumed, {reason}.",
                    naming("colour_matrix", "{} overrides it."),
                )
            )
        if not self.asked.range and first.color_range == ColorRange.UNSPECIFIED and not _is_tagged_full_range(first):
            self.notices.append(
                warning(
                    "The video has no range tag, so limited is assumed.", naming("colour_range", "{} overrides it.")
                )
            )

    def _known_matrix(self, frame: av.VideoFrame) -> str | None:
        """Return the matrix that the user names, else the one that the frame's tag names, else None."""
        return MATRICES[self.asked.matrix] if self.asked.matrix else _MATRIX_BY_NUMBER.get(frame.colorspace)

    def _is_full_range(self, frame: av.VideoFrame) -> bool:
        return self.asked.range == "full" if self.asked.range else _is_tagged_full_range(frame)

    def values(self, frame: av.VideoFrame, width: int, height: int, alpha: bool) -> Tensor:
        """Return the frame, scaled to this size, as [H, W, 3] in [0, 1], or [H, W, 4] with `alpha`."""
        if not _is_yuv(frame):
            channels = 4 if alpha else 3
            return _rgba(frame, width, height)[..., :channels]

        matrix = self._known_matrix(frame) or MATRICES[self.guessed_matrix]
        is_full_range = self._is_full_range(frame)
        stored_bits = frame.format.components[0].bits
        bits = stored_bits if stored_bits in (8, 10, 12) else 16

        # FFmpeg only upsamples the chroma: its own conversion is up to two 8-bit steps out.
        y, u, v, *opacity = _yuv_planes(frame, width, height, alpha, bits)
        step = 2 ** (bits - 8)  # one 8-bit step, at this depth
        peak = 2**bits - 1
        y = y / peak if is_full_range else (y - 16 * step) / (219 * step)
        chroma_range = peak if is_full_range else 224 * step
        u = (u - 128 * step) / chroma_range
        v = (v - 128 * step) / chroma_range
        red_weight, blue_weight = LUMA_WEIGHTS[matrix]
        red = y + 2 * (1 - red_weight) * v
        blue = y + 2 * (1 - blue_weight) * u
        green = (y - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
        return torch.stack([red, green, blue, *(plane / peak for plane in opacity)], dim=2).clamp_(0, 1)


def is_transparent(frame: av.VideoFrame) -> bool:
    """Say whether any pixel is transparent. Many files, and every GIF, have an alpha channel that they do not use."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    if not has_alpha:
        return False
    if _is_yuv(frame):
        opacity = _yuv_planes(frame, frame.width, frame.height, alpha=True, bits=8)[3] / 255
    else:
        opacity = _rgba(frame, frame.width, frame.height)[..., 3]
    return bool(opacity.min() < 0.995)


def _guess_matrix(frame: av.VideoFrame, by_comfyui: bool) -> tuple[str, str]:
    """Return the likeliest matrix of a frame that has no tag for it, and the reason to give the user."""
    if frame.color_primaries in _MATRIX_BY_PRIMARIES:
        return _MATRIX_BY_PRIMARIES[frame.color_primaries], "from its primaries"
    if by_comfyui:
        return "bt601", "as ComfyUI writes it"
    if is_hd(frame.height, frame.width):
        return "bt709", "as players do for HD"
    return "bt601", "as players do below HD"


def _is_yuv(frame: av.VideoFrame) -> bool:
    form = frame.format
    return not (form.is_rgb or form.has_palette or len(form.components) < 3 or form.name.startswith("xyz"))


def _is_tagged_full_range(frame: av.VideoFrame) -> bool:
    return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")


def reformatted(frame: av.VideoFrame, **target: Any) -> av.VideoFrame:
    """Return `frame.reformat(**target)`, run in one thread: with more, PyAV 17 now and then leaves rows unwritten."""
    return frame.reformat(**target, threads=1)


def _reformatted_without_tags(frame: av.VideoFrame, **target: Any) -> av.VideoFrame:
    """Reformat a frame as if it had no colour tags, because FFmpeg refuses to scale frames that have certain ones."""
    tags = frame.colorspace, frame.color_primaries, frame.color_trc
    frame.colorspace = frame.color_primaries = frame.color_trc = UNTAGGED
    try:
        return reformatted(frame, **target)
    finally:
        frame.colorspace, frame.color_primaries, frame.color_trc = tags


def _yuv_planes(frame: av.VideoFrame, width: int, height: int, alpha: bool, bits: int) -> list[Tensor]:
    """Return Y, U, V and, if asked for, alpha. Each is [H, W], in the range that it is stored in."""
    components = "yuva" if alpha else "yuv"
    depth = "" if bits == 8 else f"{bits}le"
    stored_range = ColorRange.JPEG if _is_tagged_full_range(frame) else ColorRange.MPEG
    planes = _reformatted_without_tags(
        frame,
        width=width,
        height=height,
        format=f"{components}444p{depth}",
        src_color_range=stored_range,
        dst_color_range=stored_range,
    ).planes
    return [_plane_values(plane, "u1" if bits == 8 else "<u2") for plane in planes]


def _plane_values(plane: Any, dtype: str) -> Tensor:
    """Return a plane of this NumPy dtype as float32 [H, W], without the padding at the end of each row."""
    padded_rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
    return torch.from_numpy(padded_rows[:, : plane.width].astype(np.float32))


def _rgba(frame: av.VideoFrame, width: int, height: int) -> Tensor:
    """Return a frame that is not YUV as [H, W, 4] in [0, 1]."""
    form = frame.format
    bits = form.components[0].bits
    if re.fullmatch("gbra?pf(16|32)le", form.name) and (frame.width, frame.height) == (width, height):
        # Floats are read directly, because FFmpeg would convert them with about 11 bits.
        green, blue, red, *alpha = (_plane_values(plane, f"<f{bits // 8}") for plane in frame.planes)
        opacity = alpha[0] if alpha else torch.ones_like(red)
        return torch.stack([red, green, blue, opacity], dim=2).nan_to_num_().clamp_(0, 1)
    pixel_format, peak = ("rgba", 255) if bits <= 8 else ("rgba64le", 65535)
    values = _reformatted_without_tags(frame, width=width, height=height, format=pixel_format).to_ndarray()
    return torch.from_numpy(values / np.float32(peak))
