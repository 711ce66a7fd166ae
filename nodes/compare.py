"""The node that shows whether an artefact comes from tiling or was in the latent."""

from contextlib import ExitStack
from typing import Any

import comfy.model_management as management
import nodes as stock_nodes
import torch
from comfy_api.latest import io
from torch import Tensor

from ..measuring.measure import Measured, measure
from ..media.captions import captions
from ..tiling.device.memory import gib_text
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from . import inputs, lending, reports, stock, versions
from .adoption import as_held, routed
from .decode import as_images, own_images, source_of, without_padding
from .inputs import Part
from .latents import video_part
from .progress import Bar
from .reports import Report
from .rescue import rescuing

_WHITE_AT = 32  # the difference, in 8-bit steps, at which the heat map saturates
_ROUNDING = {torch.bfloat16: 12, torch.float16: 2}  # the steps that two right decodes can differ by; else 1
_TILED, _PLAIN = "Stock tiled", "Stock plain"
_OTHER_NOISE = "Each stock tile starts from noise of its own, so some of the difference is grain."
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

        return versions.schema(
            node_id="CompareVideoVAEDecode",
            display_name="Compare Video VAE Decode",
            search_aliases=["vae decode compare", "tiled vae seams", "flicker", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes a latent exactly and with the stock tiled decoder, and says whether they differ.",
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
                io.Image.Output("comparison", display_name="comparison", tooltip="Ours, stock, and their difference."),
                io.String.Output("report", display_name="report", tooltip="The verdict, and the error of each frame."),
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
        sizes, bar = (stock_tile_size, stock_overlap, stock_temporal_size, stock_temporal_overlap), Bar()

        def share(number: int) -> Progress:
            return lambda done, total: bar(1000 * number + 1000 * done // total, 1000 * (2 + include_plain))

        with rescuing(samples) as insure, ExitStack() as stack:
            settings, latent = Tiling.from_inputs(**tiling), video_part(samples["samples"])
            (vae, obstacle), scale = routed(vae, "decode", latent), 1
            if obstacle:
                twin, has_plain, report = vae, True, Report(warnings=[reports.not_tiled(obstacle)])
                stack.enter_context(stock.without_noise(vae))
                ours = measure(lambda: own_images(vae, samples, latent_values), vae.device)
                latent = as_held(vae, latent, latent_values, "raw")
            else:
                source = source_of(vae, samples, Part(), latent_values).with_its_noise_mixed_in()
                (twin, has_plain), job = stock.twin_of(vae), insure(vae.job(source, settings))
                include_plain &= has_plain
                ours = measure(lambda: as_images(vae, job.run(share(0), on_frame=bar.show)), vae.device)
                latent, scale = source.latent, source.layout.output_scale
                doubts = [*job.plan.warnings, *[_OTHER_NOISE] * source.layout.takes_noise]
                report = Report((), doubts, "\n".join([*[_AROUND_OURS] * (not has_plain), str(job.plan)]))
                stack.enter_context(stock.without_noise(twin))
                if has_plain:
                    lending.unload(vae.engine_patcher.model)
                    management.load_models_gpu([twin.patcher])  # so that neither time nor memory counts the weights

            def by_stock(number: int, node: Any, *sizes: int) -> Measured:
                with stock.reporting(twin, latent, share(number)):
                    run = measure(lambda: node().decode(twin, {"samples": latent}, *sizes)[0], vae.device)
                clips = without_padding(run.result.unflatten(0, (len(latent), -1)), samples, scale)
                return run._replace(result=clips.flatten(0, 1))

            theirs = {_TILED: by_stock(1, stock_nodes.VAEDecodeTiled, *sizes)}
            theirs |= {_PLAIN: by_stock(2, stock_nodes.VAEDecode)} if include_plain else {}
            lines, table = _judged(ours, theirs, _ROUNDING.get(vae.vae_dtype, 1))
            picture = _side_by_side(ours.result, theirs, "Its own decode" if obstacle else "Exact")
        report = report.adding(lines)
        return reports.shown(report, picture, "\n".join([str(report), "", *table]))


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
