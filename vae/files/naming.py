"""Tensor names: finding the VAE inside a checkpoint, and turning diffusers names into the original ones."""

from collections.abc import Collection
from dataclasses import replace

import torch

from ..families.registry import FAMILIES
from .checkpoint import Checkpoint

# Matched at the start of a name only, because LTX-2 checkpoints also hold an `audio_vae.`.
_PREFIXES = ("vae.", "first_stage_model.", "vae.model.", "model.", "")


def in_original_names(checkpoint: Checkpoint) -> Checkpoint:
    """The VAE's part of it. diffusers keeps an attention's three projections apart, and the original in one tensor."""
    parts = {original: [stored] for original, stored in vae_names(checkpoint.shapes).items()}
    for name in [name for name in parts if ".attn.to_q." in name]:
        three = [name.replace(".to_q.", f".to_{letter}.") for letter in "qkv"]
        if all(
            each in parts and checkpoint.shapes[parts[each][0]] == checkpoint.shapes[parts[name][0]] for each in three
        ):
            parts[name.replace(".to_q.", ".qkv.")] = [parts.pop(each)[0] for each in three]

    def shape(stored: list[str]) -> tuple[int, ...]:
        first = checkpoint.shapes[stored[0]]
        return first if len(stored) == 1 or not first else (len(stored) * first[0], *first[1:])

    def read(name: str) -> torch.Tensor:
        tensors = list(map(checkpoint.read, parts[name]))
        return tensors[0] if len(tensors) == 1 else torch.cat([each.to(torch.float64) for each in tensors])

    return replace(checkpoint, shapes={name: shape(stored) for name, stored in parts.items()}, read=read)


def vae_names(stored: Collection[str]) -> dict[str, str]:
    """Map the original name of each of the VAE's tensors to its name in the file. Empty if it holds no VAE."""
    starts = "encoder.", "decoder.", *(start for family in FAMILIES for start in family.other_name_starts)
    for prefix in _PREFIXES:
        inner = [name.removeprefix(prefix) for name in stored if name.startswith(prefix)]
        inner = [name for name in inner if name.startswith(starts)]
        if any(name.startswith(("decoder.", "encoder.")) for name in inner):
            return {original: prefix + name for name, original in _originals(inner).items()}
    return {}


def _originals(names: list[str]) -> dict[str, str]:
    """Map each name to its original one. Names that no family takes for diffusers' are original already."""
    for family in FAMILIES:
        if originals := family.from_diffusers_names(names):
            return originals
    return {name: name for name in names}
