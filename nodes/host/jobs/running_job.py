"""The job that ComfyUI is running: its nodes, what it asks of this pack, and which node is running now."""

import hashlib
import json
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ....tiling.settings import Tiling
from . import job_graph
from .job_graph import Entry, Prompt, Role
from .node_run import NodeRun


class Switch(NamedTuple):
    """The inputs of Tile Every Video VAE. The setting for every run has their defaults."""

    tiling: Tiling = Tiling()
    kernels: str = "auto"
    must_be_tiled: bool = False  # a video VAE's call that cannot be tiled is an error


class WatchedJob:
    """What is known of one job while it runs."""

    def __init__(self, executor: Any, prompt: Prompt, outputs: list[str], has_the_setting: bool) -> None:
        self.id = uuid.uuid4().hex  # a client may give two jobs the same id
        self.executor = executor
        self.outputs = outputs
        self.switches = job_graph.switches_in(prompt)  # the first one applies
        self.switch = Switch() if self.switches or has_the_setting else None  # the node fills it in when it runs
        self.concerns_us = self.switch is not None or any(map(job_graph.is_ours, prompt.values()))
        self.node_runs: dict[str, NodeRun] = {}  # of the nodes that are running, by id, the latest last
        self.roles: dict[str, Role] = {}
        self.signatures: dict[str, str] = {}


_watched: WatchedJob | None = None  # ComfyUI runs one job at a time, but a node may call a VAE from any thread
_runs_own_code = ContextVar("runs_own_code", default=False)


@contextmanager
def watching(job: WatchedJob) -> Iterator[None]:
    global _watched
    earlier, _watched = _watched, job
    try:
        yield
    finally:
        _watched = earlier


def watched() -> WatchedJob | None:
    """Return the running job. None means that there is none, or that no job has concerned this pack yet."""
    return _watched


def switch() -> Switch:
    """Return the settings of the running job's switch. A job without one has the defaults, which override nothing."""
    return (_watched and _watched.switch) or Switch()


def serves_calls() -> bool:
    """Say whether the pack should answer a call that another program's VAE gets now."""
    return _watched is not None and _watched.switch is not None and not _runs_own_code.get()


@contextmanager
def own_code() -> Iterator[None]:
    """Let every VAE run its own code within the block, whatever the job asks for."""
    token = _runs_own_code.set(True)
    try:
        yield
    finally:
        _runs_own_code.reset(token)


def server() -> Any:
    """Return ComfyUI's server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def job_id() -> str:
    return str(get_progress_state().prompt_id)


def prompt() -> Prompt:
    return get_progress_state().dynprompt.get_original_prompt()


def entry_of(node: str) -> Entry:
    """Return a node of the job, or one that another node has created during the run. A missing one has no inputs."""
    nodes = get_progress_state().dynprompt
    return nodes.get_node(node) if nodes.has_node(node) else {"class_type": None, "inputs": {}}


def sources_of(node: str) -> list[str]:
    return list(job_graph.sources_of(entry_of(node)).values())


def role_of(node: str) -> Role:
    known = _watched.roles if _watched else {}
    if node not in known:
        known[node] = Role.SAMPLER
        with suppress(Exception):  # another pack's schema may raise anything, also for a node that will not run
            known[node] = job_graph.role_of(entry_of(node))
    return known[node]


def running_node() -> str | None:
    """Return the id of the running node. A thread that a node has started has no context, and gets the latest."""
    if context := get_executing_context():
        return str(context.node_id)
    return next(reversed(_watched.node_runs), None) if _watched else None


def node_id() -> str | None:
    """Return the id of the running node, or of the job's node that it was expanded from. None if no job is running."""
    running = running_node()
    posted_id = running and get_progress_state().dynprompt.get_real_node_id(running)
    return posted_id if posted_id in prompt() else None


def node_run() -> NodeRun:
    """Return what is known of the running node's run. Outside a watched job, that is nothing."""
    found = _watched.node_runs.get(running_node() or "") if _watched else None
    return found or NodeRun(Role.OTHER, {})


def send_to_the_editor(event: str, data: dict[str, Any]) -> None:
    """Send an event to the client that posted the job, if it has said who it is."""
    running = server()
    if running and running.client_id is not None:
        running.send_sync(f"tiled_video_vae.{event}", {"prompt_id": job_id(), **data}, running.client_id)


def signature_of(node: str) -> str:
    """Digest a node's inputs and all that they come from."""
    known = _watched.signatures if _watched else {}
    for each in job_graph.upstream([node], lambda other: [] if other in known else sources_of(other)):
        if each not in known:
            entry = entry_of(each)
            inputs = {
                name: [known.get(value[0]), value[1]] if is_link(value) else value  # a cycle's last link gives None
                for name, value in entry.get("inputs", {}).items()
            }
            text = json.dumps([entry["class_type"], inputs], sort_keys=True, default=repr)
            known[each] = hashlib.sha256(text.encode()).hexdigest()
    return known[node]


def signature_of_the_switch() -> str | None:
    """Return a text that changes with the job's switch or setting, or None if it has neither."""
    if _watched is None or _watched.switch is None:
        return None
    return signature_of(_watched.switches[0]) if _watched.switches else "the setting"
