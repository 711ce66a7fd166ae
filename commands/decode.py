"""Turn a latent file into a video, or into numbered pictures."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from ..conversions.decoding import decode_file
from ..conversions.latents import UNMARKED_SCALE
from ..conversions.ranks import RANK_LOST, joined_ranks, local_rank
from ..media.formats import FORMATS, NAMES, QUALITIES
from ..notices import Audience, Notice, warning_texts
from ..tiling.planning.plan import Plan
from . import data, options

# These flags go to `decode_file` as keywords of the same names.
_PASSED_ON = (
    "format",
    "quality",
    "frame_rate",
    "audio",
    "first_number",
    "key",
    "latent_values",
    "timestep",
    "noise_scale",
    "seed",
    "frames",
    "crop",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("latent", type=Path, help="A .latent file, or a safetensors, .pt or .pth file with a latent.")
    options.add(parser, "vae", "vae_file", type=Path, required=True)
    output_help = f"Its end picks the format: {NAMES.replace('%', '%%')}. Default: NAME.decoded.mp4, in this folder."
    parser.add_argument("-o", "--output", type=Path, help=output_help)
    options.add(parser, "format", choices=FORMATS, default_text="by the output's name")
    options.add(parser, "quality", choices=QUALITIES, default="high")
    options.add(parser, "frame_rate", type=float, default=0)
    options.add(parser, "first_number", type=int, default=1)
    parser.add_argument("--audio", type=Path, metavar="FILE", help="Take over this file's sound tracks and timecode.")
    parser.add_argument(
        "--frames",
        type=_parse_frame_range,
        metavar="A:B",
        help="Only these, as in Python: 150:153, or --frames=-9: for the last nine.",
    )
    parser.add_argument("--crop", type=_parse_crop, metavar="X,Y,WIDTH,HEIGHT", help="Only these pixels.")
    options.add(parser, "key")
    options.add(parser, "latent_values", default=None, default_text="what the file says, else raw")
    parser.add_argument(
        "--no-rescale", action="store_true", help=f"Do not divide a file with no format marker by {UNMARKED_SCALE}."
    )
    options.add(parser, "timestep", "decode_timestep", "the config's, else 0.05", type=float)
    options.add(parser, "noise_scale", "decode_noise_scale", "the config's, else 0.025", type=float)
    options.add(parser, "seed", type=int, default=0)
    options.add_shared(parser, *options.RUNNING, "temporal_overlap")


def _parse_frame_range(text: str) -> int | slice:
    """Parse A:B into a slice, in which either end may be left out. A number alone means the first so many frames."""
    start, colon, stop = text.partition(":")
    try:
        if not colon:
            return int(start)
        return slice(int(start) if start.strip() else None, int(stop) if stop.strip() else None)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not A:B. Give whole numbers, such as 150:153, 100: or :33") from None


def _parse_crop(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not X,Y,WIDTH,HEIGHT. Give four whole numbers of pixels") from None


def run(args: Namespace) -> data.Data | None:
    output = args.output or _default_output(args)
    warnings = []
    if not args.output and os.path.isfile(output):
        warnings.append(f"{output} is there already, and is replaced. -o gives another name.")
    try:
        with options.writing_to(args, output, args.latent):
            for warning in warnings:
                options.print_now(warning)
            result = _decode(args, output)
            if result is None:
                return None
            return result | {"warnings": warnings + result["warnings"]}
    except KeyboardInterrupt:
        if local_rank() is not None:  # torchrun stops all ranks when one dies
            print(f"error: {RANK_LOST}", file=sys.stderr)
        raise


def _default_output(args: Namespace) -> Path:
    """Return a name such as NAME.decoded.mp4. NAME.mp4 is often the video that the latent was made from."""
    output_format = FORMATS[args.format or "h264"]
    numbering = "_%04d" if output_format.is_sequence else ""
    return Path(f"{args.latent.stem}.decoded{numbering}{output_format.suffixes[0]}")


def _decode(args: Namespace, output: Path) -> data.Data | None:
    """Decode the latent into `output`, together with any other ranks. Only the first rank returns a result."""
    tiling = options.tiling_from(args)
    vae = options.vae_from(args)
    settings: data.Data = {name: getattr(args, name) for name in _PASSED_ON} | {"rescale": not args.no_rescale}
    resumed = False

    def on_resume(text: str) -> None:
        nonlocal resumed
        resumed = True
        options.print_now(text)

    printed: list[Notice] = []

    def on_plan(plan: Plan) -> None:
        printed.extend(plan.notices)
        options.print_plan(plan)

    with joined_ranks(vae.device) as ranks, options.progress_bar("Decoding") as progress:
        settings |= {"progress": progress, "on_plan": on_plan, "on_resume": on_resume}
        result = decode_file(vae, args.latent, output, tiling, across_ranks=True, **settings)
    if ranks.rank != 0:
        return None
    for text in warning_texts([each for each in result.plan.notices if each not in printed], Audience.COMMAND_LINE):
        print(text)
    print(f"Wrote {output}: {result.facts.frames} frames at {float(result.facts.frame_rate or 0):g} per second")
    return data.of_result(result) | {"resumed": resumed}
