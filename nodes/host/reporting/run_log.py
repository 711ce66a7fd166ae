"""What each node has reported, kept across runs so that a node that ComfyUI serves from its cache still shows it."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

from comfy_execution.utils import get_executing_context

from ..jobs import job_graph, running_job
from ..jobs.job_graph import Role
from ..jobs.running_job import WatchedJob
from .report import Report

_REMEMBERED_NODES = 8192
_NOT_RUN_AGAIN = "not run again, so this pack has not checked its result"


@dataclass
class _Entry:
    job_id: str  # a `WatchedJob`'s
    was_served: bool  # the job had the switch or the setting, so a call of a video VAE has left a report
    unused_inputs: Collection[str]  # lazy ones that the node did not ask for
    reports: dict[int | None, Report] = field(default_factory=dict)  # one for each item, where the inputs are lists

    @property
    def report(self) -> Report:
        return functools.reduce(Report.merged_with, self.reports.values(), Report())


_entries: dict[int, _Entry] = {}  # by the hash of a node's key in ComfyUI's cache, the oldest first


def begin(node: str, unused_inputs: Collection[str]) -> None:
    """Note that a node starts to run. Its result replaces the cached one, so what was said of that no longer holds."""
    job = _job()
    _entries.pop(_key_of(node), None)
    if job.concerns_us:
        _entries[_key_of(node)] = _Entry(job.id, job.switch is not None, unused_inputs)
    if len(_entries) > _REMEMBERED_NODES:
        del _entries[next(iter(_entries))]


def record(report: Report, is_whole: bool) -> None:
    """Add to the running node's report, or with `is_whole` replace it, and show the change in the editor."""
    job = running_job.watched()
    node = running_job.node_id()
    if job is None or node is None or (entry := _entries.get(_key_of(node))) is None:
        return
    context = get_executing_context()
    item = context.list_index if context else None
    merged = report if is_whole else entry.reports.get(item, Report()).merged_with(report)
    for verb in "decode", "encode":
        if running_job.node_run().works_in_pieces(verb):
            merged = merged.in_pieces(verb)
    entry.reports[item] = merged

    if not is_whole:
        show(node, entry.report)
    if job.switches and (report.calls or report.warnings):
        show(job.switches[0], summary(has_ended_well=False))


def show_cached_reports() -> None:
    """Send the editor the reports of the nodes that did not have to run. It may have been reloaded since they did."""
    for node, entry in _contributing_nodes().items():
        if entry and entry.reports and entry.job_id != _job().id:
            show(node, entry.report)


def tells_of_other_nodes() -> bool:
    """Say whether a node that is not ours has a report. Such a node cannot put it into the history itself."""
    nodes = _contributing_nodes().items()
    return any(entry and entry.reports and not job_graph.is_ours(running_job.entry_of(node)) for node, entry in nodes)


def summary(has_ended_well: bool) -> Report:
    """Sum up the job: each warning, and then each encode and decode, under its node's title.

    Until a job has ended well, it is not known which results of earlier runs it rests on, so those are left out.
    """
    job = _job()
    warnings = []
    lines = []
    for node, entry in _contributing_nodes().items():
        is_cached = entry is None or entry.job_id != job.id
        if is_cached and not has_ended_well:
            continue
        name = f"{job_graph.title_of(running_job.entry_of(node))} (#{node})"
        report = entry.report if entry else Report()
        warnings += [f"{name}: {text}" for text in report.warnings]
        for call in report.calls:
            why = f" because {call.reason}" if call.reason else ""
            when = ", in an earlier run" if is_cached else ""
            lines.append(f"{name}: {call.verb}, {call.outcome.lower()}{why}, {call.figures}{when}")
        is_unknown = job.switch and not report.calls and not (entry and entry.was_served)
        if is_unknown and _may_hide_seams(node):
            lines.append(f"{name}: {_NOT_RUN_AGAIN}")
    return Report(lines, list(dict.fromkeys(warnings)))


def _may_hide_seams(node: str) -> bool:
    """Say whether a node uses a VAE, or is a sampler of pictures, which stays cached when their decode runs again."""
    role = running_job.role_of(node)
    if role is Role.SAMPLER:
        return any(running_job.role_of(source) is Role.DECODE for source in running_job.sources_of(node))
    return role in (Role.ENCODE, Role.DECODE)


def show(node: str, report: Report) -> None:
    running_job.send_to_the_editor("report", {"node": node, "report": report.for_the_editor()})


def _contributing_nodes() -> dict[str, _Entry | None]:
    """Return the nodes that the job's outputs come from, each after its sources. A branch not taken is left out."""
    job = _job()

    def used_sources(node: str) -> list[str]:
        entry = _entries.get(_key_of(node))
        sources = job_graph.sources_of(running_job.entry_of(node))
        return [source for name, source in sources.items() if not (entry and name in entry.unused_inputs)]

    ends = [node for node in running_job.prompt() if node in job.outputs]
    return {node: _entries.get(_key_of(node)) for node in job_graph.upstream(ends, used_sources)}


def _job() -> WatchedJob:
    job = running_job.watched()
    assert job is not None
    return job


def _key_of(node: str) -> int:
    job = _job()
    keys = getattr(job.executor.caches.outputs, "cache_key_set", None)  # with --cache-none there are none
    return hash(keys.get_data_key(node) if keys else (job.id, node))
