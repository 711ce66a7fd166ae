"""The job that ComfyUI is running: its nodes, their titles, and which of them is running now."""

import asyncio
import hashlib
import json
import sys
import weakref
from typing import Any

import comfy.model_management as management
import nodes as stock_nodes
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import NodeState, get_progress_state
from comfy_execution.utils import get_executing_context

Prompt = dict[str, Any]  # a job in API form: by node id, a `class_type`, `inputs` and perhaps `_meta`

_POLLING_SECONDS = 0.02
_signatures: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()  # by job, then by node id


def server() -> Any:
    """Return ComfyUI's server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def job_id() -> str:
    return str(get_progress_state().prompt_id)


def prompt() -> Prompt:
    return get_progress_state().dynprompt.get_original_prompt()


def node_id() -> str | None:
    """Return the id of the running node, or of the job's node that it was expanded from. None if no job is running."""
    running = get_executing_context()
    if running is None:
        return None
    posted_id = get_progress_state().dynprompt.get_real_node_id(running.node_id)
    return posted_id if posted_id in prompt() else None


def send_to_the_editor(event: str, data: dict[str, Any]) -> None:
    if running := server():
        running.send_sync(f"tiled_video_vae.{event}", {"prompt_id": job_id(), **data}, running.client_id)


def title_of(entry: dict[str, Any]) -> str:
    """Return the title that the user gave a node, else the name of its kind."""
    kind = entry["class_type"]
    return str(entry.get("_meta", {}).get("title") or stock_nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind, kind))


def signature_of(node: str) -> str:
    """Digest a node's inputs and all that they come from. ComfyUI serves a node from its cache while this is equal."""
    known = _signatures.setdefault(get_progress_state().dynprompt, {})
    if node not in known:
        known[node] = ""  # a cycle, which ComfyUI refuses only where it is needed, ends here
        entry = prompt().get(node, {})
        inputs = {
            name: [signature_of(value[0]), value[1]] if is_link(value) else value
            for name, value in entry.get("inputs", {}).items()
        }
        text = json.dumps([entry.get("class_type"), inputs], sort_keys=True, default=repr)
        known[node] = hashlib.sha256(text.encode()).hexdigest()
    return known[node]


def is_output(entry: dict[str, Any]) -> bool:
    return getattr(stock_nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"]), "OUTPUT_NODE", False) is True


def needed_nodes() -> list[str]:
    """Return the nodes that lead to an output, each after those that it reads from."""
    nodes = prompt()
    seen: set[str] = set()
    ordered: list[str] = []

    def visit(node: str) -> None:
        if node in nodes and node not in seen:
            seen.add(node)
            for value in nodes[node].get("inputs", {}).values():
                if is_link(value):
                    visit(value[0])
            ordered.append(node)

    for node, entry in nodes.items():
        if is_output(entry):
            visit(node)
    return ordered


async def until_the_other_nodes_have_run() -> None:
    """Wait, in an asynchronous node, for the end of the job.

    ComfyUI runs other nodes without a pause for as long as any is ready. So when this is resumed, either none is left,
    or ComfyUI is waiting for another asynchronous node, which then counts as running.
    """
    state = get_progress_state()
    state.finish_progress(get_executing_context().node_id)  # or the editor would show it as busy throughout
    while True:
        await asyncio.sleep(_POLLING_SECONDS)
        others_run = any(entry["state"] is NodeState.Running for entry in state.nodes.values())
        if not others_run or management.processing_interrupted():
            return
