"""Checks of the switch, and of names, that need ComfyUI's own modules."""

import asyncio
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import comfy.sd
import execution
import folder_paths
import nodes
import torch
from comfy_execution import progress
from comfy_execution.caching import CacheKeySetInputSignature
from comfy_execution.graph import DynamicPrompt

from tiled_video_vae import InputError
from tiled_video_vae.nodes.host import folders
from tiled_video_vae.nodes.host.jobs import job_graph
from tiled_video_vae.nodes.host.switch import posted_jobs

from .checks import raises

_undo = []


def cache_keys(prompt):
    """ComfyUI's own, as at the start of a job. No file is there for a node to look at, so none counts as changed."""
    running_job = sys.modules[nodes.NODE_CLASS_MAPPINGS["TileEveryVideoVAE"].__module__].running_job  # the server's own
    graph = DynamicPrompt(prompt)
    keys = CacheKeySetInputSignature(graph, prompt, mock.Mock(get=mock.AsyncMock(return_value=False)))
    with (
        mock.patch.object(progress, "global_progress_registry", progress.ProgressRegistry("a job", graph)),
        running_job.watching(running_job.WatchedJob(None, prompt, [], has_the_setting=False)),
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(asyncio.run, keys.add_keys(prompt)).result()
    return keys.keys


def the_switch_changes_no_samplers_key_and_every_decodes(file_name, least_count):
    samplers = decodes = 0
    for name, prompt in json.loads(Path(folder_paths.base_path, file_name).read_text()).items():
        prompt = {key: entry for key, entry in prompt.items() if entry["class_type"] in nodes.NODE_CLASS_MAPPINGS}
        for entry in prompt.values():
            links = {key: value for key, value in entry["inputs"].items() if isinstance(value, list)}
            entry["inputs"] |= {key: "cut" for key, value in links.items() if value[0] not in prompt}
        switches = [{"switch": {"class_type": "TileEveryVideoVAE", "inputs": {"memory_gib": gib}}} for gib in (0, 2)]
        found = [cache_keys(prompt | more) for more in ({}, *switches)]
        for key, entry in prompt.items():
            kind, different_keys = entry["class_type"], len({each[key] for each in found})
            if "Sampler" in kind or "VAEEncode" in kind or "ToVideo" in kind or "Loader" in kind:
                assert different_keys == 1, (name, kind)
                samplers += kind.startswith(("KSampler", "SamplerCustom"))
            elif kind in ("VAEDecode", "VAEDecodeTiled"):
                assert different_keys == 3, (name, kind)
                decodes += 1
                takers = (node for node in prompt if [key, 0] in prompt[node]["inputs"].values())
                for taker in (node for node in takers if prompt[node]["class_type"] == "CreateVideo"):
                    assert len({each[taker] for each in found}) == 3, name
    assert min(samplers, decodes) >= least_count, (samplers, decodes)


def these_nodes_have_these_roles():
    def role(kind, *linked, **values):
        return job_graph.role_of({"class_type": kind, "inputs": {name: ["1", 0] for name in linked} | values}).name

    def schema(gives, is_output=False, **takes):
        declared = {"required": {name: (kind,) for name, kind in takes.items()}}
        return mock.Mock(INPUT_TYPES=lambda: declared, RETURN_TYPES=gives, OUTPUT_NODE=is_output, API_NODE=False)

    others = {
        "easy kSampler": schema(("PIPE_LINE", "IMAGE"), True, pipe="PIPE_LINE"),
        "VHS_VideoCombine": schema(("VHS_FILENAMES",), True, images="IMAGE", vae="VAE"),
    }
    with mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, others):
        assert role("easy kSampler", "pipe") == "SAMPLER" and role("VHS_VideoCombine", "images", "vae") == "DECODE"
    assert role("ImageAddNoise", "image", seed=1) == "OTHER"
    assert role("WanVideoAddOneToAllExtendEmbeds", "embeds", "prev_latents", "pose_images") == "OTHER"
    assert role("WanVideoSampler", "model") == "SAMPLER" and role("WanVideoEncode", "vae", "image") == "ENCODE"
    assert role("TimestepConditionedDecode", "samples", "vae", seed=1) == "DECODE"


def a_job_that_is_not_well_formed_is_left_to_comfyui():
    for odd in [], {}, {"prompt": 3}, {"prompt": {"1": None}}, {"prompt": {"1": {"inputs": {}}}}:
        assert posted_jobs.on_posted_job(odd) is odd


def the_pack_has_wrapped(expected):
    """Which of ComfyUI's execution and its VAE."""
    functions = {"execution": execution.PromptExecutor.execute_async, "vae": comfy.sd.VAE.encode}
    found = [name for name, function in functions.items() if "TiledVideoVAE" in function.__code__.co_filename]
    assert found == expected, found


def another_pack_wraps_decode():
    """It adds one to the picture, and does not say what it wraps."""
    stock = comfy.sd.VAE.decode
    comfy.sd.VAE.decode = lambda *arguments, **options: stock(*arguments, **options) + 1
    _undo.append(lambda: setattr(comfy.sd.VAE, "decode", stock))


def stocks_wan_decoder_runs_out_of_memory():
    """In its upsampling, where it takes the most, and also in the tiles that it then falls back on."""
    interpolate = torch.nn.functional.interpolate

    def running_out(*arguments, **options):
        if "nearest-exact" in arguments:
            raise management.OOM_EXCEPTION("CUDA out of memory.")
        return interpolate(*arguments, **options)

    torch.nn.functional.interpolate = running_out
    _undo.append(lambda: setattr(torch.nn.functional, "interpolate", interpolate))


def the_disks_are_full():
    patch = mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    patch.start()
    _undo.append(patch.stop)


def undo():
    while _undo:
        _undo.pop()()


def windows_refuses_the_names_that_it_cannot_take():
    for name in "video/%date:yyyy-MM-dd%/x", "what?", "a./b", "a /b", "CON/x", "v/nul.txt/x", 'a"b':
        with raises(InputError, "Windows cannot take"):
            folders.checked_prefix(name, on_windows=True)
        assert folders.checked_prefix(name, on_windows=False) == name
    for name in "video/%year%-%month%/x", "console/x", "con", "é 50%d.v2", "./a":
        assert folders.checked_prefix(name, on_windows=True) == name
