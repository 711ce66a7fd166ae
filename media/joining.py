"""Joining parts by copying their packets, into one file or into numbered pictures, and after an earlier video."""

import io
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import PngImagePlugin

from ..errors import InputError
from ..notices import Notice, note
from .formats import Encoding
from .rates import is_same_rate
from .sequences import PictureSequence, sequence_at
from .sound import Sound, read_sound
from .sound_file import SoundFile
from .video_file import opened, stored_size
from .video_reader import VideoReader
from .video_writer import add_video, muxer, write_pictures


class EarlierVideo:
    """A video that a new one follows. It is checked here, before any work."""

    def __init__(self, path: Path, height: int, width: int, rate: Fraction) -> None:
        self.path = path
        self.notices: list[Notice] = []
        with VideoReader(path) as reader:
            self.frames, own_height, own_width, _ = reader.shape
            own_rate = reader.frame_rate or rate
            self._is_upright_file = reader.is_upright and not sequence_at(path)
        if (own_height, own_width) != (height, width):
            raise InputError(
                f"The earlier video is {own_width} x {own_height} pixels, but the new one is {width} x {height}. "
                "Make them the same size."
            )
        if not is_same_rate(own_rate, rate):
            raise InputError(
                f"The earlier video has {float(own_rate):.6g} frames per second, but the new one {float(rate):.6g}. "
                "Set frame_rate to the earlier one's."
            )

    @contextmanager
    def in_the_form_of(self, part: Path, encoding: Encoding) -> Iterator[Path]:
        """Yield a file of this video that can be joined to `part`: the video itself, or else a copy encoded again."""
        if self._can_be_copied_before(part):
            yield self.path
            return
        self.notices.append(note("The earlier video is in another format, so it was encoded again."))
        with tempfile.TemporaryDirectory(dir=part.parent) as folder, VideoReader(self.path) as reader:
            write_pictures(Path(folder, "earlier"), reader.pictures(), encoding)
            yield Path(folder, "earlier")

    def _can_be_copied_before(self, part: Path) -> bool:
        """Say whether this video is coded as `part` is, and shows the frame of every packet that it holds."""
        if not self._is_upright_file or _codec_settings(self.path) != _codec_settings(part):
            return False
        shown_frames, _, _ = stored_size(self.path)
        return shown_frames == len(_frame_numbers(self.path))

    def followed_by(self, sound: Sound | None, rate: Fraction) -> Sound | None:
        """Return this video's sound, padded or cut to its picture, and then `sound`. Silence stands in for either."""
        seconds = self.frames / rate
        if sound is None:
            return read_sound(self.path, Fraction(0), seconds)
        channels = len(sound.waveform)
        own = read_sound(self.path, Fraction(0), seconds, (channels, sound.sample_rate))
        first = own.waveform if own else torch.zeros(channels, round(seconds * sound.sample_rate))
        return Sound(torch.cat([first, sound.waveform.to(first)], dim=1), sound.sample_rate)


def _codec_settings(path: Path) -> list[Any]:
    """Return what must be equal in two videos for their packets to be joined.

    In H.264 and H.265, `extradata` holds the parameter sets, which cover all else, the rate included.
    """
    with opened(path) as file:
        names = "name", "extradata", "profile", "pix_fmt", "colorspace", "color_primaries", "color_trc"
        return [getattr(file.stream.codec_context, name) for name in names]


def _frame_numbers(path: Path) -> list[int]:
    """Return, for each packet in the order of the file, the number of the frame that it shows."""
    times = [packet.pts or 0 for packet in _packets(path)]
    return np.argsort(np.argsort(times)).tolist()


def join(
    path: Path,
    parts: Sequence[Path],
    encoding: Encoding,
    sound: Sound | SoundFile | None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the parts one after another into one file, with the sound. Their packets are copied, not encoded again."""
    orders = [_frame_numbers(part) for part in parts]
    # Decoding times lead by this much, so that no frame is to be shown before it is decoded.
    delay_frames = max(position - frame for order in orders for position, frame in enumerate(order))
    frame_seconds = 1 / encoding.rate
    with muxer(path, encoding.form.container, metadata) as container:
        video = _add_video_like(container, parts[-1], encoding)
        if isinstance(sound, SoundFile) and sound.timecode:
            tags = container.metadata if encoding.form.container == "matroska" else video.metadata
            tags["timecode"] = sound.timecode
        tracks = sound.tracks(container, encoding) if sound else []
        written_frames = 0
        for part, order in zip(parts, orders, strict=True):
            first_frame = written_frames
            for packet, frame in zip(_packets(part), order, strict=True):
                for track in tracks:
                    track.advance(written_frames * frame_seconds)
                packet.stream = video
                packet.time_base = frame_seconds
                packet.pts = first_frame + frame
                packet.dts = written_frames - delay_frames
                packet.duration = 1
                container.mux(packet)
                written_frames += 1
        for track in tracks:
            track.finish()


def _add_video_like(container: av.container.OutputContainer, part: Path, encoding: Encoding) -> av.VideoStream:
    """Add a stream that takes the packets of `part`. One made from a template would have no rate, so no timecode."""
    with opened(part) as file:
        height = file.stream.height
        width = file.stream.width
        header = file.stream.codec_context.extradata
    video = add_video(container, encoding, height, width)
    video.time_base = 1 / encoding.rate
    video.codec_context.open()
    video.codec_context.extradata = header
    return video


def unpack(
    pictures: PictureSequence, first_number: int, parts: Sequence[Path], metadata: Mapping[str, str] | None = None
) -> None:
    """Write each packet of the parts as a numbered picture. No earlier one is replaced until all are on disk.

    The first picture gets the metadata, if it is a PNG.
    """
    with tempfile.TemporaryDirectory(dir=parts[-1].parent) as folder:
        packets = (packet for part in parts for packet in _packets(part))
        numbers: list[int] = []
        for number, packet in enumerate(packets, first_number):
            data = bytes(packet)
            if metadata and number == first_number and data.startswith(b"\x89PNG"):
                data = _with_text_chunks(data, metadata)
            Path(folder, str(number)).write_bytes(data)
            numbers.append(number)
        pictures.folder.mkdir(parents=True, exist_ok=True)
        for number in numbers:
            shutil.move(Path(folder, str(number)), pictures.path(number).resolve())


def _with_text_chunks(png: bytes, metadata: Mapping[str, str]) -> bytes:
    """Put text chunks after a PNG's header. Pillow would write them too, but cannot keep 16 bits of colour."""
    header_bytes = 33
    chunks = io.BytesIO()
    for key, text in metadata.items():
        PngImagePlugin.putchunk(chunks, b"tEXt", f"{key}\0{text}".encode("latin-1"))
    return png[:header_bytes] + chunks.getvalue() + png[header_bytes:]


def _packets(path: Path) -> Iterator[Any]:
    """Yield a file's video packets. As this is a generator, an error in writing is not taken for one in reading."""
    with opened(path) as file:
        yield from (packet for packet in file.container.demux(file.stream) if packet.size)
