"""Writing weight files and videos in the forms that people have."""

import functools
import json
import math
import signal
from contextlib import contextmanager
from fractions import Fraction

import av
import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.recording import Listeners, Recording
from tiled_video_vae.conversions.to_video import VideoConversion, VideoOutput
from tiled_video_vae.media.formats import Encoding, format_of
from tiled_video_vae.media.reading.clip import Clip
from tiled_video_vae.media.reading.footage import Selection, footage_of
from tiled_video_vae.media.reading.sound import read_sound
from tiled_video_vae.media.writing.video_writer import write_pictures
from tiled_video_vae.notices import warning_texts

COLOURS = torch.tensor([[0, 0, 0], [1, 1, 1], [0.9, 0.1, 0.1], [0.1, 0.8, 0.2], [0.2, 0.3, 0.9], [0.5, 0.5, 0.5]])


def flat_frames(height=34, width=50):
    return COLOURS[:, None, None].expand(-1, height, width, -1)


def save(path, tensors, config=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"config": json.dumps({"vae": config, "transformer": {}})} if config else None
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def save_gguf(path, tensors, kind="F32", merge=False, note_shapes=False):
    """Returns the values that the file holds. `merge` stores 5-D kernels as 4-D, as stable-diffusion.cpp does."""
    writer, held = gguf.GGUFWriter(path, "pig"), {}
    for name, tensor in tensors.items():
        values = tensor.float().contiguous().numpy()
        if note_shapes and values.ndim > 1:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(1, -1)
        elif merge:
            values = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else np.atleast_1d(values)
        stored_kind = gguf.GGMLQuantizationType[kind]
        if values.ndim == 0 or values.shape[-1] % gguf.GGML_QUANT_SIZES[stored_kind][0]:
            stored_kind = gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(values.reshape(1, -1), stored_kind)  # it would take short rows a few at a time
        held[name] = torch.tensor(gguf.dequantize(stored, stored_kind)).reshape(tensor.shape)
        writer.add_tensor(
            name, stored.reshape(*values.shape[:-1], -1) if values.ndim else values, raw_dtype=stored_kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def read_video(path):
    """float [F, H, W, 3] in [0, 255], as PyAV converts it by the file's own tags."""
    with av.open(str(path)) as container:
        return torch.tensor(np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])).float()


@contextmanager
def disk_full_after(size_bytes):
    """Let no file grow past this size. A test that uses this takes the mark `needs_size_limit`."""
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def record_frames(path, frames, rate=24, sound=None, quality="high", on_frame=lambda number: None):
    """`frames` are [F, H, W, 3] in [0, 1]."""

    class Watched(HeldFrames):
        def key(self):
            return "key"

        def read(self, runs):
            for run in runs:
                for number in range(len(frames))[run.frames]:
                    on_frame(number)
                    yield frames[number]

    Recording(path, Watched(frames), Encoding.checked(rate, quality), path.parent, sound).run()
    return path


def extend(earlier, path, frames, trim=(0, math.inf), facts=None, **settings):
    """Writes `frames` after the video file `earlier`, as the node does. Returns the warnings, and all that was said."""
    held = HeldFrames(frames, facts=facts)
    settings = {"format": format_of(path, None), "quality": "high", "frame_rate": 0} | settings
    with footage_of(earlier, Selection(), lambda *_: None, trim=trim) as footage:
        clip = Clip(footage, functools.partial(read_sound, earlier), earlier)
        output = VideoOutput(path=path, parts_parent=path.parent, earlier=clip, **settings)
        notices = VideoConversion(held, output).run(Listeners()) + held.notices
    return " ".join(warning_texts(notices)), " ".join(notice.text() for notice in notices)


def beeps(path, track=0):
    """When the sound gets loud, in seconds."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=track))
    floats = (piece for frame in frames for piece in av.AudioResampler("fltp").resample(frame))
    loud = np.flatnonzero(np.abs(np.concatenate([piece.to_ndarray()[0] for piece in floats])) > 0.2)
    return (frames[0].time + loud[np.diff(loud, prepend=-9999) > 999] / frames[0].sample_rate).tolist()


def save_yuv(path, rgb, bits=8, full_range=False, matrix="bt709", tags=None, codec="ffv1", rate=25):
    """`rgb` is [F, H, W, 3] in [0, 1]. The conversion is done here by the standards' formulas, not by FFmpeg."""
    red, blue, tag = {"bt709": (0.2126, 0.0722, 1), "bt601": (0.299, 0.114, 6), "bt2020": (0.2627, 0.0593, 9)}[matrix]
    luma = rgb @ torch.tensor([red, 1 - red - blue, blue])
    chroma = (rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)
    top, step = 2**bits - 1, 2 ** (bits - 8)
    planes = [luma * top if full_range else (16 + 219 * luma) * step]
    planes += [128 * step + plane * (top if full_range else 224 * step) for plane in chroma]
    frames = torch.stack(planes, dim=1).round().clamp(0, top).numpy().astype(np.uint8 if bits == 8 else "<u2")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options={"qp": "0"} if codec == "h264" else {})
        stream.height, stream.width = rgb.shape[1:3]
        stream.pix_fmt = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
        stream.codec_context.colorspace, stream.codec_context.color_range = tags or (tag, 2 if full_range else 1)
        for values in frames:
            frame = av.VideoFrame(stream.width, stream.height, stream.pix_fmt)
            for plane, data in zip(frame.planes, values, strict=True):
                plane.update(np.pad(data, ((0, 0), (0, plane.line_size // data.itemsize - stream.width))))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def save_frames(path, values, codec, form, full_range=False, rate=25, times=None, pixel_aspect=None, sound_seconds=0):
    """`values` are [F, H, W, 3 or 4] in [0, 1], which FFmpeg converts. `times` are in frames of `rate`."""
    with av.open(str(path), "w", options={"movflags": "+faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, rate=rate, height=values.shape[1], width=values.shape[2], pix_fmt=form)
        stream.codec_context.color_range = colour_range = 2 if full_range else 1
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        sound = container.add_stream("aac", rate=44100, layout="mono") if sound_seconds else None
        for time, pixels in zip(times or range(len(values)), (values * 255).round().byte(), strict=True):
            frame = av.VideoFrame.from_ndarray(
                pixels.contiguous().numpy(), format="rgba" if pixels.shape[2] == 4 else "rgb24"
            )
            frame = frame.reformat(format=form, src_color_range=2, dst_color_range=colour_range, threads=1)
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 44100 * sound_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 44100, 0
            container.mux([*sound.encode(silence), *sound.encode(None)])
    return path


def set_display_matrix(path, a, b, c, d):
    """In an MP4's track header, as phones do."""
    data = bytearray(path.read_bytes())
    start = data.index(b"tkhd") + 44
    data[start : start + 36] = (np.array([a, b, 0, c, d, 0, 0, 0, 1 << 14]) << 16).astype(">i4").tobytes()
    path.write_bytes(data)
    return path


def write_video(path, slabs, frame_rate, quality="high"):
    """H.264, from slabs [F, H, W, C] in [-1, 1]."""
    pictures = ((picture + 1) / 2 for slab in slabs for picture in slab)
    write_pictures(path, pictures, Encoding.checked(frame_rate, quality))
