"""The frame rate of a video, and the time of each frame where that rate is not kept."""

import bisect
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ..rates import as_standard, nearest_usual
from .video_file import SPLICE_SECONDS, VideoFile, opened

_HIGHEST_EVENED_RATE = Fraction(240)  # that of a phone's slow motion
_REORDERED_FRAMES = 16  # the most that H.264 allows


def in_display_order(times: list[Any]) -> list[Any]:
    """Return the frames' times sorted, if they are distinct and none has to move far. Otherwise leave them as they are.

    An AVI with B-frames has its times in the order of decoding. A longer step back is a splice.
    """
    if None in times or len(times) < 2:
        return times
    ordered = sorted(times)
    is_near = (
        abs(bisect.bisect_left(ordered, time) - number) <= _REORDERED_FRAMES for number, time in enumerate(times)
    )
    return ordered if len(set(times)) == len(times) and all(is_near) else times


def is_stated_to_be_even(stream: av.VideoStream, first: av.VideoFrame) -> bool:
    """Say whether the header's length is that of its count of frames, if each lasts as long as the first."""
    if not (first.duration and stream.frames and stream.duration):
        return False
    return abs(stream.frames * first.duration - stream.duration) <= first.duration / 2


def timing_of_packets(path: Path, first_time: int, on_frame: Callable[[], None]) -> tuple[Fraction | None, list[float]]:
    """Return the `timing_of` of a whole video from the frame at `first_time` on, without decoding it."""
    with opened(path) as file:
        times = []
        durations = {}
        for packet in file.container.demux(file.stream):
            on_frame()
            if packet.pts is not None and not packet.is_discard:
                times.append(packet.pts)
                durations[packet.pts] = packet.duration
        shown = list(itertools.dropwhile(lambda time: time < first_time, in_display_order(times)))
        return timing_of(file, shown, durations[shown[-1]] if shown else None)


def timing_of(file: VideoFile, times: list[Any], last_duration: int | None) -> tuple[Fraction | None, list[float]]:
    """Return the frame rate, and the seconds to each frame and to the end if the frames do not keep to that rate.

    `times` and `last_duration` are in ticks of the stream's time base.
    """
    stream = file.stream
    stated_rate = stream.average_rate or stream.guessed_rate
    tick_seconds = stream.time_base
    if None in times:  # this is a bare stream, whose average is only FFmpeg's default
        stated_rate = stream.guessed_rate or stated_rate
    if None in times or not tick_seconds:
        return stated_rate and as_standard(stated_rate), []
    longest_gap = SPLICE_SECONDS / tick_seconds if file.container.format.name.startswith("mpeg") else math.inf
    steps = [after - before for before, after in itertools.pairwise(times)]
    gaps = sorted(step for step in steps if 0 < step <= longest_gap)
    if not gaps:
        return stated_rate and as_standard(stated_rate), []

    mean_gap = Fraction(sum(gaps), len(gaps))
    usual_gap = gaps[len(gaps) // 4]  # a short one, so that few frames are left out where the rate is highest
    steps = [step if 0 < step <= longest_gap else usual_gap for step in steps]  # at a splice, the clock starts again
    ticks = [0, *itertools.accumulate(steps)]
    drift = max(abs(time - number * ticks[-1] / len(steps)) for number, time in enumerate(ticks))
    if max(gaps[-1], last_duration or 0) > 1.5 * gaps[0] + 1 or drift > mean_gap / 2 + 1:
        alike = [gap for gap in gaps if abs(gap - usual_gap) <= usual_gap / 8 + 1]  # times are rounded, and jitter
        rate = min(nearest_usual(len(alike) / (sum(alike) * tick_seconds)), _HIGHEST_EVENED_RATE)
        ticks.append(ticks[-1] + (last_duration or usual_gap))
        return rate, [float(time * tick_seconds) for time in ticks]
    seconds = mean_gap * len(times) * tick_seconds
    if stated_rate and abs(seconds * stated_rate - len(times)) <= 0.5:
        return as_standard(stated_rate), []
    return as_standard((len(times) / seconds).limit_denominator(100_000)), []
