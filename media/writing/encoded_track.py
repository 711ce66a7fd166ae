"""Encoding sound into a track of a video file."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
from torch import Tensor

from ..formats import Encoding
from ..reading.sound import LAYOUTS, PIECE_SAMPLES, Sound, audio_frame, is_only_a_count

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)


class EncodedTrack:
    """An output track that encodes its sound in step with the video, so that the muxer never has to hold either."""

    def __init__(
        self,
        container: av.container.OutputContainer,
        encoding: Encoding,
        layout: str,
        sample_rate: int,
        pieces: Iterable[Tensor],
    ) -> None:
        self.container = container
        self.sample_rate = sample_rate
        self.pieces = iter(pieces)
        self.written_samples = 0
        codec = encoding.form.sound_codec or ""
        channels = av.AudioLayout(layout).nb_channels
        self.layout = LAYOUTS.get(channels, layout) if is_only_a_count(layout) else layout
        rate = encoded_rate(sample_rate, encoding)
        bit_rate = min(96_000, 4 * rate) * channels  # PCM ignores this
        self.stream: Any = container.add_stream(codec, rate=rate, layout=self.layout, bit_rate=bit_rate)

    def advance(self, seconds: Fraction | float) -> None:
        """Encode and write pieces until the track reaches this time, or has no more."""
        while self.written_samples < seconds * self.sample_rate and (piece := next(self.pieces, None)) is not None:
            frame = audio_frame(piece, self.layout, self.sample_rate)
            frame.time_base = Fraction(1, self.sample_rate)
            frame.pts = self.written_samples
            self.container.mux(self.stream.encode(frame))
            self.written_samples += piece.shape[1]

    def finish(self) -> None:
        """Write the rest of the sound, and flush the encoder."""
        self.advance(float("inf"))
        self.container.mux(self.stream.encode(None))


def encoded_rate(sample_rate: int, encoding: Encoding) -> int:
    """Return the rate at which a sound is written. AAC takes only certain ones."""
    return 48000 if encoding.form.sound_codec == "aac" and sample_rate not in _AAC_RATES else sample_rate


def tracks_for(sound: Sound, container: av.container.OutputContainer, encoding: Encoding) -> list[EncodedTrack]:
    """Add a track for a sound to the container, unless the sound is empty. Return the tracks that were added."""
    if not sound.waveform.numel():
        return []
    pieces = sound.waveform.split(PIECE_SAMPLES, dim=1)
    return [EncodedTrack(container, encoding, LAYOUTS[len(sound.waveform)], sound.sample_rate, pieces)]
