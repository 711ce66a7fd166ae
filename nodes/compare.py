"""The node that shows whether an artefact comes from tiling or was in the latent."""

from typing import Any

import comfy.model_management as management
import nodes as stock_nodes
import torch
from comfy_api.latest import io
from torch import Tensor

from ..measuring.measure import Measured, measure
from ..tiling.device.memory import gib_text
from ..tiling.settings import Tiling
from . import inputs, lending, reports, versions
from .adoption import bounded
from .bounded_vae import to_unit_range
from .latents import video_part
from .rescue import rescuing
from .stock import stock_twin

_WHITE_AT = 32 / 255  # the difference at which the heat map saturates


class CompareVideoVAEDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def stock_input(name: str, default: int, least: int, step: int, unit: str) -> Any:
            tooltip = f"{name} of the stock VAE Decode (Tiled), in {unit}."
            return io.Int.Input(
                f"stock_{name}", default=default, min=least, max=4096, step=step, optional=True, tooltip=tooltip
            )

        return io.Schema(
            node_id="CompareVideoVAEDecode",
            display_name="Compare Video VAE Decode",
            category=inputs.CATEGORY,
            description="Decodes a latent exactly and with the stock tiled decoder, and shows where they differ.",
            inputs=[
                inputs.samples_input(),
                inputs.vae_input(),
                stock_input("tile_size", 512, 64, 32, "pixels"),
                stock_input("overlap", 64, 0, 32, "pixels"),
                stock_input("temporal_size", 64, 8, 4, "frames"),
                stock_input("temporal_overlap", 8, 4, 4, "frames"),
                io.Boolean.Input(
                    "include_plain",
                    default=False,
                    optional=True,
                    tooltip="Also run the stock untiled decoder, which may need far more memory.",
                ),
                *inputs.tiling_inputs(),
            ],
            outputs=[
                io.Image.Output("comparison", display_name="comparison", tooltip="Ours, stock, and a heat map."),
                io.String.Output("report", display_name="report", tooltip="Time, memory, and the error of each frame."),
            ],
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        stock_tile_size: int = 512,
        stock_overlap: int = 64,
        stock_temporal_size: int = 64,
        stock_temporal_overlap: int = 8,
        include_plain: bool = False,
        **tiling: Any,
    ) -> io.NodeOutput:
        with rescuing(samples):
            settings, vae = Tiling.from_inputs(**tiling), bounded(vae)
            source = vae.latents(video_part(samples["samples"]))
            job = vae.job(source, settings)
            ours = measure(lambda: to_unit_range(job.run(versions.progress())).flatten(0, 1), vae.device)

            stock, stock_network = stock_twin(vae)
            if stock_network:
                lending.unload(vae.patcher)
                management.load_models_gpu([stock.patcher])  # so that neither time nor memory counts the weights
            latent = {"samples": source.latent}
            sizes = stock_tile_size, stock_overlap, stock_temporal_size, stock_temporal_overlap
            theirs = {
                "Stock tiled": measure(
                    lambda: stock_nodes.VAEDecodeTiled().decode(stock, latent, *sizes)[0], vae.device
                )
            }
            if include_plain and stock_network:
                theirs["Stock plain"] = measure(lambda: stock_nodes.VAEDecode().decode(stock, latent)[0], vae.device)

            summary, table = _report(ours, theirs)
            if not stock_network:
                summary.append(
                    "ComfyUI cannot run this VAE rightly itself, so its tiler ran around this pack's network, "
                    "and there is no stock plain decode."
                )
            if source.layout.timestep_conditioned:
                summary.append(
                    "This VAE adds noise, which the stock decoder draws unseeded: expect an even difference."
                )
            picture = _side_by_side(ours.result, [run.result for run in theirs.values()])
        summary.append(str(job.plan))
        return reports.shown("\n".join(summary), picture, "\n".join([*summary, "", *table]))


def _report(ours: Measured, theirs: dict[str, Measured]) -> tuple[list[str], list[str]]:
    """A summary, and a table with a row for each frame. Errors are in 8-bit steps."""
    summary = [f"Ours: {ours.seconds:.1f} s, {gib_text(ours.working_bytes)}"]
    table = ["frame", *(f"{frame:5}" for frame in range(len(ours.result)))]
    for name, run in theirs.items():
        errors = ((a.float() - b.float()).abs() * 255 for a, b in zip(ours.result, run.result, strict=True))
        figures = [(float(error.max()), float(error.mean())) for error in errors]
        worst = max(range(len(figures)), key=figures.__getitem__)
        summary.append(
            f"{name}: {run.seconds:.1f} s, {gib_text(run.working_bytes)}, "
            f"largest difference {figures[worst][0]:.1f}/255 in frame {worst}"
        )
        cells = [f"{name}: largest, mean", *(f"{most:.2f}, {mean:.3f}" for most, mean in figures)]
        table = [f"{row}  {cell:>26}" for row, cell in zip(table, cells, strict=True)]
    return summary, table


def _side_by_side(ours: Tensor, theirs: list[Tensor]) -> Tensor:
    """One row for each stock result: ours, theirs, and the difference from black through red and yellow to white."""
    frames, height, width, _ = ours.shape
    picture = ours.new_empty(frames, len(theirs), height, 3 * width, 3)
    for frame in range(frames):
        for row, other in enumerate(theirs):
            left, right = ours[frame, ..., :3], other[frame, ..., :3]
            heat = (left - right).abs().amax(2, keepdim=True) * (3 / _WHITE_AT)
            picture[frame, row] = torch.cat([left, right, (heat - heat.new_tensor([0, 1, 2])).clamp_(0, 1)], dim=1)
    return picture.flatten(1, 2)
