"""Our weights as a model that ComfyUI can move."""

from dataclasses import replace
from typing import Any, NoReturn

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...errors import InputError
from ...vae.families.layout import Layout
from ...vae.files.checkpoint import Checkpoint
from ...vae.loading import read_weights
from ...vae.video_vae import VideoVAE
from ...vae.weights import fingerprint
from . import network_calls
from .memory import Patcher


def managed(checkpoint: Checkpoint, layout: Layout, device: torch.device, dtype: torch.dtype) -> Patcher:
    offload_device = management.vae_offload_device()
    vae = VideoVAE(layout, read_weights(checkpoint, layout, offload_device, dtype), device, dtype)
    return Patcher(ManagedModel(vae), device, offload_device)


class ManagedModel(nn.Module):
    """It has the stock network's tensors under their names, and no layers."""

    def __init__(self, vae: VideoVAE) -> None:
        super().__init__()
        self.vae = vae
        self._fingerprint = ""
        for name, child in vae.weights.named_children():
            if name != "per_channel_statistics":
                self.add_module(name, child)
        names = vae.layout.statistics
        self.per_channel_statistics = _Statistics(vae, *names) if names else _NoStatistics(vae.name)

    def drop_stale_preparations(self) -> None:
        """Drop the prepared weights if another node has changed the weights that they were made from."""
        current = fingerprint(self.vae.weights.in_memory_order(), torch.float32, sampled=True)
        if current != self._fingerprint:
            self._fingerprint = current
            self.vae.weights.prepared.clear()

    def _engine(self) -> VideoVAE:
        return replace(self.vae, device=next(self.parameters()).device)

    # For packs that have taken this model out of its `BoundedVAE`, and so left the settings behind.
    def decode(self, z: Tensor, **_: Any) -> Tensor:
        engine = self._engine()
        return network_calls.decode(engine.layout, engine.job, z, network_calls.conditioning(self.vae.layout, self))

    def encode(self, x: Tensor, **_: Any) -> Tensor:
        engine = self._engine()
        return network_calls.encode(engine.layout, engine.job, x)


class _Statistics(nn.Module):
    """For the LTX latent upsampler, which calls it without loading the VAE."""

    def __init__(self, vae: VideoVAE, deviation: str, mean: str) -> None:
        super().__init__()
        self._deviation, self._mean = deviation, mean
        self._parameters = vae.weights.get_submodule("per_channel_statistics")._parameters

    def _vector(self, name: str, like: Tensor) -> Tensor:
        return self.get_parameter(name.partition(".")[2]).view(1, -1, 1, 1, 1).to(like)

    def normalize(self, x: Tensor) -> Tensor:
        return (x - self._vector(self._mean, x)) / self._vector(self._deviation, x)

    def un_normalize(self, x: Tensor) -> Tensor:
        return x * self._vector(self._deviation, x) + self._vector(self._mean, x)


class _NoStatistics:
    def __init__(self, vae_name: str) -> None:
        self.vae_name = vae_name

    def normalize(self, x: Tensor) -> NoReturn:
        raise InputError(
            f"The LTX latent upsampler needs the full LTX VAE's statistics, which this one ({self.vae_name}) does "
            "not hold. Give that node the full VAE; a tiny one can still decode the result."
        )

    un_normalize = normalize
