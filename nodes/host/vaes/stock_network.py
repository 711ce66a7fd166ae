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

from ....errors import FileError
from ....vae.families.layout import Layout
from ....vae.files.checkpoint import Checkpoint
from ....vae.loading import recognise
from ....vae.modules import layers
from ....vae.weights import checksum
from .. import changes
from ..reporting.obstacle import NOT_A_VIDEO_VAE, Obstacle
from . import memory, other_vaes
from .managed_model import managed


class _Copy(NamedTuple):
    stock_checksum: str  # that of the stock weights when they were copied
    patcher: Any


# The stock tensors cannot be borrowed: with dynamic VRAM they are read-only mappings whose GPU copies exist only
# while a stock layer runs. So each model gets a copy for each device and dtype, for as long as it lives.
_copies: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Copy]] = weakref.WeakKeyDictionary()


class _Architecture(NamedTuple):
    layout: Layout
    fresh_layers: Mapping[str, nn.Module]  # the layers as ComfyUI builds them; empty where it cannot


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, under the names that it would have without torch.compile."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in model.state_dict().items()}


def ltx_config(model: nn.Module) -> dict[str, Any] | None:
    """Return a model's config without the keys that ComfyUI ignores, or None. Of the stock VAEs, LTX's keep one."""
    config = getattr(model, "config", None)
    ignored = "encoder_spatial_padding_mode", "decoder_spatial_padding_mode"
    return {key: value for key, value in config.items() if key not in ignored} if isinstance(config, dict) else None


def _architecture_of(model: nn.Module) -> _Architecture:
    """Recognise a network, or raise a `FileError` whose cause is phrased to follow "it"."""
    tensors = tensors_of(model)
    if not all(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in tensors.values()):
        raise FileError("is quantised, or holds more than weights.")
    config = ltx_config(model)
    shapes = tuple((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    return _architecture_from_shapes(shapes, json.dumps(config, default=str))


@functools.lru_cache(16)
def _architecture_from_shapes(shapes: tuple[tuple[str, tuple[int, ...]], ...], config_json: str) -> _Architecture:
    """Recognise a network by its tensors' names and shapes, and have ComfyUI build a fresh one on the meta device."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes}
    config = json.loads(config_json)
    layout = recognise(Checkpoint.of_tensors("stock", tensors, config), "")
    with torch.device("meta"):
        fresh_vae = built_by_comfyui(tensors, config, torch.device("cpu"), torch.float32)
    if fresh_vae and fresh_vae.get_sd().keys() == tensors.keys():
        return _Architecture(layout, dict(layers(fresh_vae.first_stage_model)))
    return _Architecture(layout, {})


def built_by_comfyui(tensors: Mapping[str, Tensor], config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Return a stock `VAE` of these tensors, or None if ComfyUI cannot build one.

    The stock loader's messages are silenced, because they would seem to be about the user's own VAE.
    """
    metadata = {"config": json.dumps({"vae": config})} if config else None
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        vae = comfy.sd.VAE(sd=dict(tensors), device=device, dtype=dtype, metadata=metadata)
        return vae if vae.first_stage_model is not None else None
    except Exception:  # it fails in many ways on a layout that it does not know
        return None
    finally:
        logging.disable(disabled_level)


def layout_of(model: nn.Module, file_name: str = "") -> Layout:
    """Return a network's layout, or raise a `FileError` if this pack does not know the network.

    Without the name of its file, it computes what ComfyUI's network does, even where that is the wrong tiny VAE's.
    """
    layout = _architecture_of(model).layout
    latent_format = getattr(model, "latent_format", None)  # a class, which only the tiny VAEs have
    return layout.as_stock_loads_it(getattr(latent_format, "__name__", None), file_name)


def obstacle(model: Any, patcher: Any, verb: str) -> Obstacle | None:
    """Return why the engine would not give this network's result, or None if it would."""
    if not isinstance(model, nn.Module):
        return NOT_A_VIDEO_VAE
    if other := other_vaes.recognised(model):
        return other.obstacle
    if change := changes.change_in_patcher(patcher, verb, weights_too=True):
        return Obstacle.from_another_node(change)
    if getattr(patcher, "object_patches_backup", None) or getattr(patcher, "backup", None):
        memory.unload(model, even_in_place=True)  # patches from another branch of the workflow may still be on it
    try:
        fresh_layers = _architecture_of(model).fresh_layers
    except FileError as error:
        return Obstacle(f"it {error.cause.removesuffix('.')}")
    change = changes.change_in_network(model, verb, fresh_layers)
    return Obstacle.from_another_node(change) if change else None


def patcher_of_copy(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the patcher of our copy of a network's weights. The copy is made again if the stock ones have changed."""
    tensors = tensors_of(model)
    copies = _copies.setdefault(model, {})
    stock_checksum = checksum(tensors.values(), dtype)
    key = device, dtype
    if key not in copies or copies[key].stock_checksum != stock_checksum:
        copies.pop(key, None)  # let go of the old copy before the new one is allocated
        patcher = managed(Checkpoint.of_tensors("stock", tensors), layout_of(model), device, dtype)
        copies[key] = _Copy(stock_checksum, patcher)
    return copies[key].patcher
