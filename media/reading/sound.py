"""Sound as a waveform: checking it, and reading it from a file."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..sequences import sequence_at
from .video_file import SPLICE_SECONDS, demuxer, moving_picture

LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 8: "7.1"}
# A player clips samples at 1, and the AAC encoder fails or hangs on huge ones.
_CLIPPED_AT = 4
_REFUSED_ABOVE = 1e5
PIECE_SAMPLES = 4096
_GAP_SECONDS = 0.03  # a smaller difference in a track's times is taken for rounding


class Sound(NamedTuple):
    """A waveform that starts with the video's first frame."""

    waveform: Tensor  # [channels, samples]
    sample_rate: int

    def after(self, seconds: Fraction) -> "Sound":
        """Return the sound without its first so many seconds."""
        return Sound(self.waveform[:, round(seconds * self.sample_rate) :], self.sample_rate)

    def fitted_to(self, other: "Sound") -> "Sound":
        """Return the sound with the other's channels and sample rate."""
        waveform = self.waveform.detach().to("cpu", torch.float32)
        channels = len(other.waveform)
        if (len(waveform), channels) == (1, 2):  # as a player does. FFmpeg would make it 3 dB quieter
            waveform = waveform.expand(2, -1)
        if (len(waveform), self.sample_rate) == (channels, other.sample_rate):
            return Sound(waveform, self.sample_rate)
        layout = LAYOUTS[len(waveform)]
        pieces = (piece for piece in waveform.split(PIECE_SAMPLES, dim=1) if piece.numel())
        frames = (audio_frame(piece, layout, self.sample_rate) for piece in pieces)
        converted = _resampled(frames, LAYOUTS[channels], other.sample_rate)
        values = [torch.from_numpy(np.array(frame.to_ndarray())) for frame in converted]
        return Sound(torch.cat([torch.zeros(channels, 0), *values], dim=1), other.sample_rate)

    @property
    def seconds(self) -> Fraction:
        return Fraction(self.waveform.shape[1], self.sample_rate)

    def checked_for(self, seconds: Fraction) -> "Sound":
        """Return the sound cut to a video of so many seconds, or raise if that part of it cannot be encoded."""
        if len(self.waveform) not in LAYOUTS or self.sample_rate < 1:
            raise InputError("The audio must have 1 to 6 or 8 channels, and a sample rate. Fix it or leave it out.")
        waveform = self.waveform[:, : round(seconds * self.sample_rate)]
        peak = float(waveform.abs().max()) if waveform.numel() else 0.0
        if math.isnan(peak) or peak > _REFUSED_ABOVE:
            raise InputError(
                f"The audio holds a sample of {peak:.3g}, where full scale is 1. Check the audio VAE, or leave it out."
            )
        return Sound(waveform, self.sample_rate)


def readable_tracks(container: av.container.InputContainer) -> list[av.AudioStream]:
    """Return the sound tracks that FFmpeg can decode. An iPhone's spatial track, for one, has no decoder."""
    return [stream for stream in container.streams.audio if stream.codec_context and stream.rate and stream.channels]


def picture_start(container: av.container.InputContainer) -> Fraction:
    """Return the time, in seconds of the file's own clock, at which its video begins, or else its first sound track."""
    stream: Any = moving_picture(container) or next(iter(container.streams.audio), None)
    return (stream.start_time or 0) * stream.time_base if stream else Fraction(0)


