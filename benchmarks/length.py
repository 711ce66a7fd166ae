"""Time and peak host memory of `tiled-video-vae decode` for a clip at one and at ten times its length.

python benchmarks/length.py      It uses the demo VAE. Each length runs in a process of its own.
"""

import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

import common
from tiled_video_vae import cli
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.media.latent_file import write_latent

LATENT_FRAMES, HEIGHT, WIDTH = (41, 401), 64, 96


def decode(latent):
    """Returns its seconds, and the peak of its process."""
    arguments = ["decode", latent, "--vae", str(DEMO_VAE), "--tile-frames", "12", "--tile-size", "96"]
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main([*arguments, "-o", f"{latent}.mp4"]) == 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, peak


def main():
    print(common.machine(torch.device("cpu")))
    common.print_header("Frames", "Time per frame", "Peak process memory", "The frames as float32")
    first = None
    with tempfile.TemporaryDirectory() as folder:
        for length in LATENT_FRAMES:
            latent, frames = torch.randn(1, 16, length, HEIGHT // 8, WIDTH // 8), 4 * length - 3
            path = Path(folder, "clip.latent")
            write_latent(path, latent.shape, [latent])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                _, peak = pool.apply(decode, [str(path)])
                seconds, _ = pool.apply(decode, [str(path)])  # the first decode also starts the libraries
            first = first or (seconds / frames, peak)
            common.print_row(
                f"{frames} x {HEIGHT} x {WIDTH}",
                f"{seconds / frames / first[0]:.2f}x",
                f"{peak / common.MIB:.0f} MiB ({peak / first[1]:.2f}x)",
                f"{frames * HEIGHT * WIDTH * 12 / common.MIB:.0f} MiB",
            )


if __name__ == "__main__":
    main()
