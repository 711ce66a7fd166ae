"""Turn a video file into ComfyUI's .latent file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..media.latent_file import write_latent
from ..media.video_file import stored_size
from ..media.video_reader import VideoReader
from ..vae.encoding import Pixels
from ..vae.source import MAX_FRAMES, Sink, check_size
from . import options
from .output import check_replaceable, writing_to


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=Path)
    parser.add_argument("--vae", type=Path, required=True, help=options.VAE_HELP)
    parser.add_argument("-o", "--output", type=Path, help="default: the video's name with .latent, in this folder")
    options.add_extra_frames(parser)
    options.add_tiling(parser)
    options.add_device(parser)
    options.add_scaling(parser)
    options.add_colour(parser)


def run(args: Namespace) -> None:
    output = args.output or Path(f"{args.video.stem}.latent")
    with writing_to(output, args.video, args.vae):
        _encode(args, output)


def _encode(args: Namespace, output: Path) -> None:
    tiling = options.tiling_from(args)
    check_size(*stored_size(args.video))
    vae = options.vae_from(args)
    with VideoReader(args.video, MAX_FRAMES + 1, options.colour_from(args)) as reader:
        source = Pixels(vae.layout, reader, args.extra_frames)
        source.warnings += reader.notes
        job = vae.job(source, Sink(stream=True), tiling)
        check_replaceable(output, video=False)
        print(job.plan, flush=True)
        batch, *size, channels = source.output_shape
        shape, frames = [batch, channels, *size], source.length if source.padded else None
        with options.progress_bar("Encoding") as progress:
            slabs = (slab.movedim(4, 1) for slab in job.stream(progress))
            write_latent(output, shape, slabs, frames, reader.frame_rate, reader.pixel_aspect)
    print(f"Wrote {output}: {shape}")
