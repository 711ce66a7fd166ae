"""Getting a `BoundedVAE` from a file, or from whatever arrives on a VAE socket."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor, nn

from ....errors import FileError, InputError, check_choice
from ....media.latent_files.facts import LATENT_VALUES
from ....tiling.settings import Tiling
from ....vae.families.layout import Layout
from ....vae.loading import opened, recognise
from ....vae.video_vae import KERNEL_SETTINGS, LATENT_SCALINGS
from .. import changes, versions
from ..reporting.obstacle import NOT_A_VIDEO_VAE, Obstacle
from ..reporting.report import Report
from . import stock_network, vae_kinds
from .bounded_vae import BoundedVAE, to_clamped_image
from .chunked_vae import ChunkedVAE
from .managed_model import ManagedModel, managed
from .model_view import model_behind

_USE_A_PLAIN_LOADER = "If it is a Wan, LTX or HunyuanVideo 1.5 VAE, load its file with Load Tiled Video VAE."


def from_file(
    path: Path, device: torch.device, dtype: torch.dtype | None, latent_scaling: str = "auto", kernels: str = "auto"
) -> BoundedVAE:
    """Load a VAE file. A `dtype` of None lets ComfyUI choose among those that the VAE is known to work in."""
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNEL_SETTINGS)
    if not versions.may_load(path):
        raise FileError(f"{path.name} is not on this ComfyUI's list of allowed models. Ask its administrator.")
    with opened(path) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        patcher = managed(checkpoint, layout, device, dtype or management.vae_dtype(device, list(layout.dtypes)))
    patcher.model.vae = patcher.model.vae.with_scaling(latent_scaling)
    patcher.cached_patcher_init = _fresh_patcher, (path, device, patcher.model.vae.dtype, latent_scaling)
    result = from_patcher(patcher)
    result.kernels = kernels
    result.file_config = checkpoint.config
    return result


def _fresh_patcher(*arguments: Any, **_: Any) -> Any:
    """Load the file again. Newer versions of ComfyUI call this for a second copy of the weights, for another GPU."""
    return from_file(*arguments).patcher


def from_patcher(patcher: Any, for_clips: bool = False) -> BoundedVAE:
    """Build a `BoundedVAE` around the patcher of a `ManagedModel`, with the attributes that stock nodes read.

    With `for_clips`, they say that its latents have frames, even where ComfyUI's for this model have none.
    """
    video_vae = patcher.model.vae
    layout = video_vae.layout
    # This is the one state dict that sets each ComfyUI version's defaults without building a network.
    vae = _wrapped(
        comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, device=video_vae.device, dtype=video_vae.dtype)
    )
    vae.first_stage_model = patcher.model
    vae.patcher = patcher
    vae.size = None
    vae.disable_offload = True  # ComfyUI cannot cast our layers one by one, so it must load them all
    vae.not_video = not layout.has_time_axis
    vae.latent_channels = layout.latent_channels
    vae.output_channels = layout.input_channels
    vae.conv_out_channels = layout.output_channels
    vae.pad_channel_value = 1.0
    vae.working_dtypes = list(layout.dtypes)
    if layout.stock.takes_unit_range:
        vae.process_input = _unchanged
        vae.process_output = _clamped
    else:
        vae.process_output = to_clamped_image
    if layout.latent_format.has_frames or for_clips:
        vae.latent_dim = 3
        _set_ratios(vae, layout, layout.output_scale)
    else:
        vae.latent_dim = 2
        vae.downscale_ratio = vae.upscale_ratio = layout.space_ratio
    return vae


def bounded(vae: Any) -> tuple[Any, Obstacle | None]:
    """Return a new `BoundedVAE` with the attributes of `vae`, and None.

    If the engine can never run this VAE, return `vae` itself and the reason.
    """
    if isinstance(vae, BoundedVAE):
        return copy.copy(vae), None
    if not (hasattr(vae, "decode") or hasattr(vae, "encode")):
        raise InputError(f"The vae input got a {type(vae).__name__}, which is no VAE. Connect a VAE loader.")
    model = model_behind(getattr(vae, "first_stage_model", None))
    if not isinstance(model, nn.Module):
        return vae, NOT_A_VIDEO_VAE
    if _has_code_of_its_own(vae):
        return vae, Obstacle(f"it is another pack's {type(vae).__name__}, with code of its own", _USE_A_PLAIN_LOADER)
    result = _wrapped(vae)
    if not isinstance(model, ManagedModel):
        result.file_name = versions.file_name_of(vae.patcher)
        try:
            layout = stock_network.layout_of(model, result.file_name)
        except FileError:
            return vae, stock_network.obstacle(model, vae.patcher, "decode")
        if layout.stock.takes_unit_range:  # ComfyUI gives the tiny LTX VAE the ratios of another
            _set_ratios(result, layout, 1)
        if layout.stock.takes_unit_range and not stock_network.layout_of(model).stock.takes_unit_range:
            result.process_input = _unchanged  # ComfyUI has taken taehv1_5 for lighttaehy1_5
            result.process_output = _clamped
    return result, None


def _has_code_of_its_own(vae: Any) -> bool:
    """Say whether an object is no ComfyUI `VAE` at all, or is of a subclass that adds members other than dunders."""
    if not isinstance(vae, comfy.sd.VAE):
        return True
    added_classes = (kind for kind in type(vae).__mro__ if kind not in comfy.sd.VAE.__mro__)
    return any(not name.startswith("__") for kind in added_classes for name in vars(kind))


def routed(vae: Any, verb: str, values: Any) -> tuple[Any, Obstacle | None]:
    """Return the VAE that one of our nodes should use, and any reason to call its own `decode` or `encode`."""
    vae, obstacle = bounded(vae)
    if (not obstacle or ChunkedVAE.of(vae, obstacle)) and changes.is_replaced(vae, verb):
        obstacle = Obstacle.from_another_node(f"replaced its {verb}")
    return vae, obstacle or vae.obstacle(verb, values)


def with_settings(vae: Any, tiling: Tiling, latent_scaling: str, kernels: str) -> Any:
    """Return a `BoundedVAE` with these settings over any that it had, or `vae` itself if it cannot be wrapped."""
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNEL_SETTINGS)
    result = _wrapped_if_possible(vae)
    if result is None:
        return vae
    result.tiling = tiling.with_defaults_from(result.tiling)
    if latent_scaling != "auto":
        result.latent_scaling = latent_scaling
    if kernels != "auto":
        result.kernels = kernels
    return result


def for_one_call(vae: Any, own_call: Callable[[], Tensor]) -> BoundedVAE:
    """Return a `BoundedVAE` that answers one call of a stock `VAE`'s method, or hands it back to `own_call`."""
    result = _wrapped(vae)
    for name in "vae_encode_crop_pixels", "spacial_compression_encode", "vae_output_dtype":
        if hasattr(vae, name) and not changes.is_stock(getattr(vae, name)):  # another pack's subclass may have its own
            setattr(result, name, getattr(vae, name))
    result.own_call = own_call
    result.has_known_network = vae_kinds.latent_format_of(vae) is not None
    if result.has_known_network and result.is_adopted and result.layout.stock.takes_unit_range:
        _set_ratios(result, result.layout, 1)  # as in `bounded`
    return result


