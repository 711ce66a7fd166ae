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
# Two correct decodes can differ by so many 8-bit steps, and by 1 in any other dtype.
_ROUNDING_STEPS = {torch.bfloat16: 12, torch.float16: 2}
_TILED = "Stock tiled"
_PLAIN = "Stock plain"


class Comparison(NamedTuple):
    picture: Tensor
    report: Report
    table: list[str]  # a row for each frame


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
        theirs = {_TILED: _by_stock(stock_nodes.VAEDecodeTiled(), stock_sizes, reference, samples, progress_of(1))}
        if include_plain:
            theirs[_PLAIN] = _by_stock(stock_nodes.VAEDecode(), (), reference, samples, progress_of(2))
    lines, table = _judged(reference.measured, theirs, _ROUNDING_STEPS.get(reference.stock_vae.vae_dtype, 1))
    picture = _side_by_side(reference.measured.result, theirs, reference.label)
    return Comparison(picture, reference.report.with_lines(*lines), table)


def _by_stock(
    node: Any, sizes: tuple[int, ...], reference: Reference, samples: dict[str, Any], progress: Progress
) -> Measured:
    """Measure a stock decode node, and cut any padding off its result."""
    vae = reference.stock_vae
    with stock_decoders.reporting_progress(vae, reference.latent, progress):
        run = measure(lambda: node.decode(vae, {"samples": reference.latent}, *sizes)[0], vae.device)
    clips = without_padding(run.result.unflatten(0, (len(reference.latent), -1)), samples, reference.output_scale)
    return run._replace(result=clips.flatten(0, 1))


def _judged(ours: Measured, theirs: dict[str, Measured], rounding_steps: float) -> tuple[list[str], list[str]]:
    """Return the lines of the verdict and its figures, and a table of each frame's errors in 8-bit steps."""
    lines = [f"Ours: {ours.seconds:.1f} s, {gib_text(ours.working_bytes)}"]
    table = ["frame", *(f"{frame:5}" for frame in range(len(ours.result)))]
    for name, run in theirs.items():
        errors = _frame_errors(ours.result, run.result)
        worst_frame = max(range(len(errors)), key=errors.__getitem__)
        worst_steps, _ = errors[worst_frame]
        lines.append(
            f"{name}: {run.seconds:.1f} s, {gib_text(run.working_bytes)}, "
            f"largest difference {worst_steps:.1f}/255 in frame {worst_frame}"
        )
        if name == _TILED:
            lines.insert(0, _verdict(worst_steps, worst_frame, rounding_steps))
        column = [f"{name}: largest, mean", *(f"{largest:.2f}, {mean:.3f}" for largest, mean in errors)]
        table = [f"{row}  {entry:>26}" for row, entry in zip(table, column, strict=True)]
    return lines, table


def _frame_errors(ours: Tensor, theirs: Tensor) -> list[tuple[float, float]]:
    """Return the largest and the mean difference in each frame of two IMAGEs, in 8-bit steps."""
    errors = []
    for our_frame, their_frame in zip(ours, theirs, strict=True):
        steps = (our_frame.float() - their_frame.float()).abs() * 255
        errors.append((float(steps.max()), float(steps.mean())))
    return errors


def _verdict(largest_steps: float, frame: int, rounding_steps: float) -> str:
    """Say whether the stock tiles change the picture by more than rounding."""
    if largest_steps <= rounding_steps:
        return (
            "The stock tiles change nothing but rounding here, so any artefact that you see does not come from tiling."
        )
    return (
        f"The stock tiles change the picture, most in frame {frame}: what you see only in the middle panel comes from "
        "tiling."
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
