"""Checks of the rewrite of posted jobs, and of names, that need ComfyUI's own modules."""

import copy
import json
from pathlib import Path
from unittest import mock

import folder_paths
import nodes

from tiled_video_vae import InputError
from tiled_video_vae.nodes.host import folders, posted_jobs, rewriting

from .checks import raises

ADAPTER = "TiledVideoVAEAdapter"


def takes_a_vae(entry, name):
    declared = nodes.NODE_CLASS_MAPPINGS[entry["class_type"]].INPUT_TYPES()
    specification = (declared.get("required", {}) | declared.get("optional", {})).get(name)
    return bool(specification) and specification[0] == "VAE"


def the_switch_reaches_every_vae_of_these_jobs_and_changes_nothing_else(file_name, least_uses):
    uses = 0
    for name, prompt in json.loads(Path(folder_paths.base_path, file_name).read_text()).items():
        before = copy.deepcopy(prompt)
        rewritten = posted_jobs.on_posted_job({"prompt": prompt})["prompt"]
        assert prompt == before, name
        added = {key: entry for key, entry in rewritten.items() if key not in before}
        assert all(entry["class_type"] == ADAPTER for entry in added.values()), name
        for key, entry in before.items():
            assert rewritten[key]["class_type"] == entry["class_type"]
            assert rewritten[key]["inputs"].keys() == entry["inputs"].keys()
            for input_name, value in entry["inputs"].items():
                new = rewritten[key]["inputs"][input_name]
                is_known = entry["class_type"] in nodes.NODE_CLASS_MAPPINGS
                if is_known and isinstance(value, list) and takes_a_vae(entry, input_name):
                    assert added[new[0]]["inputs"]["vae"] == value, (name, key, input_name)
                    uses += 1
                elif new != value:  # such as a node that picks one of two VAEs
                    source = nodes.NODE_CLASS_MAPPINGS[before[value[0]]["class_type"]]
                    assert source.RETURN_TYPES[value[1]] == "VAE" and added[new[0]]["inputs"]["vae"] == value
    assert uses >= least_uses, uses


def a_failed_rewrite_leaves_the_job_as_posted():
    prompt = {
        "1": {"class_type": "VAELoader", "inputs": {"vae_name": "wan2.1.safetensors"}},
        "2": {"class_type": "VAESave", "inputs": {"vae": ["1", 0], "filename_prefix": "x"}},
        "3": {"class_type": "TileEveryVideoVAE", "inputs": {}},
    }
    with mock.patch.object(rewriting, "with_adapters", side_effect=KeyError("odd")):
        result = posted_jobs.on_posted_job({"prompt": copy.deepcopy(prompt)})["prompt"]
    assert "could not be rewritten (KeyError: 'odd')" in str(result["3"].pop("_meta")).replace("\\", "")
    assert result == prompt
    for odd in (
        [],
        {},
        {"prompt": 3},
        {"prompt": {"1": None}},
        {"prompt": {"1": {"inputs": {}}}},
        {"prompt": {"1": prompt["1"]}},
    ):
        assert posted_jobs.on_posted_job(odd) is odd


def windows_refuses_the_names_that_it_cannot_take():
    for name in "video/%date:yyyy-MM-dd%/x", "what?", "a./b", "a /b", "CON/x", "v/nul.txt/x", 'a"b':
        with raises(InputError, "Windows cannot take"):
            folders.checked_prefix(name, on_windows=True)
        assert folders.checked_prefix(name, on_windows=False) == name
    for name in "video/%year%-%month%/x", "console/x", "con", "é 50%d.v2", "./a":
        assert folders.checked_prefix(name, on_windows=True) == name
