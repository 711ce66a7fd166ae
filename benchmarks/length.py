"""Peak host memory of `tiled-video-vae decode` for a clip at one and at ten times its length.

python benchmarks/length.py      It uses the demo VAE. Each length runs in a process of its own.
"""

import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

import torch

import common
from tiled_video_vae import cli
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.media.latent_file import write_latent

LATENT_FRAMES, HEIGHT, WIDTH = (41, 401), 64, 96


def decode(latent):
    """Returns the peak of its process, in bytes."""
    arguments = ["decode", latent, "--vae", str(DEMO_VAE), "--tile-frames", "12", "--tile-size", "96"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main([*arguments, "-o", f"{latent}.mp4"]) == 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    print(common.machine(torch.device("cpu")))
    common.print_header("Frames", "Peak process memory", "The frames as float32")
    first = None
    with tempfile.TemporaryDirectory() as folder:
        for length in LATENT_FRAMES:
            latent, frames = torch.randn(1, 16, length, HEIGHT // 8, WIDTH // 8), 4 * length - 3
            path = Path(folder, "clip.latent")
            write_latent(path, latent.shape, [latent])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak = pool.apply(decode, [str(path)])
            first = first or peak
            common.print_row(
                f"{frames} x {HEIGHT} x {WIDTH}",
                f"{peak / common.MIB:.0f} MiB ({peak / first:.2f}x)",
                f"{frames * HEIGHT * WIDTH * 12 / common.MIB:.0f} MiB",
            )


if __name__ == "__main__":
    main()
