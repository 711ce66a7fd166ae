"""Getting a `BoundedVAE` from a file, or from whatever arrives on a VAE socket."""

import copy
from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor, nn

from ...errors import FileError, InputError, check_choice
from ...media.facts import LATENT_VALUES
from ...tiling.settings import Tiling
from ...vae.families.latent_format import LatentFormat
from ...vae.families.layout import Layout
from ...vae.loading import opened, recognise
from ...vae.video_vae import KERNELS, LATENT_SCALINGS
from . import changes, stock_network, versions
from .bounded_vae import BoundedVAE, to_clamped_image
from .managed_model import ManagedModel, managed
from .model_view import model_behind
from .obstacle import NOT_A_VIDEO_VAE, Obstacle
from .reports import Report


def from_file(
    path: Path, device: torch.device, dtype: torch.dtype | None, latent_scaling: str = "auto", kernels: str = "auto"
) -> BoundedVAE:
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNELS)
    if not versions.may_load(path):
        raise FileError(f"{path.name} is not on this ComfyUI's list of allowed models. Ask its administrator.")
    with opened(path) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        patcher = managed(checkpoint, layout, device, dtype or management.vae_dtype(device, list(layout.dtypes)))
    patcher.model.vae = patcher.model.vae.with_scaling(latent_scaling)
    patcher.cached_patcher_init = _fresh_patcher, (path, device, patcher.model.vae.dtype, latent_scaling)
    result = of_weights(patcher)
    result.kernels, result.file_config = kernels, checkpoint.config
    return result


def _fresh_patcher(*arguments: Any, **_: Any) -> Any:
    """How newer versions get a second copy of the weights, for another GPU."""
    return from_file(*arguments).patcher


def of_weights(patcher: Any) -> BoundedVAE:
    """Around a `ManagedModel`."""
    engine, layout = patcher.model.vae, patcher.model.vae.layout
    # The one state dict that sets each ComfyUI version's defaults without building a network.
    vae = _wrapped(comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, device=engine.device, dtype=engine.dtype))
    vae.first_stage_model, vae.patcher, vae.size = patcher.model, patcher, None
    vae.disable_offload = True  # ComfyUI cannot cast our layers one by one, so it must load them all
    vae.latent_dim, vae.latent_channels = 3, layout.latent_channels
    vae.output_channels, vae.conv_out_channels = layout.input_channels, layout.output_channels
    vae.pad_channel_value, vae.working_dtypes, vae.process_output = 1.0, list(layout.dtypes), to_clamped_image
    if layout.stock_takes_unit_range:
        vae.process_input, vae.process_output = _unchanged, _clamped
    _set_ratios(vae, layout, layout.output_scale)
    return vae


def bounded(vae: Any) -> tuple[Any, Obstacle | None]:
    """A new `BoundedVAE` with the attributes of `vae`; or `vae` itself, and why the engine can never run it."""
    if isinstance(vae, BoundedVAE):
        return copy.copy(vae), None
    if not (hasattr(vae, "decode") or hasattr(vae, "encode")):
        raise InputError(f"The vae input got a {type(vae).__name__}, which is no VAE. Connect a VAE loader.")
    model = model_behind(getattr(vae, "first_stage_model", None))
    if not isinstance(model, nn.Module):
        return vae, NOT_A_VIDEO_VAE
    own_classes = (kind for kind in type(vae).__mro__ if kind not in comfy.sd.VAE.__mro__)
    own_members = {name for kind in own_classes for name in vars(kind) if not name.startswith("__")}
    if own_members or not isinstance(vae, comfy.sd.VAE):
        return vae, Obstacle(f"it is another pack's {type(vae).__name__}, with code of its own")
    result = _wrapped(vae)
    if not isinstance(model, ManagedModel):
        try:
            layout = stock_network.layout_of(model)
        except FileError:
            return vae, stock_network.obstacle(model, vae.patcher, "decode")
        if layout.stock_takes_unit_range:  # ComfyUI gives the tiny LTX VAE the ratios of another
            _set_ratios(result, layout, 1)
    return result, None


def routed(vae: Any, verb: str, values: Any) -> tuple[Any, Obstacle | None]:
    """For our own nodes: the VAE to use, and why its own `decode` or `encode` must be called, if so."""
    vae, obstacle = bounded(vae)
    if not obstacle and changes.is_replaced(vae, verb):
        obstacle = Obstacle.from_another_node(f"replaced its {verb}")
    return vae, obstacle or vae.obstacle(verb, values)


def with_settings(vae: Any, tiling: Tiling, latent_scaling: str, kernels: str) -> Any:
    """Return a `BoundedVAE` with these settings over any that it had, or `vae` itself if the engine cannot run it."""
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNELS)
    result, obstacle = bounded(vae)
    if obstacle:
        return vae
    result.tiling = tiling.over(result.tiling)
    if latent_scaling != "auto":
        result.latent_scaling = latent_scaling
    if kernels != "auto":
        result.kernels = kernels
    return result


def described(vae: Any) -> Report:
    """Say which VAE this is, or why it will not be tiled."""
    obstacles = dict.fromkeys(filter(None, (routed(vae, verb, None)[1] for verb in ("decode", "encode"))))
    if obstacles:
        return Report(warnings=[obstacle.warning for obstacle in obstacles])
    layout = vae.layout
    lines = [f"{layout.name}, {str(vae.vae_dtype).removeprefix('torch.')} on {vae.device}", *layout.assumptions]
    warnings = []
    if vae.is_adopted and layout.output_scale > 1:
        warnings.append(
            "Stock nodes get its 12 channels unshuffled, as from the stock loader. For the picture, decode with "
            "Tiled Temporal Decode, or load it with Load Tiled Video VAE."
        )
    return Report(lines, warnings)


def latent_format_of(vae: Any) -> LatentFormat | None:
    """Return the format of any VAE's latents, if its network is of a family that this pack knows."""
    model = model_behind(getattr(vae, "first_stage_model", None))
    if isinstance(model, ManagedModel):
        return model.vae.layout.latent_format
    try:
        return stock_network.layout_of(model).latent_format if isinstance(model, nn.Module) else None
    except FileError:
        return None


def converted(vae: Any, latent: Tensor, values: str, wanted: str) -> Tensor:
    """Convert a latent between "raw" and "normalised" values, for a call of the VAE's own code."""
    for each in values, wanted:
        check_choice("latent_values", each, LATENT_VALUES)
    if values == wanted:
        return latent
    if (latent_format := latent_format_of(vae)) is None:
        raise InputError("This pack does not know that VAE's statistics. Set latent_values to raw.")
    return latent_format.rescaled(latent, wanted)


def _wrapped(vae: Any) -> BoundedVAE:
    result: Any = object.__new__(BoundedVAE)
    stale = (
        name for name in ("decode", "encode", "decode_tiled", "encode_tiled") if not changes.is_replaced(vae, name)
    )
    vars(result).update(vars(vae))
    for name in stale:
        vars(result).pop(name, None)
    result.first_stage_model = vae.first_stage_model
    return result


def _set_ratios(vae: BoundedVAE, layout: Layout, output_scale: int) -> None:
    time, space, picture = layout.time_ratio, layout.space_ratio, layout.space_ratio * output_scale
    vae.downscale_ratio = (lambda frames: max(0, (frames + time - 1) // time), space, space)
    vae.upscale_ratio = (lambda frames: max(0, frames * time - time + 1), picture, picture)
    vae.downscale_index_formula, vae.upscale_index_formula = (time, space, space), (time, picture, picture)


def _unchanged(pixels: Tensor) -> Tensor:
    return pixels


def _clamped(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 1)
