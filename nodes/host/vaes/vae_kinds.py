"""Telling what kind of VAE an object of ComfyUI is."""

from typing import Any

from torch import nn

from ....errors import FileError
from ....vae.families.latent_format import LatentFormat
from . import other_vaes, stock_network
from .managed_model import ManagedModel
from .model_view import model_behind


def is_for_video(vae: Any) -> bool:
    """Say whether this is a video VAE, or an image VAE that is built like one that the engine runs.

    Some image VAEs have a time axis too, and ComfyUI marks those as `not_video`.
    """
    if other := other_vaes.recognised(model_behind(getattr(vae, "first_stage_model", None))):
        return other.is_for_video
    latent_dim = getattr(vae, "latent_dim", None)
    if latent_dim == 3 and not getattr(vae, "not_video", False):
        return True
    return latent_dim in (2, 3) and latent_format_of(vae) is not None


def latent_format_of(vae: Any) -> LatentFormat | None:
    """Return the format of any VAE's latents, if its network is of a family that this pack knows."""
    model = model_behind(getattr(vae, "first_stage_model", None))
    if isinstance(model, ManagedModel):
        return model.vae.layout.latent_format
    try:
        return stock_network.layout_of(model).latent_format if isinstance(model, nn.Module) else None
    except FileError:
        return None
