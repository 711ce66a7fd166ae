"""Copying a VAE's layers without copying its weights."""

import copy
import functools
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..modules import uncompiled
from .lora import layers_in_use
from .offloading import has_other_hooks, own_tensors, stored_tensors, without_hooks


def sharing_copy(vae: Any) -> Any:
    """Return a copy of a VAE whose weights are new parameters in the same memory.

    Either VAE can then be moved, cast, frozen or hooked without the other. Loading weights into a layer of the copy
    ends that layer's sharing.
    """
    twin = _copied_layer(vae)
    if any("_diffusers_hook" in vars(layer) for layer in vae.modules()):
        _take_out_diffusers_hooks(twin, vae)
    return twin


def stop_sharing(layer: nn.Module, *_: Any) -> None:
    """Give a layer's own weights their own memory, so that writing to them leaves the original alone."""
    for tensor in own_tensors(layer).values():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()


def _copied_layer(layer: nn.Module) -> nn.Module:
    """Copy a layer and those within it. Unlike a deep copy, this keeps the very hooks and what they refer to."""
    layer = uncompiled(layer)
    twin = object.__new__(type(layer))
    vars(twin).update({name: _copied_attribute(value, layer, twin) for name, value in vars(layer).items()})
    vars(twin).pop("_compiled_call_impl", None)  # it would run the original layer
    twin._modules.update({name: _copied_layer(child) for name, child in layer._modules.items() if child is not None})
    for tensors in twin._parameters, twin._buffers:
        tensors.update({name: _alias(tensor) for name, tensor in tensors.items() if tensor is not None})

    load_hooks = twin._load_state_dict_pre_hooks
    for key in [key for key, wrapped in load_hooks.items() if getattr(wrapped, "hook", None) is stop_sharing]:
        del load_hooks[key]  # the layer is a copy itself, and this hook is tied to it
    twin._register_load_state_dict_pre_hook(stop_sharing, with_module=True)
    return twin


def _copied_attribute(value: Any, layer: nn.Module, twin: nn.Module) -> Any:
    """Return a container's copy, or a method that is bound to the twin in place of the layer, or else the value."""
    if type(value) in (dict, OrderedDict, list, set):  # the config is a frozen dict, and is shared
        return copy.copy(value)
    if isinstance(value, types.MethodType) and value.__self__ is layer:
        return types.MethodType(value.__func__, twin)
    if isinstance(value, functools.partial) and value.args and value.args[0] is layer:
        rebound = functools.partial(value.func, twin, *value.args[1:], **value.keywords)
        vars(rebound).update({name: _copied_attribute(each, layer, twin) for name, each in vars(value).items()})
        return rebound
    return value


def _alias(tensor: Any) -> Any:
    """Return a new tensor in the same memory. A quantised one is kept, because it carries more than its values."""
    with torch.inference_mode(tensor.is_inference()):
        if type(tensor) is nn.Parameter:
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        return tensor.detach() if type(tensor) is Tensor else tensor


def _take_out_diffusers_hooks(twin: Any, vae: Any) -> None:
    """Leave the copy without group offloading and layerwise casting, whose hooks are tied to the original's layers."""
    stored = stored_tensors(vae)
    device = vae.device
    dtype = vae.dtype
    for path, layer in layers_in_use(twin):
        if "_diffusers_hook" in vars(layer) and not has_other_hooks(layer):
            del layer._diffusers_hook
            layer.forward = without_hooks(layer.forward)
        for name, tensor in own_tensors(layer).items():
            if type(tensor) in (nn.Parameter, Tensor) and not tensor.is_meta:
                values = stored[f"{path}.{name}".lstrip(".")]
                tensor.data = values.to(device, dtype if values.element_size() < dtype.itemsize else None)
