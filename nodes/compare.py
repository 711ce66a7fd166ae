"""The node that shows whether an artefact comes from tiling or was in the latent."""

from typing import Any

from comfy_api.latest import io, ui

from . import inputs
from .host.calls.comparison import compare
from .host.calls.decoding import decoding
from .host.jobs import running_job
from .host.reporting import showing


class CompareVideoVAEDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def stock_input(name: str, default: int, least: int, step: int, unit: str) -> Any:
            """Make an input that is passed on to the stock VAE Decode (Tiled)."""
            tooltip = f"The stock VAE Decode (Tiled) gets this as its {name}, in {unit}."
            return io.Int.Input(
                f"stock_{name}", default=default, min=least, max=4096, step=step, optional=True, tooltip=tooltip
            )

        return io.Schema(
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
                io.Image.Output(
                    "comparison",
                    display_name="comparison",
                    tooltip="This shows the exact picture, the stock one, and their difference.",
                ),
                io.String.Output(
                    "report", display_name="report", tooltip="This text gives the verdict, and the error of each frame."
                ),
            ],
            is_output_node=True,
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
        **settings: Any,
    ) -> io.NodeOutput:
        sizes = stock_tile_size, stock_overlap, stock_temporal_size, stock_temporal_overlap
        with decoding(vae, samples, **settings) as decode, running_job.own_code():
            picture, report, table, worst_frame = compare(decode, samples, sizes, include_plain)
        preview = ui.PreviewImage(picture[worst_frame][None]).as_dict()
        return showing.shown(report, picture, "\n".join([str(report), "", *table]), **preview)
