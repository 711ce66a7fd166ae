"""Opening a video file, and learning from one pass over it what its header cannot be trusted with."""

import bisect
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from ..errors import FileError
from ..notices import Notice, warning
from . import kinds
from .colour import UNTAGGED, is_transparent
from .rates import as_standard, nearest_usual
from .sequences import Clip, ListedSequence, listed

# No playlist or numbered name may lead to another file, or to the network.
_ONLY_THIS_FILE = {"protocol_whitelist": "none", "pattern_type": "none"}
SPLICE_SECONDS = 10  # a longer gap in a stream's times is a splice, not a pause
_HIGHEST_EVENED_RATE = Fraction(240)  # that of a phone's slow motion
_REORDERED_FRAMES = 16  # the most that H.264 allows
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg draws any text as a terminal would show it
_FORMATS_WITH_A_LENGTH = ("matroska", "mov", "flv", "asf", "avi")  # other formats' lengths are FFmpeg's estimates
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave out a WebM's alpha
_REMEDIES = {
    kinds.WEBP: "is an animated or damaged WebP, which FFmpeg does not read. Save it as MP4, WebM, GIF or APNG.",
    kinds.PLAYLIST: "is a playlist that names other files, not a video. Give the video itself.",
}

Size = tuple[int, int]  # a width and a height


class VideoFile:
    """An open file and its video stream."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        self.container = container
        self.stream = stream
        self.read_seconds = 0.0  # the latest time that a packet of any stream has reached so far
        self.damaged = False  # whether a packet or a frame has been corrupt so far

    def frames(self) -> Generator[av.VideoFrame, None, None]:
        """Decode and yield the frames, keeping `read_seconds` and `damaged` up to date."""
        codec = self.stream.codec_context
        stream_tags = {name: getattr(codec, name) for name in ("colorspace", "color_primaries", "color_trc")}
        decoder = self._decoder()
        last: Any = None
        for packet in self.container.demux():
            start = packet.dts if packet.pts is None else packet.pts
            if start is not None and packet.time_base:
                end_seconds = float((start + (packet.duration or 0)) * packet.time_base)
                self.read_seconds = max(self.read_seconds, end_seconds)
            if packet.stream.index != self.stream.index:
                continue
            is_repeat = not packet.size and packet.pts is not None  # so Theora stores a frame that stands still
            if not is_repeat:
                frames = decoder.decode(packet)
            elif last is None:
                frames = []
            else:
                last.pts = packet.pts
                frames = [last]
            for frame in frames:
                last = frame
                self.damaged |= frame.is_corrupt
                for name, number in stream_tags.items():  # ProRes, for one, may be tagged in its container alone
                    if getattr(frame, name) == UNTAGGED:
                        setattr(frame, name, number)
                yield frame
            self.damaged |= packet.is_corrupt

    def _decoder(self) -> Any:
        """Return the stream's own decoder, or another if that one would leave out the alpha channel."""
        own = self.stream.codec_context
        metadata = {key.lower(): value for key, value in self.stream.metadata.items()}
        if metadata.get("alpha_mode") != "1" or own.name not in _ALPHA_DECODERS:
            return own
        decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
        decoder.colorspace = own.colorspace
        decoder.color_range = own.color_range
        return decoder

    def stated_seconds(self) -> float:
        """Return the length that the header states, or 0 if it states none."""
        container = self.container
        stream = self.stream
        if not container.format.name.startswith(_FORMATS_WITH_A_LENGTH):
            return 0
        if container.format.name == "avi":  # FFmpeg shortens the duration of an AVI that is cut
            return float(stream.frames * (stream.time_base or 0))
        return (container.duration or 0) / av.time_base


