"""Finding what other packs have changed in a network. Each answer is phrased to follow "another node"."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

_TRUSTED = {"torch", "comfy", "comfy_kitchen", "comfy_aimdo"}
_OURS = __package__.rpartition(".")[0] + "."
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "weight_function", "bias_function"
_METHODS = "forward", "forward_orig", "forward_comfy_cast_weights", "_conv_forward", "decode", "encode"
_NOT_SETTINGS = {"weight", "bias", "device", "dtype"}


def is_stock(code: Any) -> bool:
    """Whether a class or a function, with all that it wraps, is ComfyUI's, torch's or ours."""
    if isinstance(code, type):
        module = code.__module__
    else:  # not `__module__`, which a wrapper copies
        module = getattr(getattr(code, "__func__", code), "__globals__", {}).get("__name__", "")
    trusted = module.partition(".")[0] in _TRUSTED or module.startswith(_OURS)
    return trusted and (not hasattr(code, "__wrapped__") or is_stock(code.__wrapped__))


def is_replaced(holder: Any, method: str) -> bool:
    """On this one object. Packs that undo a replacement leave the original there."""
    found = vars(holder).get(method)
    if found is None:
        return False
    original = inspect.unwrap(getattr(type(holder), method, found))
    return not (
        is_stock(found) and inspect.unwrap(getattr(inner := inspect.unwrap(found), "__func__", inner)) is original
    )


def uncompiled(layer: Any) -> Any:
    """torch.compile changes the speed, not the picture."""
    return uncompiled(layer._orig_mod) if isinstance(layer, nn.Module) and "_orig_mod" in layer._modules else layer


def layers(layer: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield name, layer
    for key, child in uncompiled(layer)._modules.items():
        if child is not None:
            yield from layers(child, f"{name}.{key}".lstrip("."))


def _unused(verb: str) -> str:
    return "encode" if verb == "decode" else "decode"  # the start of the other half's names, and of its method's


def change_in_patcher(patcher: Any, verb: str, weights_too: bool) -> str | None:
    """Patches are applied only while ComfyUI has the model loaded, so the network does not show them."""
    kinds = {"object_patches": "replaced", "weight_wrapper_patches": "patched", "hook_patches": "patched"}
    for kind, deed in (kinds | {"patches": "patched"} if weights_too else kinds).items():
        for name in map(str, getattr(patcher, kind, ())):
            if not name.startswith(_unused(verb)):
                return f"{deed} {name}"
    return "injects code into it" if getattr(patcher, "injections", None) else None


def change_in_network(model: nn.Module, verb: str, fresh: Mapping[str, nn.Module]) -> str | None:
    """`fresh` has the layers as ComfyUI builds them, and is empty where it cannot."""
    found = {name: layer for name, layer in layers(model) if not name.startswith(_unused(verb))}
    for name, wrapper in found.items():
        layer, fresh_layer = uncompiled(wrapper), fresh.get(name)
        if name and any(vars(each).get(hooks) for each in (wrapper, layer) for hooks in _HOOKS):
            return f"put a hook on {name}"
        if not is_stock(type(layer)) or (fresh and name and type(layer).__name__ != type(fresh_layer).__name__):
            return f"replaced {name or 'its network'}"
        changed = _changed_code(layer, fresh_layer, {_unused(verb)} if name else {"encode", "decode", "forward"})
        changed = changed or (name and _changed_setting(layer, fresh_layer))
        if changed:
            return f"changed {changed} in {name or 'its network'}"
    return next((f"removed {name}" for name in fresh if name not in found and not name.startswith(_unused(verb))), None)


def _changed_code(layer: nn.Module, fresh_layer: nn.Module | None, ignored: set[str]) -> str | None:
    for name in _METHODS:
        if hasattr(type(layer), name) and not is_stock(getattr(type(layer), name)):
            return name
    for name, value in vars(layer).items():
        if callable(value) and name not in ignored:
            if callable(getattr(type(layer), name, None)):
                if is_replaced(layer, name):
                    return name
            elif (
                fresh_layer is not None
                and name in vars(fresh_layer)
                and value != vars(fresh_layer)[name]
                and not is_stock(value)
            ):
                return name
    return None


def _changed_setting(layer: nn.Module, fresh_layer: nn.Module | None) -> str | None:
    """Only what a constructor takes or works out is compared: ComfyUI keeps state of its own on the layers."""
    if fresh_layer is None:
        return "padding_mode" if getattr(layer, "padding_mode", None) == "circular" else None
    constructors = (vars(kind)["__init__"] for kind in type(fresh_layer).__mro__ if "__init__" in vars(kind))
    taken = {name for each in constructors if hasattr(each, "__code__") for name in each.__code__.co_varnames}
    for name, value in vars(fresh_layer).items():
        is_setting = (name in taken or name == "scale" or "pad" in name) and name not in _NOT_SETTINGS
        if is_setting and isinstance(value, int | float | str | tuple | None) and vars(layer).get(name) != value:
            return name
    return None
