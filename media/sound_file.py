"""Taking over another file's sound tracks and timecode."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ..errors import FileError, InputError
from .formats import Encoding
from .sound import LAYOUTS, EncodedTrack, decoded, picture_start, readable_tracks
from .timecode import advanced, timecode_of
from .video_file import demuxer, moving_picture


class SoundFile:
    """The stretch of it that goes with a video of `seconds`. It is checked here, before any work.

    The latent began `source_start` seconds into its source, which counts only if this file could be that source. The
    video begins `start` seconds into the latent.
    """

    def __init__(
        self, path: Path, encoding: Encoding, source_start: Fraction, start: Fraction, seconds: Fraction
    ) -> None:
        self.path, self.seconds, self.notes, self.warnings = path, seconds, list[str](), list[str]()
        with demuxer(path, "a sound or video file") as container:
            video, tracks, timecode = moving_picture(container), readable_tracks(container), timecode_of(container)
            if not (tracks or timecode):
                raise FileError(f"{path} has no sound that FFmpeg reads, and no timecode. Leave it out.")
            length = Fraction(container.duration or 0, av.time_base)
            is_source = video and not 0 < length < source_start + start + seconds - 1 / encoding.rate
            self.start = start + (source_start if is_source else 0)
            rate = (video and video.average_rate) or encoding.rate
            self.timecode = timecode and advanced(timecode, rate, self.start, encoding.rate)
            self._check(tracks, encoding)
            if unread := len(container.streams.audio) - len(tracks):
                self.warnings.append(f"{unread} of the sound tracks of {path.name} cannot be read, and are left out.")
            if tracks and 0 < length < self.start + seconds - Fraction(1, 10):
                self.warnings.append(f"{path.name} ends {float(self.start + seconds - length):.1f} s before the video.")
            self.notes += [f"The sound starts {float(self.start):.3f} s into {path.name}."] * bool(self.start)
            self.warnings += [f"{path.name} has a timecode, but no sound."] * (not tracks)

    def _check(self, tracks: list[av.AudioStream], encoding: Encoding) -> None:
        form = encoding.form
        for stream in tracks:
            if form.copies(codec := stream.codec.canonical_name):
                continue
            if stream.channels not in LAYOUTS:
                raise InputError(
                    f"{self.path} has {stream.channels} channels of {codec}, which cannot go with {form.label}. "
                    "Write a .mov or .mkv file, or mix it down."
                )
            self.notes.append(f"Its {codec} sound is encoded as {form.sound_codec}, to go with {form.label}.")

    def tracks(self, container: av.container.OutputContainer, encoding: Encoding) -> list[Any]:
        made: list[Any] = []
        with demuxer(self.path) as source:
            for stream in readable_tracks(source):
                if encoding.form.copies(stream.codec.canonical_name):
                    made.append(_CopiedTrack(container, stream, self._packets(stream.index)))
                else:
                    pieces = decoded(self.path, stream.index, self.start, self.seconds)
                    made.append(EncodedTrack(container, encoding, stream.channels, stream.rate, pieces))
                made[-1].stream.metadata.update(
                    {k: v for k, v in stream.metadata.items() if k in ("language", "title")}
                )
        return made

    def _packets(self, index: int) -> Iterator[av.Packet]:
        """In the video's clock. PCM is cut to the sample; of any other, the packet before the first is kept too, as
        its decoder needs that."""
        with demuxer(self.path) as container:
            stream: Any = container.streams[index]
            zero, position, earlier = picture_start(container) + self.start, None, list[av.Packet]()
            sample_bytes = stream.codec.canonical_name.startswith("pcm_") and stream.bit_rate // 8 // stream.rate
            for packet in container.demux(stream):
                if not packet.size or packet.pts is None:
                    continue
                if (time := packet.pts * stream.time_base - zero) >= self.seconds + Fraction(bool(sample_bytes), 100):
                    return
                if sample_bytes:  # counted, as Matroska's times are rounded
                    position = round(time * stream.rate) if position is None else position
                    lo, hi = max(0, -position), max(0, round(self.seconds * stream.rate) - position)
                    if data := bytes(packet)[lo * sample_bytes : hi * sample_bytes]:
                        yield _packet(data, position + lo, len(data) // sample_bytes, Fraction(1, stream.rate))
                    position += packet.size // sample_bytes
                    continue
                packet.pts = packet.dts = packet.pts - round(zero / stream.time_base)
                earlier.append(packet)
                if packet.pts + (packet.duration or 1) > 0:
                    yield from earlier
                    earlier.clear()
                del earlier[:-1]


def _packet(data: bytes, position: int, samples: int, tick: Fraction) -> av.Packet:
    packet = av.Packet(len(data))
    packet.update(data)
    packet.pts, packet.dts, packet.duration, packet.time_base, packet.is_keyframe = (
        position,
        position,
        samples,
        tick,
        True,
    )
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
