"""LTX-2.3 at 129 x 512 x 512 in time tiles: the exact schedule against stable-diffusion.cpp's overlapping tiles.

python benchmarks/overlap.py

stable-diffusion.cpp's figures are those that it reports for its own buffers. It also reports 1.3 times the time for a
tile of 4 and an overlap of 1.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from common import GIB
from memory import count
from tiled_video_vae import Tiling
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

REPORTED_GB = {1: 3.3, 2: 5.5, 4: 10.4, 8: 19.7}  # by stable-diffusion.cpp, for these tiles


def main():
    latent = torch.randn(1, 128, 17, 16, 16, generator=torch.Generator().manual_seed(0))
    released = replace(random_vae(RELEASED["ltx2.3"], "meta", torch.bfloat16), kernels="plain")
    narrow = random_vae(RELEASED["ltx2.3"].narrowed(16), "cpu", torch.float32)
    source, sink = Latents(released.layout, latent, released.conditioning()), Sink(stream=True)
    untiled_flops, untiled = count(released.job(source, sink, ONE_TILE)).flops, narrow.decode(latent, ONE_TILE)
    common.print_header(
        "Tile", "Overlap", "GiB", "stable-diffusion.cpp, GB", "FLOPs / untiled", "Largest error", "RMS error"
    )
    for tile, reported in REPORTED_GB.items():
        for overlap in None, *range(min(tile, 4)):
            tiling = Tiling(tile_frames=tile, tile_size=512, temporal_overlap=overlap)
            counter, error = count(released.job(source, sink, tiling)), narrow.decode(latent, tiling) - untiled
            common.print_row(
                tile,
                "exact" if overlap is None else overlap,
                f"{counter.peak_bytes / GIB:.2f}",
                reported,
                f"{counter.flops / untiled_flops:.2f}",
                f"{error.abs().max():.2g}",
                f"{error.square().mean().sqrt():.2g}",
            )


if __name__ == "__main__":
    main()