@contextmanager
def demuxer(path: Path, wanted: str = "a video") -> Iterator[av.container.InputContainer]:
    """Open a media file for reading. FFmpeg's errors, those inside the block too, become `FileError`s.

    `wanted` is what the messages say that the file should have been.
    """
    kind = kinds.kind_of(path)
    try:
        # FFmpeg gets an open file, so that a name is never taken for a URL or one of its protocols.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace") as container,
        ):
            if container.format.name in _TEXT_FORMATS:
                raise FileError(f"{path} is text, not {wanted}. Give {wanted}.")
            yield container
    except (av.FFmpegError, OSError) as error:
        is_another_kind = kind is not None and "video" not in kind and kind != kinds.PICTURE
        what = f"it is {kind}" if is_another_kind else "it is damaged, cut short or of another kind"
        general = f"cannot be read as {wanted}: {what} ({error.strerror}). Give a whole file."
        raise FileError(f"{path} {_REMEDIES.get(kind or '', general)}") from error


def moving_picture(container: av.container.InputContainer) -> av.VideoStream | None:
    """Return the video stream that a player would show, or None. Cover art does not count."""
    streams = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
    return max(streams, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default), default=None)


@contextmanager
def opened(path: Path) -> Iterator[VideoFile]:
    """Open a video file, or raise if it has no video stream that FFmpeg can decode."""
    with demuxer(path) as container:
        if (stream := moving_picture(container)) is None:
            raise no_frames(path)
        if stream.codec_context is None:
            raise FileError(f"{path} is in a codec that FFmpeg does not read. Export it as H.264 or ProRes.")
        yield VideoFile(container, stream)


def is_video(path: Path) -> bool:
    """Say whether FFmpeg can decode more than one frame from a file, whatever its name."""
    with suppress(FileError):
        if kinds.kind_of(path) in (kinds.SAFETENSORS, kinds.PYTORCH, kinds.PLAYLIST):
            return False
        with opened(path) as file:
            return len(list(itertools.islice(file.frames(), 2))) == 2
    return False


def frames_of(path: Clip) -> Generator[av.VideoFrame, None, None]:
    """Yield the frames of a video file or, if the path names numbered pictures, the first frame of each."""
    path = listed(path)
    if isinstance(path, Path):
        with opened(path) as file:
            yield from file.frames()
        return
    for picture in path.files():
        with opened(picture) as file:
            frame = next(file.frames(), None)
            if frame is None:
                raise no_frames(picture)
            yield frame


def no_frames(path: Path) -> FileError:
    """Return the error to raise for a file in which FFmpeg finds no frame."""
    reason = _REMEDIES.get(kinds.kind_of(path) or "", "holds no video frames. Give a video file.")
    return FileError(f"{path} {reason}")


def stored_size(path: Clip) -> tuple[int, int, int]:
    """Return the count of frames, the height and the width without decoding. That is quick, and nearly always right."""
    path = listed(path)
    if isinstance(path, ListedSequence):
        files = path.files()
        _, height, width = stored_size(files[0])
        return len(files), height, width
    with opened(path) as file:
        count = sum(1 for packet in file.container.demux(file.stream) if packet.size and not packet.is_discard)
        return count, file.stream.height, file.stream.width


class Survey(NamedTuple):
    """What one pass over a video has shown."""

    first: av.VideoFrame
    frames: int
    frame_rate: Fraction | None
    pixel_aspect: Fraction  # width over height, as stored
    transparent: bool  # some pixel of some frame is
    by_comfyui: bool  # ComfyUI wrote the file
    notices: list[Notice]
    seconds: list[float]  # from the first frame to each, and then to the end, if they are unevenly spaced
    repeated_frames: frozenset[int]  # each equals the one before
    fitted_sizes: dict[Size, Size]  # for each size of frame, the largest of that shape that fits in the first frame


class _Repeats:
    """Collects the numbers of the frames that equal the one before, as frames are added in turn."""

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


