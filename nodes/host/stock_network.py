"""A network from another loader: which one it is, whether the engine gives its picture, and our copy of its weights."""

import functools
import json
import logging
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.sd
import torch
from torch import Tensor, nn

from ...errors import FileError
from ...vae.families.layout import Layout
from ...vae.files.checkpoint import Checkpoint
from ...vae.loading import recognise
from ...vae.weights import fingerprint
from . import changes, memory, versions
from .managed_model import managed
from .obstacle import NOT_A_VIDEO_VAE, Obstacle

# The stock tensors cannot be borrowed: with dynamic VRAM they are read-only mappings whose GPU copies exist only
# while a stock layer runs. So each model gets a copy for each device and dtype, for as long as it lives.
_copies: weakref.WeakKeyDictionary[nn.Module, dict[Any, tuple[str, Any]]] = weakref.WeakKeyDictionary()


class _Known(NamedTuple):
    layout: Layout
    fresh_layers: Mapping[str, nn.Module]  # as ComfyUI builds them; empty where it cannot


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in model.state_dict().items()}


def _known(model: nn.Module) -> _Known:
    tensors = _tensors(model)
    if not all(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in tensors.values()):
        raise FileError("is quantised, or holds more than weights.")
    try:
        config = versions.ltx_config(model)
    except AttributeError as error:
        raise FileError("has layers that another node replaced.") from error
    shapes = tuple((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return _recognised(shapes, json.dumps(config, default=str))


@functools.lru_cache(16)
def _recognised(shapes: tuple[tuple[str, tuple[int, ...]], ...], config_text: str) -> _Known:
    tensors, config = {name: torch.empty(shape, device="meta") for name, shape in shapes}, json.loads(config_text)
    layout = recognise(Checkpoint.of_tensors("stock", tensors, config), "")
    with torch.device("meta"):
        fresh = built_by_comfyui(tensors, config, torch.device("cpu"), torch.float32)
    comparable = fresh and fresh.get_sd().keys() == tensors.keys()
    return _Known(layout, dict(changes.layers(fresh.first_stage_model)) if comparable else {})


def built_by_comfyui(tensors: Mapping[str, Tensor], config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A stock `VAE`, or None. Its loader's messages would be taken for news of the user's own VAE."""
    metadata, level = {"config": json.dumps({"vae": config})} if config else None, logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        vae = comfy.sd.VAE(sd=dict(tensors), device=device, dtype=dtype, metadata=metadata)
        return vae if vae.first_stage_model is not None else None
    except Exception:  # it fails in many ways on a layout that it does not know
        return None
    finally:
        logging.disable(level)


def layout_of(model: nn.Module) -> Layout:
    """Raises a `FileError` for a network that this pack does not know."""
    return _known(model).layout.as_stock_loads_it(getattr(model, "latent_format", None) is None)


def obstacle(model: Any, patcher: Any, verb: str) -> Obstacle | None:
    """Why the engine would not give this network's result."""
    if not isinstance(model, nn.Module):
        return NOT_A_VIDEO_VAE
    if change := changes.change_in_patcher(patcher, verb, weights_too=True):
        return Obstacle.from_another_node(change)
    if getattr(patcher, "object_patches_backup", None) or getattr(patcher, "backup", None):
        memory.unload(model, everywhere=True)  # another branch's patches may still be on it
    try:
        fresh_layers = _known(model).fresh_layers
    except FileError as error:
        return Obstacle(f"it {error.cause.removesuffix('.')}")
    change = changes.change_in_network(model, verb, fresh_layers)
    return Obstacle.from_another_node(change) if change else None


def copy_of(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """The patcher of our copy. It is made again if the stock weights have changed."""
    tensors = _tensors(model)
    copies = _copies.setdefault(model, {})
    current = fingerprint(tensors.values(), dtype, sampled=True)
    if (device, dtype) not in copies or copies[device, dtype][0] != current:
        copies.pop((device, dtype), None)
        patcher = managed(Checkpoint.of_tensors("stock", tensors), layout_of(model), device, dtype)
        copies[device, dtype] = current, patcher
    return copies[device, dtype][1]
