"""Running ComfyUI's own decoders on the weights of a `BoundedVAE`, for comparison."""

import copy
import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...errors import FileError
from ...tiling.running.executor import Progress
from . import stock_network, versions
from .adoption import of_weights
from .attributes import overridden
from .bounded_vae import BoundedVAE
from .managed_model import ManagedModel
from .model_view import model_behind


def stock_vae_for(vae: BoundedVAE) -> tuple[Any, bool]:
    """A VAE with the stock methods, and whether its network is ComfyUI's too.

    Where ComfyUI cannot build this network, or gets its ratios or scaling wrong, its tiler runs around ours.
    """
    if vae.layout.stock_runs_it and (stock := vae.sharing_attributes() if vae.is_adopted else _rebuilt(vae)):
        return stock, True
    ours = of_weights(vae.engine_patcher)
    ours.latent_scaling, ours.kernels = vae.latent_scaling, vae.kernels
    around_ours = copy.copy(ours).sharing_attributes()
    around_ours.first_stage_model, around_ours.output_channels = ours.first_stage_model, vae.layout.output_channels
    return around_ours, False


def _rebuilt(vae: BoundedVAE) -> Any:
    original_form = vae.file_config and vae.file_config.keys() & {"blocks", "decoder_blocks", "decoder"}
    config = vae.file_config if original_form else None
    stock = stock_network.built_by_comfyui(vae.get_sd(), config, vae.device, vae.vae_dtype)
    try:  # the stock loader only warns about missing tensors, so check that it built the same network
        built = stock and stock_network.layout_of(stock.first_stage_model)
    except FileError:
        return None
    return stock if built and replace(built, assumptions=()) == replace(vae.layout, assumptions=()) else None


@contextmanager
def without_noise(vae: Any) -> Iterator[None]:
    """A stock LTX decoder draws noise for its latent, and LTX-Video 0.9.1's between its layers too."""
    model = model_behind(getattr(vae, "first_stage_model", None))
    with ExitStack() as stack:
        if getattr(model, "timestep_conditioning", False) and versions.takes_noise_as_options(model):
            stack.enter_context(overridden(model, decode=functools.partial(model.decode, noise_scale=0)))
        elif isinstance(model, nn.Module):
            stack.enter_context(overridden(model, decode_noise_scale=0))
        if isinstance(model, ManagedModel):
            stack.enter_context(overridden(model, vae=replace(model.vae, layout=model.vae.layout.without_noise())))
        for layer in model.modules() if isinstance(model, nn.Module) else ():
            if getattr(layer, "inject_noise", False):
                stack.enter_context(overridden(layer, inject_noise=False))
        yield


@contextmanager
def reporting(vae: Any, latent: Tensor, progress: Progress) -> Iterator[None]:
    """The stock tiler reports nothing for video, so the latent cells that reach its network are counted."""
    model: Any = getattr(vae, "first_stage_model", None)
    done, total = 0, latent.numel()

    def decode_tiled(samples: Tensor, **sizes: Any) -> Any:
        nonlocal total
        spans = [(sizes["tile_t"], sizes["overlap_t"]), *[(sizes["tile_x"], sizes["overlap"])] * 2]
        covered = (_covered(length, *span) for length, span in zip(samples.shape[-3:], spans, strict=True))
        total = math.prod([*samples.shape[:-3], *covered])
        return stock_tiled(samples, **sizes)

    def decode(z: Tensor, *arguments: Any, **options: Any) -> Any:
        nonlocal done
        result, done = stock_decode(z, *arguments, **options), done + z.numel()
        progress(min(done, total), total)
        return result

    with ExitStack() as stack:
        if hasattr(model, "decode") and hasattr(vae, "decode_tiled"):
            stock_decode, stock_tiled = model.decode, vae.decode_tiled
            stack.enter_context(overridden(model, decode=decode))
            stack.enter_context(overridden(vae, decode_tiled=decode_tiled))
        progress(0, 1)
        yield
    progress(1, 1)


def _covered(length: int, tile: int | None, overlap: int | None) -> int:
    """The summed lengths of the stock tiles along one axis."""
    if not tile or length <= tile:
        return length
    return sum(min(tile, length - start) for start in range(0, length - (overlap or 0), max(1, tile - (overlap or 0))))
