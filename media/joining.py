"""Joining parts by copying their packets, into one file or into numbered pictures, and after an earlier video."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..notices import Notice, note
from .formats import Encoding
from .rates import is_same_rate
from .sequences import Numbered, sequence_at
from .sound import Sound, read_sound
from .sound_file import SoundFile
from .video_file import opened, stored_size
from .video_reader import VideoReader
from .video_writer import add_video, muxer, write_pictures


class Earlier:
    """A video that a new one follows. It is checked here, before any work."""

    def __init__(self, path: Path, height: int, width: int, rate: Fraction) -> None:
        self.path = path
        self.notices: list[Notice] = []
        with VideoReader(path) as reader:
            (self.frames, *size, _), found = reader.shape, reader.frame_rate or rate
            self.is_plain = reader.is_upright and not sequence_at(path)
        if size != [height, width]:
            raise InputError(
                f"The earlier video is {size[1]} x {size[0]} pixels, but the new one is {width} x {height}. "
                "Make them the same size."
            )
        if not is_same_rate(found, rate):
            raise InputError(
                f"The earlier video has {float(found):.6g} frames per second, but the new one {float(rate):.6g}. "
                "Set frame_rate to the earlier one's."
            )

    @contextmanager
    def in_the_form_of(self, part: Path, encoding: Encoding) -> Iterator[Path]:
        if self.is_plain and _form(self.path) == _form(part) and stored_size(self.path)[0] == len(_order(self.path)):
            yield self.path
            return
        self.notices.append(note("The earlier video is in another format, so it was encoded again."))
        with tempfile.TemporaryDirectory(dir=part.parent) as folder, VideoReader(self.path) as reader:
            write_pictures(Path(folder, "earlier"), reader.pictures(), encoding)
            yield Path(folder, "earlier")

    def followed_by(self, sound: Sound | None, rate: Fraction) -> Sound | None:
        """Its own sound, filled up or cut to its picture, and then `sound`. Silence stands in for either."""
        like, seconds = sound and (len(sound.waveform), sound.sample_rate), self.frames / rate
        own = read_sound(self.path, Fraction(0), seconds, like)
        if sound is None:
            return own
        first = own.waveform if own else torch.zeros(len(sound.waveform), round(seconds * sound.sample_rate))
        return Sound(torch.cat([first, sound.waveform.to(first)], dim=1), sound.sample_rate)


def _form(path: Path) -> Any:
    """The parameter sets of H.264 and H.265 hold the rest, the rate included."""
    with opened(path) as file:
        names = "name", "extradata", "profile", "pix_fmt", "colorspace", "color_primaries", "color_trc"
        return [getattr(file.stream.codec_context, name) for name in names]


def _order(path: Path) -> list[int]:
    """For each packet, the number of the frame that it shows."""
    times = [packet.pts or 0 for packet in _packets(path)]
    return np.argsort(np.argsort(times)).tolist()


def join(path: Path, parts: Sequence[Path], encoding: Encoding, sound: Sound | SoundFile | None) -> None:
    orders, count = list(map(_order, parts)), 0
    delay = max(place - frame for order in orders for place, frame in enumerate(order))
    with muxer(path, encoding.form.container) as container:
        with opened(parts[-1]) as file:
            size = file.stream.height, file.stream.width
            header = file.stream.codec_context.extradata
        video = add_video(container, encoding, *size)  # a stream made from a template has no rate, and so no timecode
        video.time_base = tick = 1 / encoding.rate
        video.codec_context.open()
        video.codec_context.extradata = header
        if isinstance(sound, SoundFile) and sound.timecode:
            (container if encoding.form.container == "matroska" else video).metadata["timecode"] = sound.timecode
        tracks = sound.tracks(container, encoding) if sound else []
        for part, order in zip(parts, orders, strict=True):
            first_frame = count
            for packet, frame in zip(_packets(part), order, strict=True):
                for track in tracks:
                    track.advance(count * tick)
                packet.stream, packet.time_base = video, tick
                packet.pts, packet.dts, packet.duration = first_frame + frame, count - delay, 1
                container.mux(packet)
                count += 1
        for track in tracks:
            track.finish()


def unpack(pictures: Numbered, first_number: int, parts: Sequence[Path]) -> None:
    """No earlier picture is replaced until all the new ones are on disk."""
    with tempfile.TemporaryDirectory(dir=parts[-1].parent) as folder:
        packets, numbers = (packet for part in parts for packet in _packets(part)), list[int]()
        for number, packet in enumerate(packets, first_number):
            Path(folder, str(number)).write_bytes(packet)
            numbers.append(number)
        pictures.folder.mkdir(parents=True, exist_ok=True)
        for number in numbers:
            shutil.move(Path(folder, str(number)), pictures.path(number).resolve())


def _packets(path: Path) -> Iterator[Any]:
    """A generator, so that an error in writing is not taken for one in reading."""
    with opened(path) as file:
        yield from (packet for packet in file.container.demux(file.stream) if packet.size)