class Clock:
    """Gives each piece of a track its position, in samples from the video's first frame.

    It counts samples, because containers round their times, but it keeps a real gap. Where the file's clock steps back
    or leaps, recordings were joined, and the pieces just follow on.
    """

    def __init__(self, zero_seconds: Fraction, sample_rate: int) -> None:
        self.zero_seconds = zero_seconds  # the time, in the file's clock, of position 0
        self.sample_rate = sample_rate
        self.end: int | None = None  # the position just after the last piece

    def place(self, stated_seconds: Fraction | None, samples: int) -> tuple[int, int]:
        """Return the samples of silence to put before the next piece, and the position at which that piece starts."""
        previous_end = self.end or 0
        start = previous_end
        if stated_seconds is not None:
            stated_start = round((stated_seconds - self.zero_seconds) * self.sample_rate)
            gap_samples = stated_start - previous_end
            is_first_piece = self.end is None
            if is_first_piece or _GAP_SECONDS < gap_samples / self.sample_rate <= SPLICE_SECONDS:
                start = stated_start
            elif abs(gap_samples) > _GAP_SECONDS * self.sample_rate:
                self.zero_seconds += Fraction(gap_samples, self.sample_rate)
        self.end = start + samples
        silent_samples = max(0, start - max(0, previous_end))
        return silent_samples, start


def decoded(path: Path, index: int, start: Fraction, seconds: Fraction, layout: str, rate: int) -> Iterator[Tensor]:
    """Yield `seconds` of the track `index`, from `start` seconds into the video, in pieces [channels, samples]."""
    with demuxer(path) as container:
        clock = Clock(picture_start(container) + start, rate)
        wanted_samples = round(seconds * rate)
        frames: Any = container.decode(container.streams[index])
        for piece in _resampled(frames, layout, rate):
            stated_seconds = None if piece.pts is None or not piece.time_base else piece.pts * piece.time_base
            values = piece.to_ndarray()
            silent_samples, position = clock.place(stated_seconds, piece.samples)
            silent_samples -= max(0, position - wanted_samples)  # a gap may reach past the end
            if silent_samples > 0:
                yield from torch.zeros(()).expand(len(values), silent_samples).split(PIECE_SAMPLES, dim=1)
            values = values[:, max(0, -position) : max(0, wanted_samples - position)]
            if values.size:
                yield torch.from_numpy(np.array(values))
            if position + piece.samples >= wanted_samples:
                return


def _resampled(frames: Iterable[av.AudioFrame], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """Yield the frames as planar floats in one layout and rate. A broadcast changes its own between programmes."""
    for _, run in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", layout, rate)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)


def is_only_a_count(layout: str) -> bool:
    """Say whether a layout's name, such as "6 channels", says nothing of where its channels belong."""
    return layout.endswith("channels")


def layout_of(stream: av.AudioStream, usual: bool) -> str:
    """Return the channel layout to decode a track to: its own, or with `usual` one of `LAYOUTS`.

    A layout that is only a count of channels is kept even then, unless the count is 7, which `LAYOUTS` lacks.
    """
    own = stream.layout.name
    if not usual or (is_only_a_count(own) and stream.channels != 7):
        return own
    return LAYOUTS.get(stream.channels, "7.1")


def read_sound(path: Path, start: Fraction, seconds: Fraction) -> Sound | None:
    """Return `seconds` of the track that a player would play, padded with silence, or None if there is no track.

    It begins `start` seconds into the video.
    """
    if sequence_at(path):
        return None
    with demuxer(path) as container:
        tracks = readable_tracks(container)
        if not tracks:
            return None
        stream = max(tracks, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default))
        index = stream.index
        rate = stream.rate
        layout = layout_of(stream, usual=True)
    waveform = torch.zeros(av.AudioLayout(layout).nb_channels, round(seconds * rate))
    position = 0
    for piece in decoded(path, index, start, seconds, layout, rate):
        waveform[:, position : position + piece.shape[1]] = piece
        position += piece.shape[1]
    return Sound(waveform, rate)


def audio_frame(piece: Tensor, layout: str, sample_rate: int) -> av.AudioFrame:
    values = piece.detach().to("cpu", torch.float32).nan_to_num().clamp(-_CLIPPED_AT, _CLIPPED_AT)
    frame = av.AudioFrame.from_ndarray(values.contiguous().numpy(), format="fltp", layout=layout)
    frame.sample_rate = sample_rate
    return frame
