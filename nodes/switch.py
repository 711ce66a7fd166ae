"""The node that tiles every video VAE of a run."""

from typing import Any

from comfy_api.latest import io

from ..errors import check_choice
from ..tiling.settings import Tiling
from ..vae.video_vae import KERNEL_SETTINGS
from . import inputs
from .host.jobs import job_graph, running_job
from .host.reporting import showing
from .host.reporting.report import Report

_NOT_POSTED = "Nothing is tiled in this run, because the job was not posted to ComfyUI's /prompt."


class TileEveryVideoVAE(io.ComfyNode):
    """It runs first, and only hands its inputs to the job. execution_hooks.py gives it the summary at the end."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=job_graph.SWITCH,
            display_name="Tile Every Video VAE",
            search_aliases=["tiled vae", "vae out of memory", "low vram", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Put it anywhere, with no wires. Every Wan, LTX and HunyuanVideo 1.5 VAE of the workflow then "
            "tiles exactly, also inside subgraphs. After a run it lists each encode and decode.",
            inputs=inputs.optional(*inputs.TILING, "host_gib", "kernels", "when_not_tiled"),
            is_output_node=True,
        )

    @classmethod
    def execute(cls, kernels: str = "auto", when_not_tiled: str = "warn", **tiling: Any) -> io.NodeOutput:
        check_choice("kernels", kernels, KERNEL_SETTINGS)  # ComfyUI does not check linked values
        check_choice("when_not_tiled", when_not_tiled, inputs.WHEN_NOT_TILED)
        job = running_job.watched()
        if job is None or not job.switches:
            return io.NodeOutput(ui=showing.ui_of(Report(warnings=[_NOT_POSTED])))
        if running_job.node_id() == job.switches[0]:
            with showing.errors_for_the_editor():
                job.switch = running_job.Switch(Tiling.from_inputs(**tiling), kernels, when_not_tiled == "stop")
        return io.NodeOutput()
