"""Turn a .latent file into an MP4."""

import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import torch

from ..errors import InputError
from ..media.latent_file import UNMARKED_SCALE, read_latent
from ..media.recording import cache_in, record
from ..media.team import RANK_LOST, joined, local_rank
from ..media.video_writer import ALPHA_DROPPED, QUALITIES, Encoding
from ..vae.decoding import Latents
from ..vae.filming import Filming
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
        "--frames",
        type=_frame_range,
        metavar="A:B",
        help="only these, as in Python: 150:153, or --frames=-9: for the last nine",
    )
    parser.add_argument("--crop", type=_crop, metavar="X,Y,WIDTH,HEIGHT", help="only these pixels")
    parser.add_argument(
        "--no-rescale", action="store_true", help=f"do not divide a file with no format marker by {UNMARKED_SCALE}"
    )


def _frame_range(text: str) -> int | slice:
    """A number alone is the first so many."""
    try:
        lo, colon, hi = text.partition(":")
        return slice(*(int(end) if end.strip() else None for end in (lo, hi))) if colon else int(lo)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not A:B. Give whole numbers, such as 150:153, 100: or :33") from None


def _crop(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not X,Y,WIDTH,HEIGHT. Give four whole numbers of pixels") from None


def run(args: Namespace) -> None:
    # The default is not NAME.mp4, which is often the video that the latent was made from.
    output = args.output or Path(f"{args.latent.stem}.decoded.mp4")
    with writing_to(output, args.latent, args.vae):
        if output.suffix.lower() not in VIDEO_SUFFIXES and not is_pipe(output):
            raise InputError(f"The output {output} would be an MP4 under another name. End it in .mp4.")
        if (rank := local_rank()) is not None and args.device in (None, "cuda") and torch.cuda.is_available():
            args.device = f"cuda:{rank}"
        try:
            _decode(args, output)
        except KeyboardInterrupt:
            if rank is not None:  # torchrun stops all ranks when one dies
                print(f"error: {RANK_LOST}", file=sys.stderr)
            raise


def _decode(args: Namespace, output: Path) -> None:
    tiling = options.tiling_from(args)
    (samples, header), vae = read_latent(args.latent, not args.no_rescale), options.vae_from(args)
    conditioning = vae.conditioning(args.timestep, args.noise_scale, args.seed)
    source = Latents(vae.layout, samples, conditioning, args.frames, crop=args.crop, source_frames=header.frames)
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
    encoding = Encoding.checked(frame_rate, args.quality, header.pixel_aspect)
    with joined(vae.device) as team, options.progress_bar("Decoding") as progress:
        if team.size > 1 and tiling.temporal_overlap is not None:
            raise InputError("temporal_overlap cannot be shared among ranks, as each decodes a part. Leave it at -1.")

        def say(text: object) -> None:
            if team.rank == 0:
                print(text, flush=True)

        filming = Filming(
            source,
            lambda part, sink: vae.job(part, sink, tiling),
            lambda slab: slab[0].add_(1).div_(2),
            progress if team.rank == 0 else None,
            say,
        )
        if team.rank == 0:
            check_replaceable(output, video=True)
        film = filming.film(encoding) if team.size == 1 else filming.shared_film(encoding)
        target = output.resolve()
        cache = (
            cache_in(Path(tempfile.gettempdir()), str(output))
            if is_pipe(output)
            else cache_in(target.parent, target.name)
        )
        record(output, film, cache, team=team, on_resume=say)
        say(f"Wrote {output}: {source.batch * source.frames} frames at {float(frame_rate):g} per second")
