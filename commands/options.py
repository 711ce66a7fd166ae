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
from ..media.latent_files.facts import LATENT_VALUES
from ..media.reading.colour import MATRICES, RANGES, Colour
from ..notices import Audience, flag_of
from ..tiling.planning.plan import Plan
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.loading import DTYPES, load
from ..vae.sources.pixels import EXTRA_FRAMES, EXTRA_PIXELS
from ..vae.video_vae import KERNEL_SETTINGS, LATENT_SCALINGS, VideoVAE

# These are argparse's options for each flag that several commands have.
_SHARED_FLAGS: dict[str, dict[str, Any]] = {
    "device": {"metavar": "{cpu,cuda,cuda:1,mps,xpu}"},
    "precision": {"choices": DTYPES},
    "kernels": {"choices": KERNEL_SETTINGS, "default": "auto"},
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
# Commands add these groups of flags together.
DEVICE = ("device", "precision", "kernels")
COLOUR = ("colour_matrix", "colour_range")
RUNNING = ("memory_gib", "tile_frames", "tile_size", "host_gib", *DEVICE, "latent_scaling")
_STDOUT_DESCRIPTOR = 1


def add(parser: Any, name: str, described_as: str = "", default_text: str = "", **options: Any) -> None:
    """Add the flag for an input, with that input's description as its help.

    `described_as` names another input whose description to use. `default_text` is shown in place of the default value.
    """
    options = _SHARED_FLAGS.get(name, {}) | options
    description = INPUTS[described_as or name]
    text = re.sub(r"\b[a-z]+_[a-z_]+\b", lambda word: flag_of(word[0]), description)  # tile_size becomes --tile-size
    default = default_text or options.get("default")
    if default is not None:
        text += f" Default: {default}."
    parser.add_argument(flag_of(name), help=text, **options)


def add_shared(parser: ArgumentParser, *names: str) -> None:
    """Add the flags for these inputs, each with its usual options."""
    for name in names:
        add(parser, name)


def tiling_from(args: Namespace) -> Tiling:
    overlap = getattr(args, "temporal_overlap", -1)
    return Tiling.from_inputs(args.memory_gib, args.tile_frames, args.tile_size, overlap, args.host_gib)


def vae_from(args: Namespace) -> VideoVAE:
    """Load the VAE that the flags name. Under a launcher such as torchrun, each rank takes a GPU of its own."""
    device = args.device
    rank = local_rank()
    if device == "meta":
        raise InputError("The meta device computes nothing. Use it with the plan command, or choose another.")
    if rank is not None and device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{rank}"
    return load(args.vae, device, DTYPES.get(args.precision), args.latent_scaling, args.kernels)


def colour_from(args: Namespace) -> Colour:
    return Colour(args.colour_matrix, args.colour_range)


def writing_to(args: Namespace, output: Path, *inputs: Path | None) -> AbstractContextManager[Any]:
    """Refuse an output that is also an input, and return the context in which to write it.

    If the output is the standard output, that context sends messages to the standard error.
    """
    check_not_an_input(output, args.vae, *inputs)
    if not is_same_file(output, _STDOUT_DESCRIPTOR) or is_same_file(output, os.devnull):
        return nullcontext()
    if args.json:
        raise InputError("--json and the output would both go to the standard output. Write the output to a file.")
    return redirect_stdout(sys.stderr)


def print_now(value: object) -> None:
    """Print and flush, so that the text shows before long work starts, even through a pipe."""
    print(value, flush=True)


def print_plan(plan: Plan) -> None:
    print_now(plan.text(Audience.COMMAND_LINE))


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a progress callback that draws a bar, if the standard error is a terminal."""
    with tqdm(desc=label, unit="", leave=False, disable=None) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
