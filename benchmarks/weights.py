"""The time that it takes to see whether a VAE's weights have changed, at the released widths.

python benchmarks/weights.py [--device cuda]
"""

import argparse
import functools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from tiled_video_vae.measuring.measure import timed
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.loading import usable_device
from tiled_video_vae.vae.synthetic import random_vae
from tiled_video_vae.vae.weights import checksum

ROUNDS = 5


def copy_each(tensors):
    for tensor in tensors:
        tensor.clone()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    device = usable_device(parser.parse_args().device)
    print(common.machine(device))
    common.print_header("Weights in bfloat16", "GiB", "Checksum, s", "Against one copy of them")
    for family in "wan2.1", "wan2.2", "ltx2.3":
        tensors = list(random_vae(RELEASED[family], device, torch.bfloat16).weights.parameters())
        calls = [functools.partial(call, tensors) for call in (checksum, copy_each)]
        rounds = [[timed(call, device)[1] for call in calls] for _ in range(ROUNDS)]
        checking, copying = map(min, zip(*rounds, strict=True))
        size_gib = sum(tensor.nbytes for tensor in tensors) / common.GIB
        common.print_row(RELEASED[family].name, f"{size_gib:.2f}", f"{checking:.3f}", f"{checking / copying:.1f}x")


if __name__ == "__main__":
    main()
