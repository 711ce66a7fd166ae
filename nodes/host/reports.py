"""What a node says: on itself by way of web/results.js, in its text output, and in the API's history."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ...errors import TiledVAEError
from ...notices import Audience, Notice, note_texts, warning_texts
from ...tiling.device.memory import gib_text
from ...vae.job import Job


class Report(NamedTuple):
    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    details: str = ""  # the editor folds them away

    def __str__(self) -> str:
        head = "\n".join([*(f"Warning: {text}" for text in self.warnings), *self.lines])
        return "\n\n".join(filter(None, [head, self.details]))

    def with_lines(self, *lines: str) -> "Report":
        return self._replace(lines=[*self.lines, *lines])

    def with_notices(self, notices: Sequence[Notice]) -> "Report":
        warnings = [*self.warnings, *warning_texts(notices, Audience.EDITOR)]
        return self.with_lines(*note_texts(notices, Audience.EDITOR))._replace(warnings=warnings)


def shown(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    """Return a node's outputs, with the report to show on the node and any files that it has saved."""
    as_data = json.dumps(report._asdict())  # ComfyUI would count a dictionary as a saved file
    return io.NodeOutput(*outputs, ui={"text": [str(report)], "tiled_video_vae": [as_data], **files})


def with_text(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    """Return a node's outputs as `shown` does, with the report's text added as the last output."""
    return shown(report, *outputs, str(report), **files)


def of_job(job: Job, seconds: float) -> Report:
    """Report on a job that has run."""
    plan = job.plan
    memory = f"{gib_text(plan.working_bytes)} of {'RAM' if plan.device.type == 'cpu' else 'GPU memory'}"
    line = f"{'Exact' if plan.exact else 'Not exact'}: {memory}, {seconds:.1f} s"
    warnings = warning_texts(plan.notices, Audience.EDITOR)
    if not plan.exact:
        why = plan.departure or "temporal_overlap is on. Set it to -1 for the exact result"
        warnings.append(f"Not exact, as {why}.")
    title = f"{job.source.layout.name}, {job.source.verb}d in {seconds:.1f} s"
    return Report([line], warnings, "\n".join([title, *plan.description(), *note_texts(plan.notices, Audience.EDITOR)]))


def tell(text: str) -> None:
    """Show a warning on whichever node is running, which is not one of ours, and write it to the log."""
    logging.warning("Tiled Video VAE: %s", text)
    if (running := get_executing_context()) and "server" in sys.modules:
        server = sys.modules["server"].PromptServer.instance
        message = {"prompt_id": running.prompt_id, "node": running.node_id, "text": text}
        server.send_sync("tiled_video_vae.warning", message, server.client_id)


def show_warnings_on_running_node(notices: Sequence[Notice]) -> None:
    """Show the warnings among these notices on whichever node is running, which is not one of ours."""
    for text in warning_texts(notices, Audience.STOCK_NODE):
        tell(text)


@contextmanager
def errors_for_the_editor() -> Iterator[None]:
    """Give the errors of this block the editor's wording. ComfyUI shows whatever `str` makes of them."""
    try:
        yield
    except TiledVAEError as error:
        error.args = (error.text(Audience.EDITOR),)
        raise
