"""Turn a .latent file into an MP4."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..errors import InputError
from ..media.latent_file import read_latent
from ..media.video_writer import QUALITIES, write_video
from ..vae.decoding import IGNORED_CONDITIONING, Latents
from ..vae.source import Sink
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("latent", type=Path)
    parser.add_argument("--vae", type=Path, required=True, help=options.VAE_HELP)
    parser.add_argument("-o", "--output", type=Path, help="default: NAME.decoded.mp4, in this folder")
    parser.add_argument("--frame-rate", type=float, help="default: the source video's, else 16 (Wan 2.1) or 24")
    parser.add_argument("--quality", choices=QUALITIES, default="high")
    parser.add_argument(
        "--timestep", type=float, help="for a timestep-conditioned VAE (default: its config's, or 0.05)"
    )
    parser.add_argument("--noise-scale", type=float, help="likewise (default: its config's, or 0.025)")
    parser.add_argument("--seed", type=int, default=0, help="of that noise")
    options.add_tiling(parser, overlap=True)
    options.add_device(parser)
    options.add_scaling(parser)


def run(args: Namespace) -> None:
    tiling = options.tiling_from(args)
    # The default is not NAME.mp4, which is often the video that the latent was made from.
    output = options.output_path(args.output, Path(f"{args.latent.stem}.decoded.mp4"), args.latent, args.vae)
    if output.suffix.lower() not in (".mp4", ".m4v"):
        raise InputError(f"The output {output} would be an MP4 under another name. End it in .mp4.")
    latent, vae = read_latent(args.latent), options.vae_from(args)
    conditioning = vae.conditioning(args.timestep, args.noise_scale, args.seed)
    source = Latents(vae.layout, latent.samples, conditioning, latent.frames)
    if conditioning != vae.conditioning() and not vae.timestep_conditioned:
        source.notes.append(IGNORED_CONDITIONING)
    job = vae.job(source, Sink(dtype=torch.float32, stream=True, lockstep=False), tiling)
    print(job.plan, flush=True)
    usual_rate = latent.frame_rate or (16 if vae.latent_channels == 16 else 24)
    frame_rate = usual_rate if args.frame_rate is None else args.frame_rate
    with options.progress_bar("Decoding") as progress:
        write_video(output, (slab[0] for slab in job.stream(progress)), frame_rate, args.quality)
    print(f"Wrote {output}: {source.batch * source.frames} frames at {float(frame_rate):g} per second")
