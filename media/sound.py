"""Sound as a waveform: checking it, reading it from a file, and encoding it."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .formats import Encoding
from .sequences import sequence_at
from .video_file import SPLICE_SECONDS, demuxer, moving_picture

LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 8: "7.1"}
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_LOUDEST, _CLIPPED_AT = 1e5, 4  # a player clips at 1, and the AAC encoder fails or hangs on huge samples
_PIECE_SAMPLES = 4096
_GAP_SECONDS = 0.03


class Sound(NamedTuple):
    """It starts with the picture."""

    waveform: Tensor  # [channels, samples]
    sample_rate: int

    def after(self, seconds: Fraction) -> "Sound":
        """Return the sound without its first so many seconds."""
        return Sound(self.waveform[:, round(seconds * self.sample_rate) :], self.sample_rate)

    def heard(self, seconds: Fraction) -> "Sound":
        """The part that the picture lasts for. Only that has to be sound."""
        if len(self.waveform) not in LAYOUTS or self.sample_rate < 1:
            raise InputError("The audio must have 1 to 6 or 8 channels, and a sample rate. Fix it or leave it out.")
        waveform = self.waveform[:, : round(seconds * self.sample_rate)]
        if waveform.numel() and not (peak := float(waveform.abs().max())) <= _LOUDEST:
            raise InputError(
                f"The audio holds a sample of {peak:.3g}, where full scale is 1. Check the audio VAE, or leave it out."
            )
        return Sound(waveform, self.sample_rate)

    def tracks(self, container: av.container.OutputContainer, encoding: Encoding) -> list["EncodedTrack"]:
        pieces, layout = self.waveform.split(_PIECE_SAMPLES, dim=1), LAYOUTS[len(self.waveform)]
        return [EncodedTrack(container, encoding, layout, self.sample_rate, pieces)] if self.waveform.numel() else []


class EncodedTrack:
    """Feeds the sound in step with the picture, so that the muxer never has to hold either."""

    def __init__(
        self,
        container: av.container.OutputContainer,
        encoding: Encoding,
        layout: str,
        sample_rate: int,
        pieces: Iterable[Tensor],
    ) -> None:
        self.container, self.sample_rate, self.pieces, self.position = container, sample_rate, iter(pieces), 0
        codec, channels = encoding.form.sound_codec or "", av.AudioLayout(layout).nb_channels
        self.layout = LAYOUTS.get(channels, layout) if layout.endswith("channels") else layout
        rate = sample_rate if codec != "aac" or sample_rate in _AAC_RATES else 48000
        bit_rate = min(96_000, 4 * rate) * channels  # which PCM ignores
        self.stream: Any = container.add_stream(codec, rate=rate, layout=self.layout, bit_rate=bit_rate)

    def advance(self, seconds: Fraction | float) -> None:
        while self.position < seconds * self.sample_rate and (samples := next(self.pieces, None)) is not None:
            values = samples.detach().to("cpu", torch.float32).nan_to_num().clamp(-_CLIPPED_AT, _CLIPPED_AT)
            frame = av.AudioFrame.from_ndarray(values.contiguous().numpy(), format="fltp", layout=self.layout)
            frame.sample_rate, frame.time_base = self.sample_rate, Fraction(1, self.sample_rate)
            frame.pts = self.position
            self.container.mux(self.stream.encode(frame))
            self.position += samples.shape[1]

    def finish(self) -> None:
        self.advance(float("inf"))
        self.container.mux(self.stream.encode(None))


def readable_tracks(container: av.container.InputContainer) -> list[av.AudioStream]:
    """An iPhone's spatial track, for one, has no decoder."""
    return [stream for stream in container.streams.audio if stream.codec_context and stream.rate and stream.channels]


def picture_start(container: av.container.InputContainer) -> Fraction:
    """The time, in a file's own clock, at which it begins."""
    first: Any = moving_picture(container) or next(iter(container.streams.audio), None)
    return (first.start_time or 0) * first.time_base if first else Fraction(0)


class Clock:
    """Places a track's pieces, in samples from the video's first frame. It counts, as containers round their times, but
    keeps a gap. Where the file's clock steps back or leaps, recordings were joined, and the pieces just follow on."""

    def __init__(self, zero: Fraction, sample_rate: int) -> None:
        self.zero, self.rate = zero, sample_rate
        self.end: int | None = None

    def place(self, time: Fraction | None, samples: int) -> tuple[int, int]:
        """The silence to put before this piece, and where it starts."""
        stated, end = None if time is None else round((time - self.zero) * self.rate), self.end
        start = (stated or 0) if end is None else end
        if stated is not None and _GAP_SECONDS < (stated - start) / self.rate <= SPLICE_SECONDS:
            start = stated
        elif stated is not None and abs(stated - start) > _GAP_SECONDS * self.rate:
            self.zero += Fraction(stated - start, self.rate)
        self.end = start + samples
        return max(0, start - max(0, end or 0)), start


def decoded(path: Path, index: int, start: Fraction, seconds: Fraction, layout: str, rate: int) -> Iterator[Tensor]:
    """A stretch of one track, in pieces [channels, samples]."""
    with demuxer(path) as container:
        clock, wanted = Clock(picture_start(container) + start, rate), round(seconds * rate)
        frames: Any = container.decode(container.streams[index])
        for piece in _resampled(frames, layout, rate):
            time = None if piece.pts is None or not piece.time_base else piece.pts * piece.time_base
            values, (silence, position) = piece.to_ndarray(), clock.place(time, piece.samples)
            if (silence := silence - max(0, position - wanted)) > 0:
                yield from torch.zeros(()).expand(len(values), silence).split(_PIECE_SAMPLES, dim=1)
            if (values := values[:, max(0, -position) : max(0, wanted - position)]).size:
                yield torch.from_numpy(np.array(values))
            if position + piece.samples >= wanted:
                return


def _resampled(frames: Iterable[av.AudioFrame], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """A broadcast changes its layout between programmes."""
    for _, run in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", layout, rate)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)


def layout_of(stream: av.AudioStream, usual: bool) -> str:
    """To decode it to. With `usual`, one of `LAYOUTS`, or its own if that says nothing of where its channels belong."""
    name = stream.layout.name
    return (
        name
        if not usual or (name.endswith("channels") and stream.channels != 7)
        else LAYOUTS.get(stream.channels, "7.1")
    )


def read_sound(path: Path, start: Fraction, seconds: Fraction, like: tuple[int, int] | None = None) -> Sound | None:
    """The track that a player would play, filled up to `seconds`. `like` is a count of channels and a sample rate."""
    if sequence_at(path):
        return None
    with demuxer(path) as container:
        tracks = readable_tracks(container)
        if not tracks:
            return None
        stream = max(tracks, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default))
        index = stream.index
        layout, rate = (LAYOUTS[like[0]], like[1]) if like else (layout_of(stream, True), stream.rate)
    waveform, position = torch.zeros(av.AudioLayout(layout).nb_channels, round(seconds * rate)), 0
    for piece in decoded(path, index, start, seconds, layout, rate):
        waveform[:, position : position + piece.shape[1]], position = piece, position + piece.shape[1]
    return Sound(waveform, rate)
