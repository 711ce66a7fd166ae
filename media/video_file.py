"""Opening a video file, and learning from one pass over it what its header cannot be trusted with."""

import bisect
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from ..errors import FileError
from ..notices import Notice, naming, warning
from . import kinds
from .colour import UNTAGGED, is_transparent
from .rates import as_standard
from .sequences import sequence_at

# No playlist or numbered name may lead to another file, or to the network.
_ONLY_THIS_FILE = {"protocol_whitelist": "none", "pattern_type": "none"}
SPLICE_SECONDS = 10  # a longer gap in a stream's times is a splice, not a pause
_REORDERED_FRAMES = 16  # the most that H.264 allows
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg draws any text as a terminal would show it
_STATED_LENGTH = ("matroska", "mov", "flv", "asf", "avi")  # other formats' lengths are FFmpeg's estimates
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave out a WebM's alpha
_REMEDIES = {
    kinds.WEBP: "is an animated or damaged WebP, which FFmpeg does not read. Save it as MP4, WebM, GIF or APNG.",
    kinds.PLAYLIST: "is a playlist that names other files, not a video. Give the video itself.",
}


class VideoFile:
    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        self.container, self.stream = container, stream
        self.read_seconds, self.damaged = 0.0, False  # so far, and over all streams

    def frames(self) -> Generator[av.VideoFrame, None, None]:
        decoder: Any = self.stream.codec_context
        stated = {name: getattr(decoder, name) for name in ("colorspace", "color_primaries", "color_trc")}
        has_alpha = {key.lower(): value for key, value in self.stream.metadata.items()}.get("alpha_mode") == "1"
        if has_alpha and decoder.name in _WITH_ALPHA:
            decoder = av.CodecContext.create(_WITH_ALPHA[decoder.name], "r")
            decoder.colorspace, decoder.color_range = stated["colorspace"], self.stream.codec_context.color_range
        last: Any = None
        for packet in self.container.demux():
            if (start := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
                self.read_seconds = max(self.read_seconds, float((start + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == self.stream.index:
                repeats = not packet.size and packet.pts is not None  # as Theora marks a frame that stands still
                for frame in filter(None, [last]) if repeats else decoder.decode(packet):
                    last, frame.pts = frame, packet.pts if repeats else frame.pts
                    self.damaged |= frame.is_corrupt
                    for name, number in stated.items():  # ProRes, for one, may be tagged in its container alone
                        if getattr(frame, name) == UNTAGGED:
                            setattr(frame, name, number)
                    yield frame
                self.damaged |= packet.is_corrupt

    def stated_seconds(self) -> float:
        """0 where the header does not say."""
        container, stream = self.container, self.stream
        if not container.format.name.startswith(_STATED_LENGTH):
            return 0
        if container.format.name == "avi":  # FFmpeg shortens its duration with the file
            return float(stream.frames * (stream.time_base or 0))
        return (container.duration or 0) / av.time_base


@contextmanager
def demuxer(path: Path, wanted: str = "a video") -> Iterator[av.container.InputContainer]:
    """FFmpeg's errors inside the block become ours too."""
    kind = kinds.kind_of(path)
    try:
        # An open file, so that a name is never taken for a URL or one of FFmpeg's protocols.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace") as whole,
        ):
            if whole.format.name in _TEXT_FORMATS:
                raise FileError(f"{path} is text, not {wanted}. Give {wanted}.")
            yield whole
    except (av.FFmpegError, OSError) as error:
        other = kind and "video" not in kind and kind != kinds.PICTURE
        what = f"it is {kind}" if other else "it is damaged, cut short or of another kind"
        general = f"cannot be read as {wanted}: {what} ({error.strerror}). Give a whole file."
        raise FileError(f"{path} {_REMEDIES.get(kind or '', general)}") from error


def moving_picture(container: av.container.InputContainer) -> av.VideoStream | None:
    """The stream that a player would show. Cover art is none."""
    streams = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
    return max(streams, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default), default=None)


@contextmanager
def opened(path: Path) -> Iterator[VideoFile]:
    with demuxer(path) as container:
        if (stream := moving_picture(container)) is None:
            raise no_frames(path)
        if stream.codec_context is None:
            raise FileError(f"{path} is in a codec that FFmpeg does not read. Export it as H.264 or ProRes.")
        yield VideoFile(container, stream)


def frames_of(path: Path) -> Generator[av.VideoFrame, None, None]:
    """Of a file, or the first of each of its numbered pictures."""
    pictures = sequence_at(path)
    for each in pictures.files() if pictures else [path]:
        with opened(each) as file:
            if not pictures:
                yield from file.frames()
            elif frame := next(file.frames(), None):
                yield frame
            else:
                raise no_frames(each)


def no_frames(path: Path) -> FileError:
    reason = _REMEDIES.get(kinds.kind_of(path) or "", "holds no video frames. Give a video file.")
    return FileError(f"{path} {reason}")


def stored_size(path: Path) -> tuple[int, int, int]:
    """Frames, height and width, without decoding, and so quickly and nearly always rightly."""
    if pictures := sequence_at(path):
        files = pictures.files()
        return len(files), *stored_size(files[0])[1:]
    with opened(path) as file:
        count = sum(bool(packet.size) and not packet.is_discard for packet in file.container.demux(file.stream))
        return count, file.stream.height, file.stream.width


class Survey(NamedTuple):
    first: av.VideoFrame
    frames: int
    frame_rate: Fraction | None
    pixel_aspect: Fraction  # width over height, as stored
    transparent: bool
    by_comfyui: bool
    notices: list[Notice]
    seconds: list[float]  # from the first frame to each, if they are unevenly spaced
    repeated_frames: frozenset[int]  # each equals the one before


class _Repeats:
    """Notes which of the frames that it is shown in turn equal the one before."""

    def __init__(self) -> None:
        self.frames: set[int] = set()
        self._count = 0
        self._last: tuple[Any, ...] = ()

    def add(self, frame: av.VideoFrame) -> None:
        form = frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range
        content = *form, *map(bytes, frame.planes)
        if content == self._last:
            self.frames.add(self._count)
        self._count += 1
        self._last = content


def survey(path: Path, max_frames: int, max_seconds: float, on_frame: Callable[[], None]) -> Survey:
    """It decodes: headers often miscount, and a damaged file then shows before any work starts."""
    if pictures := sequence_at(path):
        return _survey_pictures(path, pictures.files()[:max_frames], on_frame)
    with opened(path) as file:
        first, times, transparent, notices = None, list[Any](), False, []
        repeats = _Repeats()
        for frame in itertools.islice(file.frames(), max_frames):
            repeats.add(frame)
            first, transparent = first or frame, transparent or is_transparent(frame)
            times.append(frame.pts)
            on_frame()
            if ((frame.pts or 0) - (times[0] or 0)) * (file.stream.time_base or 0) >= max_seconds:
                max_frames = len(times)
                break
        if first is None:
            raise no_frames(path)
        stream, read, stated = file.stream, file.read_seconds, file.stated_seconds()
        times = _in_order(times)
        rate, varies = _frame_rate(file, times, frame.duration)
        rate = rate and as_standard(rate)
        if first.interlaced_frame:
            notices.append(
                warning(
                    f"{path.name} is interlaced, and is encoded as it is. Deinterlace it first, or motion will comb."
                )
            )
        if len(times) < max_frames and stated - read > max(0.1, 1.5 / (rate or 1)):
            notices.append(
                warning(
                    f"{path.name} is cut short: it holds {read:.2f} of the {stated:.2f} s that it should. The "
                    f"{len(times)} frames that are there are used; copy or export it again to get the rest."
                )
            )
        elif file.damaged:
            notices.append(warning(f"{path.name} is damaged, and some frames show it. Copy or export it again."))
        if varies and rate:
            notices.append(
                warning(
                    "The frame rate varies, so its average is used: every frame and the duration are kept.",
                    naming("frame_rate", "Set {} to resample it to an even one."),
                )
            )
        by_comfyui = bool({"prompt", "workflow"} & {key.lower() for key in file.container.metadata})
        aspect = stream.sample_aspect_ratio or Fraction(1)
        seconds = [float((time - times[0]) * stream.time_base) for time in times] if varies else []
        uneven = seconds if seconds == sorted(seconds) else []  # a spliced stream's clock starts again
        return Survey(
            first, len(times), rate, aspect, transparent, by_comfyui, notices, uneven, frozenset(repeats.frames)
        )


def _survey_pictures(path: Path, files: list[Path], on_frame: Callable[[], None]) -> Survey:
    found = survey(files[0], 1, math.inf, on_frame)
    size, transparent = (found.first.width, found.first.height), False
    repeats = _Repeats()
    for file, frame in zip(files, frames_of(path), strict=False):
        on_frame()
        repeats.add(frame)
        if (frame.width, frame.height) != size:
            raise FileError(
                f"{file} is {frame.width} x {frame.height} pixels, but {files[0].name} is {size[0]} x {size[1]}. "
                "Make the pictures of a sequence the same size."
            )
        transparent = transparent or is_transparent(frame)
    return found._replace(
        frames=len(files),
        frame_rate=None,
        transparent=transparent,
        notices=[],
        repeated_frames=frozenset(repeats.frames),
    )


def _in_order(times: list[Any]) -> list[Any]:
    """An AVI with B-frames has its times in the order of decoding. A longer step back is a splice."""
    if None in times or len(times) < 2:
        return times
    ordered = sorted(times)
    is_near = (
        abs(bisect.bisect_left(ordered, time) - number) <= _REORDERED_FRAMES for number, time in enumerate(times)
    )
    return ordered if len(set(times)) == len(times) and all(is_near) else times


def _frame_rate(file: VideoFile, times: list[Any], last_duration: int | None) -> tuple[Fraction | None, bool]:
    """The rate at which the frames last as long as in a player, and whether they are unevenly spaced."""
    stream = file.stream
    stated, tick = stream.average_rate or stream.guessed_rate, stream.time_base
    if None in times:  # a bare stream, whose average is only FFmpeg's default
        return stream.guessed_rate or stated, False
    if len(times) < 2 or not tick:
        return stated, False
    longest = SPLICE_SECONDS / tick if file.container.format.name.startswith("mpeg") else math.inf
    gaps = [gap for before, after in itertools.pairwise(times) if 0 < (gap := after - before) <= longest]
    if not gaps:
        return stated, False
    usual = Fraction(sum(gaps), len(gaps))
    seconds = (usual * (len(times) - 1) + (last_duration or usual)) * tick
    if stated and abs(seconds * stated - len(times)) <= 0.5:
        return stated, max(gaps) > 1.5 * min(gaps) + 1
    return (len(times) / seconds).limit_denominator(100_000), max(gaps) > 1.5 * min(gaps) + 1
