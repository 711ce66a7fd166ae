"""The wanted frames of a source, at the wanted size and rate."""

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...errors import InputError
from ...notices import Notice, note, warning
from ...pixel_range import to_signed_range_
from ..latent_files import origin
from ..latent_files.facts import ClipFacts
from ..rates import checked_rate, is_same_rate
from ..sequences import ClipPath, listed
from .colour import Colour
from .video_file import stored_size
from .video_reader import VideoReader

_SLACK_SECONDS = 0.0011  # Matroska rounds times to milliseconds


@dataclass(frozen=True)
class Selection:
    """Which frames to take from a source, and at what size and rate. A field that is 0 leaves the source as it is."""

    first_frame: int = 0  # of the source, or from its end if negative
    frame_count: int = 0  # at most, at the new rate
    width: int = 0
    height: int = 0
    frame_rate: float | Fraction = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name == "frame_rate":
                continue
            may_be_negative = name == "first_frame"
            if not (isinstance(value, numbers.Integral) and (may_be_negative or int(value) >= 0)):
                raise InputError(f"{name} is {value!r}. Give a whole number, or 0 to leave it as it is.")
        if self.frame_rate:
            checked_rate(self.frame_rate)

    @staticmethod
    def to_be_encoded(extra_pixels: str, *fields: Any, **named: Any) -> "Selection":
        """Make the selection for an encode. One that pads keeps every row and column, so it must get an even count."""
        return (_EvenSelection if extra_pixels == "pad" else Selection)(*fields, **named)

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width at which a picture of this size covers the size that is asked for."""
        scale = max(self.height / height, self.width / width) if self.height or self.width else 1
        return max(1, round(height * scale)), max(1, round(width * scale))

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of the frames that are made from pictures of this size."""
        scaled_height, scaled_width = self.scaled_size(height, width)
        return self.height or scaled_height, self.width or scaled_width


class _EvenSelection(Selection):
    """It makes a side that follows from the other one even, because most players need that of H.264."""

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        if bool(self.height) == bool(self.width):
            return super().scaled_size(height, width)
        scale = max(self.height / height, self.width / width)
        return self.height or 2 * max(1, round(height * scale / 2)), self.width or 2 * max(1, round(width * scale / 2))


