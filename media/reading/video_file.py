"""Opening a video file, and decoding its frames."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av

from ...errors import FileError
from .. import kinds
from ..sequences import ClipPath, ListedSequence, listed
from .colour import UNTAGGED

# No playlist or numbered name may lead to another file, or to the network.
_ONLY_THIS_FILE = {"protocol_whitelist": "none", "pattern_type": "none"}
SPLICE_SECONDS = 10  # a longer gap in a stream's times is a splice, not a pause
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg draws any text as a terminal would show it
_FORMATS_WITH_A_LENGTH = ("matroska", "mov", "flv", "asf", "avi")  # other formats' lengths are FFmpeg's estimates
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave out a WebM's alpha
_REMEDIES = {
    kinds.WEBP: "is an animated or damaged WebP, which FFmpeg does not read. Save it as MP4, WebM, GIF or APNG.",
    kinds.PLAYLIST: "is a playlist that names other files, not a video. Give the video itself.",
}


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


def frames_of(path: ClipPath) -> Generator[av.VideoFrame, None, None]:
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


def stored_size(path: ClipPath) -> tuple[int, int, int]:
    """Return the count of frames, the height and the width without decoding. That is quick, and nearly always right."""
    path = listed(path)
    if isinstance(path, ListedSequence):
        files = path.files()
        _, height, width = stored_size(files[0])
        return len(files), height, width
    with opened(path) as file:
        count = sum(1 for packet in file.container.demux(file.stream) if packet.size and not packet.is_discard)
        return count, file.stream.height, file.stream.width
