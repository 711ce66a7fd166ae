"""ComfyUI's hook for posted jobs. Nothing of ComfyUI is wrapped until a job comes that needs it."""

import logging
from typing import Any

from comfy_execution.graph_utils import is_link

from ..jobs import job_graph, running_job
from ..jobs.job_graph import Prompt
from . import execution_hooks, served_calls, validation

# Release 1.2.0 put these nodes into jobs, and so into the pictures and videos that those jobs saved.
_ADAPTER = "TiledVideoVAEAdapter"  # it passed its `vae` on
_SUMMARY = "TiledVideoVAESummary"


def follow_posted_jobs() -> None:
    if server := running_job.server():
        server.add_on_prompt_handler(on_posted_job)


def on_posted_job(posted: Any) -> Any:
    if not (isinstance(posted, dict) and _is_well_formed(posted.get("prompt"))):
        return posted  # ComfyUI says what is wrong with it
    prompt = posted["prompt"]
    _remove_hidden_nodes(prompt)
    asks_for_tiling = bool(job_graph.switches_in(prompt)) or validation.setting_is_on()
    try:
        if asks_for_tiling:
            served_calls.install()
        if asks_for_tiling or any(map(job_graph.is_ours, prompt.values())):
            execution_hooks.install()
            validation.install()
    except Exception as error:
        failure = f"This ComfyUI is not built as the pack expects ({type(error).__name__}: {error}). Update the pack."
        logging.exception("Tiled Video VAE: %s", failure)
        if posted.get("client_id"):
            running_job.server().send_sync("tiled_video_vae.failure", {"text": failure}, posted["client_id"])
    return posted


def _is_well_formed(prompt: Any) -> bool:
    return isinstance(prompt, dict) and all(
        isinstance(entry, dict)
        and isinstance(entry.get("class_type"), str)
        and isinstance(entry.get("inputs", {}), dict)
        for entry in prompt.values()
    )


def _remove_hidden_nodes(prompt: Prompt) -> None:
    """Make a job from a stored file what it was when it was first posted. web/stored_jobs.js does so in the editor."""
    hidden = {node: prompt.pop(node) for node in list(prompt) if prompt[node]["class_type"] in (_ADAPTER, _SUMMARY)}
    for entry in prompt.values():
        for name, value in entry.get("inputs", {}).items():
            if is_link(value) and value[0] in hidden:
                entry["inputs"][name] = hidden[value[0]]["inputs"]["vae"]
