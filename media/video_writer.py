"""Writing frames, as they arrive, to an H.264 MP4; and its sound track."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import torch
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from ..errors import InputError
from .atomic import replacing
from .colour import reformatted

QUALITIES = {"best": 10, "high": 17, "medium": 23, "low": 28}  # x264's constant rate factor
_BT709 = 1  # FFmpeg's number for its matrix, its primaries and its transfer curve alike
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 8: "7.1"}
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_LOUDEST, _CLIPPED_AT = 1e5, 4  # a player clips at 1, and the AAC encoder fails or hangs on huge samples
ALPHA_DROPPED = "The alpha channel is left out: H.264 has none."


class Sound(NamedTuple):
    waveform: Tensor  # [channels, samples]
    sample_rate: int


class Encoding(NamedTuple):
    rate: Fraction
    quality: str
    pixel_aspect: Fraction | None = None

    @staticmethod
    def checked(frame_rate: float | Fraction, quality: str, pixel_aspect: Fraction | None = None) -> "Encoding":
        if not 0.01 <= frame_rate <= 1000:
            raise InputError(f"The frame rate is {frame_rate}. Give 0.01 to 1000 frames per second.")
        if quality not in QUALITIES:
            raise InputError(f"The quality is {quality!r}. Use one of {', '.join(QUALITIES)}.")
        return Encoding(Fraction(frame_rate).limit_denominator(1001), quality, pixel_aspect)


def encoder_bytes(height: int, width: int) -> int:
    """The host memory that writing takes, nearly all of it x264's look-ahead and reference frames."""
    return 32 * 2**20 + 300 * height * width


def heard(sound: Sound, seconds: Fraction | None) -> Sound:
    """The part that the picture lasts for. Only that has to be sound."""
    if len(sound.waveform) not in _LAYOUTS or sound.sample_rate < 1:
        raise InputError("The audio must have 1 to 6 or 8 channels, and a sample rate. Fix it or leave it out.")
    waveform = sound.waveform[:, : seconds and round(seconds * sound.sample_rate)]
    if waveform.numel() and not (peak := float(waveform.abs().max())) <= _LOUDEST:
        raise InputError(
            f"The audio holds a sample of {peak:.3g}, where full scale is 1. Check the audio VAE, or leave it out."
        )
    return Sound(waveform, sound.sample_rate)


def write_video(
    path: Path,
    slabs: Iterable[Tensor],
    frame_rate: float | Fraction,
    quality: str = "high",
    pixel_aspect: Fraction | None = None,
) -> None:
    """`slabs` are [F, H, W, 3 or 4] in [-1, 1]. Alpha is dropped, and odd sides make it 4:4:4, as 4:2:0 has none.

    The settings are checked, and the file is opened, before the first slab is asked for.
    """
    encoding, count = Encoding.checked(frame_rate, quality, pixel_aspect), 0
    with replacing(path) as partial, mp4(partial) as container:
        video = _video_stream(container, encoding)
        for slab in slabs:
            if not count:
                video.height, video.width = slab.shape[1:3]
                video.pix_fmt = "yuv444p" if video.height % 2 or video.width % 2 else "yuv420p"
            for picture in slab:
                frame = _yuv(picture, video.pix_fmt)
                frame.pts, frame.time_base = count, 1 / encoding.rate
                container.mux(video.encode(frame))
                count += 1
        container.mux(video.encode(None))


@contextmanager
def mp4(path: Path) -> Iterator[av.container.OutputContainer]:
    """FFmpeg's errors leave it as `OSError`s, for `replacing` to explain."""
    container = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
    try:
        yield container
        container.close()
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
    finally:
        with suppress(av.FFmpegError):  # the first error is the one to report
            container.close()


def _video_stream(container: av.container.OutputContainer, encoding: Encoding) -> av.VideoStream:
    # Without cpu-independent, x264 on AVX-512 gives another file at each run. stitchable gives all parts one header.
    options = {"crf": str(QUALITIES[encoding.quality]), "x264-params": "cpu-independent=1:stitchable=1"}
    video = container.add_stream("h264", rate=encoding.rate, options=options)
    codec, aspect = video.codec_context, encoding.pixel_aspect
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    codec.color_range = ColorRange.MPEG
    if aspect and aspect != 1:
        codec.sample_aspect_ratio = min(max(aspect, Fraction(1, 60)), Fraction(60)).limit_denominator(1000)
    return video


def _yuv(picture: Tensor, form: str | None) -> av.VideoFrame:
    rgb = (picture[..., :3].float() * 127.5).add_(127.5).round_().clamp_(0, 255).to("cpu", torch.uint8)
    return reformatted(
        av.VideoFrame.from_ndarray(rgb.contiguous().numpy(), format="rgb24"),
        format=form,
        dst_colorspace=Colorspace.ITU709,
        src_color_range=ColorRange.JPEG,
        dst_color_range=ColorRange.MPEG,
    )


class Track:
    """Feeds the sound in step with the picture, so that the muxer never has to hold either."""

    def __init__(self, container: av.container.OutputContainer, sound: Sound) -> None:
        self.container, self.sound, self.position = container, sound, 0
        self.layout = _LAYOUTS[len(sound.waveform)]
        rate = sound.sample_rate if sound.sample_rate in _AAC_RATES else 48000
        self.stream = container.add_stream("aac", rate=rate, layout=self.layout)
        self.stream.bit_rate = min(96_000, 4 * rate) * len(sound.waveform)

    def advance(self, seconds: Fraction) -> None:
        samples = self.sound.waveform[:, self.position : round(seconds * self.sound.sample_rate)]
        if samples.numel():
            values = samples.detach().to("cpu", torch.float32).clamp(-_CLIPPED_AT, _CLIPPED_AT).contiguous().numpy()
            frame = av.AudioFrame.from_ndarray(values, format="fltp", layout=self.layout)
            frame.sample_rate, frame.time_base = self.sound.sample_rate, Fraction(1, self.sound.sample_rate)
            frame.pts = self.position
            self.container.mux(self.stream.encode(frame))
            self.position += samples.shape[1]

    def finish(self) -> None:
        self.container.mux(self.stream.encode(None))
