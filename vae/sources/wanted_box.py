"""Which frames and pixels of a clip are wanted."""

import math
import numbers
from typing import Any

from ...errors import InputError
from ...media.latent_files.facts import ClipFacts
from ...tiling.graph.span import Box, Size

Crop = tuple[int, int, int, int]  # x, y, width, height


def box_of(size: Size, frames: int | slice | None, crop: Crop | None) -> Box:
    """Return the box that these frames and this crop select from a clip of `size`.

    A number of frames means the first so many. Nothing is clamped: a part that reaches outside the clip is refused.
    """
    time = _frame_range(size, frames)
    rows, columns = _rows_and_columns(size, crop)
    return time, rows, columns


def _frame_range(size: Size, frames: int | slice | None) -> slice:
    """Check the wanted frames, and return them as a slice whose ends both count from the clip's start."""
    length = size[0]
    if frames is None:
        return slice(0, int(length))
    if not isinstance(frames, slice):
        if not (_are_whole_numbers([frames]) and 0 < frames <= length):
            raise InputError(f"frames is {frames!r}, but this latent holds 1 to {length}. Ask for no more.")
        return slice(0, int(frames))

    start = 0 if frames.start is None else frames.start
    stop = length if frames.stop is None else frames.stop
    if frames.step not in (None, 1) or not _are_whole_numbers([start, stop]):
        raise InputError(f"frames is {frames!r}. Give a slice of whole numbers, with no step.")
    lo, hi = (int(end) + length if end < 0 else int(end) for end in (start, stop))
    if not 0 <= lo < hi <= length:
        raise InputError(f"The frames {start}:{stop} are empty, or reach outside the clip. {_size_sentence(size)}")
    return slice(lo, hi)


def _rows_and_columns(size: Size, crop: Crop | None) -> tuple[slice, slice]:
    """Check a crop, and return the rows and the columns that it keeps."""
    _, height, width = size
    if crop is not None and not (isinstance(crop, tuple | list) and len(crop) == 4 and _are_whole_numbers(crop)):
        raise InputError(f"crop is {crop!r}. Give four whole numbers of pixels: x, y, width and height.")
    x, y, crop_width, crop_height = (0, 0, width, height) if crop is None else map(int, crop)
    if not (0 <= x < x + crop_width <= width and 0 <= y < y + crop_height <= height):
        raise InputError(
            f"The crop of {crop_width} x {crop_height} at x = {x}, y = {y} is empty, or reaches outside the clip. "
            f"{_size_sentence(size)}"
        )
    return slice(y, y + crop_height), slice(x, x + crop_width)


def unpadded(size: Size, facts: ClipFacts, cell_frames: int, cell_pixels: int, scale: int = 1) -> Size:
    """Return the size of a decoded clip without the padding that was added to encode it.

    Its sides are `scale` times as long as those of the encoded clip, which the `facts` describe.
    """
    frames, height, width = size
    cell_pixels = math.ceil(cell_pixels * (facts.upscaled_by or 1))
    return (
        _unpadded_length(frames, facts.frames, cell_frames, 1),
        _unpadded_length(height, facts.height, cell_pixels, scale),
        _unpadded_length(width, facts.width, cell_pixels, scale),
    )


def _unpadded_length(decoded: int, original: int | None, cell: int, scale: int) -> int:
    """Return the original length of one axis times `scale`, or the decoded length if the original does not apply.

    Padding is less than a cell, so an original length that differs by more is another clip's.
    """
    if original and 0 <= decoded - original * scale < cell * scale:
        return original * scale
    return decoded


def _size_sentence(size: Size) -> str:
    frames, height, width = size
    return f"The clip has {frames} frames of {width} x {height} pixels."


def _are_whole_numbers(values: Any) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)
