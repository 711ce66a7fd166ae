"""Decoding one latent with this pack and with the stock nodes, and judging the difference."""

from typing import Any, NamedTuple

import nodes as stock_nodes
import torch
from torch import Tensor

from ...measuring.measure import Measured, measure
from ...media.captions import captions
from ...tiling.device.memory import gib_text
from ...tiling.running.executor import Progress
from . import stock_decoders
from .decoding import Decode, Reference
from .latents import without_padding
from .progress import Bar
from .reports import Report

_WHITE_AT = 32  # the difference, in 8-bit steps, at which the heat map saturates
_ROUNDING = {torch.bfloat16: 12, torch.float16: 2}  # the steps that two right decodes can differ by; else 1
_TILED = "Stock tiled"
_PLAIN = "Stock plain"


class Comparison(NamedTuple):
    picture: Tensor
    report: Report
    table: list[str]  # a row for each frame


def compare(decode: Decode, samples: dict[str, Any], stock_sizes: tuple[int, ...], include_plain: bool) -> Comparison:
    """`stock_sizes` are the four inputs of the stock VAE Decode (Tiled)."""
    bar = Bar()

    def progress_of(number: int) -> Progress:
        """Give each decode an equal share of the bar."""
        return lambda done, total: bar(1000 * number + 1000 * done // total, 3000 if include_plain else 2000)

    with decode.reference(progress_of(0), bar.show) as reference:
        include_plain = include_plain and reference.has_plain
        theirs = {_TILED: _by_stock(stock_nodes.VAEDecodeTiled(), stock_sizes, reference, samples, progress_of(1))}
        if include_plain:
            theirs[_PLAIN] = _by_stock(stock_nodes.VAEDecode(), (), reference, samples, progress_of(2))
    lines, table = _judged(reference.measured, theirs, _ROUNDING.get(reference.stock_vae.vae_dtype, 1))
    picture = _side_by_side(reference.measured.result, theirs, reference.label)
    return Comparison(picture, reference.report.with_lines(*lines), table)


def _by_stock(
    node: Any, sizes: tuple[int, ...], reference: Reference, samples: dict[str, Any], progress: Progress
) -> Measured:
    """Measure a stock decode node, and cut any padding off its result."""
    vae = reference.stock_vae
    with stock_decoders.reporting(vae, reference.latent, progress):
        run = measure(lambda: node.decode(vae, {"samples": reference.latent}, *sizes)[0], vae.device)
    clips = without_padding(run.result.unflatten(0, (len(reference.latent), -1)), samples, reference.output_scale)
    return run._replace(result=clips.flatten(0, 1))


def _judged(ours: Measured, theirs: dict[str, Measured], rounding: float) -> tuple[list[str], list[str]]:
    """The verdict with the figures behind it, and a table with a row for each frame. Errors are in 8-bit steps."""
    lines = [f"Ours: {ours.seconds:.1f} s, {gib_text(ours.working_bytes)}"]
    table = ["frame", *(f"{frame:5}" for frame in range(len(ours.result)))]
    for name, run in theirs.items():
        errors = ((a.float() - b.float()).abs() * 255 for a, b in zip(ours.result, run.result, strict=True))
        figures = [(float(error.max()), float(error.mean())) for error in errors]
        worst = max(range(len(figures)), key=figures.__getitem__)
        lines.append(
            f"{name}: {run.seconds:.1f} s, {gib_text(run.working_bytes)}, "
            f"largest difference {figures[worst][0]:.1f}/255 in frame {worst}"
        )
        if name == _TILED:
            lines.insert(0, _verdict(figures[worst][0], worst, rounding))
        cells = [f"{name}: largest, mean", *(f"{most:.2f}, {mean:.3f}" for most, mean in figures)]
        table = [f"{row}  {cell:>26}" for row, cell in zip(table, cells, strict=True)]
    return lines, table


def _verdict(largest: float, frame: int, rounding: float) -> str:
    if largest <= rounding:
        return (
            "The stock tiles change nothing but rounding here, so any artefact that you see does not come from tiling."
        )
    return (
        f"The stock tiles change the picture, most in frame {frame}: what you see only in the middle panel comes from "
        "tiling."
    )


def _side_by_side(ours: Tensor, theirs: dict[str, Measured], label: str) -> Tensor:
    """One row for each stock result: ours, theirs, and the difference from black through red and yellow to white."""
    frames, height, width, _ = ours.shape
    strips = torch.stack([captions([label, name, "Difference"], width) for name in theirs])
    picture = ours.new_empty(frames, len(theirs), height + strips.shape[1], 3 * width, 3)
    picture[:, :, height:] = strips
    for frame in range(frames):
        for row, other in enumerate(theirs.values()):
            left, right = ours[frame, ..., :3], other.result[frame, ..., :3]
            heat = (left - right).abs().amax(2, keepdim=True) * (3 * 255 / _WHITE_AT)
            panels = [left, right, (heat - heat.new_tensor([0, 1, 2])).clamp_(0, 1)]
            picture[frame, row, :height] = torch.cat(panels, dim=1)
    return picture.flatten(1, 2)
