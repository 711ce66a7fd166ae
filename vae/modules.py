"""Looking into networks that ComfyUI or diffusers built."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def uncompiled(layer: Any) -> Any:
    """Return the layer inside any wrappers of torch.compile, which changes the speed but not the picture."""
    while isinstance(layer, nn.Module) and "_orig_mod" in layer._modules:
        layer = layer._orig_mod
    return layer


def layers(
    layer: nn.Module, name: str = "", in_its_place: Callable[[nn.Module], nn.Module] = lambda layer: layer
) -> Iterator[tuple[str, nn.Module]]:
    """Yield a layer and all layers within it, under the dotted names that they would have without torch.compile.

    `in_its_place` may give another layer for each, which is then yielded and searched instead.
    """
    layer = in_its_place(layer)
    yield name, layer
    for key, child in uncompiled(layer)._modules.items():
        if child is not None:
            yield from layers(child, f"{name}.{key}".lstrip("."), in_its_place)


def defining_module(code: Any) -> str:
    """Return the name of the Python module in which a class or a function was written."""
    if isinstance(code, type):
        return code.__module__
    function = getattr(code, "__func__", code)
    return str(getattr(function, "__globals__", {}).get("__name__", ""))  # a wrapper copies `__module__`, but not these
