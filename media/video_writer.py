"""Writing frames, as they arrive, to one file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from .atomic import replacing
from .colour import reformatted
from .formats import Encoding
from .tags import LUMA_WEIGHTS, RANGE_TAGS, Tags


def write_pictures(path: Path, pictures: Iterable[Tensor], encoding: Encoding) -> None:
    """Each is [H, W, 3 or 4] in [0, 1]. The file is opened before the first is asked for."""
    with replacing(path) as partial, muxer(partial, encoding.form.container) as container:
        for number, picture in enumerate(pictures):
            if not number:
                video = add_video(container, encoding, *picture.shape[:2])
            frame = _frame(picture.to("cpu", torch.float32), video.format, encoding.written_tags)
            frame.pts, frame.time_base = number, 1 / encoding.rate
            container.mux(video.encode(frame))
        container.mux(video.encode(None))


@contextmanager
def muxer(path: Path, form: str) -> Iterator[av.container.OutputContainer]:
    """FFmpeg's errors leave it as `OSError`s, for `replacing` to explain."""
    options = {"movflags": "+faststart"} if form == "mp4" else {}
    container = av.open(str(path.absolute()), "w", format=form, container_options=options)
    try:
        yield container
        container.close()
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
    finally:
        with suppress(av.FFmpegError):  # the first error is the one to report
            container.close()


def add_video(container: av.container.OutputContainer, encoding: Encoding, height: int, width: int) -> av.VideoStream:
    video = container.add_stream(encoding.form.codec, rate=encoding.rate)
    assert isinstance(video, av.VideoStream)
    codec, aspect, form = video.codec_context, encoding.pixel_aspect, encoding.pixel_format(height, width)
    codec.height, codec.width, codec.pix_fmt, codec.options = height, width, form, encoding.options(form)
    if encoding.format == "h265":
        codec.codec_tag = "hvc1"  # Apple's players take no other
    elif encoding.format != "h264":
        codec.thread_type = "SLICE"  # with a frame for each thread, memory would grow with the cores
    encoding.written_tags.put_on(codec, video.format.is_rgb)
    if aspect and aspect != 1:
        codec.sample_aspect_ratio = min(max(aspect, Fraction(1, 60)), Fraction(60)).limit_denominator(1000)
    return video


def _frame(picture: Tensor, form: av.VideoFormat, tags: Tags) -> av.VideoFrame:
    height, width, _ = picture.shape
    channels, bits = len(form.components), form.components[0].bits
    if picture.shape[2] < channels:
        picture = torch.cat([picture, torch.ones(height, width, 1)], dim=2)  # opaque
    values, name = picture[..., :channels], form.name
    if not form.is_rgb:  # FFmpeg only subsamples the chroma: its own conversion is less exact
        planes, name = _yuv(values, bits, tags), name.replace("420", "444").replace("422", "444")
    else:
        values = values if bits == 32 else values.clamp(0, 1).mul_(65535).round_()
        planes = values.movedim(2, 0)[[1, 2, 0, 3][:channels]] if form.is_planar else values.flatten(1)[None]
    frame = av.VideoFrame(width, height, name)
    kind = {8: "u1", 32: "<f4"}.get(bits, ">u2" if form.is_big_endian else "<u2")
    for plane, rows in zip(frame.planes, planes, strict=True):
        np.frombuffer(memoryview(plane), kind).reshape(height, -1)[:, : rows.shape[1]] = rows.numpy()  # type: ignore[arg-type]
    if name != form.name:
        same = RANGE_TAGS[tags.range]
        frame = reformatted(frame, format=form.name, src_color_range=same, dst_color_range=same)
    tags.put_on(frame, form.is_rgb)
    return frame


def _yuv(picture: Tensor, bits: int, tags: Tags) -> Tensor:
    """Y, U, V and perhaps alpha, [C, H, W], as whole numbers."""
    (red, blue), channels = LUMA_WEIGHTS[tags.matrix], picture.shape[2]
    top, step, full = 2**bits - 1, 2 ** (bits - 8), tags.range == "pc"
    luma, matrix = torch.tensor([red, 1 - red - blue, blue, 0]), torch.eye(4)
    rows = [luma, (matrix[2] - luma) / (2 - 2 * blue), (matrix[0] - luma) / (2 - 2 * red), matrix[3]]
    gains = torch.tensor([top] * 4 if full else [219 * step, 224 * step, 224 * step, top])[:, None]
    offsets = torch.tensor([0 if full else 16.0 * step, 128.0 * step, 128 * step, 0])[:channels, None]
    planes = torch.addmm(
        offsets, (torch.stack(rows) * gains)[:channels, :channels], picture.clamp(0, 1).flatten(0, 1).T
    )
    return planes.round_().clamp_(0, top).unflatten(1, picture.shape[:2])
