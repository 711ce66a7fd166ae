"""What a node says: on itself by way of web/results.js, in its text output, and in the API's history."""

import logging
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ..tiling.device.memory import gib_text
from ..vae.job import Job


class Report(NamedTuple):
    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    details: str = ""  # the editor folds them away

    def __str__(self) -> str:
        head = "\n".join([*(f"Warning: {text}" for text in self.warnings), *self.lines])
        return "\n\n".join(filter(None, [head, self.details]))

    def adding(self, lines: Sequence[str] = (), warnings: Sequence[str] = ()) -> "Report":
        return self._replace(lines=[*self.lines, *lines], warnings=[*self.warnings, *warnings])


def shown(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    return io.NodeOutput(*outputs, ui={"text": [str(report)], **files})


def with_text(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    """The report is the last output too."""
    return shown(report, *outputs, str(report), **files)


def of_job(job: Job, started: float) -> Report:
    """Of the plan that ran, and its time since `started` (a `time.perf_counter`)."""
    plan, seconds = job.plan, time.perf_counter() - started
    memory = f"{gib_text(plan.working_bytes)} of {'RAM' if plan.device.type == 'cpu' else 'GPU memory'}"
    line = f"{'Exact' if plan.exact else 'Not exact'}: {memory}, {seconds:.1f} s"
    why = plan.departure or "temporal_overlap is on. Set it to -1 for the exact result"
    details = [text for text in str(plan).splitlines() if text not in plan.warnings]
    title = f"{job.source.layout.name}, {job.source.verb}d in {seconds:.1f} s"
    return Report([line], [*plan.warnings, *[f"Not exact, as {why}."] * (not plan.exact)], "\n".join([title, *details]))


def not_tiled(obstacle: str) -> str:
    remedy = " Leave that node out to have it tiled." if obstacle.startswith("another node") else ""
    return f"Not tiled by this pack, because {obstacle}. The VAE's own code runs, with no memory limit.{remedy}"


def tell(text: str) -> None:
    """A warning on whichever node is running, which is not one of ours, and in the log."""
    logging.warning("Tiled Video VAE: %s", text)
    if (running := get_executing_context()) and "server" in sys.modules:
        server = sys.modules["server"].PromptServer.instance
        message = {"prompt_id": running.prompt_id, "node": running.node_id, "text": text}
        server.send_sync("tiled_video_vae.warning", message, server.client_id)
