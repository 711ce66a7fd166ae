"""Peak process memory from a file to a latent to a file, for a clip at one and at ten times its length.

python benchmarks/length.py      It uses the demo VAE, on the command line and in any ComfyUI that the tests find.
"""

import contextlib
import functools
import io
import multiprocessing
import os
import re
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from support.comfyui import installations, version_of
from support.server import node, prompt_for, running
from tiled_video_vae import cli
from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.recording import Recording
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes
from tiled_video_vae.media.formats import Encoding
from tiled_video_vae.media.reading.sound import Sound

FRAMES, HEIGHT, WIDTH = (162, 1620), 190, 254
H3_FRAMES, H3_SIDE = (124, 1246), 384
MOST_GROWTH = 1.15


def peak_bytes(pid):
    """Return the most memory that a process has held, as Windows or Linux counts it."""
    if sys.platform == "win32":
        return psutil.Process(pid).memory_info().peak_wset
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def write_clip(path, frames):
    pictures = (moving_shapes(27, HEIGHT, WIDTH, seed=0).movedim(0, 3) + 1) / 2

    class Looped(HeldFrames):
        def read(self, runs):
            yield from (pictures[number % 27] for run in runs for number in range(frames)[run.frames])

    looped = Looped(pictures[:1].expand(frames, -1, -1, -1))
    sound = Sound(torch.randn(2, frames * 2000) / 10, 48000)
    Recording(path, looped, Encoding(Fraction(24)), path.parent, sound).run()


def by_commands(video):
    latent, shared = f"{video}.latent", ["--vae", str(DEMO_VAE), "--device", "cpu"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert not cli.main(["encode", video, *shared, "--extra-frames", "pad", "--extra-pixels", "pad", "-o", latent])
        assert not cli.main(["decode", latent, *shared, "--audio", video, "-o", f"{video}.mov"])
    return peak_bytes(os.getpid())


def on_the_command_line(video):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(by_commands, [str(video)])


def in_comfyui(video):
    vae, clip = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name), node("LoadVideo", file=video.name)
    latent = node("TiledEncodeVideo", video=clip, vae=vae, extra_frames="pad", extra_pixels="pad")
    decode = node("TiledDecodeToVideo", samples=latent, audio=latent[1], vae=vae, frame_rate=0, format="prores")
    with running(installations()[0], video.parents[1], probe=False) as server:
        server.run(prompt_for(decode))
        return peak_bytes(server.pid)


def minimax_h3_in_comfyui(frames):
    """Its own class, made narrow, from a latent and sound to a file."""
    with tempfile.TemporaryDirectory() as folder, running(installations()[0], Path(folder)) as server:
        vae = node("ProbeNarrowVAE", name="MiniMax H3's VAE")
        latent = node("EmptyMiniMaxH3LatentAV", width=H3_SIDE, height=H3_SIDE, length=frames)
        audio = server.given({"waveform": torch.randn(1, 2, frames * 32000 // 24) / 10, "sample_rate": 32000})
        server.run(prompt_for(node("TiledDecodeToVideo", samples=latent, audio=audio, vae=vae, frame_rate=0)))
        return peak_bytes(server.pid)


def through_files(way, frames):
    with tempfile.TemporaryDirectory() as folder:
        write_clip(video := Path(folder, "input", "clip.mp4"), frames)
        return way(video)


def main():
    print(common.machine(torch.device("cpu")))
    common.print_header("Where", "Clip", "Peak process memory", "The frames as float32")
    misses = 0
    size = HEIGHT, WIDTH
    cases = [("on the command line", functools.partial(through_files, on_the_command_line), FRAMES, size)]
    if installations():
        cases.append(("in ComfyUI", functools.partial(through_files, in_comfyui), FRAMES, size))
    if installations() and version_of(installations()[0]) >= (0, 32):
        cases.append(("MiniMax H3 in ComfyUI", minimax_h3_in_comfyui, H3_FRAMES, (H3_SIDE, H3_SIDE)))
    for label, peak_at, lengths, (height, width) in cases:
        peaks = []
        for frames in lengths:
            peaks.append(peak_at(frames))
            common.print_row(
                label,
                f"{frames} x {height} x {width}",
                f"{peaks[-1] / common.MIB:.0f} MiB ({peaks[-1] / peaks[0]:.2f}x)",
                f"{frames * height * width * 12 / common.MIB:.0f} MiB",
            )
        misses += peaks[-1] > MOST_GROWTH * peaks[0]
    return misses


if __name__ == "__main__":
    sys.exit(main())
