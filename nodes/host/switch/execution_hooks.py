"""Following ComfyUI through a job: what has to run again, what runs first, each node's run, and the summary."""

import logging
import time
from typing import Any

import execution
from comfy_execution.caching import CacheKeySetInputSignature
from comfy_execution.graph import ExecutionList
from comfy_execution.utils import CurrentNodeContext
from torch import Tensor

from ..jobs import job_graph, running_job
from ..jobs.job_graph import Prompt, Role
from ..jobs.node_run import NodeRun
from ..jobs.running_job import WatchedJob
from ..reporting import run_log, showing
from ..reporting.obstacle import UNKNOWN_DECODER
from ..reporting.report import HANDED_OVER, Call, Report
from ..values import wan_wrapper_latents
from . import interception, validation
from .interception import Handler

SUMMARY_ID = "tiled_video_vae"  # under it, the history has the summary of a job with no switch
_NOT_EVALUATED = (None,)  # what a node gets for a lazy input that it has not asked for. Values come in a list


def install() -> None:
    interception.around(CacheKeySetInputSignature, "get_node_signature", _cache_key)
    interception.around(ExecutionList, "get_ready_nodes", _ready_nodes)
    interception.around(execution, "get_output_data", _run_node)
    interception.around(execution.PromptExecutor, "execute_async", _run_job)  # last: the others wait for this one


async def _run_job(stock: Handler, executor: Any, prompt: Prompt, job_id: str, *more: Any, **options: Any) -> Any:
    outputs = more[1] if len(more) > 1 else options.get("execute_outputs", [])
    job = WatchedJob(executor, prompt, outputs, validation.take_the_setting_of(job_id))
    with running_job.watching(job):
        result = await stock(executor, prompt, job_id, *more, **options)
        try:
            if job.concerns_us:
                _sum_up(job)
        except Exception:  # it would end the thread that runs all jobs
            logging.exception("Tiled Video VAE could not sum up a job.")
    return result


def _sum_up(job: WatchedJob) -> None:
    """Put the summary into the history and on the switch, also if the job has failed."""
    if job.executor.success:
        run_log.show_cached_reports()
    summary = run_log.summary(job.executor.success)
    history = job.executor.history_result["outputs"]
    if not job.switches and run_log.tells_of_other_nodes():
        history[SUMMARY_ID] = showing.ui_of(summary)
    prompt = running_job.prompt()
    for node in job.switches:
        first = job.switches[0]
        report = summary if summary.lines else summary.with_lines(_why_there_is_no_line(job))
        if prompt[node]["inputs"] != prompt[first]["inputs"]:
            ignored = f"This node's settings are ignored: those of the other one (#{first}) apply."
            report = report._replace(warnings=[ignored, *report.warnings])
        history[node] = showing.ui_of(report)
        run_log.show(node, report)
    _keep_out_of_the_assets(history)


def _keep_out_of_the_assets(history: dict[str, dict[str, Any]]) -> None:
    """Keep ComfyUI from counting our texts, and a video that is under "images" already, as outputs of the job.

    It counts what is in lists. A tuple is a list again in the JSON that clients get.
    """
    for node, shown in history.items():
        if "tiled_video_vae" in shown:
            history[node] = shown | {key: tuple(shown[key]) for key in ("text", "videos") if key in shown}


def _why_there_is_no_line(job: WatchedJob) -> str:
    if not job.executor.success:
        return "The run ended before a video VAE had finished."
    if set(job.outputs) <= set(job.switches):
        return "It is on. Press Run to run the workflow with it."
    return "No video VAE was used in this run."


async def _cache_key(stock: Handler, keys: Any, nodes: Any, node: str, *more: Any, **options: Any) -> Any:
    """Add the switch to the key of each node that shows a decode's result.

    ComfyUI makes a key from the inputs of the nodes before it, not from their keys. So a sampler that follows a decode
    keeps its key, and stays cached.
    """
    key = await stock(keys, nodes, node, *more, **options)
    job = running_job.watched()
    if job is None or job.switch is None:
        return key
    if node in job.switches:  # it hands its inputs to the job by running
        return frozenset({key, job.id})
    return frozenset({key, running_job.signature_of_the_switch()}) if _shows_a_decode(node) else key


def _shows_a_decode(node: str) -> bool:
    """Say whether a node decodes, or gets a decode's pictures without a sampler or an encode in between."""

    def sources(each: str) -> list[str]:
        return running_job.sources_of(each) if running_job.role_of(each) is Role.OTHER else []

    return any(running_job.role_of(each) is Role.DECODE for each in job_graph.upstream([node], sources))


def _ready_nodes(stock: Handler, execution_list: Any) -> Any:
    """Hold all nodes back until the switch has run, but those that give it a value."""
    job = running_job.watched()
    ready = stock(execution_list)
    if not (job and job.switches and job.switches[0] in execution_list.pendingNodes):
        return ready
    first = job_graph.upstream(job.switches[:1], running_job.sources_of)
    return [node for node in ready if execution_list.dynprompt.get_real_node_id(node) in first]


async def _run_node(stock: Handler, job_id: str, node: str, code: Any, inputs: Any, *more: Any, **options: Any) -> Any:
    """Run a node. The result holds its outputs, what it shows, whether it expands, and whether it is still running."""
    job = running_job.watched()
    if job is not None and node in running_job.prompt():
        run_log.begin(node, [name for name, values in inputs.items() if values == _NOT_EVALUATED])
    if job is not None:
        wan_wrapper_latents.undo_an_earlier_decode(node, inputs, under_the_switch=job.switch is not None)
    if job is None or not job.concerns_us:
        return await stock(job_id, node, code, inputs, *more, **options)

    is_ours = job_graph.is_ours(running_job.entry_of(node))
    run = job.node_runs[node] = NodeRun(running_job.role_of(node), {} if is_ours else inputs)
    started = time.perf_counter()
    result = await stock(job_id, node, code, inputs, *more, **options)
    outputs, _, expands, is_still_running = result
    if is_still_running:
        return result
    if job.switch and not expands and _has_decoded_by_itself(node, run, outputs):
        with CurrentNodeContext(job_id, node):
            if job.switch.must_be_tiled:
                raise UNKNOWN_DECODER.as_error()
            showing.tell(UNKNOWN_DECODER.warning)
            call = Call("decode", HANDED_OVER, UNKNOWN_DECODER.reason, None, False, time.perf_counter() - started)
            showing.show_on_running_node(Report(calls=[call]))
    del job.node_runs[node]
    return result


def _has_decoded_by_itself(node: str, run: NodeRun, outputs: list[list[Any]]) -> bool:
    """Say whether a node has made pictures of a video latent without a call that reached this pack."""
    entry = running_job.entry_of(node)
    if run.role is not Role.DECODE or run.has_called_a_vae or not run.latents:
        return False
    values = [value for output in outputs for value in output]
    if any(isinstance(value, execution.ExecutionBlocker) for value in values):
        return False
    images = [value for value in values if isinstance(value, Tensor) and value.ndim >= 4]
    if images:  # a picture of the latent's own size only shows its values
        return any(image.shape[-2] > run.latents[0]["samples"].shape[-1] for image in images)
    return job_graph.is_output(entry) or "VIDEO" in job_graph.class_of(entry).RETURN_TYPES
