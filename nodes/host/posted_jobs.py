"""ComfyUI's hook for posted jobs, from the editor and from the API alike. It is what makes the switch work."""

import asyncio
import copy
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import execution
import folder_paths

from . import rewriting, running_job
from .running_job import Prompt

SETTING = "TiledVideoVAE.TileEveryRun"  # as in web/switch.js


def follow_posted_jobs() -> None:
    if server := running_job.server():
        server.add_on_prompt_handler(on_posted_job)


def on_posted_job(posted: Any) -> Any:
    """Return the posted data with its job rewritten. A job that this pack has no part in is returned untouched."""
    if not (isinstance(posted, dict) and _is_well_formed(posted.get("prompt"))):
        return posted  # ComfyUI says what is wrong with it
    try:
        return _rewritten(posted)
    except Exception as error:
        logging.exception("Tiled Video VAE could not rewrite a job, which runs as it was posted.")
        failure = (
            f"Nothing is tiled in this run, because the job could not be rewritten ({type(error).__name__}: {error})."
        )
        for switch in rewriting.switches_in(posted["prompt"]):
            posted["prompt"][switch].setdefault("_meta", {})[rewriting.OUTCOME] = failure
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


def _rewritten(posted: dict[str, Any]) -> dict[str, Any]:
    original = rewriting.as_the_user_made_it(posted["prompt"])
    switches = rewriting.switches_in(original)
    prompt = original
    if switches:
        prompt = rewriting.with_adapters(original, original[switches[0]]["inputs"])
        for switch in switches:
            prompt[switch].setdefault("_meta", {})[rewriting.OUTCOME] = ""
    elif _setting_is_on():
        prompt = rewriting.with_adapters(original, {})
    if not switches and not rewriting.gives_our_vae_to_other_nodes(prompt):
        was_rewritten_before = original.keys() != posted["prompt"].keys()
        return posted | {"prompt": prompt} if was_rewritten_before or prompt.keys() != original.keys() else posted

    # The node that sums up is an output. It must not make a job run whose own outputs ComfyUI would all refuse.
    targets = posted.get("partial_execution_targets")
    outputs = [node for node, entry in original.items() if running_job.is_output(entry) and node not in switches]
    if targets is not None:
        outputs = [node for node in outputs if node in targets]
    if not _any_can_run(original, outputs):
        return posted | {"prompt": prompt, "partial_execution_targets": outputs}
    if not switches:
        prompt = prompt | {rewriting.SUMMARY_ID: {"class_type": rewriting.SUMMARY, "inputs": {}}}
    if targets is not None:
        posted = posted | {"partial_execution_targets": [*outputs, *(switches or [rewriting.SUMMARY_ID])]}
    return posted | {"prompt": prompt}


def _any_can_run(prompt: Prompt, outputs: list[str]) -> bool:
    """Ask ComfyUI's own validation. It is asynchronous and this hook is not, so it gets a thread and a loop."""
    prompt = copy.deepcopy(prompt)  # validating converts the values in place

    async def validate() -> bool:
        validated: dict[str, Any] = {}
        for node in outputs:
            with suppress(Exception):  # ComfyUI counts that output as invalid, and says why
                if (await execution.validate_inputs("", prompt, node, validated))[0] is True:
                    return True
        return False

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, validate()).result()


def _setting_is_on() -> bool:
    """Say whether any user of this server has turned the setting on. A job does not say which user posted it."""
    for path in Path(folder_paths.get_user_directory()).glob("*/comfy.settings.json"):
        with suppress(OSError, ValueError, AttributeError):  # ComfyUI too takes a damaged file for an empty one
            if json.loads(path.read_bytes()).get(SETTING) is True:
                return True
    return False