def around_a_network(
    network: nn.Module, device: torch.device, dtype: torch.dtype, own_call: Callable[[], Tensor]
) -> BoundedVAE | None:
    """Return a `BoundedVAE` that answers one call of a stock network, or None if the network is of no known family."""
    try:
        stock_network.layout_of(network)
    except FileError:
        return None
    result: Any = object.__new__(BoundedVAE)
    vars(result).update(first_stage_model=network, device=device, vae_dtype=dtype, latent_dim=3, own_call=own_call)
    # Only patches that are on the network now count. Some are not put into its weights, but used in each call.
    patchers = (each for each in management.loaded_models() if each.model is network)
    result.patcher = next((each for each in patchers if each.patches or each.weight_wrapper_patches), None)
    return result


def _wrapped_if_possible(vae: Any) -> BoundedVAE | None:
    """Wrap a stock VAE even if the engine cannot run it, so that its calls are reported and its latent is rescued."""
    result, obstacle = bounded(vae)
    if obstacle is None:
        return result
    if obstacle is NOT_A_VIDEO_VAE or _has_code_of_its_own(vae):
        return None
    result = _wrapped(vae)
    result.has_known_network = False
    return result


def described(vae: Any) -> Report:
    """Say which VAE this is, or why it will not be tiled."""
    obstacles: list[Obstacle] = []
    for verb in "decode", "encode":
        _, obstacle = routed(vae, verb, None)
        if obstacle and obstacle not in obstacles:
            obstacles.append(obstacle)
    if len(obstacles) == 1 and (chunked := ChunkedVAE.of(vae, obstacles[0])):
        return Report(
            [f"{chunked.latent_format.family}, which runs in its own chunks. host_gib limits only its result."]
        )
    if obstacles:
        return Report(warnings=[obstacle.warning for obstacle in obstacles])
    layout = vae.layout
    lines = [f"{layout.name}, {str(vae.compute_dtype).removeprefix('torch.')} on {vae.device}", *layout.assumptions]
    warnings = [layout.guess] if layout.guess else []
    if vae.is_adopted and layout.output_scale > 1:
        warnings.append(
            "Stock nodes get its 12 channels unshuffled, as from the stock loader. For the picture, decode with "
            "Tiled Temporal Decode, or load it with Load Tiled Video VAE."
        )
    return Report(lines, warnings)


