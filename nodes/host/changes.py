"""Finding what other packs have changed in a network. Each answer is phrased to follow "another node"."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...vae.modules import defining_module, layers, uncompiled

_TRUSTED = {"torch", "comfy", "comfy_kitchen", "comfy_aimdo"}
WAN_WRAPPER_MODULE = "wanvideo.wan_video_vae"  # in kijai's WanVideoWrapper. Its layers compute what ComfyUI's do
COMPUTE_DTYPE = "manual_cast_dtype"  # the object patch that `set_model_compute_dtype` makes
_OURS = __package__.removesuffix("nodes.host")
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "weight_function", "bias_function"
_METHODS = "forward", "forward_orig", "forward_comfy_cast_weights", "_conv_forward", "decode", "encode"
_NOT_SETTINGS = {"weight", "bias", "device", "dtype"}


def is_stock(code: Any) -> bool:
    """Say whether a class or a function, with all that it wraps, is ComfyUI's, torch's, ours or the wrapper's."""
    module = defining_module(code)
    trusted = module.partition(".")[0] in _TRUSTED or module.startswith(_OURS) or module.endswith(WAN_WRAPPER_MODULE)
    return trusted and (not hasattr(code, "__wrapped__") or is_stock(code.__wrapped__))


def is_replaced(holder: Any, method: str) -> bool:
    """Say whether a method has been replaced on this one object, as opposed to its class.

    Packs that undo a replacement leave the original method on the object, and that does not count.
    """
    found = vars(holder).get(method)
    if found is None:
        return False
    if not is_stock(found):
        return True
    original = inspect.unwrap(getattr(type(holder), method, found))
    unwrapped = inspect.unwrap(found)
    function = getattr(unwrapped, "__func__", unwrapped)  # a bound method's function may be wrapped in turn
    return inspect.unwrap(function) is not original


def _opposite(verb: str) -> str:
    """Return the other verb. It names the method that a call does not use, and starts the unused layers' names."""
    return "encode" if verb == "decode" else "decode"


def change_in_patcher(patcher: Any, verb: str, weights_too: bool) -> str | None:
    """Describe the first patch that affects a decode or an encode, or return None.

    Patches are applied only while ComfyUI has the model loaded, so the network does not show them. Plain patches of
    the weights count only with `weights_too`.
    """
    actions = {"object_patches": "replaced", "weight_wrapper_patches": "patched", "hook_patches": "patched"}
    if weights_too:
        actions["patches"] = "patched"
    for attribute, action in actions.items():
        for name in map(str, getattr(patcher, attribute, ())):
            if not name.startswith(_opposite(verb)) and name != COMPUTE_DTYPE:
                return f"{action} {name}"
    return "injects code into it" if getattr(patcher, "injections", None) else None


def change_in_network(model: nn.Module, verb: str, fresh_layers: Mapping[str, nn.Module]) -> str | None:
    """Describe the first change to the layers that a decode or an encode uses, or return None.

    `fresh_layers` has the layers as ComfyUI builds them, and is empty where it cannot.
    """
    unused = _opposite(verb)
    used_layers = {name: layer for name, layer in layers(model) if not name.startswith(unused)}
    for name, layer in used_layers.items():
        change = _change_in_layer(name, layer, fresh_layers, unused) if name else _change_in_root(layer, fresh_layers)
        if change:
            return change
    for name in fresh_layers:
        if name not in used_layers and not name.startswith(unused):
            return f"removed {name}"
    return None


def _change_in_root(model: nn.Module, fresh_layers: Mapping[str, nn.Module]) -> str | None:
    """Describe a change to the network's outermost module. Callers check a replaced `decode` or `encode` themselves."""
    network = uncompiled(model)
    if not is_stock(type(network)):
        return "replaced its network"
    changed = _changed_code(network, fresh_layers.get(""), ignored={"encode", "decode", "forward"})
    return f"changed {changed} in its network" if changed else None


def _change_in_layer(
    name: str, maybe_compiled: nn.Module, fresh_layers: Mapping[str, nn.Module], unused_method: str
) -> str | None:
    """Describe a change to one inner layer's hooks, class, code or settings."""
    layer = uncompiled(maybe_compiled)
    fresh_layer = fresh_layers.get(name)
    if any(vars(each).get(hooks) for each in (maybe_compiled, layer) for hooks in _HOOKS):
        return f"put a hook on {name}"
    if not is_stock(type(layer)) or (fresh_layers and type(layer).__name__ != type(fresh_layer).__name__):
        return f"replaced {name}"
    changed = _changed_code(layer, fresh_layer, ignored={unused_method}) or _changed_setting(layer, fresh_layer)
    return f"changed {changed} in {name}" if changed else None


def _changed_code(layer: nn.Module, fresh_layer: nn.Module | None, ignored: set[str]) -> str | None:
    """Return the name of a method or a callable attribute that another pack has replaced, or None.

    The names in `ignored` may be replaced on the layer itself, but not on its class.
    """
    for name in _METHODS:
        if hasattr(type(layer), name) and not is_stock(getattr(type(layer), name)):
            return name
    fresh_attributes = {} if fresh_layer is None else vars(fresh_layer)
    for name, value in vars(layer).items():
        if not callable(value) or name in ignored:
            continue
        hides_a_method = callable(getattr(type(layer), name, None))
        if hides_a_method:
            if is_replaced(layer, name):
                return name
        elif name in fresh_attributes and value != fresh_attributes[name] and not is_stock(value):
            return name
    return None


def _changed_setting(layer: nn.Module, fresh_layer: nn.Module | None) -> str | None:
    """Return the name of a setting that differs from the fresh layer's, or None.

    Only what a constructor takes or works out is compared, because ComfyUI keeps state of its own on the layers.
    With no fresh layer, only circular padding can be recognised as a change.
    """
    if fresh_layer is None:
        return "padding_mode" if getattr(layer, "padding_mode", None) == "circular" else None
    constructor_names = _constructor_variables(type(fresh_layer))
    for name, value in vars(fresh_layer).items():
        is_setting = (name in constructor_names or name == "scale" or "pad" in name) and name not in _NOT_SETTINGS
        if is_setting and isinstance(value, int | float | str | tuple | None) and vars(layer).get(name) != value:
            return name
    return None


def _constructor_variables(layer_class: type) -> set[str]:
    """Return the names of the parameters and local variables in the constructors of a class and of its bases."""
    names: set[str] = set()
    for kind in layer_class.__mro__:
        constructor = vars(kind).get("__init__")
        if inspect.isfunction(constructor):  # that of `object` is not written in Python
            names.update(constructor.__code__.co_varnames)
    return names
