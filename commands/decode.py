"""Turn a .latent file into an MP4."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..errors import InputError
from ..media.latent_file import UNMARKED_SCALE, read_latent
from ..media.video_writer import ALPHA_DROPPED, QUALITIES, write_video
from ..vae.decoding import Latents
from ..vae.source import Sink
from . import options
from .output import VIDEO_SUFFIXES, check_replaceable, is_pipe, writing_to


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
    parser.add_argument("--seed", type=int, default=0, help="of that noise, or of a diffusion decoder's")
    options.add_tiling(parser, overlap=True)
    options.add_device(parser)
    options.add_scaling(parser)
    parser.add_argument(
        "--no-rescale", action="store_true", help=f"do not divide a file with no format marker by {UNMARKED_SCALE}"
    )


def run(args: Namespace) -> None:
    # The default is not NAME.mp4, which is often the video that the latent was made from.
    output = args.output or Path(f"{args.latent.stem}.decoded.mp4")
    with writing_to(output, args.latent, args.vae):
        if output.suffix.lower() not in VIDEO_SUFFIXES and not is_pipe(output):
            raise InputError(f"The output {output} would be an MP4 under another name. End it in .mp4.")
        _decode(args, output)


def _decode(args: Namespace, output: Path) -> None:
    tiling = options.tiling_from(args)
    (samples, header), vae = read_latent(args.latent, not args.no_rescale), options.vae_from(args)
    conditioning = vae.conditioning(args.timestep, args.noise_scale, args.seed)
    source = Latents(vae.layout, samples, conditioning, header.frames)
    source.note_unused(args.timestep is not None or args.noise_scale is not None, args.seed != 0)
    if not (header.marked or args.no_rescale):
        source.warnings.append(
            f"The file has no format marker, so it is divided by {UNMARKED_SCALE}, as ComfyUI's LoadLatent does. "
            "If the picture is burnt, give --no-rescale."
        )
    if vae.layout.output_channels > 3:
        source.warnings.append(ALPHA_DROPPED)
    frame_rate = header.frame_rate if args.frame_rate is None else args.frame_rate
    if frame_rate is None:
        frame_rate = 16 if vae.latent_channels == 16 else 24
        source.notes.append(f"The file has no frame rate, so {frame_rate} is assumed. --frame-rate overrides it.")
    job = vae.job(source, Sink(dtype=torch.float32, stream=True, lockstep=False), tiling)
    check_replaceable(output, video=True)
    print(job.plan, flush=True)
    with options.progress_bar("Decoding") as progress:
        slabs = (slab[0] for slab in job.stream(progress))
        write_video(output, slabs, frame_rate, args.quality, pixel_aspect=header.pixel_aspect)
    print(f"Wrote {output}: {source.batch * source.frames} frames at {float(frame_rate):g} per second")
