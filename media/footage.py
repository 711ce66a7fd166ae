"""The wanted frames of a source, at the wanted size and rate."""

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import InputError
from ..notices import Notice, note, warning
from ..pixel_range import to_signed_range_
from .colour import Colour
from .facts import ClipFacts
from .rates import checked_rate, is_same_rate
from .video_file import stored_size
from .video_reader import VideoReader

_SLACK_SECONDS = 0.0011  # Matroska rounds times to milliseconds


@dataclass(frozen=True)
class Selection:
    """0 leaves each as the source has it."""

    first_frame: int = 0  # of the source, or from its end if negative
    frame_count: int = 0  # at most, at the new rate
    width: int = 0
    height: int = 0
    frame_rate: float | Fraction = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            whole = isinstance(value, numbers.Integral) and (name == "first_frame" or int(value) >= 0)
            if name != "frame_rate" and not whole:
                raise InputError(f"{name} is {value!r}. Give a whole number, or 0 to leave it as it is.")
        if self.frame_rate:
            checked_rate(self.frame_rate)


class Footage:
    """A `FrameReader`. It holds one frame of the source at a time."""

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
        """`picture(n)` is [H, W, C] in [0, 1]. `seconds` are the pictures' times where they are unevenly spaced, and
        each of `repeated_pictures` equals the one before."""
        self._repeated_pictures = repeated_pictures
        self._picture = picture
        self.notices: list[Notice] = []
        rate = facts.frame_rate or (checked_rate(selection.frame_rate) if selection.frame_rate else None)
        self._time: Callable[[int], Any] = seconds.__getitem__ if seconds else (1 / (rate or Fraction(1))).__mul__
        lo, hi = (bisect.bisect_left(range(shape[0]), end - _SLACK_SECONDS, key=self._time) for end in trim)
        if not -(hi - lo) <= selection.first_frame < hi - lo:
            raise InputError(f"first_frame is {selection.first_frame}, but the video has {hi - lo} frames. Lower it.")
        self._sources = range(lo, hi)[selection.first_frame :]
        self._step, count = self._retimed(rate, selection.frame_rate, bool(seconds))
        if selection.frame_count > count:
            self.notices.append(
                warning(f"There are only {count} of the {selection.frame_count} frames that were asked for.")
            )
        size = self._fit(shape[1], shape[2], selection)
        self.shape = min(count, selection.frame_count or count), *size, shape[3]
        if seconds and not self._step and 1 < self.shape[0] < shape[0]:  # the average of the frames that are taken
            span = seconds[self._sources[self.shape[0] - 1]] - seconds[self._sources[0]]
            rate = checked_rate((self.shape[0] - 1) / span) if span else rate
        start = Fraction(self._time(self._sources[0])) if rate else None
        self.facts = replace(facts, frame_rate=1 / self._step if self._step else rate, start_seconds=start)
        self._last: tuple[int, Tensor] | None = None

    def _retimed(self, rate: Fraction | None, asked: float | Fraction, uneven: bool) -> tuple[Fraction | None, int]:
        """The seconds from one frame to the next, if those are not the source's, and the count of frames."""
        if not (asked and rate) or (is_same_rate(asked, rate) and not uneven):
            return None, len(self._sources)
        step = 1 / checked_rate(asked)
        self.notices.append(
            note(f"From {float(rate):.6g} to {float(asked):.6g} frames per second, by the nearest frame.")
        )
        seconds = self._time(self._sources[-1]) - self._time(self._sources[0]) + 1 / rate
        return step, max(1, round(seconds / step))

    def _fit(self, height: int, width: int, asked: Selection) -> tuple[int, int]:
        """The picture is scaled to cover the size, and never stretched."""
        scale = max(asked.height / height, asked.width / width) or 1
        self._scaled = max(1, round(height * scale)), max(1, round(width * scale))
        size = asked.height or self._scaled[0], asked.width or self._scaled[1]
        if scale != 1:
            self.notices.append(
                note(f"Scaled from {width} x {height} to {self._scaled[1]} x {self._scaled[0]} pixels.")
            )
        if size != self._scaled:
            self.notices.append(
                warning(
                    f"Cropped from {self._scaled[1]} x {self._scaled[0]} to {size[1]} x {size[0]} pixels, around the "
                    "centre. Give only a width or a height to keep the whole picture."
                )
            )
        return size

    def frames(self, lo: int, hi: int) -> Tensor:
        """[hi - lo, H, W, C] in [-1, 1]."""
        result = torch.empty(hi - lo, *self.shape[1:])
        for target, number in zip(result, map(self._source_of, range(lo, hi)), strict=True):
            if self._last is None or self._last[0] != number:
                self._last = number, self._sized(self._picture(number))
            target.copy_(self._last[1])
        return to_signed_range_(result)

    @property
    def repeated_frames(self) -> list[int]:
        """Those that equal the one before: the source stands still, or a higher rate shows a picture again."""
        pairs = itertools.pairwise(map(self._source_of, range(self.shape[0])))
        return [
            number
            for number, (before, now) in enumerate(pairs, start=1)
            if self._repeated_pictures.issuperset(range(before + 1, now + 1))
        ]

    def _source_of(self, number: int) -> int:
        """The nearest in time, and of two the earlier."""
        if self._step is None:
            return self._sources[number]
        time = self._time(self._sources[0]) + number * self._step
        after = bisect.bisect_left(self._sources, time, key=self._time)
        return min(self._sources[max(0, after - 1) : after + 1], key=lambda each: abs(self._time(each) - time))

    def _sized(self, picture: Tensor) -> Tensor:
        if picture.shape[:2] != self._scaled:
            planes = picture.float().movedim(2, 0)[None]
            picture = functional.interpolate(planes, self._scaled, mode="bicubic", antialias=True)[0].movedim(0, 2)
            picture.clamp_(0, 1)
        _, height, width, _ = self.shape
        return picture[(self._scaled[0] - height) // 2 :, (self._scaled[1] - width) // 2 :][:height, :width]


@contextmanager
def footage_of(
    path: Path,
    selection: Selection,
    check_size: Callable[[int, int, int], None],
    colour: Colour | None = None,
    trim: tuple[float, float] = (0, math.inf),
    rate_of_pictures: Fraction | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> Iterator[Footage]:
    """`check_size` may refuse the frames, height and width, before the file is decoded where that can be known."""
    asked, plain = selection, not selection.frame_rate and trim[0] == 0 and selection.first_frame >= 0
    if plain and not asked.frame_count and trim[1] == math.inf:
        frames, *size = stored_size(path)
        check_size(frames - asked.first_frame, *((asked.height, asked.width) if asked.height or asked.width else size))
    most = asked.first_frame + asked.frame_count if plain and asked.frame_count else 2**62
    with VideoReader(path, most, colour, trim[1], on_frame) as reader:
        facts = replace(reader.facts, frame_rate=reader.frame_rate or rate_of_pictures)
        footage = Footage(reader.picture, reader.shape, facts, selection, reader.seconds, trim, reader.repeated_frames)
        footage.notices = reader.notices + footage.notices
        yield footage
