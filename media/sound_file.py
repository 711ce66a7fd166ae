"""Taking over another file's sound tracks and timecode."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

from ..errors import FileError, InputError
from ..notices import Notice, note, warning
from .formats import Encoding
from .sound import Clock, EncodedTrack, decoded, layout_of, picture_start, readable_tracks
from .timecode import advanced, timecode_of
from .video_file import SPLICE_SECONDS, demuxer, moving_picture


class SoundFile:
    """The stretch of it that goes with a video of `seconds`. It is checked here, before any work.

    The video begins `start` seconds into the latent. Its frames lay from and to `in_source` seconds in the latent's
    source, which counts in place of that if this file could be that source.
    """

    def __init__(
        self, path: Path, encoding: Encoding, in_source: tuple[Fraction, Fraction], start: Fraction, seconds: Fraction
    ) -> None:
        self.path = path
        self.seconds = seconds
        self.notices: list[Notice] = []
        with demuxer(path, "a sound or video file") as container:
            video, tracks, timecode = moving_picture(container), readable_tracks(container), timecode_of(container)
            if not (tracks or timecode):
                raise FileError(f"{path} has no sound that FFmpeg reads, and no timecode. Leave it out.")
            length = Fraction(container.duration or 0, av.time_base)
            self.start = in_source[0] if video and not 0 < length < in_source[1] else start
            rate = (video and video.average_rate) or encoding.rate
            self.timecode = timecode and advanced(timecode, rate, self.start, encoding.rate)
            self._check(tracks, encoding)
            if unread := len(container.streams.audio) - len(tracks):
                self.notices.append(
                    warning(f"{unread} of the sound tracks of {path.name} cannot be read, and are left out.")
                )
            if tracks and 0 < length < self.start + seconds - Fraction(1, 10):
                self.notices.append(
                    warning(f"{path.name} ends {float(self.start + seconds - length):.1f} s before the video.")
                )
            if self.start:
                self.notices.append(note(f"The sound starts {float(self.start):.3f} s into {path.name}."))
            if not tracks:
                self.notices.append(warning(f"{path.name} has a timecode, but no sound."))

    def _check(self, tracks: list[av.AudioStream], encoding: Encoding) -> None:
        form = encoding.form
        for stream in tracks:
            if form.copies(stream):
                continue
            codec = stream.codec.canonical_name
            if stream.channels > 8 and form.sound_codec == "aac":
                raise InputError(
                    f"{self.path} has {stream.channels} channels of {codec}, which cannot go with {form.label}. "
                    "Write a .mov or .mkv file, or mix it down."
                )
            self.notices.append(note(f"Its {codec} sound is encoded as {form.sound_codec}, to go with {form.label}."))

    def tracks(self, container: av.container.OutputContainer, encoding: Encoding) -> list[Any]:
        made: list[Any] = []
        with demuxer(self.path) as source:
            for stream in readable_tracks(source):
                if encoding.form.copies(stream):
                    made.append(
                        _CopiedTrack(container, stream, _packets(self.path, stream.index, self.start, self.seconds))
                    )
                else:
                    layout = layout_of(stream, usual=encoding.form.sound_codec == "aac")
                    pieces = decoded(self.path, stream.index, self.start, self.seconds, layout, stream.rate)
                    made.append(EncodedTrack(container, encoding, layout, stream.rate, pieces))
                made[-1].stream.disposition = stream.disposition.value
                made[-1].stream.metadata.update(
                    {k: v for k, v in stream.metadata.items() if k in ("language", "title")}
                )
        return made


def _packets(path: Path, index: int, start: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    """Of a stretch of one track, in the video's clock."""
    with demuxer(path) as container:
        stream: Any = container.streams[index]
        packets = (packet for packet in container.demux(stream) if packet.size and packet.pts is not None)
        cut = _cut_to_the_sample if stream.codec.canonical_name.startswith("pcm_") else _cut_to_the_packet
        yield from cut(packets, stream, picture_start(container) + start, seconds)


def _cut_to_the_sample(packets: Iterator[Any], stream: Any, zero: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    clock, wanted, tick = Clock(zero, stream.rate), round(seconds * stream.rate), Fraction(1, stream.rate)
    sample_bytes = stream.bit_rate // 8 // stream.rate
    for packet in packets:
        silence, position = clock.place(packet.pts * stream.time_base, packet.size // sample_bytes)
        data, position = bytes(silence * sample_bytes) + bytes(packet), position - silence
        if position >= wanted:
            return
        if data := data[max(0, -position) * sample_bytes : (wanted - position) * sample_bytes]:
            yield _packet(data, max(0, position), len(data) // sample_bytes, tick)


def _cut_to_the_packet(packets: Iterator[Any], stream: Any, zero: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    """The packet before the first is kept too, as a decoder needs it."""
    shift, previous, earlier = round(zero / stream.time_base), None, list[av.Packet]()
    for packet in packets:
        if previous and not 0 < (packet.pts - shift - previous.pts) * stream.time_base <= SPLICE_SECONDS:
            shift = packet.pts - previous.pts - (previous.duration or 1)
        packet.pts = packet.dts = packet.pts - shift
        if packet.pts * stream.time_base >= seconds:
            return
        previous = SimpleNamespace(pts=packet.pts, duration=packet.duration)  # the muxer takes the packet apart
        earlier.append(packet)
        if packet.pts + (packet.duration or 1) > 0:
            yield from earlier
            earlier.clear()
        del earlier[:-1]


def _packet(data: bytes, position: int, samples: int, tick: Fraction) -> av.Packet:
    packet = av.Packet(len(data))
    packet.update(data)
    packet.pts = packet.dts = position
    packet.duration, packet.time_base, packet.is_keyframe = samples, tick, True
    return packet


class _CopiedTrack:
    def __init__(self, container: av.container.OutputContainer, source: av.AudioStream, packets: Iterator[Any]) -> None:
        self.container, self.packets, self.seconds = container, packets, -1
        self.stream = container.add_stream_from_template(source, opaque=True)
        self.stream.time_base = Fraction(1, source.rate)

    def advance(self, seconds: Fraction | float) -> None:
        while self.seconds < seconds and (packet := next(self.packets, None)) is not None:
            packet.stream, self.seconds = self.stream, packet.pts * packet.time_base
            self.container.mux(packet)

    def finish(self) -> None:
        self.advance(float("inf"))
