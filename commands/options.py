"""Flags and helpers that several commands share."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..conversions.output import check_not_an_input, is_same_file
from ..conversions.ranks import local_rank
from ..descriptions import INPUTS
from ..errors import InputError
from ..media.colour import MATRICES, RANGES, Colour
from ..media.facts import LATENT_VALUES
from ..notices import Audience, flag_of
from ..tiling.planning.plan import Plan
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.encoding import EXTRA_FRAMES, EXTRA_PIXELS
from ..vae.loading import DTYPES, load
from ..vae.video_vae import KERNELS, LATENT_SCALINGS, VideoVAE

_SHARED: dict[str, dict[str, Any]] = {
    "device": {"metavar": "{cpu,cuda,cuda:1,mps,xpu}"},
    "precision": {"choices": DTYPES},
    "kernels": {"choices": KERNELS, "default": "auto"},
    "latent_scaling": {"choices": LATENT_SCALINGS, "default": "auto"},
    "latent_values": {"choices": LATENT_VALUES, "default": "raw"},
    "memory_gib": {"type": float, "default": 0},
    "tile_frames": {"type": int, "default": 0},
    "tile_size": {"type": int, "default": 0},
    "host_gib": {"type": float, "default": 0},
    "temporal_overlap": {"type": int, "default": -1},
    "extra_frames": {"choices": EXTRA_FRAMES, "default": "trim"},
    "extra_pixels": {"choices": EXTRA_PIXELS, "default": "crop"},
    "colour_matrix": {"choices": MATRICES},
    "colour_range": {"choices": RANGES},
}
DEVICE, COLOUR = ("device", "precision", "kernels"), ("colour_matrix", "colour_range")
RUNNING = ("memory_gib", "tile_frames", "tile_size", "host_gib", *DEVICE, "latent_scaling")


def add(parser: Any, name: str, described_as: str = "", default_text: str = "", **options: Any) -> None:
    """The flag for an input, with that input's description."""
    options = _SHARED.get(name, {}) | options
    text = re.sub(r"\b[a-z]+_[a-z_]+\b", lambda word: flag_of(word[0]), INPUTS[described_as or name])
    default = default_text or options.get("default")
    parser.add_argument(flag_of(name), help=text if default is None else f"{text} Default: {default}.", **options)


def add_shared(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        add(parser, name)


def tiling_from(args: Namespace) -> Tiling:
    overlap = getattr(args, "temporal_overlap", -1)
    return Tiling.from_inputs(args.memory_gib, args.tile_frames, args.tile_size, overlap, args.host_gib)


def vae_from(args: Namespace) -> VideoVAE:
    """Under a launcher, each rank takes a GPU of its own."""
    device, rank = args.device, local_rank()
    if device == "meta":
        raise InputError("The meta device computes nothing. Use it with the plan command, or choose another.")
    if rank is not None and device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{rank}"
    return load(args.vae, device, DTYPES.get(args.precision), args.latent_scaling, args.kernels)


def colour_from(args: Namespace) -> Colour:
    return Colour(args.colour_matrix, args.colour_range)


def writing_to(args: Namespace, output: Path, *inputs: Path | None) -> AbstractContextManager[Any]:
    """If the output is the standard output, messages go to the standard error."""
    check_not_an_input(output, args.vae, *inputs)
    if not is_same_file(output, 1) or is_same_file(output, os.devnull):
        return nullcontext()
    if args.json:
        raise InputError("--json and the output would both go to the standard output. Write the output to a file.")
    return redirect_stdout(sys.stderr)


def print_now(value: object) -> None:
    """Before long work, even into a pipe."""
    print(value, flush=True)


def print_plan(plan: Plan) -> None:
    print_now(plan.text(Audience.COMMAND_LINE))


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    with tqdm(desc=label, unit="", leave=False, disable=None) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
