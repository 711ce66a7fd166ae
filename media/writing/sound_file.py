"""Taking over another file's sound tracks and timecode."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ...errors import FileError, InputError
from ...notices import Notice, note, warning
from ..formats import Encoding
from ..reading.sound import Clock, decoded, layout_of, picture_start, readable_tracks
from ..reading.timecode import advanced, timecode_of
from ..reading.video_file import SPLICE_SECONDS, demuxer, moving_picture
from .encoded_track import EncodedTrack


def stated_seconds(path: Path) -> Fraction:
    """Return the length of a sound or video file, or 0 where it is unknown."""
    with demuxer(path, "a sound or video file") as container:
        return _seconds_of(container)


def _seconds_of(container: av.container.InputContainer) -> Fraction:
    return Fraction(container.duration or 0, av.time_base)


class SoundFile:
    """The part of a file's sound that goes with a video of `seconds`. It is checked here, before any work.

    The video begins `start` seconds into the latent. `in_source` holds the times of its first and last frame in the
    latent's source. If this file could be that source, the sound begins at the first of those, and else at `start`.
    """

    def __init__(
        self, path: Path, encoding: Encoding, in_source: tuple[Fraction, Fraction], start: Fraction, seconds: Fraction
    ) -> None:
        self.path = path
        self.seconds = seconds
        self.notices: list[Notice] = []
        with demuxer(path, "a sound or video file") as container:
            video = moving_picture(container)
            tracks = readable_tracks(container)
            timecode = timecode_of(container)
            if not (tracks or timecode):
                raise FileError(f"{path} has no sound that FFmpeg reads, and no timecode. Leave it out.")
            file_seconds = _seconds_of(container)
            first_frame_seconds, last_frame_seconds = in_source
            could_be_the_source = video is not None and not 0 < file_seconds < last_frame_seconds
            self.start = first_frame_seconds if could_be_the_source else start
            rate = video.average_rate if video and video.average_rate else encoding.rate
            self.timecode = advanced(timecode, rate, self.start, encoding.rate) if timecode else None
            self._check_codecs(tracks, encoding)
            if unreadable := len(container.streams.audio) - len(tracks):
                self.notices.append(
                    warning(f"{unreadable} of the sound tracks of {path.name} cannot be read, and are left out.")
                )
            missing_seconds = self.start + seconds - file_seconds
            if tracks and file_seconds > 0 and missing_seconds > Fraction(1, 10):
                self.notices.append(warning(f"{path.name} ends {float(missing_seconds):.1f} s before the video."))
            if self.start:
                self.notices.append(note(f"The sound starts {float(self.start):.3f} s into {path.name}."))
            if not tracks:
                self.notices.append(warning(f"{path.name} has a timecode, but no sound."))

    def _check_codecs(self, tracks: list[av.AudioStream], encoding: Encoding) -> None:
        """Add a note for each track that has to be encoded again, or raise if the format cannot hold it."""
        form = encoding.form
        for stream in tracks:
            if form.can_copy(stream):
                continue
            codec = stream.codec.canonical_name
            if stream.channels > 8 and form.sound_codec == "aac":
                raise InputError(
                    f"{self.path} has {stream.channels} channels of {codec}, which cannot go with {form.label}. "
                    "Write a .mov or .mkv file, or mix it down."
                )
            self.notices.append(note(f"Its {codec} sound is encoded as {form.sound_codec}, to go with {form.label}."))

    def tracks(self, container: av.container.OutputContainer, encoding: Encoding) -> list[Any]:
        """Add each readable track to the container, to be copied if its codec suits and else encoded. Return them."""
        tracks = []
        with demuxer(self.path) as source:
            for stream in readable_tracks(source):
                track: _CopiedTrack | EncodedTrack
                if encoding.form.can_copy(stream):
                    track = _CopiedTrack(container, stream, _packets(self.path, stream.index, self.start, self.seconds))
                else:
                    layout = layout_of(stream, usual=encoding.form.sound_codec == "aac")
                    pieces = decoded(self.path, stream.index, self.start, self.seconds, layout, stream.rate)
                    track = EncodedTrack(container, encoding, layout, stream.rate, pieces)
                labels = {key: text for key, text in stream.metadata.items() if key in ("language", "title")}
                track.stream.disposition = stream.disposition.value
                track.stream.metadata.update(labels)
                tracks.append(track)
        return tracks


def _packets(path: Path, index: int, start: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    """Yield the packets for `seconds` of the track `index`, from `start` seconds on, in the new video's clock."""
    with demuxer(path) as container:
        stream: Any = container.streams[index]
        packets = (packet for packet in container.demux(stream) if packet.size and packet.pts is not None)
        cut = _cut_to_the_sample if stream.codec.canonical_name.startswith("pcm_") else _cut_to_the_packet
        yield from cut(packets, stream, picture_start(container) + start, seconds)


