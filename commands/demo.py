"""Encode and decode a clip in one tile and in many, and show that the results are the same."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from torch import Tensor

from ..conversions.output import guarded
from ..demo import DEMO_VAE
from ..demo.shapes import moving_shapes, psnr_db
from ..errors import BudgetError, InputError
from ..measuring.measure import measure, timed
from ..media.formats import FORMATS, Encoding
from ..media.latent_files.facts import ClipFacts
from ..media.reading.video_reader import VideoReader
from ..media.writing.captions import captions
from ..media.writing.video_writer import write_pictures
from ..notices import Audience, Notice, note_texts, warning_texts
from ..pixel_range import to_unit_range_
from ..tiling.device.memory import GIB
from ..tiling.settings import Tiling
from ..vae.jobs.job import ONE_TILE
from ..vae.sources.latents import Latents
from ..vae.sources.pixels import Pixels
from ..vae.sources.source import MAX_FRAMES, Source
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
    with options.writing_to(args, output, args.video), guarded(output, FORMATS["h264"]):
        return _demonstrate(args, output)


def _demonstrate(args: Namespace, output: Path) -> data.Data:
    """Run both round trips, print how they compare, and write them beside the source into a video."""
    many_tiles = options.tiling_from(args)
    if not 0 < args.frames <= MAX_FRAMES:
        raise InputError(f"--frames is {args.frames}. Give 1 to {MAX_FRAMES:,}.")
    vae = options.vae_from(args)
    clip, facts, notices = _source_clip(args)
    encode = Pixels(vae.layout, clip)
    encode.notices += notices
    warnings = warning_texts(encode.notices, Audience.COMMAND_LINE)
    print(f"{vae.name} on {vae.device}: {clip.shape[1]} frames of {clip.shape[3]} x {clip.shape[2]}")
    for text in *note_texts(encode.notices, Audience.COMMAND_LINE), *warnings:
        print(text)
    runs: list[data.Data] = []
    if many_tiles == Tiling():
        many_tiles = _default_tiling(vae, encode)

    print(f"{'':18}{'tiles':>6}{'working memory':>18}{'time':>10}")
    one_latent, one_result = _round_trip(vae, encode, ONE_TILE, "one tile", runs)
    many_latent, many_result = _round_trip(vae, encode, many_tiles, "many tiles", runs)
    latent_gap = float((one_latent - many_latent).abs().max())
    picture_gap = float((one_result - many_result).abs().max())
    print(
        f"Largest difference between the two: {latent_gap:.1e} in the latent, "
        f"{picture_gap:.1e} in the picture (one 8-bit step is {2 / 255:.1e})"
    )

    source = _matching_source(clip, encode, one_result, vae.layout.output_scale)
    print(f"The VAE's own PSNR against the source: {psnr_db(one_result[..., :3].clamp(-1, 1) - source):.1f} dB")
    _write_side_by_side(output, facts, source, one_result, many_result)
    print(f"Wrote {output}: the source, one tile and many tiles, from left to right")
    gaps = {"latent": latent_gap, "picture": picture_gap}
    return {"output": str(output), "runs": runs, "largest_difference": gaps, "warnings": warnings}


def _source_clip(args: Namespace) -> tuple[Tensor, ClipFacts, list[Notice]]:
    """Return the user's clip or a generated one as [1, F, H, W, C], with its facts and the notices from reading it."""
    if args.video is None:
        return moving_shapes(args.frames, 192, 256, seed=0).movedim(0, 3)[None], ClipFacts(), []
    with VideoReader(args.video, args.frames, options.colour_from(args)) as reader:
        return reader.frames(0, reader.shape[0])[None], reader.facts, reader.notices


def _default_tiling(vae: VideoVAE, encode: Pixels) -> Tiling:
    """Return a budget of an eighth of the memory that one tile takes, or small tiles where no plan fits in that."""
    batch, *size, channels = encode.output_shape
    latent_shape = [batch, channels, *size]
    one_tile_bytes = vae.plan_decode(latent_shape, ONE_TILE).working_bytes
    tiling = Tiling(memory_gib=one_tile_bytes / 8 / GIB)
    try:
        vae.job(encode, tiling=tiling)
        vae.plan_decode(latent_shape, tiling)
    except BudgetError:
        return Tiling(tile_frames=3, tile_size=8 * vae.space_ratio)
    return tiling


def _round_trip(
    vae: VideoVAE, encode: Pixels, tiling: Tiling, label: str, runs: list[data.Data]
) -> tuple[Tensor, Tensor]:
    """Encode the clip and decode it again. Return the latent as [1, C, T, h, w] and the pixels as [F, H, W, C]."""
    latent = _run_measured(vae, encode, tiling, label, runs).movedim(4, 1)
    decode = Latents(vae.layout, latent, vae.conditioning())
    return latent, _run_measured(vae, decode, tiling, label, runs)[0]


def _run_measured(vae: VideoVAE, source: Source, tiling: Tiling, label: str, runs: list[data.Data]) -> Tensor:
    """Run a job and return its output. Its memory and time are printed as a row of the table, and appended to `runs`.

    The job runs twice: the first run's memory includes the prepared weights, and the second's time leaves out start-up.
    """
    job = vae.job(source, tiling=tiling)
    name = f"{source.verb}, {label}"
    vae.weights.prepared.clear()
    with options.progress_bar(name) as progress:
        working_bytes = measure(lambda: job.run(progress), vae.device).working_bytes
        result, seconds = timed(lambda: job.run(progress), vae.device)
    print(f"{name:18}{job.plan.tiles:6}{working_bytes / GIB * 1024:14.1f} MiB{seconds:8.2f} s")
    runs.append({"name": name, "measured_bytes": working_bytes, "seconds": seconds} | data.of_plan(job.plan))
    return result


def _matching_source(clip: Tensor, encode: Pixels, decoded: Tensor, scale: int) -> Tensor:
    """Return the part of the clip that was encoded, as RGB [F, H, W, 3], enlarged by `scale` like the decoded one."""
    frames, height, width, _ = decoded.shape
    rows = slice(encode.top, encode.top + height // scale)
    columns = slice(encode.left, encode.left + width // scale)
    return clip[0, :frames, rows, columns, :3].repeat_interleave(scale, 1).repeat_interleave(scale, 2)


def _write_side_by_side(output: Path, facts: ClipFacts, source: Tensor, one_tile: Tensor, many_tiles: Tensor) -> None:
    """Write three clips of [F, H, W, C] next to each other into one video, with captions under them."""
    panels = torch.cat([source, one_tile[..., :3], many_tiles[..., :3]], dim=2)
    encoding = Encoding.checked(facts.frame_rate or 16)._replace(pixel_aspect=facts.pixel_aspect, tags=facts.tags)
    strip = captions(["Source", "One tile", "Many tiles"], one_tile.shape[2])
    write_pictures(output, (torch.cat([picture, strip]) for picture in to_unit_range_(panels)), encoding)
