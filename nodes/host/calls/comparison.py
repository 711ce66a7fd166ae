"""Decoding one latent with this pack and with the stock nodes, and judging the difference."""

import statistics
from typing import Any, NamedTuple

import nodes as stock_nodes
import torch
from torch import Tensor

from ....errors import InputError
from ....measuring.measure import Measured, measure
from ....media.writing.captions import captions
from ....tiling.device.memory import gib_text
from ....tiling.device.shortage import shortage_in
from ....tiling.running.executor import Progress
from ..reporting.progress import Bar
from ..reporting.report import Report
from ..values.latents import without_padding
from . import stock_decoders
from .decoding import Decode, Reference

_WHITE_AT = 32  # the difference, in 8-bit steps, at which the heat map saturates
# Rounding is measured on one tile, and the whole clip's worst pixel lies further out. The mean scatters less.
_LARGEST_MARGIN = 2
_MEAN_MARGIN = 1.5
_TILED = "Stock tiled"
_PLAIN = "Stock plain"
_ONE_TILE = (
    "Nothing was tiled, because one stock tile covers this clip. Lower stock_tile_size or stock_temporal_size to see "
    "what tiling does."
)


class Comparison(NamedTuple):
    picture: Tensor
    report: Report
    table: list[str]  # a row for each frame
    worst_frame: int


class _Error(NamedTuple):
    """How one frame differs between two decodes, in 8-bit steps."""

    largest: float
    mean: float


