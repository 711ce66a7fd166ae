"""Encode and decode a clip in one tile and in many, and show that the results are the same."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from torch import Tensor

from ..conversions.output import check_video_replaceable
from ..demo import DEMO_VAE
from ..demo.shapes import moving_shapes, psnr_db
from ..errors import BudgetError, InputError
from ..measuring.measure import measure, timed
from ..media.captions import captions
from ..media.facts import ClipFacts
from ..media.formats import FORMATS, Encoding
from ..media.video_reader import VideoReader
from ..media.video_writer import write_pictures
from ..notices import Audience, Notice, note_texts, warning_texts
from ..pixel_range import to_unit_range_
from ..tiling.device.memory import GIB
from ..tiling.settings import Tiling
from ..vae.decoding import Latents
from ..vae.encoding import Pixels
from ..vae.job import ONE_TILE
from ..vae.source import MAX_FRAMES, Source
from ..vae.video_vae import VideoVAE
from . import data, options


def add_arguments(parser: ArgumentParser) -> None:
    options.add(parser, "vae", "vae_file", "the small demo VAE", type=Path, default=DEMO_VAE)
    parser.add_argument("--video", type=Path, help="Default: generated moving shapes.")
    parser.add_argument("--frames", type=int, default=33, help="How many to use. Default: 33.")
    parser.add_argument("-o", "--output", type=Path, help="Default: demo.mp4.")
    options.add_shared(parser, *options.RUNNING, *options.COLOUR)


def run(args: Namespace) -> data.Data:
    output = args.output or Path("demo.mp4")
    with options.writing_to(args, output, args.video):
        check_video_replaceable(output, FORMATS["h264"])
        return _demonstrate(args, output)


def _demonstrate(args: Namespace, output: Path) -> data.Data:
    many = options.tiling_from(args)
    if not 0 < args.frames <= MAX_FRAMES:
        raise InputError(f"--frames is {args.frames}. Give 1 to {MAX_FRAMES:,}.")
    vae = options.vae_from(args)
    clip, facts, notices = _clip(args)
    encode = Pixels(vae.layout, clip)
    encode.notices += notices
    warnings = warning_texts(encode.notices, Audience.COMMAND_LINE)
    print(f"{vae.name} on {vae.device}: {clip.shape[1]} frames of {clip.shape[3]} x {clip.shape[2]}")
    for text in *note_texts(encode.notices, Audience.COMMAND_LINE), *warnings:
        print(text)
    runs: list[data.Data] = []
    if many == Tiling():
        many = _many_tiles(vae, encode)

    print(f"{'':18}{'tiles':>6}{'working memory':>18}{'time':>10}")
    one_latent, one_result = _round_trip(vae, encode, ONE_TILE, "one tile", runs)
    many_latent, many_result = _round_trip(vae, encode, many, "many tiles", runs)
    latent_gap, picture_gap = (float(gap.abs().max()) for gap in (one_latent - many_latent, one_result - many_result))
    print(
        f"Largest difference between the two: {latent_gap:.1e} in the latent, "
        f"{picture_gap:.1e} in the picture (one 8-bit step is {2 / 255:.1e})"
    )

    frames, height, width, _ = one_result.shape
    scale = vae.layout.output_scale
    source = clip[0, :frames, encode.top :, encode.left :][:, : height // scale, : width // scale, :3]
    source = source.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    print(f"The VAE's own PSNR against the source: {psnr_db(one_result[..., :3].clamp(-1, 1) - source):.1f} dB")
    panels = torch.cat([source, one_result[..., :3], many_result[..., :3]], dim=2)
    encoding = Encoding.checked(facts.frame_rate or 16)._replace(pixel_aspect=facts.pixel_aspect, tags=facts.tags)
    strip = captions(["Source", "One tile", "Many tiles"], width)
    write_pictures(output, (torch.cat([picture, strip]) for picture in to_unit_range_(panels)), encoding)
    print(f"Wrote {output}: the source, one tile and many tiles, from left to right")
    gaps = {"latent": latent_gap, "picture": picture_gap}
    return {"output": str(output), "runs": runs, "largest_difference": gaps, "warnings": warnings}


def _clip(args: Namespace) -> tuple[Tensor, ClipFacts, list[Notice]]:
    """[1, F, H, W, C], its facts, and what to warn of."""
    if args.video is None:
        return moving_shapes(args.frames, 192, 256, seed=0).movedim(0, 3)[None], ClipFacts(), []
    with VideoReader(args.video, args.frames, options.colour_from(args)) as reader:
        return reader.frames(0, reader.shape[0])[None], reader.facts, reader.notices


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


def _round_trip(
    vae: VideoVAE, encode: Pixels, tiling: Tiling, label: str, runs: list[data.Data]
) -> tuple[Tensor, Tensor]:
    latent = _report(vae, encode, tiling, label, runs).movedim(4, 1)
    return latent, _report(vae, Latents(vae.layout, latent, vae.conditioning()), tiling, label, runs)[0]


def _report(vae: VideoVAE, source: Source, tiling: Tiling, label: str, runs: list[data.Data]) -> Tensor:
    """Runs twice: the first run's memory includes the prepared weights, and the second's time leaves out start-up."""
    job, name = vae.job(source, tiling=tiling), f"{source.verb}, {label}"
    vae.weights.prepared.clear()
    with options.progress_bar(name) as progress:
        working_bytes = measure(lambda: job.run(progress), vae.device).working_bytes
        result, seconds = timed(lambda: job.run(progress), vae.device)
    print(f"{name:18}{job.plan.tiles:6}{working_bytes / GIB * 1024:14.1f} MiB{seconds:8.2f} s")
    runs.append({"name": name, "measured_bytes": working_bytes, "seconds": seconds} | data.of_plan(job.plan))
    return result
