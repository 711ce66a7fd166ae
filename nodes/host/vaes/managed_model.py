"""Our weights as a model that ComfyUI can move."""

from dataclasses import replace
from typing import Any, NoReturn

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ....errors import InputError
from ....vae.families.layout import Layout
from ....vae.files.checkpoint import Checkpoint
from ....vae.loading import read_weights
from ....vae.video_vae import VideoVAE
from . import network_calls
from .memory import Patcher


def managed(checkpoint: Checkpoint, layout: Layout, device: torch.device, dtype: torch.dtype) -> Patcher:
    """Read a checkpoint's weights onto the offload device, and return the patcher by which ComfyUI moves them."""
    offload_device = management.vae_offload_device()
    vae = VideoVAE(layout, read_weights(checkpoint, layout, offload_device, dtype), device, dtype)
    return Patcher(ManagedModel(vae), device, offload_device)


class ManagedModel(nn.Module):
    """A module that holds the stock network's tensors under their stock names, and has no layers."""

    def __init__(self, vae: VideoVAE) -> None:
        super().__init__()
        self.vae = vae
        for name, child in vae.weights.named_children():
            if name != "per_channel_statistics":
                self.add_module(name, child)
        names = vae.layout.statistics
        self.per_channel_statistics = _Statistics(vae, *names) if names else _NoStatistics(vae.name)

    def _video_vae(self) -> VideoVAE:
        """Return the VAE, set to compute on whichever device its weights are on now."""
        return replace(self.vae, device=next(self.parameters()).device)

    # `decode` and `encode` serve packs that have taken this model out of its `BoundedVAE`, and left its settings there.
    def decode(self, z: Tensor, **_: Any) -> Tensor:
        video_vae = self._video_vae()
        return network_calls.decode(
            video_vae.layout, video_vae.job, z, network_calls.conditioning(self.vae.layout, self)
        )

    def encode(self, x: Tensor, **_: Any) -> Tensor:
        video_vae = self._video_vae()
        return network_calls.encode(video_vae.layout, video_vae.job, x)


class _Statistics(nn.Module):
    """The latent's mean and deviation for each channel. The LTX latent upsampler uses them without loading the VAE."""

    def __init__(self, vae: VideoVAE, deviation_name: str, mean_name: str) -> None:
        super().__init__()
        self._deviation_name = deviation_name
        self._mean_name = mean_name
        self._parameters = vae.weights.get_submodule("per_channel_statistics")._parameters

    def _vector(self, name: str, like: Tensor) -> Tensor:
        """Return the statistic of this full tensor name as [1, C, 1, 1, 1], with the device and dtype of `like`."""
        return self.get_parameter(name.partition(".")[2]).view(1, -1, 1, 1, 1).to(like)

    def normalize(self, x: Tensor) -> Tensor:
        """Normalise a latent [B, C, t, h, w]. ComfyUI's LTX upsampler calls this and its inverse by these names."""
        return (x - self._vector(self._mean_name, x)) / self._vector(self._deviation_name, x)

    def un_normalize(self, x: Tensor) -> Tensor:
        return x * self._vector(self._deviation_name, x) + self._vector(self._mean_name, x)


class _NoStatistics:
    """Stands in for the statistics of a VAE that has none, and raises a helpful error when they are used."""

    def __init__(self, vae_name: str) -> None:
        self.vae_name = vae_name

    def normalize(self, x: Tensor) -> NoReturn:
        raise InputError(
            f"The LTX latent upsampler needs the full LTX VAE's statistics, which this one ({self.vae_name}) does "
            "not hold. Give that node the full VAE; a tiny one can still decode the result."
        )

    un_normalize = normalize
