"""Turn a latent file into a video, or into numbered pictures."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from ..conversions.decoding import decode_file
from ..conversions.latents import UNMARKED_SCALE
from ..conversions.ranks import RANK_LOST, joined, local_rank
from ..media.formats import FORMATS, NAMES, QUALITIES
from . import data, options

_PASSED_ON = "format quality frame_rate audio first_number key latent_values timestep noise_scale seed frames crop"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("latent", type=Path, help="A .latent file, or a safetensors, .pt or .pth file with a latent.")
    options.add(parser, "vae", "vae_file", type=Path, required=True)
    names = f"Its end picks the format: {NAMES.replace('%', '%%')}. Default: NAME.decoded.mp4, in this folder."
    parser.add_argument("-o", "--output", type=Path, help=names)
    options.add(parser, "format", choices=FORMATS, default_text="by the output's name")
    options.add(parser, "quality", choices=QUALITIES, default="high")
    options.add(parser, "frame_rate", type=float, default=0)
    options.add(parser, "first_number", type=int, default=1)
    parser.add_argument("--audio", type=Path, metavar="FILE", help="Take over this file's sound tracks and timecode.")
    parser.add_argument(
        "--frames",
        type=_frame_range,
        metavar="A:B",
        help="Only these, as in Python: 150:153, or --frames=-9: for the last nine.",
    )
    parser.add_argument("--crop", type=_crop, metavar="X,Y,WIDTH,HEIGHT", help="Only these pixels.")
    options.add(parser, "key")
    options.add(parser, "latent_values", default=None, default_text="what the file says, else raw")
    parser.add_argument(
        "--no-rescale", action="store_true", help=f"Do not divide a file with no format marker by {UNMARKED_SCALE}."
    )
    options.add(parser, "timestep", "decode_timestep", "the config's, else 0.05", type=float)
    options.add(parser, "noise_scale", "decode_noise_scale", "the config's, else 0.025", type=float)
    options.add(parser, "seed", type=int, default=0)
    options.add_shared(parser, *options.RUNNING, "temporal_overlap")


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


def run(args: Namespace) -> data.Data | None:
    # The default is not NAME.mp4, which is often the video that the latent was made from.
    form = FORMATS[args.format or "h264"]
    output = args.output or Path(f"{args.latent.stem}.decoded{'_%04d' * form.is_sequence}{form.suffixes[0]}")
    replaced = [f"{output} is there already, and is replaced. -o gives another name."] * (
        not args.output and os.path.isfile(output)
    )
    try:
        with options.writing_to(args, output, args.latent):
            print(*replaced, end="\n" * len(replaced), flush=True)
            result = _decode(args, output)
            return result and result | {"warnings": replaced + result["warnings"]}
    except KeyboardInterrupt:
        if local_rank() is not None:  # torchrun stops all ranks when one dies
            print(f"error: {RANK_LOST}", file=sys.stderr)
        raise


def _decode(args: Namespace, output: Path) -> data.Data | None:
    tiling, vae = options.tiling_from(args), options.vae_from(args)
    settings: data.Data = {name: getattr(args, name) for name in _PASSED_ON.split()} | {"rescale": not args.no_rescale}
    resumed = list[str]()

    def on_resume(text: str) -> None:
        resumed.append(text)
        options.print_now(text)

    with joined(vae.device) as ranks, options.progress_bar("Decoding") as progress:
        settings |= {"progress": progress, "on_plan": options.print_plan, "on_resume": on_resume}
        result = decode_file(vae, args.latent, output, tiling, across_ranks=True, **settings)
    if ranks.rank:
        return None
    print(f"Wrote {output}: {result.facts.frames} frames at {float(result.facts.frame_rate or 0):g} per second")
    return data.of_result(result) | {"resumed": bool(resumed)}