def survey(path: Clip, max_frames: int, max_seconds: float, on_frame: Callable[[], None]) -> Survey:
    """Decode a video or numbered pictures once, to count the frames and to learn their timing and their faults.

    Headers often miscount, and this way a damaged file shows before any work starts. The pass ends after `max_frames`
    or, in a video, with the first frame from `max_seconds` on.
    """
    path = listed(path)
    if isinstance(path, ListedSequence):
        return _survey_pictures(path, path.files()[:max_frames], on_frame)
    with opened(path) as file:
        stream = file.stream
        first = None
        times: list[Any] = []  # in ticks of the stream's time base, or None
        transparent = False
        reached_max_seconds = False
        pixel_aspects: dict[Size, Fraction | None] = {}  # by the size of frame, in the order of appearance
        repeats = _Repeats()
        for frame in itertools.islice(file.frames(), max_frames):
            repeats.add(frame)
            if first is None:
                first = frame
            transparent = transparent or is_transparent(frame)
            pixel_aspects.setdefault((frame.width, frame.height), stream.codec_context.sample_aspect_ratio)
            times.append(frame.pts)
            on_frame()
            elapsed_ticks = (frame.pts or 0) - (times[0] or 0)
            if elapsed_ticks * (stream.time_base or 0) >= max_seconds:
                reached_max_seconds = True
                break
        if first is None:
            raise no_frames(path)

        times = _in_display_order(times)
        rate, seconds = _timing(file, times, frame.duration)
        read_to_the_end = not reached_max_seconds and len(times) < max_frames
        if not (read_to_the_end or None in times or (not seconds and _is_stated_to_be_even(stream, first))):
            rate, seconds = _timing_of_packets(path, times[0], on_frame)  # all parts of a clip get the same rate
            seconds = seconds[: len(times) + 1]
        notices = _fault_warnings(path, file, first, len(times), rate, read_to_the_end)
        fitted_sizes = _fitted_sizes(pixel_aspects)
        if len(fitted_sizes) > 1:
            notices.append(_size_warning(path, fitted_sizes))
        return Survey(
            first=first,
            frames=len(times),
            frame_rate=rate,
            pixel_aspect=stream.sample_aspect_ratio or Fraction(1),
            transparent=transparent,
            by_comfyui=any(key.lower() in ("prompt", "workflow") for key in file.container.metadata),
            notices=notices,
            seconds=seconds,
            repeated_frames=frozenset(repeats.frames),
            fitted_sizes=fitted_sizes,
        )


def _fitted_sizes(pixel_aspects: dict[Size, Fraction | None]) -> dict[Size, Size]:
    """Return, for each size of frame, the largest size within the first one at which it is not distorted."""
    (full_width, full_height), first_aspect = next(iter(pixel_aspects.items()))
    fitted = {}
    for (width, height), aspect in pixel_aspects.items():
        shape = Fraction(width, height)
        if aspect and first_aspect:
            shape *= aspect / first_aspect
        fitted_width = max(1, min(full_width, round(full_height * shape)))
        fitted_height = max(1, min(full_height, round(full_width / shape)))
        if full_width - fitted_width <= 1 and full_height - fitted_height <= 1:  # the sizes were only rounded
            fitted[width, height] = full_width, full_height
        else:
            fitted[width, height] = fitted_width, fitted_height
    return fitted


def _size_warning(path: Path, fitted_sizes: dict[Size, Size]) -> Notice:
    """Return the warning for a video whose frames are of several sizes."""
    first, second, *_ = fitted_sizes
    bars = ", between black bars" if set(fitted_sizes.values()) != {first} else ""
    return warning(
        f"{path.name} changes size midway, from {first[0]} x {first[1]} to {second[0]} x {second[1]} pixels. Every "
        f"frame is scaled to fit the first size{bars}. Cut the video there to keep each part's own size."
    )


def _fault_warnings(
    path: Path, file: VideoFile, first: av.VideoFrame, frames: int, rate: Fraction | None, read_to_the_end: bool
) -> list[Notice]:
    """Return warnings if a file that has just been decoded is interlaced, cut short or damaged."""
    notices = []
    if first.interlaced_frame:
        notices.append(
            warning(f"{path.name} is interlaced, and is encoded as it is. Deinterlace it first, or motion will comb.")
        )
    stated_seconds = file.stated_seconds()
    slack_seconds = max(0.1, 1.5 / (rate or 1))
    if read_to_the_end and stated_seconds - file.read_seconds > slack_seconds:
        notices.append(
            warning(
                f"{path.name} is cut short: it holds {file.read_seconds:.2f} of the {stated_seconds:.2f} s that it "
                f"should. The {frames} frames that are there are used; copy or export it again to get the rest."
            )
        )
    elif file.damaged:
        notices.append(warning(f"{path.name} is damaged, and some frames show it. Copy or export it again."))
    return notices