def _cut_to_the_sample(packets: Iterator[Any], stream: Any, start: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    """Yield exactly `seconds` of a PCM track, or less if it ends, from `start` in the file's clock. Gaps are silent."""
    clock = Clock(start, stream.rate)
    wanted_samples = round(seconds * stream.rate)
    time_base = Fraction(1, stream.rate)
    sample_bytes = stream.bit_rate // 8 // stream.rate  # for all channels together
    for packet in packets:
        silent_samples, position = clock.place(packet.pts * stream.time_base, packet.size // sample_bytes)
        data = bytes(silent_samples * sample_bytes) + bytes(packet)
        position -= silent_samples
        if position >= wanted_samples:
            return
        data = data[max(0, -position) * sample_bytes : (wanted_samples - position) * sample_bytes]
        if data:
            yield _pcm_packet(data, max(0, position), len(data) // sample_bytes, time_base)


def _cut_to_the_packet(packets: Iterator[Any], stream: Any, start: Fraction, seconds: Fraction) -> Iterator[av.Packet]:
    """Yield the whole packets that cover `seconds` of a compressed track, from `start` in the file's clock.

    The packet before the first is kept too, as a decoder needs it.
    """
    shift_ticks = round(start / stream.time_base)
    previous_pts = None  # this and the duration are kept by themselves, because the muxer takes the packet apart
    previous_duration = 0
    pending: list[av.Packet] = []
    for packet in packets:
        if previous_pts is not None:
            step_seconds = (packet.pts - shift_ticks - previous_pts) * stream.time_base
            if not 0 < step_seconds <= SPLICE_SECONDS:  # recordings were joined here, so the packet just follows on
                shift_ticks = packet.pts - previous_pts - previous_duration
        packet.pts = packet.dts = packet.pts - shift_ticks
        if packet.pts * stream.time_base >= seconds:
            return
        duration = packet.duration or 1
        previous_pts = packet.pts
        previous_duration = duration
        pending.append(packet)
        if packet.pts + duration > 0:
            yield from pending
            pending.clear()
        else:
            del pending[:-1]


def _pcm_packet(data: bytes, position: int, samples: int, time_base: Fraction) -> av.Packet:
    packet = av.Packet(len(data))
    packet.update(data)
    packet.pts = packet.dts = position
    packet.duration = samples
    packet.time_base = time_base
    packet.is_keyframe = True
    return packet


class _CopiedTrack:
    """An output track that takes another file's packets as they are, in step with the video."""

    def __init__(self, container: av.container.OutputContainer, source: av.AudioStream, packets: Iterator[Any]) -> None:
        self.container = container
        self.packets = packets
        self.last_packet_seconds = -1
        self.stream: Any = container.add_stream_from_template(source, opaque=True)
        self.stream.time_base = Fraction(1, source.rate)

    def advance(self, seconds: Fraction | float) -> None:
        """Write packets until the track reaches this time, or has no more."""
        while self.last_packet_seconds < seconds and (packet := next(self.packets, None)) is not None:
            self.last_packet_seconds = packet.pts * packet.time_base
            packet.stream = self.stream
            self.container.mux(packet)

    def finish(self) -> None:
        """Write the rest of the packets."""
        self.advance(float("inf"))
