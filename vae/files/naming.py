"""Tensor names: finding the VAE inside a checkpoint, and turning diffusers names into the original ones."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from .checkpoint import Checkpoint

# Matched at the start of a name only, because LTX-2 checkpoints also hold an `audio_vae.`.
_PREFIXES = ("vae.", "first_stage_model.", "vae.model.", "model.", "")
_TOP_LEVEL = re.compile(
    r"(encoder|decoder|conv1|conv2|quant_conv|post_quant_conv|per_channel_statistics)\.|latents_(mean|std)$"
)

_WAN_RULES = (
    (r"^quant_conv\.", "conv1."),
    (r"^post_quant_conv\.", "conv2."),
    (r"\.conv_in\.", ".conv1."),
    (r"\.norm_out\.", ".head.0."),
    (r"\.conv_out\.", ".head.2."),
    (r"(?<=\d)\.norm1\.", ".residual.0."),
    (r"(?<=\d)\.conv1\.", ".residual.2."),
    (r"(?<=\d)\.norm2\.", ".residual.3."),
    (r"(?<=\d)\.conv2\.", ".residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
)
_WAN22_RULES = (
    (r"down_blocks\.(\d+)\.resnets", r"downsamples.\1.downsamples"),
    (r"up_blocks\.(\d+)\.resnets", r"upsamples.\1.upsamples"),
)
_LTX_RULES = (
    (r"\.norm3\.", ".norm3.norm."),
    (r"\.conv_shortcut\.conv\.", ".conv_shortcut."),
    (r"^decoder\.time_embedder\.", "decoder.last_time_embedder."),
    (r"^decoder\.scale_shift_table$", "decoder.last_scale_shift_table"),
    (r"^latents_mean$", "per_channel_statistics.mean-of-means"),
    (r"^latents_std$", "per_channel_statistics.std-of-means"),
)
_DIFFUSION_RULES = (
    (r"\.attn\.to_out\.0\.", ".attn.proj."),
    (r"\.attn\.norm_([qk])\.", r".attn.\1_norm."),
    (r"\.t_embedder\.timestep_embedder\.linear_1\.", ".t_embedder.mlp.0."),
    (r"\.t_embedder\.timestep_embedder\.linear_2\.", ".t_embedder.mlp.2."),
    *_LTX_RULES[-2:],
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
    for prefix in _PREFIXES:
        inner = [name[len(prefix) :] for name in stored if name.startswith(prefix)]
        inner = [name for name in inner if _TOP_LEVEL.match(name)]
        if any(name.startswith(("decoder.", "encoder.")) for name in inner):
            return {original: prefix + name for name, original in _originals(inner).items()}
    return {}


def _originals(names: list[str]) -> dict[str, str]:
    if any(".mid_block.resnets." in name and name.endswith(".gamma") for name in names):
        nested = any(".upsampler." in name for name in names)
        blocks = {name.split(".")[4] for name in names if name.startswith("decoder.up_blocks.0.resnets.")}
        return {name: _wan_name(name, nested, len(blocks)) for name in names}
    if any(re.match(r"decoder\.mid_block\.resnets\.\d+\.conv\d\.conv\.", name) for name in names):
        return _ltx_names(names)
    if any(name.startswith("decoder.diff_blocks.") for name in names):
        return {name: _rewrite(name, _DIFFUSION_RULES) for name in names}
    return {name: name for name in names}


def _rewrite(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _wan_name(name: str, nested: bool, blocks: int) -> str:
    """A stage of the decoder has so many res blocks, and one of the encoder one less. Its resampler follows them."""
    name = _rewrite(name, _WAN_RULES).replace(".downsampler.", f".resnets.{blocks - 1}.")
    name = re.sub(r"\.upsampler(s\.0)?\.", f".resnets.{blocks}.", name)
    if nested:
        return _rewrite(name, _WAN22_RULES)
    # Wan 2.1 numbers its decoder blocks in one flat list.
    name = name.replace(".down_blocks.", ".downsamples.")
    return re.sub(
        r"up_blocks\.(\d+)\.resnets\.(\d+)", lambda m: f"upsamples.{(blocks + 1) * int(m[1]) + int(m[2])}", name
    )


def _ltx_names(names: list[str]) -> dict[str, str]:
    """The original names number the groups that exist, in execution order."""
    parts = {name: match for name in names if (match := _LTX_PART.match(name))}

    def position(match: re.Match[str]) -> tuple[float, int]:
        middle = -1 if match[1] == "decoder" else float("inf")
        return int(match[2]) if match[2] else middle, _LTX_PART_ORDER[match[1]].get(match[3], 0)

    order = {half: sorted({position(m) for m in parts.values() if m[1] == half}) for half in _LTX_PART_ORDER}
    renamed = {name: name for name in names}
    for name, match in parts.items():
        blocks = "up_blocks" if match[1] == "decoder" else "down_blocks"
        inner = {"resnets": "res_blocks.", "time_embedder": "time_embedder."}.get(match[3], "")
        renamed[name] = f"{match[1]}.{blocks}.{order[match[1]].index(position(match))}.{inner}{match[4]}"
    return {name: _rewrite(new, _LTX_RULES) for name, new in renamed.items()}
