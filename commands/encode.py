"""Turn a video file into ComfyUI's .latent file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..media.latent_file import write_latent
from ..media.video_reader import VideoReader
from ..vae.encoding import Pixels
from ..vae.source import MAX_FRAMES, Sink
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=Path)
    parser.add_argument("--vae", type=Path, required=True, help=options.VAE_HELP)
    parser.add_argument("-o", "--output", type=Path, help="default: the video's name with .latent, in this folder")
    options.add_extra_frames(parser)
    options.add_tiling(parser)
    options.add_device(parser)
    options.add_scaling(parser)


def run(args: Namespace) -> None:
    tiling = options.tiling_from(args)
    output = options.output_path(args.output, Path(f"{args.video.stem}.latent"), args.video, args.vae)
    vae = options.vae_from(args)
    with VideoReader(args.video, MAX_FRAMES + 1) as reader:
        source = Pixels(vae.layout, reader, args.extra_frames)
        source.notes += reader.notes
        job = vae.job(source, Sink(stream=True), tiling)
        print(job.plan, flush=True)
        batch, *size, channels = source.output_shape
        shape = [batch, channels, *size]
        with options.progress_bar("Encoding") as progress:
            slabs = (slab.movedim(4, 1) for slab in job.stream(progress))
            write_latent(output, shape, slabs, source.length if source.padded else None, reader.frame_rate)
    print(f"Wrote {output}: {shape}")
