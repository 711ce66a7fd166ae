"""The text that a node shows after it has run."""

import time
from typing import Any

from comfy_api.latest import io

from ..vae.job import Job


def shown(text: str, *outputs: Any) -> io.NodeOutput:
    """`text` appears on the node, by way of web/show_plan.js, and in the API's history."""
    return io.NodeOutput(*outputs, ui={"text": [text]})


def with_plan(job: Job, started: float, *outputs: Any) -> io.NodeOutput:
    """The outputs, then the plan that ran and its time since `started` (a `time.perf_counter`)."""
    text = f"{job.source.layout.name}, {job.source.verb}d in {time.perf_counter() - started:.1f} s\n{job.plan}"
    return shown(text, *outputs, text)
