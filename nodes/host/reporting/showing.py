"""Telling the user: on a node by way of web/results.js, in its text output, in the API's history and in the log."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from comfy_api.latest import io

from ....errors import TiledVAEError
from ....notices import Audience, Notice, warning_texts
from . import run_log
from .report import Report


def ui_of(report: Report) -> dict[str, Any]:
    """Return a report as the part of a node's result that goes to the editor and into the history."""
    as_data = json.dumps(report.for_the_editor())  # ComfyUI would count a dictionary as a saved file
    return {"text": [str(report)], "tiled_video_vae": [as_data]}


def shown(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    """Return the outputs of one of our nodes, with the report to show on it and any files that it has saved."""
    run_log.record(report, is_whole=True)
    return io.NodeOutput(*outputs, ui=ui_of(report) | files)


def with_text(report: Report, *outputs: Any, **files: Any) -> io.NodeOutput:
    """Do as `shown` does, for a node whose last output is the report's text."""
    return shown(report, *outputs, str(report), **files)


def show_on_running_node(report: Report) -> None:
    """Add a report to whichever node is running, which need not be one of ours."""
    run_log.record(report, is_whole=False)


def tell(text: str) -> None:
    """Show a warning on whichever node is running, and write it to the log."""
    logging.warning("Tiled Video VAE: %s", text)
    show_on_running_node(Report(warnings=[text]))


def show_warnings_on_running_node(notices: Sequence[Notice]) -> None:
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
