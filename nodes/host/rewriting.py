"""Rewriting a posted job so that every VAE in it passes through a node of ours. The posted job is left as it is."""

import copy
from collections.abc import Iterator
from typing import Any

import nodes as stock_nodes
from comfy_execution.graph_utils import is_link

from .running_job import Prompt

SWITCH = "TileEveryVideoVAE"
ADAPTER = "TiledVideoVAEAdapter"  # is put in after each output that gives a VAE
SUMMARY = "TiledVideoVAESummary"  # sums up a job that has no switch
SUMMARY_ID = "tiled_video_vae"

# Keys of a node's `_meta`.
SHOWN_ON = "tiled_video_vae_shown_on"
OUTCOME = "tiled_video_vae_rewrite"  # on a switch: "" if the job was rewritten, or else why not

_VAE_SOURCES = ("TiledVideoVAELoader", "VideoVAETiling")


def switches_in(prompt: Prompt) -> list[str]:
    return [node for node, entry in prompt.items() if entry["class_type"] == SWITCH]


def as_the_user_made_it(prompt: Prompt) -> Prompt:
    """Return a copy without the nodes of an earlier rewrite, which a job from the history or a saved file has."""
    result = {
        node: copy.deepcopy(entry) for node, entry in prompt.items() if entry["class_type"] not in (ADAPTER, SUMMARY)
    }
    for entry in result.values():
        for name, value in entry.setdefault("inputs", {}).items():
            if is_link(value) and prompt.get(value[0], {}).get("class_type") == ADAPTER:
                entry["inputs"][name] = list(prompt[value[0]]["inputs"]["vae"])
    return result


def with_adapters(prompt: Prompt, settings: dict[str, Any]) -> Prompt:
    """Return a copy in which each link that carries a VAE passes through an adapter with these inputs.

    An adapter's id and inputs follow only from its source and the settings, so that ComfyUI's cache goes on working.
    """
    result = copy.deepcopy(prompt)
    for node, name in _vae_inputs(prompt):
        source, slot = prompt[node]["inputs"][name]
        adapter = f"{SUMMARY_ID}.{source.replace(':', '.')}.{slot}"  # to the editor, a colon means a subgraph
        result[adapter] = {
            "class_type": ADAPTER,
            "inputs": {**copy.deepcopy(settings), "vae": [source, slot]},
            "_meta": {"title": "Tile Every Video VAE", SHOWN_ON: source},
        }
        result[node]["inputs"][name] = [adapter, 0]
    return result


def gives_our_vae_to_other_nodes(prompt: Prompt) -> bool:
    """Say whether nodes that are not ours may run our VAE. They cannot put its reports into the history themselves."""
    has_our_vae = any(entry["class_type"] in (*_VAE_SOURCES, ADAPTER) for entry in prompt.values())
    return has_our_vae and not all(_is_ours(prompt[node]) for node, _ in _vae_inputs(prompt))


def _is_ours(entry: dict[str, Any]) -> bool:
    return _class_of(entry).__module__.startswith(__package__.removesuffix("host"))


def _class_of(entry: dict[str, Any]) -> Any:
    return stock_nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"])


def _vae_inputs(prompt: Prompt) -> Iterator[tuple[str, str]]:
    """Yield the node and the name of each linked input that gets a VAE."""
    for node, entry in prompt.items():
        for name, value in entry["inputs"].items():
            if (
                is_link(value)
                and value[0] in prompt
                and _class_of(entry)
                and _carries_a_vae(prompt[value[0]], value[1], entry, name)
            ):
                yield node, name


def _carries_a_vae(source: dict[str, Any], slot: Any, target: dict[str, Any], name: str) -> bool:
    """Go by the output's type. Where that can be anything, as on a node that picks one of two, go by the input's."""
    output_types = getattr(_class_of(source), "RETURN_TYPES", ())
    if not (isinstance(slot, int) and 0 <= slot < len(output_types)):
        return False
    output_type = str(output_types[slot])
    if output_type == "VAE":
        return True
    if output_type != "*" and not output_type.startswith("COMFY_") and "VAE" not in output_type.split(","):
        return False
    declared = _class_of(target).INPUT_TYPES()
    specification = (declared.get("required", {}) | declared.get("optional", {})).get(name)
    return bool(specification) and str(specification[0]) == "VAE"