def _survey_pictures(path: ListedSequence, files: list[Path], on_frame: Callable[[], None]) -> Survey:
    """Survey these files of the sequence that `path` names, or raise if they differ in size."""
    found = survey(files[0], 1, math.inf, on_frame)
    size = found.first.width, found.first.height
    transparent = False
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


def _in_display_order(times: list[Any]) -> list[Any]:
    """Return the frames' times sorted, if they are distinct and none has to move far. Otherwise leave them as they are.

    An AVI with B-frames has its times in the order of decoding. A longer step back is a splice.
    """
    if None in times or len(times) < 2:
        return times
    ordered = sorted(times)
    is_near = (
        abs(bisect.bisect_left(ordered, time) - number) <= _REORDERED_FRAMES for number, time in enumerate(times)
    )
    return ordered if len(set(times)) == len(times) and all(is_near) else times


def _is_stated_to_be_even(stream: av.VideoStream, first: av.VideoFrame) -> bool:
    """Say whether the header's length is that of its count of frames, if each lasts as long as the first."""
    if not (first.duration and stream.frames and stream.duration):
        return False
    return abs(stream.frames * first.duration - stream.duration) <= first.duration / 2


def _timing_of_packets(
    path: Path, first_time: int, on_frame: Callable[[], None]
) -> tuple[Fraction | None, list[float]]:
    """Return the `_timing` of a whole video from the frame at `first_time` on, without decoding it."""
    with opened(path) as file:
        times = []
        durations = {}
        for packet in file.container.demux(file.stream):
            on_frame()
            if packet.pts is not None and not packet.is_discard:
                times.append(packet.pts)
                durations[packet.pts] = packet.duration
        shown = list(itertools.dropwhile(lambda time: time < first_time, _in_display_order(times)))
        return _timing(file, shown, durations[shown[-1]] if shown else None)


def _timing(file: VideoFile, times: list[Any], last_duration: int | None) -> tuple[Fraction | None, list[float]]:
    """Return the frame rate, and the seconds to each frame and to the end if the frames do not keep to that rate.

    `times` and `last_duration` are in ticks of the stream's time base.
    """
    stream = file.stream
    stated_rate = stream.average_rate or stream.guessed_rate
    tick_seconds = stream.time_base
    if None in times:  # this is a bare stream, whose average is only FFmpeg's default
        stated_rate = stream.guessed_rate or stated_rate
    if None in times or not tick_seconds:
        return stated_rate and as_standard(stated_rate), []
    longest_gap = SPLICE_SECONDS / tick_seconds if file.container.format.name.startswith("mpeg") else math.inf
    steps = [after - before for before, after in itertools.pairwise(times)]
    gaps = sorted(step for step in steps if 0 < step <= longest_gap)
    if not gaps:
        return stated_rate and as_standard(stated_rate), []

    mean_gap = Fraction(sum(gaps), len(gaps))
    usual_gap = gaps[len(gaps) // 4]  # a short one, so that few frames are left out where the rate is highest
    steps = [step if 0 < step <= longest_gap else usual_gap for step in steps]  # at a splice, the clock starts again
    ticks = [0, *itertools.accumulate(steps)]
    drift = max(abs(time - number * ticks[-1] / len(steps)) for number, time in enumerate(ticks))
    if max(gaps[-1], last_duration or 0) > 1.5 * gaps[0] + 1 or drift > mean_gap / 2 + 1:
        alike = [gap for gap in gaps if abs(gap - usual_gap) <= usual_gap / 8 + 1]  # times are rounded, and jitter
        rate = min(nearest_usual(len(alike) / (sum(alike) * tick_seconds)), _HIGHEST_EVENED_RATE)
        ticks.append(ticks[-1] + (last_duration or usual_gap))
        return rate, [float(time * tick_seconds) for time in ticks]
    seconds = mean_gap * len(times) * tick_seconds
    if stated_rate and abs(seconds * stated_rate - len(times)) <= 0.5:
        return as_standard(stated_rate), []
    return as_standard((len(times) / seconds).limit_denominator(100_000)), []
