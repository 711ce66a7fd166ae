"""Joining H.264 files by copying their packets, and putting an earlier video in front."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from ..errors import InputError
from .video_file import opened, stored_size
from .video_reader import VideoReader
from .video_writer import Encoding, Sound, Track, mp4, write_video

_ALL = 2**62


class Earlier:
    """A video that a new one follows. It is checked here, before any work."""

    def __init__(self, path: Path, height: int, width: int, rate: Fraction) -> None:
        self.path, self.notes = path, list[str]()
        with VideoReader(path, _ALL) as reader:
            (self.frames, *size, _), found = reader.shape, reader.frame_rate or rate
            self.is_upright = reader.is_upright
        if size != [height, width]:
            raise InputError(
                f"The earlier video is {size[1]} x {size[0]} pixels, but the new one is {width} x {height}. "
                "Make them the same size."
            )
        if abs(found / rate - 1) > 5e-4:
            raise InputError(
                f"The earlier video has {float(found):.6g} frames per second, but the new one {float(rate):.6g}. "
                "Set frame_rate to the earlier one's."
            )

    @contextmanager
    def in_the_form_of(self, part: Path, encoding: Encoding) -> Iterator[Path]:
        if self.is_upright and _form(self.path) == _form(part) and stored_size(self.path)[0] == len(_order(self.path)):
            yield self.path
            return
        self.notes.append("The earlier video is in another format, so it was encoded again.")
        with tempfile.TemporaryDirectory(dir=part.parent) as folder, VideoReader(self.path, _ALL) as reader:
            frames = (reader.frames(number, number + 1) for number in range(self.frames))
            write_video(Path(folder, "earlier.mp4"), frames, *encoding)
            yield Path(folder, "earlier.mp4")

    def followed_by(self, sound: Sound | None, rate: Fraction) -> Sound | None:
        """Its own sound, filled up or cut to its picture, and then `sound`. Silence stands in for either."""
        with opened(self.path) as file:
            stream: Any = next(iter(file.container.streams.audio), None)
            if stream is None and sound is None:
                return None
            sample_rate, channels = (
                (sound.sample_rate, len(sound.waveform)) if sound else (stream.rate, stream.channels)
            )
            own = torch.zeros(channels, round(self.frames / rate * sample_rate))
            resampler, position = av.AudioResampler("fltp", f"{channels}c", sample_rate), 0
            for frame in itertools.chain(file.container.decode(stream), [None]) if stream else ():
                for piece in resampler.resample(frame):
                    values = torch.from_numpy(np.array(piece.to_ndarray()))[:, : own.shape[1] - position]
                    own[:, position : position + values.shape[1]], position = values, position + values.shape[1]
        return Sound(torch.cat([own, sound.waveform.to(own)], dim=1) if sound else own, sample_rate)


def _form(path: Path) -> Any:
    """H.264's parameter sets hold the size, the pixel format, the colour tags and the rate."""
    with opened(path) as file:
        return file.stream.codec_context.name, file.stream.codec_context.extradata


def _order(path: Path) -> list[int]:
    """For each packet, the number of the frame that it shows."""
    with opened(path) as file:
        times = [packet.pts or 0 for packet in file.container.demux(file.stream) if packet.size]
    return np.argsort(np.argsort(times)).tolist()


def join(path: Path, parts: Sequence[Path], encoding: Encoding, sound: Sound | None, earlier: Earlier | None) -> None:
    if earlier:
        with earlier.in_the_form_of(parts[0], encoding) as first:
            return join(path, [first, *parts], encoding, earlier.followed_by(sound, encoding.rate), None)
    orders, count = list(map(_order, parts)), 0
    delay = max(place - frame for order in orders for place, frame in enumerate(order))
    with mp4(path) as container:
        with opened(parts[-1]) as file:
            video = container.add_stream_from_template(file.stream)
        video.time_base = tick = 1 / encoding.rate
        track = Track(container, sound) if sound and sound.waveform.numel() else None
        for part, order in zip(parts, orders, strict=True):
            first_frame = count
            for packet, frame in zip(_packets(part), order, strict=True):
                packet.stream, packet.time_base = video, tick
                packet.pts, packet.dts, packet.duration = first_frame + frame, count - delay, 1
                container.mux(packet)
                count += 1
                if track:
                    track.advance(count * tick)
        if track:
            track.finish()
    return None


def _packets(path: Path) -> Iterator[Any]:
    """A generator, so that an error in writing is not taken for one in reading."""
    with opened(path) as file:
        yield from (packet for packet in file.container.demux(file.stream) if packet.size)
