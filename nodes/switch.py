"""The node that tiles every video VAE of a run, and the two nodes that work for it out of sight."""

import uuid
from typing import Any

from comfy_api.latest import io

from ..errors import check_choice
from ..tiling.settings import Tiling
from . import inputs
from .host import adoption, reports, rewriting, run_log, running_job, versions
from .host.report import Report

_SETTINGS = (*inputs.TILING, "host_gib", "kernels", "when_not_tiled")
_NOT_POSTED = "Nothing is tiled in this run, because the job was not posted to ComfyUI's /prompt."


class _SumsUp(io.ComfyNode):
    """An output node that runs in every job, and ends after all the others."""

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex  # not NaN, which ComfyUI would write into the history's JSON

    @staticmethod
    async def summary() -> Report:
        await running_job.until_the_other_nodes_have_run()
        run_log.show_cached_reports()
        return run_log.summary()


class TileEveryVideoVAE(_SumsUp):
    """Its inputs are read when the job is posted (host/posted_jobs.py), so the node itself only reports."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id=rewriting.SWITCH,
            display_name="Tile Every Video VAE",
            search_aliases=["tiled vae", "vae out of memory", "low vram", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Put it anywhere, with no wires. Every Wan, LTX and HunyuanVideo 1.5 VAE of the workflow then "
            "tiles exactly, also inside subgraphs. After a run it lists each encode and decode.",
            inputs=inputs.optional(*_SETTINGS),
            is_output_node=True,
        )

    @classmethod
    async def execute(cls, **_: Any) -> io.NodeOutput:
        summary = await cls.summary()
        prompt = running_job.prompt()
        node = running_job.node_id() or ""
        warnings = list(summary.warnings)
        if failure := prompt.get(node, {}).get("_meta", {}).get(rewriting.OUTCOME, _NOT_POSTED):
            warnings.insert(0, failure)
        elif (first := rewriting.switches_in(prompt)[0]) != node and prompt[first]["inputs"] != prompt[node]["inputs"]:
            warnings.insert(0, f"This node's settings are ignored: those of the other one (#{first}) apply.")
        report = Report(summary.lines or ["No video VAE was used in this run."], warnings)
        return io.NodeOutput(ui=reports.ui_of(report))


class TiledVideoVAESummary(_SumsUp):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.internal_schema(
            node_id=rewriting.SUMMARY,
            display_name="Tiled Video VAE Summary",
            description="It is put into a job that has no Tile Every Video VAE, to write the summary into the history.",
            is_output_node=True,
        )

    @classmethod
    async def execute(cls) -> io.NodeOutput:
        summary = await cls.summary()
        return io.NodeOutput(ui=reports.ui_of(summary) if summary.lines or summary.warnings else None)


class TiledVideoVAEAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.internal_schema(
            node_id=rewriting.ADAPTER,
            display_name="Tiled Video VAE Adapter",
            description="Tile Every Video VAE puts it into a job, after each output that gives a VAE.",
            inputs=[*inputs.required("vae"), *inputs.optional(*_SETTINGS)],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def execute(cls, vae: Any, kernels: str = "auto", when_not_tiled: str = "warn", **tiling: Any) -> io.NodeOutput:
        check_choice("when_not_tiled", when_not_tiled, inputs.WHEN_NOT_TILED)
        settings = Tiling.from_inputs(**tiling)
        return io.NodeOutput(adoption.behind_the_switch(vae, settings, kernels, when_not_tiled == "stop"))