class Footage:
    """A `FrameReader` that applies a `Selection` to a source's pictures. It holds one of those pictures at a time."""

    def __init__(
        self,
        picture: Callable[[int], Tensor],
        shape: Sequence[int],
        facts: ClipFacts,
        selection: Selection,
        seconds: Sequence[float] = (),
        trim: tuple[float, float] = (0, math.inf),
        repeated_pictures: frozenset[int] = frozenset(),
    ) -> None:
        """Work out which pictures are taken, and their size, without reading any.

        `picture(n)` returns [H, W, C] in [0, 1], and `shape` is the source's [F, H, W, C]. If the pictures are unevenly
        spaced, `seconds` holds their times and then their end. `trim` is the start and the end, in seconds, of the part
        to select from. Each of `repeated_pictures` equals the one before.
        """
        self._repeated_pictures = repeated_pictures
        self._picture = picture
        self.notices: list[Notice] = []
        source_frames, source_height, source_width, channels = shape
        self._uneven_seconds = seconds
        self.is_uneven = bool(seconds)
        rate = facts.frame_rate
        if not rate:
            rate = checked_rate(selection.frame_rate) if selection.frame_rate else None

        self._source_step_seconds = 1 / rate if rate else Fraction(1)
        if self.is_uneven:  # from here on, such a source is numbered as if it had been made even
            source_frames = max(1, round(seconds[-1] / self._source_step_seconds))
        self.source_numbers = self._trimmed(source_frames, trim, selection.first_frame)
        self._step_seconds, available_frames = self._retimed(rate, selection.frame_rate)
        if selection.frame_count > available_frames:
            self.notices.append(
                warning(f"There are only {available_frames} of the {selection.frame_count} frames that were asked for.")
            )
        frames = min(available_frames, selection.frame_count or available_frames)
        height, width = self._choose_size(source_height, source_width, selection)
        self.shape = frames, height, width, channels

        first = self.source_numbers[0]
        self.facts = replace(
            facts,
            frame_rate=1 / self._step_seconds if self._step_seconds else rate,
            start_seconds=self._seconds_at(first) if rate else None,
        )
        self._last: tuple[int, Tensor] | None = None  # the number of the picture that was read last, and its pixels

    def _seconds_at(self, source_number: int) -> Fraction:
        return source_number * self._source_step_seconds

    def _trimmed(self, source_frames: int, trim: tuple[float, float], first_frame: int) -> range:
        """Return the numbers of the source's pictures that lie within `trim`, from the `first_frame` of those on."""
        numbers = range(source_frames)
        lo, hi = (bisect.bisect_left(numbers, (end - _SLACK_SECONDS) / self._source_step_seconds) for end in trim)
        count = hi - lo
        if not -count <= first_frame < count:
            raise InputError(f"first_frame is {first_frame}, but the video has {count} frames. Lower it.")
        return range(lo, hi)[first_frame:]

    def _retimed(self, rate: Fraction | None, asked: float | Fraction) -> tuple[Fraction | None, int]:
        """Return the seconds from one frame to the next, or None to keep the source's, and the count of frames."""
        numbers = self.source_numbers
        if not rate or not (self.is_uneven or (asked and not is_same_rate(asked, rate))):
            return None, len(numbers)
        new_rate = checked_rate(asked) if asked else rate
        if self.is_uneven:
            text = (
                f"The frame rate varies, so it is made an even {float(new_rate):.6g} a second. Frames are repeated or "
                "left out, so that each picture shows at its time."
            )
        else:
            text = f"From {float(rate):.6g} to {float(asked):.6g} frames per second, by the nearest frame."
        self.notices.append(note(text))
        duration_seconds = self._seconds_at(numbers.stop) - self._seconds_at(numbers.start)
        return 1 / new_rate, max(1, round(duration_seconds * new_rate))

    def _choose_size(self, height: int, width: int, asked: Selection) -> tuple[int, int]:
        """Return the frames' height and width. Pictures are scaled to cover that size and cropped, never stretched."""
        self._scaled_size = asked.scaled_size(height, width)
        scaled_height, scaled_width = self._scaled_size
        size = asked.size(height, width)
        if self._scaled_size != (height, width):
            self.notices.append(note(f"Scaled from {width} x {height} to {scaled_width} x {scaled_height} pixels."))
        if size != self._scaled_size:
            self.notices.append(
                warning(
                    f"Cropped from {scaled_width} x {scaled_height} to {size[1]} x {size[0]} pixels, around the "
                    "centre. Give only a width or a height to keep the whole picture."
                )
            )
        return size

    def frames(self, lo: int, hi: int) -> Tensor:
        """Return the frames from `lo` up to `hi`, as [hi - lo, H, W, C] in [-1, 1]."""
        result = torch.empty(hi - lo, *self.shape[1:])
        for target, number in zip(result, map(self._source_number, range(lo, hi)), strict=True):
            if self._last is None or self._last[0] != number:
                self._last = number, self._scaled_and_cropped(self._picture(number))
            target.copy_(self._last[1])
        return to_signed_range_(result)

    @property
    def repeated_frames(self) -> list[int]:
        """The frames that equal the one before: the source stands still, or a higher rate shows a picture again."""
        pairs = itertools.pairwise(map(self._source_number, range(self.shape[0])))
        return [
            frame
            for frame, (previous, current) in enumerate(pairs, start=1)
            if self._repeated_pictures.issuperset(range(previous + 1, current + 1))
        ]

    def _source_number(self, frame: int) -> int:
        """Return the number of the source's picture that is nearest in time to a frame. Of two, it is the earlier.

        Where the pictures are unevenly spaced, it is the one that a player shows by the middle of that frame.
        """
        numbers = self.source_numbers
        if self._step_seconds is None:
            return numbers[frame]
        seconds = self._seconds_at(numbers[0]) + frame * self._step_seconds
        if self.is_uneven:
            middle_seconds = seconds + self._step_seconds / 2 - _SLACK_SECONDS
            begun = bisect.bisect_left(self._uneven_seconds, middle_seconds, hi=len(self._uneven_seconds) - 1)
            return max(0, begun - 1)
        after = bisect.bisect_left(numbers, seconds, key=self._seconds_at)
        neighbours = numbers[max(0, after - 1) : after + 1]
        return min(neighbours, key=lambda number: abs(self._seconds_at(number) - seconds))

    def _scaled_and_cropped(self, picture: Tensor) -> Tensor:
        if picture.shape[:2] != self._scaled_size:
            planes = picture.float().movedim(2, 0)[None]
            picture = functional.interpolate(planes, self._scaled_size, mode="bicubic", antialias=True)[0].movedim(0, 2)
            picture.clamp_(0, 1)
        _, height, width, _ = self.shape
        top = (self._scaled_size[0] - height) // 2
        left = (self._scaled_size[1] - width) // 2
        return picture[top:, left:][:height, :width]


@contextmanager
def footage_of(
    path: ClipPath,
    selection: Selection,
    check_size: Callable[[int, int, int], None],
    colour: Colour | None = None,
    trim: tuple[float, float] = (0, math.inf),
    rate_of_pictures: Fraction | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> Iterator[Footage]:
    """Open a video or numbered pictures, and yield the selected part.

    Where the frames, height and width can be known before the file is decoded, `check_size` gets to refuse them.
    """
    path = listed(path)
    start_seconds, end_seconds = trim
    counts_from_the_start = not selection.frame_rate and start_seconds == 0 and selection.first_frame >= 0
    if counts_from_the_start and not selection.frame_count and end_seconds == math.inf:
        frames, height, width = stored_size(path)
        if selection.height or selection.width:
            with VideoReader(path, 1, colour) as start:  # only a decoded frame shows which way is up
                height, width = selection.size(*start.shape[1:3])
        check_size(frames - selection.first_frame, height, width)
    max_frames = 2**62
    if counts_from_the_start and selection.frame_count:
        max_frames = selection.first_frame + selection.frame_count
    reader = VideoReader(path, max_frames, colour, end_seconds, on_frame)
    if reader.uneven_frame_seconds and reader.frame_rate and reader.shape[0] == max_frames:
        # At an uneven rate, so many pictures may not last as long as the frames that are wanted.
        max_seconds = min(end_seconds, float(max_frames / reader.frame_rate))
        reader = VideoReader(path, colour=colour, max_seconds=max_seconds, on_frame=on_frame)
    with reader:
        marks = frozenset(origin.marks_of(path))
        facts = replace(reader.facts, frame_rate=reader.frame_rate or rate_of_pictures, made_from=marks)
        footage = Footage(
            reader.picture, reader.shape, facts, selection, reader.uneven_frame_seconds, trim, reader.repeated_frames
        )
        footage.notices = reader.notices + footage.notices
        yield footage