def compare(decode: Decode, samples: dict[str, Any], stock_sizes: tuple[int, ...], include_plain: bool) -> Comparison:
    """Decode a LATENT with this pack and with the stock nodes, and return how the results differ.

    `stock_sizes` are the four inputs of the stock VAE Decode (Tiled).
    """
    bar = Bar()

    def progress_of(number: int) -> Progress:
        """Give each decode an equal share of the bar."""
        return lambda done, total: bar(1000 * number + 1000 * done // total, 3000 if include_plain else 2000)

    with decode.reference(progress_of(0), bar.show) as reference:
        include_plain = include_plain and reference.has_plain
        theirs = {_TILED: _by_stock_tiles(stock_sizes, reference, samples, progress_of(1))}
        if include_plain:
            theirs[_PLAIN] = _by_stock(stock_nodes.VAEDecode(), (), reference, samples, progress_of(2))
        errors = {name: _frame_errors(reference.measured.result, run.result) for name, run in theirs.items()}
        worst_frame = _worst_frame(errors[_TILED])
        tile = _first_stock_tile(reference, stock_sizes)
        if tile.shape[2:] == reference.latent.shape[2:]:
            verdict = _ONE_TILE
        else:
            verdict = _verdict(errors[_TILED], errors.get(_PLAIN) or _errors_without_tiling(reference, tile), reference)
    lines, table = _figures(reference.measured, theirs, errors)
    picture = _side_by_side(reference.measured.result, theirs, reference.label)
    report = reference.report._replace(lines=[verdict, *lines, *reference.report.lines])
    return Comparison(picture, report, table, worst_frame)


def _first_stock_tile(reference: Reference, stock_sizes: tuple[int, ...]) -> Tensor:
    """Return the part of the latent that the stock tiler decodes first."""
    tile_pixels, _, tile_frames, _ = stock_sizes
    vae = reference.stock_vae
    side = tile_pixels // vae.spacial_compression_decode()
    tile = reference.latent[:1, ..., :side, :side]
    time_ratio = vae.temporal_compression_decode()
    return tile[:, :, : max(2, tile_frames // time_ratio)] if time_ratio and tile.ndim == 5 else tile


def _errors_without_tiling(reference: Reference, latent: Tensor) -> list[_Error]:
    """Measure how far two right decodes of a small latent lie apart, in this precision and on this device."""
    (untiled,) = stock_nodes.VAEDecode().decode(reference.stock_vae, {"samples": latent})
    return _frame_errors(reference.decode_otherwise(latent), untiled)


def _by_stock_tiles(
    sizes: tuple[int, ...], reference: Reference, samples: dict[str, Any], progress: Progress
) -> Measured:
    try:
        return _by_stock(stock_nodes.VAEDecodeTiled(), sizes, reference, samples, progress)
    except (RuntimeError, InputError) as error:
        if shortage_in(error):
            raise
        raise InputError(
            f"The stock tiled decoder cannot run with these tile sizes ({str(error).splitlines()[0][:120]}).",
            "An LTX VAE needs at least 64 pixels in every tile, also at the edges. Raise stock_tile_size to 256 or "
            "more, and stock_overlap to 64.",
        ) from error


def _by_stock(
    node: Any, sizes: tuple[int, ...], reference: Reference, samples: dict[str, Any], progress: Progress
) -> Measured:
    """Measure a stock decode node, and cut any padding off its result."""
    vae = reference.stock_vae
    with stock_decoders.reporting_progress(vae, reference.latent, progress):
        run = measure(lambda: node.decode(vae, {"samples": reference.latent}, *sizes)[0], vae.device)
    clips = without_padding(run.result.unflatten(0, (len(reference.latent), -1)), samples, reference.output_scale)
    return run._replace(result=clips.flatten(0, 1))


def _figures(
    ours: Measured, theirs: dict[str, Measured], errors: dict[str, list[_Error]]
) -> tuple[list[str], list[str]]:
    """Return a line of figures for each decode, and a table of each frame's errors."""
    lines = [f"Ours: {ours.seconds:.1f} s, {gib_text(ours.working_bytes)}"]
    table = ["frame", *(f"{frame:5}" for frame in range(len(ours.result)))]
    for name, run in theirs.items():
        worst_frame = _worst_frame(errors[name])
        lines.append(
            f"{name}: {run.seconds:.1f} s, {gib_text(run.working_bytes)}, "
            f"largest difference {errors[name][worst_frame].largest:.1f}/255 in frame {worst_frame}"
        )
        column = [f"{name}: largest, mean", *(f"{largest:.2f}, {mean:.3f}" for largest, mean in errors[name])]
        table = [f"{row}  {entry:>26}" for row, entry in zip(table, column, strict=True)]
    return lines, table


def _frame_errors(ours: Tensor, theirs: Tensor) -> list[_Error]:
    """Return how each frame of two IMAGEs differs."""
    errors = []
    for our_frame, their_frame in zip(ours, theirs, strict=True):
        steps = (our_frame.float() - their_frame.float()).abs() * 255
        errors.append(_Error(float(steps.max()), float(steps.mean())))
    return errors


def _worst_frame(errors: list[_Error]) -> int:
    return max(range(len(errors)), key=errors.__getitem__)


def _verdict(tiled: list[_Error], untiled: list[_Error], reference: Reference) -> str:
    """Say whether the stock tiles change the picture by more than two untiled decodes differ."""
    baseline = max(untiled).largest
    is_changed = max(tiled).largest > max(1, _LARGEST_MARGIN * baseline)
    if reference.starts_from_noise:  # the grain's peaks can hide a seam
        means = [statistics.mean(error.mean for error in errors) for errors in (tiled, untiled)]
        is_changed = is_changed or means[0] > _MEAN_MARGIN * means[1]
    cause = "The decoder's noise" if reference.starts_from_noise else "Rounding"
    measured = f"{cause} alone gives {baseline:.1f}/255 in this run."
    if is_changed:
        return (
            f"The stock tiles change the picture, most in frame {_worst_frame(tiled)}: what you see only in the middle "
            f"panel comes from tiling. {measured}"
        )
    if reference.starts_from_noise:
        return (
            f"Only the noise differs, as far as can be told: each stock tile starts from noise of its own. {measured}"
        )
    return (
        "The stock tiles change nothing but rounding here, so any artefact that you see does not come from tiling. "
        f"{measured}"
    )


def _side_by_side(ours: Tensor, theirs: dict[str, Measured], label: str) -> Tensor:
    """Return an IMAGE with a captioned row of panels for each stock result: ours, theirs, and their difference.

    The difference is a heat map, which runs from black through red and yellow to white.
    """
    frames, height, width, _ = ours.shape
    strips = torch.stack([captions([label, name, "Difference"], width) for name in theirs])
    picture = ours.new_empty(frames, len(theirs), height + strips.shape[1], 3 * width, 3)
    picture[:, :, height:] = strips
    for frame in range(frames):
        for row, other in enumerate(theirs.values()):
            left = ours[frame, ..., :3]
            right = other.result[frame, ..., :3]
            # As the heat goes from 0 to 3, red, green and blue rise one after another.
            heat = (left - right).abs().amax(2, keepdim=True) * (3 * 255 / _WHITE_AT)
            panels = [left, right, (heat - heat.new_tensor([0, 1, 2])).clamp_(0, 1)]
            picture[frame, row, :height] = torch.cat(panels, dim=1)
    return picture.flatten(1, 2)
