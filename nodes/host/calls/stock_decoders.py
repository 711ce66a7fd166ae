"""Running ComfyUI's own decoders on the weights of a `BoundedVAE`, for comparison."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ....errors import FileError
from ....tiling.running.executor import Progress
from ....vae.families.ltx.graphs import without_noise as without_layer_noise
from ..attributes import overridden
from ..vaes import stock_network
from ..vaes.adoption import from_patcher
from ..vaes.bounded_vae import BoundedVAE
from ..vaes.managed_model import ManagedModel
from ..vaes.model_view import model_behind


def stock_vae_for(vae: BoundedVAE) -> tuple[Any, bool]:
    """Return a VAE with the stock methods and the weights of `vae`, and whether its network is ComfyUI's too.

    Where ComfyUI cannot build this network, or gets its ratios or scaling wrong, its tiler runs around ours.
    """
    if vae.layout.stock.is_right:
        stock = vae.sharing_attributes() if vae.is_adopted else _rebuilt_by_comfyui(vae)
        if stock:
            return stock, True
    ours = from_patcher(vae.engine_patcher, for_clips=True)  # ComfyUI 0.32's tiler for images takes no alpha
    ours.latent_scaling = vae.latent_scaling
    ours.kernels = vae.kernels
    around_ours = copy.copy(ours).sharing_attributes()
    around_ours.first_stage_model = ours.first_stage_model
    around_ours.output_channels = vae.layout.output_channels
    return around_ours, False


def _rebuilt_by_comfyui(vae: BoundedVAE) -> Any:
    """Return a stock `VAE` made of our loader's weights, or None if ComfyUI does not build the same network."""
    config = vae.file_config
    if not config or config.keys().isdisjoint({"blocks", "decoder_blocks", "decoder"}):
        config = None  # ComfyUI reads only a config in the original release's form
    stock = stock_network.built_by_comfyui(vae.get_sd(), config, vae.device, vae.vae_dtype)
    if not stock:
        return None
    try:  # the stock loader only warns about missing tensors, so check that it built the same network
        stock_layout = stock_network.layout_of(stock.first_stage_model)
    except FileError:
        return None
    return stock if replace(stock_layout, assumptions=()) == replace(vae.layout, assumptions=()) else None


@contextmanager
def without_noise(vae: Any) -> Iterator[None]:
    """Keep a VAE's decoder from drawing noise within the block.

    A stock LTX decoder draws noise for its latent, and LTX-Video 0.9.1's draws more between its layers.
    """
    model = model_behind(getattr(vae, "first_stage_model", None))
    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            stack.enter_context(overridden(model, decode_noise_scale=0))
        if isinstance(model, ManagedModel):
            stack.enter_context(overridden(model, vae=replace(model.vae, layout=without_layer_noise(model.vae.layout))))
        if isinstance(model, nn.Module):
            for layer in model.modules():
                if getattr(layer, "inject_noise", False):
                    stack.enter_context(overridden(layer, inject_noise=False))
        yield


@contextmanager
def reporting_progress(vae: Any, latent: Tensor, progress: Progress) -> Iterator[None]:
    """Report the progress of a stock decode of `latent` within the block.

    The stock tiler reports nothing for video, so the latent's elements are counted as they reach its network.
    """
    model: Any = getattr(vae, "first_stage_model", None)
    done = 0
    total = latent.numel()

    def decode_tiled(samples: Tensor, **sizes: Any) -> Any:
        """Raise the total by what the overlapping tiles decode more than once, and run the stock tiler."""
        nonlocal total
        *batch_and_channels, frames, height, width = samples.shape
        tiled_frames = _summed_tile_lengths(frames, sizes["tile_t"], sizes["overlap_t"])
        tiled_height = _summed_tile_lengths(height, sizes["tile_x"], sizes["overlap"])
        tiled_width = _summed_tile_lengths(width, sizes["tile_x"], sizes["overlap"])
        total = math.prod(batch_and_channels) * tiled_frames * tiled_height * tiled_width
        return stock_tiled(samples, **sizes)

    def decode(z: Tensor, *arguments: Any, **options: Any) -> Any:
        """Run the stock network on one tile, and report it as done."""
        nonlocal done
        result = stock_decode(z, *arguments, **options)
        done += z.numel()
        progress(min(done, total), total)
        return result

    with ExitStack() as stack:
        if hasattr(model, "decode") and hasattr(vae, "decode_tiled"):
            stock_decode = model.decode
            stock_tiled = vae.decode_tiled
            stack.enter_context(overridden(model, decode=decode))
            stack.enter_context(overridden(vae, decode_tiled=decode_tiled))
        progress(0, 1)
        yield
    progress(1, 1)


def _summed_tile_lengths(length: int, tile: int | None, overlap: int | None) -> int:
    """Return the total length in latent cells of the tiles that ComfyUI's `tiled_scale_multidim` lays along an axis."""
    if not tile or length <= tile:
        return length
    overlap = overlap or 0
    starts = range(0, length - overlap, max(1, tile - overlap))
    return sum(min(tile, length - start) for start in starts)
