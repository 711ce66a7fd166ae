"""Finding what has been done to a diffusers VAE that the engine would leave out. Each answer is a clause."""

from typing import Any

from torch import Tensor, nn

from ..modules import defining_module, layers, uncompiled
from .classes import is_used, pristine, stock_class
from .lora import layers_in_use
from .offloading import has_other_hooks, own_tensors, without_hooks

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_PADDING_MODES = {"zeros", "reflect", "replicate"}
# These attributes change no result, or only repeat the shapes of the weights, which are checked by themselves.
_NOT_SETTINGS = {
    "training",
    "gradient_checkpointing",
    "in_channels",
    "out_channels",
    "in_features",
    "out_features",
    "normalized_shape",
}


def change_in(vae: Any, verb: str) -> str | None:
    """Describe the first change to what an "encode" or a "decode" runs, or return None."""
    stock = stock_class(vae)
    for method in verb, f"_{verb}":
        if getattr(type(vae), method, None) is not getattr(stock, method, None):
            return f"{type(vae).__name__} has its own {method}"
    found = {name: layer for name, layer in layers_in_use(vae) if name and is_used(name, verb)}
    built = {name: layer for name, layer in layers(pristine(vae)) if name and is_used(name, verb)}
    if adapted := [name for name, layer in found.items() if hasattr(layer, "lora_A")]:
        return f"{adapted[0]} has a LoRA that is not merged (merge_adapter would merge it)"
    for name, layer in found.items():
        if change := _change_in_layer(layer, built.get(name)):
            return f"{name} {change}"
    if removed := [name for name in built if name not in found]:
        return f"{removed[0]} has been removed"
    modes = padding_modes(getattr(vae, f"{verb}r", None))
    if len(modes) > 1 or not modes <= _PADDING_MODES:
        return f"the {verb}r has {' and '.join(sorted(modes))} padding"
    return None


def padding_modes(half: nn.Module | None) -> set[str]:
    """Return the padding modes of the 3-D convolutions in an encoder or a decoder."""
    if half is None:
        return set()
    return {layer.padding_mode for _, layer in layers_in_use(half) if isinstance(layer, nn.Conv3d)}


def _change_in_layer(maybe_compiled: nn.Module, built: nn.Module | None) -> str | None:
    """Describe how one layer differs from the one that diffusers builds in its place."""
    layer = uncompiled(maybe_compiled)
    if built is None:
        return "has been added"
    if type(layer) is not type(built):
        return f"has been replaced by a {type(layer).__name__}"
    if any(vars(each).get(hooks) for each in (maybe_compiled, layer) for hooks in _HOOKS) or has_other_hooks(layer):
        return "has a hook"
    forward = type(layer).forward
    if not _is_stock(forward) or getattr(without_hooks(layer.forward), "__func__", None) is not forward:
        return "has another forward"
    if hasattr(built, "processor") and not _is_stock(type(layer.processor)):
        return "has another attention processor"
    if any(type(tensor) not in (nn.Parameter, Tensor) for tensor in own_tensors(layer).values()):
        return "has quantised or sharded weights"
    if isinstance(layer, nn.Dropout):
        return "drops values at random in training mode" if layer.training and layer.p else None
    setting = _changed_setting(layer, built)
    return f"has another {setting}" if setting else None


def _is_stock(code: Any) -> bool:
    return defining_module(code).partition(".")[0] in ("torch", "diffusers")


def _changed_setting(layer: nn.Module, built: nn.Module) -> str | None:
    """Return the name of a plain attribute, such as a stride or an epsilon, that differs from the built layer's."""
    ignored = _NOT_SETTINGS | ({"padding_mode"} if isinstance(layer, nn.Conv3d) else set())  # the engine follows it
    for name, value in vars(built).items():
        is_setting = isinstance(value, int | float | str | tuple) and not name.startswith("_") and name not in ignored
        if is_setting and _as_tuple(vars(layer).get(name)) != _as_tuple(value):
            return name
    return None


def _as_tuple(value: Any) -> Any:
    """Make lists equal to tuples, because a config that has been saved has only lists."""
    return tuple(map(_as_tuple, value)) if isinstance(value, list | tuple) else value
