"""From diffusers' names for the tensors of the convolutional LTX VAEs to the original ones."""

import re

from .family import renamed

STATISTICS_RULES = (
    (r"^latents_mean$", "per_channel_statistics.mean-of-means"),
    (r"^latents_std$", "per_channel_statistics.std-of-means"),
)
_LTX_RULES = (
    (r"\.norm3\.", ".norm3.norm."),
    (r"\.conv_shortcut\.conv\.", ".conv_shortcut."),
    (r"^decoder\.time_embedder\.", "decoder.last_time_embedder."),
    (r"^decoder\.scale_shift_table$", "decoder.last_scale_shift_table"),
    *STATISTICS_RULES,
)
# Where each part of a diffusers LTX block runs within it. A time embedder belongs to the res blocks.
_LTX_PART_ORDER = {
    "decoder": {"conv_in": 0, "upsamplers.0": 1, "resnets": 2, "time_embedder": 2},
    "encoder": {"resnets": 0, "downsamplers.0": 1, "conv_out": 2},
}
_LTX_PART = re.compile(
    r"(encoder|decoder)\.(?:mid_block|(?:up|down)_blocks\.(\d+))\."
    r"(resnets|time_embedder|conv_in|conv_out|upsamplers\.0|downsamplers\.0)\.(.+)"
)


def from_diffusers_names(names: list[str]) -> dict[str, str] | None:
    """The original names number the groups that exist, in execution order."""
    if not any(re.match(r"decoder\.mid_block\.resnets\.\d+\.conv\d\.conv\.", name) for name in names):
        return None
    parts = {name: match for name in names if (match := _LTX_PART.match(name))}

    def position(match: re.Match[str]) -> tuple[float, int]:
        middle = -1 if match[1] == "decoder" else float("inf")
        return int(match[2]) if match[2] else middle, _LTX_PART_ORDER[match[1]].get(match[3], 0)

    order = {half: sorted({position(m) for m in parts.values() if m[1] == half}) for half in _LTX_PART_ORDER}
    numbered = {name: name for name in names}
    for name, match in parts.items():
        blocks = "up_blocks" if match[1] == "decoder" else "down_blocks"
        inner = {"resnets": "res_blocks.", "time_embedder": "time_embedder."}.get(match[3], "")
        numbered[name] = f"{match[1]}.{blocks}.{order[match[1]].index(position(match))}.{inner}{match[4]}"
    return {name: renamed(new, _LTX_RULES) for name, new in numbered.items()}
