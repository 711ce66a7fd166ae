"""Running ComfyUI's own decoders on the weights of a `BoundedVAE`, for comparison."""

import functools
import json
from dataclasses import replace
from typing import Any

import comfy.sd

from ..vae.families.layout import Layout
from .adoption import stock_checkpoint, stock_layout
from .bounded_vae import BoundedVAE


def stock_twin(vae: BoundedVAE) -> tuple[Any, bool]:
    """A VAE with the stock methods, and whether its network is ComfyUI's too.

    Where ComfyUI cannot build this network, or gets its ratios or scaling wrong, its tiler runs around ours.
    """
    layout = vae.engine.layout
    if layout.stock_runs_it:
        stock = vae.stock or _rebuilt(vae)
        if stock is not None:
            return stock, True
    twin = vae.clone()
    twin.first_stage_model = type(vae.first_stage_model)(vae.engine, vae.first_stage_model)
    twin.output_channels = layout.output_channels
    twin.decode_tiled = functools.partial(comfy.sd.VAE.decode_tiled, twin.clone())  # type: ignore[method-assign]
    return twin, False


def _rebuilt(vae: BoundedVAE) -> Any:
    tensors = vae.get_sd()
    original_form = vae.file_config and ("blocks" in vae.file_config or "decoder_blocks" in vae.file_config)
    metadata = {"config": json.dumps({"vae": vae.file_config})} if original_form else None
    try:
        stock = comfy.sd.VAE(sd=dict(tensors), device=vae.device, dtype=vae.vae_dtype, metadata=metadata)
        # The stock loader only warns about missing tensors, so check that it built the same network.
        built = stock_layout(stock_checkpoint(stock), stock.first_stage_model)
    except Exception:  # it fails in many ways on a layout that it does not know
        return None
    return stock if _network(built) == _network(vae.engine.layout) else None


def _network(layout: Layout) -> Layout:
    return replace(layout, assumptions=())
