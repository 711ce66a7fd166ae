"""Joining videos by copying their packets, into one file or into numbered pictures."""

import io
import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import PngImagePlugin

from ..formats import Encoding
from ..reading.sound import Sound
from ..reading.video_file import opened
from ..sequences import PictureSequence, sequence_at
from .encoded_track import tracks_for
from .sound_file import SoundFile
from .video_writer import add_video, muxer, write_pictures

_PNG_HEADER_BYTES = 33


class Piece(NamedTuple):
    """A video or numbered pictures, or a range of their frames if each frame is coded by itself."""

    path: Path
    first_frame: int = 0
    end_frame: int | None = None

    def packets(self) -> Iterator[Any]:
        """Yield the video packets. As this is a generator, an error in writing is not taken for one in reading."""
        with opened(self.path) as file:
            packets = (packet for packet in file.container.demux(file.stream) if packet.size)
            yield from itertools.islice(packets, self.first_frame, self.end_frame)

    def picture_files(self) -> Iterator[bytes]:
        """Iterate over the frames as the bytes of picture files. In a part of a sequence, each packet is one."""
        if pictures := sequence_at(self.path):
            return map(Path.read_bytes, pictures.files()[self.first_frame : self.end_frame])
        return map(bytes, self.packets())

    def frame_numbers(self) -> list[int]:
        """Return, for each packet in the order of the file, the number of the frame that it shows."""
        times = [packet.pts or 0 for packet in self.packets()]
        return np.argsort(np.argsort(times)).tolist()


def try_writing(
    folder: Path,
    size: Sequence[int],
    encoding: Encoding,
    sound: Sound | SoundFile | None,
    metadata: Mapping[str, str] | None,
) -> Path:
    """Write one black frame of this height and width with all the sound, so that what would fail later fails now.

    Return a file of that frame, which is coded as the parts will be.
    """
    sample = folder / "sample"
    write_pictures(sample, [torch.zeros(()).expand(*size, 3)], encoding)
    if not encoding.form.is_sequence:
        join(folder / "trial", [Piece(sample)], encoding, sound, metadata)
        (folder / "trial").unlink()
    return sample


def join(
    path: Path,
    parts: Sequence[Piece],
    encoding: Encoding,
    sound: Sound | SoundFile | None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the parts one after another into one file, with the sound. Their packets are copied, not encoded again."""
    orders = [part.frame_numbers() for part in parts]
    # Decoding times lead by this much, so that no frame is to be shown before it is decoded.
    delay_frames = max(position - frame for order in orders for position, frame in enumerate(order))
    frame_seconds = 1 / encoding.rate
    with muxer(path, encoding.form.container, metadata) as container:
        video = _add_video_like(container, parts[-1].path, encoding)
        if isinstance(sound, SoundFile) and sound.timecode:
            tags = container.metadata if encoding.form.container == "matroska" else video.metadata
            tags["timecode"] = sound.timecode
        if isinstance(sound, Sound):
            tracks = tracks_for(sound, container, encoding)
        else:
            tracks = sound.tracks(container, encoding) if sound else []
        written_frames = 0
        for part, order in zip(parts, orders, strict=True):
            first_frame = written_frames
            for packet, frame in zip(part.packets(), order, strict=True):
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
    pictures: PictureSequence,
    first_number: int,
    parts: Sequence[Piece],
    scratch: Path,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write each frame of the parts as a numbered picture. They wait in `scratch` until all are on disk.

    The first picture gets the metadata, if it is a PNG.
    """
    files = (data for part in parts for data in part.picture_files())
    numbers: list[int] = []
    for number, data in enumerate(files, first_number):
        if metadata and number == first_number and data.startswith(b"\x89PNG"):
            data = _with_text_chunks(data, metadata)
        (scratch / str(number)).write_bytes(data)
        numbers.append(number)
    for number in numbers:
        shutil.move(scratch / str(number), pictures.path(number).resolve())


def _with_text_chunks(png: bytes, metadata: Mapping[str, str]) -> bytes:
    """Put text chunks after a PNG's header, in place of any there. Pillow cannot keep 16 bits of colour."""
    chunks = io.BytesIO()
    for key, text in metadata.items():
        PngImagePlugin.putchunk(chunks, b"tEXt", f"{key}\0{text}".encode("latin-1"))
    rest = png[_PNG_HEADER_BYTES:]
    while rest[4:8] == b"tEXt":  # a chunk is its length, its type, its data and a checksum
        rest = rest[12 + int.from_bytes(rest[:4], "big") :]
    return png[:_PNG_HEADER_BYTES] + chunks.getvalue() + rest
