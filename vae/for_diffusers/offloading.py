"""The hooks by which diffusers and accelerate keep weights elsewhere until a layer runs.

They change no result. The engine runs no layer, so it looks the weights up where the hooks keep them.
"""

import functools
import inspect
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...errors import InputError
from ..modules import defining_module, uncompiled
from .lora import layers_in_use

_ACCELERATE_HOOKS = {"CpuOffload", "AlignDevicesHook", "CustomOffloadHook"}  # the last is of modular pipelines
_DIFFUSERS_HOOKS = {
    "GroupOffloadingHook",
    "LazyPrefetchGroupOffloadingHook",
    "LayerExecutionTrackerHook",
    "LayerwiseCastingHook",
}
_FORWARD_WRAPPERS = {"accelerate.hooks", "diffusers.hooks.hooks"}


def _accelerate_hooks(layer: nn.Module) -> list[Any]:
    hook = vars(layer).get("_hf_hook")
    return [] if hook is None else _unchained(hook)


def _unchained(hook: Any) -> list[Any]:
    return [each for inner in hook.hooks for each in _unchained(inner)] if hasattr(hook, "hooks") else [hook]


def _diffusers_hooks(layer: nn.Module) -> list[Any]:
    registry = vars(layer).get("_diffusers_hook")
    return [] if registry is None else list(registry.hooks.values())


def has_other_hooks(layer: nn.Module) -> bool:
    """Say whether a layer has a hook of accelerate's or diffusers' kind that does more than move or cast weights."""
    others = {type(hook).__name__ for hook in _accelerate_hooks(layer)} - _ACCELERATE_HOOKS
    others |= {type(hook).__name__ for hook in _diffusers_hooks(layer)} - _DIFFUSERS_HOOKS
    return bool(others)


def without_hooks(forward: Any) -> Any:
    """Return the `forward` that lies under the wrappers of those two kinds of hook."""

    def is_not_a_wrapper(code: Any) -> bool:
        return not (isinstance(code, functools.partial) and defining_module(code.func) in _FORWARD_WRAPPERS)

    return inspect.unwrap(forward, stop=is_not_a_wrapper)


def bring_to_device(vae: Any) -> None:
    """Undo model offloading for a call, as diffusers' own `encode` and `decode` do."""
    if hook := getattr(vae, "_hf_hook", None):
        hook.pre_forward(vae)


def execution_device(vae: Any) -> torch.device:
    """Return the device on which the VAE computes, which under sequential offloading is not that of its weights."""
    if vae.device.type == "meta":
        for layer in vae.modules():
            for hook in _accelerate_hooks(layer):
                if getattr(hook, "execution_device", None) is not None:
                    return torch.empty(0, device=hook.execution_device).device
        raise InputError("This VAE's weights are on the meta device.", "Load them first.")
    return torch.empty(0, device=vae.device).device  # this fills in the device's index


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return a layer's parameters and buffers by name, without those of the layers within it."""
    return {name: tensor for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None}


def stored_tensors(vae: nn.Module) -> dict[str, Tensor]:
    """Return the values of all of a VAE's tensors by name, from wherever they are kept now. None is copied."""
    on_disk = _tensors_on_disk(vae)
    found = {}
    for path, layer in layers_in_use(vae):
        layer = uncompiled(layer)
        maps = [hook.weights_map for hook in _accelerate_hooks(layer) if getattr(hook, "offload", False)]
        for name, tensor in own_tensors(layer).items():
            values = maps[0][name] if tensor.is_meta and maps else on_disk.get(tensor, tensor)
            found[f"{path}.{name}".lstrip(".")] = values.detach()
    return found


def _tensors_on_disk(vae: nn.Module) -> dict[Tensor, Tensor]:
    """Map each tensor that group offloading has emptied to its values, in a memory-mapped file."""
    groups = {hook.group for layer in vae.modules() for hook in _diffusers_hooks(layer) if hasattr(hook, "group")}
    return {
        group.key_to_tensor[key]: values
        for group in groups
        if group.offload_to_disk_path is not None
        for key, values in load_file(group.safetensors_file_path).items()
    }
