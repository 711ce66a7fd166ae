"""Running ComfyUI's own decoders on the weights of a `BoundedVAE`, for comparison."""

import copy
from dataclasses import replace
from typing import Any

from ..errors import FileError
from . import stock_network
from .adoption import of_weights
from .bounded_vae import BoundedVAE


def stock_twin(vae: BoundedVAE) -> tuple[Any, bool]:
    """A VAE with the stock methods, and whether its network is ComfyUI's too.

    Where ComfyUI cannot build this network, or gets its ratios or scaling wrong, its tiler runs around ours.
    """
    if vae.layout.stock_runs_it and (stock := vae.sharing_attributes() if vae.is_adopted else _rebuilt(vae)):
        return stock, True
    ours = of_weights(vae.engine_patcher)
    ours.latent_scaling, ours.kernels = vae.latent_scaling, vae.kernels
    twin = copy.copy(ours).sharing_attributes()
    twin.first_stage_model, twin.output_channels = ours.first_stage_model, vae.layout.output_channels
    return twin, False


def _rebuilt(vae: BoundedVAE) -> Any:
    original_form = vae.file_config and vae.file_config.keys() & {"blocks", "decoder_blocks", "decoder"}
    config = vae.file_config if original_form else None
    stock = stock_network.built_by_comfyui(vae.get_sd(), config, vae.device, vae.vae_dtype)
    try:  # the stock loader only warns about missing tensors, so check that it built the same network
        built = stock and stock_network.layout_of(stock.first_stage_model)
    except FileError:
        return None
    return stock if built and replace(built, assumptions=()) == replace(vae.layout, assumptions=()) else None