def converted(vae: Any, latent: Tensor, values: str, wanted: str) -> Tensor:
    """Convert a latent between "raw" and "normalised" values, for a call of the VAE's own code."""
    for each in values, wanted:
        check_choice("latent_values", each, LATENT_VALUES)
    if values == wanted:
        return latent
    if (latent_format := vae_kinds.latent_format_of(vae)) is None:
        raise InputError("This pack does not know that VAE's statistics. Set latent_values to raw.")
    return latent_format.rescaled(latent, wanted)


def _wrapped(vae: Any) -> BoundedVAE:
    """Return a `BoundedVAE` with a shallow copy of a stock VAE's attributes."""
    result: Any = object.__new__(BoundedVAE)
    vars(result).update(vars(vae))
    for name in "decode", "encode", "decode_tiled", "encode_tiled":
        if not changes.is_replaced(vae, name):
            vars(result).pop(name, None)  # a stock method that a pack has put back would hide ours
    result.first_stage_model = vae.first_stage_model
    return result


def _set_ratios(vae: BoundedVAE, layout: Layout, output_scale: int) -> None:
    """Set the attributes by which stock nodes convert frames, height and width between pixels and latent cells."""
    time_ratio = layout.time_ratio
    input_ratio = layout.space_ratio
    output_ratio = layout.space_ratio * output_scale

    def to_latent_frames(frames: int) -> int:
        return max(0, (frames + time_ratio - 1) // time_ratio)

    def to_pixel_frames(latent_frames: int) -> int:
        return max(0, latent_frames * time_ratio - time_ratio + 1)

    vae.downscale_ratio = (to_latent_frames, input_ratio, input_ratio)
    vae.upscale_ratio = (to_pixel_frames, output_ratio, output_ratio)
    vae.downscale_index_formula = (time_ratio, input_ratio, input_ratio)
    vae.upscale_index_formula = (time_ratio, output_ratio, output_ratio)


def _unchanged(pixels: Tensor) -> Tensor:
    return pixels


def _clamped(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 1)
