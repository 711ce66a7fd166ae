"""Writing frames, as they arrive, to one file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from ...disk.atomic import replacing
from ..formats import Encoding
from ..reading.colour import reformatted
from ..tags import LUMA_WEIGHTS, RANGE_TAGS, Tags

_H265_DELAY_FRAMES = 2  # between decoding a frame and showing it, with a pyramid of B-frames


def write_pictures(path: Path, pictures: Iterable[Tensor], encoding: Encoding) -> None:
    """Encode pictures [H, W, 3 or 4] in [0, 1] into a video file, which is opened before the first is asked for."""
    with replacing(path) as partial, muxer(partial, encoding.form.container) as container:
        for number, packet in enumerate(_encoded(container, pictures, encoding)):
            if encoding.format == "h265":  # for a clip of one or two frames, x265 leaves this time uninitialised
                packet.dts = number - _H265_DELAY_FRAMES
            container.mux(packet)


def _encoded(
    container: av.container.OutputContainer, pictures: Iterable[Tensor], encoding: Encoding
) -> Iterator[av.Packet]:
    """Add a video stream of the first picture's size to the container, and yield the pictures' packets."""
    for number, picture in enumerate(pictures):
        if number == 0:
            video = add_video(container, encoding, *picture.shape[:2])
        frame = _video_frame(picture.to("cpu", torch.float32), video.format, encoding.written_tags)
        frame.pts = number
        frame.time_base = 1 / encoding.rate
        yield from video.encode(frame)
    yield from video.encode(None)


@contextmanager
def muxer(
    path: Path, container_format: str, metadata: Mapping[str, str] | None = None
) -> Iterator[av.container.OutputContainer]:
    """Open a container for writing. FFmpeg's errors in the block become `OSError`s, for `replacing` to explain."""
    flags = "+faststart" if container_format == "mp4" else ""
    if metadata and container_format in ("mp4", "mov"):  # which otherwise keep only a few standard keys
        flags += "+use_metadata_tags"
    options = {"movflags": flags} if flags else {}
    container = av.open(str(path.absolute()), "w", format=container_format, container_options=options)
    container.metadata.update(metadata or {})
    try:
        yield container
        container.close()
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
    finally:
        with suppress(av.FFmpegError):  # the first error is the one to report
            container.close()


def add_video(container: av.container.OutputContainer, encoding: Encoding, height: int, width: int) -> av.VideoStream:
    """Add a video stream to the container, and set up its encoder."""
    video = container.add_stream(encoding.form.codec, rate=encoding.rate)
    assert isinstance(video, av.VideoStream)
    pixel_format = encoding.pixel_format(height, width)
    codec = video.codec_context
    codec.height = height
    codec.width = width
    codec.pix_fmt = pixel_format
    codec.options = encoding.options(pixel_format)
    if encoding.format == "h265":
        codec.codec_tag = "hvc1"  # Apple's players take no other
    elif encoding.format != "h264":
        codec.thread_type = "SLICE"  # with a frame for each thread, memory would grow with the cores
    encoding.written_tags.put_on(codec, video.format.is_rgb)
    aspect = encoding.pixel_aspect
    if aspect and aspect != 1:
        codec.sample_aspect_ratio = min(max(aspect, Fraction(1, 60)), Fraction(60)).limit_denominator(1000)
    return video


def _video_frame(picture: Tensor, pixel_format: av.VideoFormat, tags: Tags) -> av.VideoFrame:
    """Convert a picture [H, W, 3 or 4] in [0, 1] to a tagged frame in this pixel format."""
    height, width, _ = picture.shape
    channels = len(pixel_format.components)
    bits = pixel_format.components[0].bits
    if picture.shape[2] < channels:
        picture = torch.cat([picture, torch.ones(height, width, 1)], dim=2)  # the added alpha is opaque
    values = picture[..., :channels]
    if pixel_format.is_rgb:
        if bits != 32:
            values = values.clamp(0, 1).mul_(65535).round_()
        plane_order = [1, 2, 0, 3][:channels]  # FFmpeg's planes are green, blue, red and alpha
        planes = values.movedim(2, 0)[plane_order] if pixel_format.is_planar else values.flatten(1)[None]
        unsubsampled_format = pixel_format.name
    else:  # FFmpeg only subsamples the chroma: its own conversion is less exact
        planes = _yuv_planes(values, bits, tags)
        unsubsampled_format = pixel_format.name.replace("420", "444").replace("422", "444")

    frame = av.VideoFrame(width, height, unsubsampled_format)
    dtype = {8: "u1", 32: "<f4"}.get(bits, ">u2" if pixel_format.is_big_endian else "<u2")
    for plane, rows in zip(frame.planes, planes, strict=True):
        np.frombuffer(memoryview(plane), dtype).reshape(height, -1)[:, : rows.shape[1]] = rows.numpy()  # type: ignore[arg-type]
    if unsubsampled_format != pixel_format.name:
        range_tag = RANGE_TAGS[tags.range]
        frame = reformatted(frame, format=pixel_format.name, src_color_range=range_tag, dst_color_range=range_tag)
    tags.put_on(frame, pixel_format.is_rgb)
    return frame


def _yuv_planes(picture: Tensor, bits: int, tags: Tags) -> Tensor:
    """Convert RGB or RGBA [H, W, C] in [0, 1] to Y, U, V and any alpha, [C, H, W], as whole numbers of so many bits."""
    channels = picture.shape[2]
    red_weight, blue_weight = LUMA_WEIGHTS[tags.matrix]
    red, _, blue, alpha = torch.eye(4)  # each of these rows, and of the next three, weighs R, G, B and A
    y = torch.tensor([red_weight, 1 - red_weight - blue_weight, blue_weight, 0])
    u = (blue - y) / (2 - 2 * blue_weight)
    v = (red - y) / (2 - 2 * red_weight)

    peak = 2**bits - 1
    step = 2 ** (bits - 8)  # one 8-bit step, at this depth
    is_full_range = tags.range == "pc"
    gains = torch.tensor([peak] * 4 if is_full_range else [219 * step, 224 * step, 224 * step, peak])[:, None]
    black = 0 if is_full_range else 16 * step
    offsets = torch.tensor([black, 128.0 * step, 128.0 * step, 0])[:channels, None]
    matrix = (torch.stack([y, u, v, alpha]) * gains)[:channels, :channels]
    planes = torch.addmm(offsets, matrix, picture.clamp(0, 1).flatten(0, 1).T)
    return planes.round_().clamp_(0, peak).unflatten(1, picture.shape[:2])
