"""Which frames and pixels of a clip are wanted."""

import numbers
from typing import Any

from ..errors import InputError
from ..media.facts import ClipFacts
from ..tiling.graph.span import Box, Size

Crop = tuple[int, int, int, int]  # x, y, width, height


def box_of(size: Size, frames: int | slice | None, crop: Crop | None) -> Box:
    """Of a clip of `size`. A number of frames is the first so many. Nothing is clamped."""
    length, height, width = size
    whole = f"The clip has {length} frames of {width} x {height} pixels."
    if isinstance(frames, slice):
        ends = [default if end is None else end for end, default in ((frames.start, 0), (frames.stop, length))]
        if frames.step not in (None, 1) or not _whole_numbers(ends):
            raise InputError(f"frames is {frames!r}. Give a slice of whole numbers, with no step.")
        lo, hi = (int(end) + length * (end < 0) for end in ends)
        if not 0 <= lo < hi <= length:
            raise InputError(f"The frames {ends[0]}:{ends[1]} are empty, or reach outside the clip. {whole}")
    elif frames is None or (_whole_numbers([frames]) and 0 < frames <= length):
        lo, hi = 0, int(frames or length)
    else:
        raise InputError(f"frames is {frames!r}, but this latent holds 1 to {length}. Ask for no more.")

    if crop is not None and not (isinstance(crop, tuple | list) and len(crop) == 4 and _whole_numbers(crop)):
        raise InputError(f"crop is {crop!r}. Give four whole numbers of pixels: x, y, width and height.")
    x, y, wide, high = (0, 0, width, height) if crop is None else map(int, crop)
    if not (0 <= x < x + wide <= width and 0 <= y < y + high <= height):
        raise InputError(
            f"The crop of {wide} x {high} at x = {x}, y = {y} is empty, or reaches outside the clip. {whole}"
        )
    return slice(lo, hi), slice(y, y + high), slice(x, x + wide)


def unpadded(size: Size, facts: ClipFacts, cell_frames: int, cell_pixels: int, scale: int = 1) -> Size:
    """Of a decoded clip, which is `scale` times as large as the encoded one. Padding is less than a cell, so
    facts that differ by more are another clip's.
    """
    height, width = (
        side * scale if side and 0 <= whole - side * scale < cell_pixels * scale else whole
        for side, whole in ((facts.height, size[1]), (facts.width, size[2]))
    )
    return facts.frames if facts.frames and 0 <= size[0] - facts.frames < cell_frames else size[0], height, width


def _whole_numbers(values: Any) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)
