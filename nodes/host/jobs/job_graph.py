"""What the nodes of a job are, as far as their schemas and their links tell. Nothing here recurses: chains are long."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

import nodes as stock_nodes
from comfy_execution.graph_utils import is_link

Entry = dict[str, Any]  # a node in API form: a `class_type`, `inputs` and perhaps `_meta`
Prompt = dict[str, Entry]  # a job in API form, by node id

SWITCH = "TileEveryVideoVAE"

_PICTURE_TYPES = {"IMAGE", "VIDEO"}
_SAMPLER_TYPES = {"MODEL", "GUIDER", "WANVIDEOMODEL"}
_SEED_NAMES = {"seed", "noise_seed"}


class Role(Enum):
    DECODE = auto()  # it makes pictures of a latent
    SAMPLER = auto()  # it may take long or cost money, and must never be made to run again
    ENCODE = auto()  # it uses a VAE on pictures, to make a latent or conditioning
    LATENT = auto()  # it makes a latent or conditioning in another way
    OTHER = auto()


def class_of(entry: Entry) -> Any:
    return stock_nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"])


def is_ours(entry: Entry) -> bool:
    return getattr(class_of(entry), "__module__", "").startswith(__package__.removesuffix("host.jobs"))


def is_output(entry: Entry) -> bool:
    return getattr(class_of(entry), "OUTPUT_NODE", False) is True


def switches_in(prompt: Prompt) -> list[str]:
    return [node for node, entry in prompt.items() if entry["class_type"] == SWITCH]


def title_of(entry: Entry) -> str:
    """Return the title that the user gave a node, else the name of its kind."""
    kind = entry["class_type"]
    return str(entry.get("_meta", {}).get("title") or stock_nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind, kind))


def sources_of(entry: Entry) -> dict[str, str]:
    """Return the node behind each linked input."""
    return {name: value[0] for name, value in entry.get("inputs", {}).items() if is_link(value)}


def linked_types(entry: Entry) -> dict[str, str]:
    """Return the type that a node declares for each linked input."""
    declared = class_of(entry).INPUT_TYPES() if class_of(entry) else {}
    specifications = {**(declared.get("required") or {}), **(declared.get("optional") or {})}
    return {name: str(specifications[name][0]) for name in sources_of(entry) if name in specifications}


def takes_a_vae(entry: Entry) -> bool:
    """Say whether a node gets a VAE on any pack's kind of wire, or in a pipe, which bundles several models."""
    return any("VAE" in kind or "PIPE" in kind for kind in linked_types(entry).values())


def takes_pictures(entry: Entry) -> bool:
    return bool(_PICTURE_TYPES & {*linked_types(entry).values()})


def role_of(entry: Entry) -> Role:
    """Tell a node's role from its inputs and outputs. In doubt it is a sampler, because those are never run again."""
    kind = class_of(entry)
    takes = set(linked_types(entry).values())
    gives = set(map(str, getattr(kind, "RETURN_TYPES", ())))
    names = entry.get("inputs", {}).keys()
    passes_a_pipe_on = any("PIPE" in each for each in takes & gives)  # which holds all that a sampler needs
    if takes & _SAMPLER_TYPES or "steps" in names or passes_a_pipe_on or getattr(kind, "API_NODE", False):
        return Role.SAMPLER

    has_vae = takes_a_vae(entry)
    gives_latents = bool(gives & {"LATENT", "CONDITIONING"})
    # A saving node may take a latent where it declares pictures, as Video Helper Suite's does.
    may_take_a_latent = "LATENT" in takes or (is_output(entry) and takes_pictures(entry))
    if has_vae and may_take_a_latent and not gives_latents and gives != {"AUDIO"}:
        return Role.DECODE
    is_stock = not str(getattr(kind, "RELATIVE_PYTHON_MODULE", "")).startswith("custom_nodes")
    if names & _SEED_NAMES and not (is_stock and takes <= _PICTURE_TYPES):  # ComfyUI's own samplers take a model
        return Role.SAMPLER
    if gives & _PICTURE_TYPES and not gives_latents and (has_vae or ("LATENT" in takes and not takes_pictures(entry))):
        return Role.DECODE
    if has_vae and takes_pictures(entry):
        return Role.ENCODE
    return Role.LATENT if gives_latents else Role.OTHER


def upstream(ends: Iterable[str], sources: Callable[[str], Iterable[str]]) -> list[str]:
    """Return these nodes and all that they come from, each after its sources."""
    seen: set[str] = set()
    ordered = []
    stack = [(node, False) for node in reversed(list(ends))]
    while stack:
        node, has_its_sources = stack.pop()
        if has_its_sources:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(source, False) for source in reversed(list(sources(node)))]
    return ordered
