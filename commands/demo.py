"""Encode and decode a clip in one tile and in many, and show that the results are the same."""

from argparse import ArgumentParser, Namespace
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from ..demo import DEMO_VAE
from ..demo.shapes import moving_shapes, psnr_db
from ..errors import BudgetError, InputError
from ..measuring.measure import measure, timed
from ..media.video_reader import VideoReader
from ..media.video_writer import write_video
from ..tiling.device.memory import GIB
from ..tiling.settings import Tiling
from ..vae.decoding import Latents
from ..vae.encoding import Pixels
from ..vae.job import ONE_TILE
from ..vae.source import MAX_FRAMES, Source
from ..vae.video_vae import VideoVAE
from . import options
from .output import check_replaceable, writing_to


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--vae", type=Path, default=DEMO_VAE, help=f"{options.VAE_HELP} (default: the small demo VAE)")
    parser.add_argument("--video", type=Path, help="default: generated moving shapes")
    parser.add_argument("--frames", type=int, default=33, help="how many to use (default 33)")
    parser.add_argument("-o", "--output", type=Path, help="default: demo.mp4")
    options.add_tiling(parser)
    options.add_device(parser)
    options.add_scaling(parser)
    options.add_colour(parser)


def run(args: Namespace) -> None:
    output = args.output or Path("demo.mp4")
    with writing_to(output, args.video, args.vae):
        check_replaceable(output, video=True)
        _demonstrate(args, output)


def _demonstrate(args: Namespace, output: Path) -> None:
    many = options.tiling_from(args)
    if not 0 < args.frames <= MAX_FRAMES:
        raise InputError(f"--frames is {args.frames}. Give 1 to {MAX_FRAMES:,}.")
    vae = options.vae_from(args)
    clip, frame_rate, pixel_aspect = _clip(args)
    encode = Pixels(vae.layout, clip)
    print(
        f"{vae.name} on {vae.device}: {clip.shape[1]} frames of {clip.shape[3]} x {clip.shape[2]}",
        *encode.notes,
        *encode.warnings,
        sep="\n",
    )
    if many == Tiling():
        many = _many_tiles(vae, encode)

    print(f"{'':18}{'tiles':>6}{'working memory':>18}{'time':>10}")
    one_latent, one_result = _round_trip(vae, encode, ONE_TILE, "one tile")
    many_latent, many_result = _round_trip(vae, encode, many, "many tiles")
    print(
        f"Largest difference between the two: {(one_latent - many_latent).abs().max():.1e} in the latent, "
        f"{(one_result - many_result).abs().max():.1e} in the picture (one 8-bit step is {2 / 255:.1e})"
    )

    frames, height, width, _ = one_result.shape
    scale = vae.layout.output_scale
    source = clip[0, :frames, encode.top :, encode.left :][:, : height // scale, : width // scale, :3]
    source = source.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    print(f"The VAE's own PSNR against the source: {psnr_db(one_result[..., :3].clamp(-1, 1) - source):.1f} dB")
    panels = torch.cat([source, one_result[..., :3], many_result[..., :3]], dim=2)
    write_video(output, [panels], frame_rate, pixel_aspect=pixel_aspect)
    print(f"Wrote {output}: the source, one tile and many tiles, from left to right")


def _clip(args: Namespace) -> tuple[Tensor, Fraction, Fraction]:
    """[1, F, H, W, C], its frame rate and its pixel aspect."""
    if args.video is None:
        return moving_shapes(args.frames, 192, 256, seed=0).movedim(0, 3)[None], Fraction(16), Fraction(1)
    with VideoReader(args.video, args.frames, options.colour_from(args)) as reader:
        for note in reader.notes:
            print(note)
        return reader.frames(0, reader.shape[0])[None], reader.frame_rate or Fraction(16), reader.pixel_aspect


def _many_tiles(vae: VideoVAE, encode: Pixels) -> Tiling:
    """An eighth of the memory that one tile takes, or small tiles where no plan fits in that."""
    batch, *size, channels = encode.output_shape
    tiling = Tiling(memory_gib=vae.plan_decode([batch, channels, *size], ONE_TILE).working_bytes / 8 / GIB)
    try:
        vae.job(encode, tiling=tiling)
        vae.plan_decode([batch, channels, *size], tiling)
    except BudgetError:
        return Tiling(tile_frames=3, tile_size=8 * vae.space_ratio)
    return tiling


def _round_trip(vae: VideoVAE, encode: Pixels, tiling: Tiling, label: str) -> tuple[Tensor, Tensor]:
    latent = _report(vae, encode, tiling, label).movedim(4, 1)
    return latent, _report(vae, Latents(vae.layout, latent, vae.conditioning()), tiling, label)[0]


def _report(vae: VideoVAE, source: Source, tiling: Tiling, label: str) -> Tensor:
    """Runs twice: the first run's memory includes the prepared weights, and the second's time leaves out start-up."""
    job, name = vae.job(source, tiling=tiling), f"{source.verb}, {label}"
    vae.weights.prepared.clear()
    with options.progress_bar(name) as progress:
        working_bytes = measure(lambda: job.run(progress), vae.device).working_bytes
        result, seconds = timed(lambda: job.run(progress), vae.device)
    print(f"{name:18}{job.plan.tiles:6}{working_bytes / GIB * 1024:14.1f} MiB{seconds:8.2f} s")
    return result
