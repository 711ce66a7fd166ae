"""Translating diffusers' names for the tensors of the convolutional LTX VAEs into the original ones."""

import math
import re

from ..family import renamed

STATISTICS_RULES = (
    (r"^latents_mean$", "per_channel_statistics.mean-of-means"),
    (r"^latents_std$", "per_channel_statistics.std-of-means"),
)
_RULES = (
    (r"\.norm3\.", ".norm3.norm."),
    (r"\.conv_shortcut\.conv\.", ".conv_shortcut."),
    (r"^decoder\.time_embedder\.", "decoder.last_time_embedder."),
    (r"^decoder\.scale_shift_table$", "decoder.last_scale_shift_table"),
    *STATISTICS_RULES,
)
# Where each part of a diffusers LTX block runs within it. A time embedder belongs to the res blocks.
_PART_ORDER = {
    "decoder": {"conv_in": 0, "upsamplers.0": 1, "resnets": 2, "time_embedder": 2},
    "encoder": {"resnets": 0, "downsamplers.0": 1, "conv_out": 2},
}
_PART = re.compile(
    r"(?P<half>encoder|decoder)\.(?:mid_block|(?:up|down)_blocks\.(?P<block>\d+))\."
    r"(?P<part>resnets|time_embedder|conv_in|conv_out|upsamplers\.0|downsamplers\.0)\.(?P<rest>.+)"
)
_ORIGINAL_PART_PREFIXES = {"resnets": "res_blocks.", "time_embedder": "time_embedder."}


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    """Map diffusers' names for an LTX VAE's tensors to the original ones, or return None if these are other names.

    diffusers groups several parts into a block. The original numbers each part that exists, in execution order.
    """
    if not any(re.match(r"decoder\.mid_block\.resnets\.\d+\.conv\d\.conv\.", name) for name in names):
        return None
    if any(re.match(r"decoder\.mid_block\.resnets\.\d+\.norm1\.", name) for name in names):  # LTX's have no weights
        return None
    matches = {name: match for name in names if (match := _PART.match(name))}
    positions = {
        half: sorted({_position(match) for match in matches.values() if match["half"] == half}) for half in _PART_ORDER
    }
    renumbered = {name: name for name in names}
    for name, match in matches.items():
        half = match["half"]
        group = "up_blocks" if half == "decoder" else "down_blocks"
        number = positions[half].index(_position(match))
        prefix = _ORIGINAL_PART_PREFIXES.get(match["part"], "")
        renumbered[name] = f"{half}.{group}.{number}.{prefix}{match['rest']}"
    return {name: renamed(new_name, _RULES) for name, new_name in renumbered.items()}


def _position(match: re.Match[str]) -> tuple[float, int]:
    """Return a key that sorts the parts of one half into execution order: by block, and then within the block."""
    half = match["half"]
    middle_block = -1 if half == "decoder" else math.inf  # it runs first in the decoder, and last in the encoder
    block = int(match["block"]) if match["block"] else middle_block
    return block, _PART_ORDER[half].get(match["part"], 0)
