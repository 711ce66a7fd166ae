"""Tensor names: finding the VAE inside a checkpoint, and turning diffusers names into the original ones."""

from collections.abc import Collection
from dataclasses import replace

import torch

from ..families.registry import FAMILIES
from .checkpoint import Checkpoint

# These are matched at the start of a name only, because LTX-2 checkpoints also hold an `audio_vae.`.
_PREFIXES = ("vae.", "first_stage_model.", "vae.model.", "model.", "")


def in_original_names(checkpoint: Checkpoint) -> Checkpoint:
    """Return the VAE's part of a checkpoint, with its tensors under their original names."""
    stored_names = _stored_names_by_original(checkpoint)

    def shape(name: str) -> tuple[int, ...]:
        parts = stored_names[name]
        first = checkpoint.shapes[parts[0]]
        if len(parts) == 1 or not first:
            return first
        return len(parts) * first[0], *first[1:]

    def read(name: str) -> torch.Tensor:
        tensors = [checkpoint.read(part) for part in stored_names[name]]
        if len(tensors) == 1:
            return tensors[0]
        return torch.cat([tensor.float() if tensor.element_size() == 1 else tensor for tensor in tensors])  # float8

    return replace(checkpoint, shapes={name: shape(name) for name in stored_names}, read=read)


def vae_names(stored: Collection[str]) -> dict[str, str]:
    """Map the original name of each of the VAE's tensors to its name in the file. With no VAE, the map is empty."""
    starts = "encoder.", "decoder.", *(start for family in FAMILIES for start in family.other_name_starts)
    for prefix in _PREFIXES:
        unprefixed = [name.removeprefix(prefix) for name in stored if name.startswith(prefix)]
        names = [name for name in unprefixed if name.startswith(starts)]
        if any(name.startswith(("decoder.", "encoder.")) for name in names):
            return {original: prefix + name for name, original in _original_names(names).items()}
    return {}


def _stored_names_by_original(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Map each original name to the stored tensors that make it up when they are joined along their first axis.

    Most are a single tensor. But diffusers keeps an attention's three projections apart, and the original joins them.
    """
    stored_names = {original: [stored] for original, stored in vae_names(checkpoint.shapes).items()}
    queries = [name for name in stored_names if ".attn.to_q." in name]
    for query in queries:
        projections = [query.replace(".to_q.", f".to_{letter}.") for letter in "qkv"]
        if not all(name in stored_names for name in projections):
            continue
        shapes = {checkpoint.shapes[stored_names[name][0]] for name in projections}
        if len(shapes) == 1:
            stored_names[query.replace(".to_q.", ".qkv.")] = [stored_names.pop(name)[0] for name in projections]
    return stored_names


def _original_names(names: list[str]) -> dict[str, str]:
    """Map each name to its original one. Names that no family takes for diffusers' are original already."""
    for family in FAMILIES:
        if originals := family.from_diffusers_names(names):
            return originals
    return {name: name for name in names}
