"""Learning from one pass over a video what its header cannot be trusted with."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from ...errors import FileError
from ...notices import Notice, warning
from ..sequences import ClipPath, ListedSequence, listed
from .colour import is_transparent
from .timing import in_display_order, is_stated_to_be_even, timing_of, timing_of_packets
from .video_file import VideoFile, frames_of, no_frames, opened

FrameSize = tuple[int, int]  # a width and a height


class Survey(NamedTuple):
    """What one pass over a video has shown."""

    first: av.VideoFrame
    frames: int
    frame_rate: Fraction | None
    pixel_aspect: Fraction  # width over height, as stored
    transparent: bool  # some pixel of some frame is
    by_comfyui: bool  # ComfyUI wrote the file
    notices: list[Notice]
    seconds: list[float]  # from the first frame to each, and then to the end, if they are unevenly spaced
    repeated_frames: frozenset[int]  # each equals the one before
    fitted_sizes: dict[
        FrameSize, FrameSize
    ]  # for each size of frame, the largest of that shape that fits in the first frame


class _Repeats:
    """Collects the numbers of the frames that equal the one before, as frames are added in turn."""

    def __init__(self) -> None:
        self.frames: set[int] = set()
        self._count = 0
        self._last: tuple[Any, ...] = ()

    def add(self, frame: av.VideoFrame) -> None:
        form = frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range
        content = *form, *map(bytes, frame.planes)
        if content == self._last:
            self.frames.add(self._count)
        self._count += 1
        self._last = content


def survey(path: ClipPath, max_frames: int, max_seconds: float, on_frame: Callable[[], None]) -> Survey:
    """Decode a video or numbered pictures once, to count the frames and to learn their timing and their faults.

    Headers often miscount, and this way a damaged file shows before any work starts. The pass ends after `max_frames`
    or, in a video, with the first frame from `max_seconds` on.
    """
    path = listed(path)
    if isinstance(path, ListedSequence):
        return _survey_pictures(path, path.files()[:max_frames], on_frame)
    with opened(path) as file:
        stream = file.stream
        first = None
        times: list[Any] = []  # in ticks of the stream's time base, or None
        transparent = False
        reached_max_seconds = False
        pixel_aspects: dict[FrameSize, Fraction | None] = {}  # by the size of frame, in the order of appearance
        repeats = _Repeats()
        for frame in itertools.islice(file.frames(), max_frames):
            repeats.add(frame)
            if first is None:
                first = frame
            transparent = transparent or is_transparent(frame)
            pixel_aspects.setdefault((frame.width, frame.height), stream.codec_context.sample_aspect_ratio)
            times.append(frame.pts)
            on_frame()
            elapsed_ticks = (frame.pts or 0) - (times[0] or 0)
            if elapsed_ticks * (stream.time_base or 0) >= max_seconds:
                reached_max_seconds = True
                break
        if first is None:
            raise no_frames(path)

        times = in_display_order(times)
        rate, seconds = timing_of(file, times, frame.duration)
        read_to_the_end = not reached_max_seconds and len(times) < max_frames
        if not (read_to_the_end or None in times or (not seconds and is_stated_to_be_even(stream, first))):
            rate, seconds = timing_of_packets(path, times[0], on_frame)  # all parts of a clip get the same rate
            seconds = seconds[: len(times) + 1]
        notices = _fault_warnings(path, file, first, len(times), rate, read_to_the_end)
        fitted_sizes = _fitted_sizes(pixel_aspects)
        if len(fitted_sizes) > 1:
            notices.append(_size_warning(path, fitted_sizes))
        return Survey(
            first=first,
            frames=len(times),
            frame_rate=rate,
            pixel_aspect=stream.sample_aspect_ratio or Fraction(1),
            transparent=transparent,
            by_comfyui=any(key.lower() in ("prompt", "workflow") for key in file.container.metadata),
            notices=notices,
            seconds=seconds,
            repeated_frames=frozenset(repeats.frames),
            fitted_sizes=fitted_sizes,
        )


def _fitted_sizes(pixel_aspects: dict[FrameSize, Fraction | None]) -> dict[FrameSize, FrameSize]:
    """Return, for each size of frame, the largest size within the first one at which it is not distorted."""
    (full_width, full_height), first_aspect = next(iter(pixel_aspects.items()))
    fitted = {}
    for (width, height), aspect in pixel_aspects.items():
        shape = Fraction(width, height)
        if aspect and first_aspect:
            shape *= aspect / first_aspect
        fitted_width = max(1, min(full_width, round(full_height * shape)))
        fitted_height = max(1, min(full_height, round(full_width / shape)))
        if full_width - fitted_width <= 1 and full_height - fitted_height <= 1:  # the sizes were only rounded
            fitted[width, height] = full_width, full_height
        else:
            fitted[width, height] = fitted_width, fitted_height
    return fitted


def _size_warning(path: Path, fitted_sizes: dict[FrameSize, FrameSize]) -> Notice:
    """Return the warning for a video whose frames are of several sizes."""
    first, second, *_ = fitted_sizes
    bars = ", between black bars" if set(fitted_sizes.values()) != {first} else ""
    return warning(
        f"{path.name} changes size midway, from {first[0]} x {first[1]} to {second[0]} x {second[1]} pixels. Every "
        f"frame is scaled to fit the first size{bars}. Cut the video there to keep each part's own size."
    )


def _fault_warnings(
    path: Path, file: VideoFile, first: av.VideoFrame, frames: int, rate: Fraction | None, read_to_the_end: bool
) -> list[Notice]:
    """Return warnings if a file that has just been decoded is interlaced, cut short or damaged."""
    notices = []
    if first.interlaced_frame:
        notices.append(
            warning(f"{path.name} is interlaced, and is encoded as it is. Deinterlace it first, or motion will comb.")
        )
    stated_seconds = file.stated_seconds()
    slack_seconds = max(0.1, 1.5 / (rate or 1))
    if read_to_the_end and stated_seconds - file.read_seconds > slack_seconds:
        notices.append(
            warning(
                f"{path.name} is cut short: it holds {file.read_seconds:.2f} of the {stated_seconds:.2f} s that it "
                f"should. The {frames} frames that are there are used; copy or export it again to get the rest."
            )
        )
    elif file.damaged:
        notices.append(warning(f"{path.name} is damaged, and some frames show it. Copy or export it again."))
    return notices


def _survey_pictures(path: ListedSequence, files: list[Path], on_frame: Callable[[], None]) -> Survey:
    """Survey these files of the sequence that `path` names, or raise if they differ in size."""
    found = survey(files[0], 1, math.inf, on_frame)
    size = found.first.width, found.first.height
    transparent = False
    repeats = _Repeats()
    for file, frame in zip(files, frames_of(path), strict=False):
        on_frame()
        repeats.add(frame)
        if (frame.width, frame.height) != size:
            raise FileError(
                f"{file} is {frame.width} x {frame.height} pixels, but {files[0].name} is {size[0]} x {size[1]}. "
                "Make the pictures of a sequence the same size."
            )
        transparent = transparent or is_transparent(frame)
    return found._replace(
        frames=len(files),
        frame_rate=None,
        transparent=transparent,
        notices=[],
        repeated_frames=frozenset(repeats.frames),
    )
