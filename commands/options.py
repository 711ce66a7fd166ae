"""Flags and helpers that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..errors import InputError
from ..media.colour import MATRICES, RANGES, Colour
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.encoding import EXTRA_FRAMES
from ..vae.loading import DTYPES, load
from ..vae.video_vae import KERNELS, LATENT_SCALINGS, VideoVAE

VAE_HELP = "a safetensors, GGUF or .pth file, or a diffusers folder"


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, mps or xpu (default: the best one present)")
    parser.add_argument("--precision", choices=DTYPES, help="default: bfloat16 on a GPU that has it, else float32")
    parser.add_argument(
        "--kernels", choices=KERNELS, default="auto", help="plain: no Triton, Winograd or other optional kernel"
    )


def add_scaling(parser: ArgumentParser) -> None:
    parser.add_argument("--latent-scaling", choices=LATENT_SCALINGS, default="auto", help="what a tiny Wan VAE takes")


def add_tiling(parser: ArgumentParser, overlap: bool = False) -> None:
    parser.add_argument(
        "--memory-gib", type=float, default=0, help="all that a call allocates on the device (default 0: what is free)"
    )
    parser.add_argument("--tile-frames", type=int, default=0, help="in latent frames (default 0: automatic)")
    parser.add_argument("--tile-size", type=int, default=0, help="in pixels (default 0: automatic)")
    parser.add_argument(
        "--host-gib", type=float, default=0, help="all that a call allocates in host memory (default 0: what is free)"
    )
    parser.set_defaults(temporal_overlap=-1)
    if overlap:
        parser.add_argument(
            "--temporal-overlap",
            type=int,
            default=-1,
            help="latent frames of look-ahead in stable-diffusion.cpp's approximate scheme (default -1: exact)",
        )


def add_extra_frames(parser: ArgumentParser) -> None:
    parser.add_argument("--extra-frames", choices=EXTRA_FRAMES, default="trim", help="frames past the last whole group")


def add_colour(parser: ArgumentParser) -> None:
    parser.add_argument("--colour-matrix", choices=MATRICES, help="of the video (default: its tag, else a guess)")
    parser.add_argument("--colour-range", choices=RANGES, help="of the video (default: its tag, else limited)")


def tiling_from(args: Namespace) -> Tiling:
    return Tiling.from_inputs(args.memory_gib, args.tile_frames, args.tile_size, args.temporal_overlap, args.host_gib)


def vae_from(args: Namespace) -> VideoVAE:
    if args.device == "meta":
        raise InputError("The meta device computes nothing. Use it with the plan command, or choose another.")
    return load(args.vae, args.device, DTYPES.get(args.precision), args.latent_scaling, args.kernels)


def colour_from(args: Namespace) -> Colour:
    return Colour(args.colour_matrix, args.colour_range)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    with tqdm(desc=label, unit="", leave=False, disable=None) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
