"""What each node has reported, kept across runs so that a node that ComfyUI serves from its cache still shows it."""

import functools
from dataclasses import dataclass, field

from comfy_execution.utils import get_executing_context

from . import running_job
from .report import Report
from .rewriting import SHOWN_ON, SWITCH

_REMEMBERED_NODES = 1024


@dataclass
class _Entry:
    job_id: str
    reports: dict[int | None, Report] = field(default_factory=dict)  # one for each item, where the inputs are lists

    @property
    def report(self) -> Report:
        return functools.reduce(Report.merged_with, self.reports.values(), Report())


_entries: dict[str, _Entry] = {}  # by a node's signature, the longest unused first


def record(report: Report, is_whole: bool) -> None:
    """Add to the running node's report, or with `is_whole` replace it, and show the change in the editor."""
    node = running_job.node_id()
    if node is None:
        return
    signature = running_job.signature_of(node)
    entry = _entries.pop(signature, None)
    if entry is None or entry.job_id != running_job.job_id():
        entry = _Entry(running_job.job_id())
    _entries[signature] = entry
    if len(_entries) > _REMEMBERED_NODES:
        del _entries[next(iter(_entries))]
    item = get_executing_context().list_index
    entry.reports[item] = report if is_whole else entry.reports.get(item, Report()).merged_with(report)

    if not is_whole:
        _show(node, entry.report)
    # The switch sums up only at the end, which a job that fails never reaches.
    for other, other_entry in running_job.prompt().items():
        if other_entry["class_type"] == SWITCH:
            _show(other, summary(with_cached=False))


def show_cached_reports() -> None:
    """Send the editor the reports of the nodes that did not have to run. It may have been reloaded since they did."""
    for node, entry in _entries_of_the_job().items():
        if entry.job_id != running_job.job_id():
            _show(node, entry.report)


def summary(with_cached: bool = True) -> Report:
    """Sum up the job: each warning, and then each encode and decode, under its node's title."""
    warnings = []
    lines = []
    for node, entry in _entries_of_the_job().items():
        is_cached = entry.job_id != running_job.job_id()
        if is_cached and not with_cached:
            continue
        shown_on = _shown_on(node)
        name = f"{running_job.title_of(running_job.prompt()[shown_on])} (#{shown_on})"
        warnings += [f"{name}: {text}" for text in entry.report.warnings]
        for call in entry.report.calls:
            why = f" because {call.reason}" if call.reason else ""
            when = ", in an earlier run" if is_cached else ""
            lines.append(f"{name}: {call.verb}, {call.outcome.lower()}{why}, {call.figures}{when}")
    return Report(lines, list(dict.fromkeys(warnings)))


def _entries_of_the_job() -> dict[str, _Entry]:
    signatures = {node: running_job.signature_of(node) for node in running_job.needed_nodes()}
    return {node: _entries[signature] for node, signature in signatures.items() if signature in _entries}


def _shown_on(node: str) -> str:
    """A node that the switch has put in is not on the canvas, so the node before it shows its report."""
    return str(running_job.prompt()[node].get("_meta", {}).get(SHOWN_ON, node))


def _show(node: str, report: Report) -> None:
    running_job.send_to_the_editor("report", {"node": _shown_on(node), "report": report.for_the_editor()})
