"""The system's own FFmpeg, which shares no code path with ours, as a maker and a judge of files."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffprobe"), reason="no FFmpeg on the PATH")
HLG = "-color_primaries bt2020 -color_trc arib-std-b67 -colorspace bt2020nc -color_range tv"
BEEP = "-f lavfi -i aevalsrc=sin(3000*t)/2*between(t\\,0.5\\,0.6):s=48000:d=3"  # from 0.5 s


def ffmpeg(line, data=None, path=None):
    """The word PATH in the line stands for `path`, which may have spaces, as a Windows user's folder often has."""
    words = [str(path) if word == "PATH" else word for word in line.split()]
    return subprocess.run(["ffmpeg", "-v", "error", "-y", *words], input=data, capture_output=True, check=True).stdout


def probe(path):
    """The streams, by their kind."""
    command = ["ffprobe", "-v", "error", "-count_frames", "-show_streams", "-show_format", "-of", "json", str(path)]
    found, streams = json.loads(subprocess.run(command, capture_output=True, check=True).stdout), {}
    for stream in found["streams"]:
        streams.setdefault(stream["codec_type"], []).append(stream)
    return streams | {"format": found["format"]}


def seen(path, names):
    return " ".join(str(probe(path)["video"][0].get(name)) for name in names.split())


def make(path, pictures, options, rate="24000/1001", more_inputs=""):
    """`pictures` are [F, H, W, 3] in [0, 1]."""
    source = f"-f rawvideo -pix_fmt rgb48le -s {pictures.shape[2]}x{pictures.shape[1]} -r {rate} -i -"
    ffmpeg(f"{source} {more_inputs} {options} PATH", (pictures * 65535).round().numpy().astype("<u2").tobytes(), path)
    return path


def make_hlg_prores(path, pictures, in_frames=True):
    """With its tags in the container alone, or in the frames too."""
    tagging = ",setparams=color_primaries=bt2020:color_trc=arib-std-b67:colorspace=bt2020nc" * in_frames
    options = f"-vf scale=out_color_matrix=bt2020{tagging} -c:v prores_ks -profile:v hq -pix_fmt yuv422p10le {HLG}"
    return make(path, pictures, f"{options} -c:a pcm_s24le -timecode 10:00:00:00", more_inputs=BEEP)


def pictures_in(path, alpha=False):
    """[F, H, W, C], converted by the file's own tags."""
    video = probe(path)["video"][0]
    floats = "pf32" in video["pix_fmt"]
    form = f"gbr{'a' * alpha}p{'f32' if floats else 16}le"
    flags = f"-vf zscale=range=full,format={form}" * video["pix_fmt"].startswith("yuv")  # swscale loses 0.4% here
    data = ffmpeg(f"-i PATH {flags} -f rawvideo -pix_fmt {form} -", path=path)
    values = np.frombuffer(data, "<f4" if floats else "<u2")
    planes = torch.tensor(values / (1 if floats else 65535)).view(-1, 3 + alpha, video["height"], video["width"])
    return planes[:, [2, 0, 1, 3][: 3 + alpha]].movedim(1, 3).float()


def track_of(path, number=0, copied=False):
    """Its packets' bytes, or its first channel as 32-bit samples."""
    how = "-c copy -f data" if copied else "-af pan=mono|c0=c0 -f s32le"
    return ffmpeg(f"-i PATH -map 0:a:{number} {how} -", path=path)
