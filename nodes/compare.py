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
from . import inputs, lending, reports
from .adoption import as_held, routed
from .decode import as_images, own_images, source_of, without_padding
from .inputs import Part
from .latents import video_part
from .rescue import rescuing
from .stock import stock_twin

_WHITE_AT = 32 / 255  # the difference at which the heat map saturates
_NOISY = "This VAE adds noise, which the stock decoder draws in its own way: expect an even difference."
_AROUND_OURS = (
    "ComfyUI cannot run this VAE rightly itself, so its tiler ran around this pack's network, and there is no stock "
    "plain decode."
)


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
                *inputs.required("samples", "vae"),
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
                *inputs.optional(*inputs.TILING, "host_gib", "latent_values"),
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
        latent_values: str = "raw",
        **tiling: Any,
    ) -> io.NodeOutput:
        with rescuing(samples) as insure:
            settings, latent = Tiling.from_inputs(**tiling), video_part(samples["samples"])
            (vae, obstacle), scale = routed(vae, "decode", latent), 1
            if obstacle:
                ours = measure(lambda: own_images(vae, samples, latent_values), vae.device)
                latent = as_held(vae, latent, latent_values, "raw")
                stock, stock_network, notes = vae, True, [reports.not_tiled(obstacle)]
            else:
                source, scale = source_of(vae, samples, Part(), latent_values), vae.layout.output_scale
                job = insure(vae.job(source, settings))
                ours = measure(lambda: as_images(vae, job.run(reports.progress())), vae.device)
                (stock, stock_network), latent = stock_twin(vae), source.latent
                noisy = source.layout.timestep_conditioned or source.layout.takes_noise
                notes = [_AROUND_OURS] * (not stock_network) + [_NOISY] * noisy
                notes.append(str(job.plan))
                if stock_network:
                    lending.unload(vae.engine_patcher.model)
                    management.load_models_gpu([stock.patcher])  # so that neither time nor memory counts the weights

            def by_stock(node: Any, *sizes: int) -> Measured:
                run = measure(lambda: node().decode(stock, {"samples": latent}, *sizes)[0], vae.device)
                return run._replace(
                    result=without_padding(run.result.unflatten(0, (len(latent), -1)), samples, scale).flatten(0, 1)
                )

            sizes = stock_tile_size, stock_overlap, stock_temporal_size, stock_temporal_overlap
            theirs = {"Stock tiled": by_stock(stock_nodes.VAEDecodeTiled, *sizes)}
            if include_plain and stock_network:
                theirs["Stock plain"] = by_stock(stock_nodes.VAEDecode)
            summary, table = _report(ours, theirs)
            picture = _side_by_side(ours.result, [run.result for run in theirs.values()])
        summary += notes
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
