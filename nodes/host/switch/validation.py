"""What the pack adds to ComfyUI's validation of a job, which is the last step before the job is queued."""

import collections
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import execution
import folder_paths

from ..jobs import job_graph
from ..jobs.job_graph import Prompt
from . import interception
from .interception import Handler

SETTING = "TiledVideoVAE.TileEveryRun"  # as in web/switch.js

# The setting applies as it was when a job was posted. A job that is taken out of the queue stays here until it is old.
_posted_with_the_setting = collections.deque[str](maxlen=100_000)


def install() -> None:
    interception.around(execution, "validate_prompt", _validate)


def setting_is_on() -> bool:
    """Say whether any user of this server has turned the setting on. A job does not say which user posted it."""
    for path in Path(folder_paths.get_user_directory()).glob("*/comfy.settings.json"):
        with suppress(OSError, ValueError, AttributeError):  # ComfyUI too takes a damaged file for an empty one
            if json.loads(path.read_bytes()).get(SETTING) is True:
                return True
    return False


def take_the_setting_of(job_id: str) -> bool:
    """Say whether the setting was on when this job was posted, and forget it."""
    if job_id not in _posted_with_the_setting:
        return False
    _posted_with_the_setting.remove(job_id)
    return True


async def _validate(stock: Handler, job_id: str, prompt: Prompt, targets: Any, *more: Any, **options: Any) -> Any:
    """Validate as ComfyUI does, but apart from the switch: it must be valid, and makes no other job valid.

    The result says whether the job is accepted, why not, which outputs will run, and what is wrong with each node.
    """
    switches = []
    with suppress(AttributeError, KeyError, TypeError):  # ComfyUI says what is wrong with such a job
        switches = job_graph.switches_in(prompt)
    if switches:
        outputs = [node for node in prompt if targets is None or node in targets]
        others = [node for node in outputs if node not in switches and job_graph.is_output(prompt[node])]
        for switch in switches:
            if not (result := await stock(job_id, prompt, [switch], *more, **options))[0]:
                return result
        targets = others or switches
    is_accepted, error, outputs, node_errors = await stock(job_id, prompt, targets, *more, **options)
    for node, found in (node_errors or {}).items():
        if job_graph.is_ours(prompt[node]):
            _say_each_refusal_once(found["errors"], error)
    if is_accepted and setting_is_on():
        _posted_with_the_setting.append(job_id)
    return is_accepted, error, list(dict.fromkeys([*switches, *outputs])) if is_accepted else outputs, node_errors


def _say_each_refusal_once(errors: list[dict[str, Any]], overall: dict[str, Any] | None) -> None:
    """ComfyUI repeats a node's refusal for every input that the node has looked at. Keep that of the first it names."""

    def place_of_its_input(error: dict[str, Any]) -> int:
        name, _, refusal = error["details"].partition(" - ")
        return len(refusal.partition(name)[0])

    refusals = [error for error in errors if error["type"] == "custom_validation_failed"]
    for error in sorted(refusals, key=place_of_its_input)[1:]:
        errors.remove(error)
        if overall:
            lines = overall["details"].splitlines()
            overall["details"] = "\n".join(line for line in lines if not line.endswith(error["details"]))
