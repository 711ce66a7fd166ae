"""What a node shows while it runs, and afterwards."""

import logging
import sys
import time
from typing import Any

import comfy.model_management as management
import comfy.utils
from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ..tiling.running.executor import Progress
from ..vae.job import Job


def shown(text: str, *outputs: Any, **files: Any) -> io.NodeOutput:
    """`text` appears on the node, by way of web/show_plan.js, and in the API's history."""
    return io.NodeOutput(*outputs, ui={"text": [text], **files})


def with_text(text: str, *outputs: Any, **files: Any) -> io.NodeOutput:
    """`text` is the last output too."""
    return shown(text, *outputs, text, **files)


def plan_text(job: Job, started: float) -> str:
    """The plan that ran, and its time since `started` (a `time.perf_counter`)."""
    return f"{job.source.layout.name}, {job.source.verb}d in {time.perf_counter() - started:.1f} s\n{job.plan}"


def not_tiled(obstacle: str) -> str:
    remedy = " Leave that node out to have it tiled." if obstacle.startswith("another node") else ""
    return f"Not tiled by this pack, because {obstacle}. The VAE's own code runs, with no memory limit.{remedy}"


def tell(text: str) -> None:
    """On whichever node is running, which is not one of ours, and in the log."""
    logging.warning("Tiled Video VAE: %s", text)
    if (running := get_executing_context()) and "server" in sys.modules:
        sys.modules["server"].PromptServer.instance.send_progress_text(text, running.node_id)


def check_cancel(*_: int) -> None:
    management.throw_exception_if_processing_interrupted()


def progress() -> Progress:
    """Moves the running node's bar, and raises on Cancel."""
    bar = comfy.utils.ProgressBar(1)

    def update(done: int, total: int) -> None:
        check_cancel()  # the bar checks too, but not at every update
        bar.update_absolute(done, total)

    return update
