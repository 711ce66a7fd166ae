"""Getting a `BoundedVAE` from a file, or from whatever arrives on a VAE socket."""

import weakref
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch

from ..errors import FileError, InputError
from ..vae.families.layout import Layout
from ..vae.files.checkpoint import Checkpoint
from ..vae.files.identify import KNOWN
from ..vae.loading import opened, read_weights, recognise
from ..vae.video_vae import KERNELS, LATENT_SCALINGS, VideoVAE, check_choice
from . import versions
from .bounded_vae import BoundedVAE
from .managed_model import ManagedModel

# Our copy of each stock model's weights, for as long as that model lives. The stock tensors cannot be borrowed:
# with dynamic VRAM they are read-only mappings whose GPU copies exist only while a stock layer runs.
_copies: weakref.WeakKeyDictionary[torch.nn.Module, BoundedVAE] = weakref.WeakKeyDictionary()


def from_file(
    path: Path, device: torch.device, dtype: torch.dtype | None, latent_scaling: str = "auto", kernels: str = "auto"
) -> BoundedVAE:
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNELS)
    if not versions.may_load(path):
        raise FileError(f"{path.name} is not on this ComfyUI's list of allowed models. Ask its administrator.")
    with opened(path) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        result = _build(checkpoint, layout, device, dtype or management.vae_dtype(device, list(layout.dtypes)))
    result.kernels = kernels
    result.first_stage_model.vae = result.engine.with_scaling(latent_scaling)
    result.file_config = checkpoint.config
    result.patcher.cached_patcher_init = _fresh_patcher, (path, device, result.vae_dtype, latent_scaling, kernels)
    return result


def _fresh_patcher(*arguments: Any, **_: Any) -> Any:
    """How newer versions get a second copy of the weights, for another GPU."""
    return from_file(*arguments).patcher


def bounded(vae: Any) -> BoundedVAE:
    """`vae` itself if it is ours, else a new object around our copy of its weights. The original is untouched."""
    if isinstance(vae, BoundedVAE):
        return vae
    model = getattr(vae, "first_stage_model", None)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"This is an audio VAE, or an empty one. Connect a video VAE: this pack knows {KNOWN}.")
    if model not in _copies:
        checkpoint = stock_checkpoint(vae)
        try:
            _copies[model] = _build(checkpoint, stock_layout(checkpoint, model), vae.device, vae.vae_dtype, model)
        except FileError as error:
            known = "" if KNOWN in str(error) else f" This pack knows {KNOWN}."
            raise InputError(f"The connected VAE {error}{known}") from error
    result = _copies[model].clone()
    result.stock, result.output_device, result.seed = vae, vae.output_device, getattr(vae, "seed", 0)
    return result


def stock_checkpoint(vae: Any) -> Checkpoint:
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in vae.get_sd().items()}  # from torch.compile
    return Checkpoint.of_tensors("stock", tensors, versions.ltx_config(vae.first_stage_model))


def stock_layout(checkpoint: Checkpoint, model: torch.nn.Module) -> Layout:
    return recognise(checkpoint, "").as_stock_loads_it(getattr(model, "latent_format", None) is None)


def _build(
    checkpoint: Checkpoint,
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    stock: torch.nn.Module | None = None,
) -> BoundedVAE:
    weights = read_weights(checkpoint, layout, management.vae_offload_device(), dtype)
    return BoundedVAE(ManagedModel(VideoVAE(layout, weights, device, dtype), stock))
