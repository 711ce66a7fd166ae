"""Print what a job of a given size would need, without running it."""

import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import torch

from ..errors import InputError
from ..vae.families.registry import RELEASED
from ..vae.loading import DTYPES, default_dtype, load, usable_device
from ..vae.synthetic import random_vae
from ..vae.video_vae import VideoVAE
from . import data, options


def add_arguments(parser: ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    options.add(model, "vae", "vae_file", type=Path)
    model.add_argument("--family", choices=RELEASED, help="A released architecture, with no file needed.")
    for name in ("frames", "height", "width"):
        parser.add_argument(f"--{name}", type=int, required=True, help="Of the video.")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--encode", action="store_true", help="Plan an encode, not a decode.")
    job.add_argument("--stream", action="store_true", help="Plan a decode that goes straight to a file.")
    options.add_shared(parser, "extra_frames", "extra_pixels", *options.RUNNING, "temporal_overlap")
    parser.epilog = "--device meta plans for a typical card, like an RTX 4090, in bfloat16 unless told otherwise."


def run(args: Namespace) -> data.Data:
    tiling = options.tiling_from(args)
    device = usable_device(args.device)
    if min(args.frames, args.height, args.width) < 1:
        raise InputError("--frames, --height and --width must be above 0.")
    vae = _vae_without_weights(args, device)
    if args.encode:
        shape = [1, 3, args.frames, args.height, args.width]
        plan = vae.plan_encode(shape, tiling, extra_frames=args.extra_frames, extra_pixels=args.extra_pixels)
    else:
        latent_frames = math.ceil((args.frames - 1) / vae.time_ratio) + 1
        latent_sides = [math.ceil(side / vae.space_ratio) for side in (args.height, args.width)]
        shape = [1, vae.latent_channels, latent_frames, *latent_sides]
        plan = vae.plan_decode(shape, tiling, stream=args.stream)
    print(f"{vae.name}, {'encoding' if args.encode else 'decoding'} {shape}")
    options.print_plan(plan)
    return {"vae": vae.name, "input_shape": shape} | data.of_plan(plan)


def _vae_without_weights(args: Namespace, device: torch.device) -> VideoVAE:
    """Return a VAE that plans for this device. Its weights stay on the meta device, so that none is read."""
    dtype = DTYPES.get(args.precision)
    if dtype is None:
        dtype = torch.bfloat16 if device.type == "meta" else default_dtype(device)
    vae = load(args.vae, "meta", dtype) if args.vae else random_vae(RELEASED[args.family], "meta", dtype)
    return replace(vae.with_scaling(args.latent_scaling), device=device, kernels=args.kernels)
