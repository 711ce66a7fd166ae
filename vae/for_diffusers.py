"""A stand-in for a diffusers pipeline's VAE. diffusers is imported only once it is called."""

import inspect
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FileError, InputError, check_choice
from ..tiling.settings import Tiling
from .families.layout import Layout
from .families.registry import FAMILIES
from .files.checkpoint import Checkpoint
from .loading import read_weights, recognise
from .video_vae import KERNELS, VideoVAE
from .weights import Weights

_IGNORED_METHODS = ("enable_tiling", "disable_tiling", "enable_slicing", "disable_slicing")


def for_diffusers(vae: Any, tiling: Tiling | None = None, kernels: str = "auto") -> "DiffusersVAE":
    """Return a tiled stand-in for a diffusers VAE, as in `pipe.vae = for_diffusers(pipe.vae)`.

    It has a copy of the weights, so the original may be dropped.
    """
    check_choice("kernels", kernels, KERNELS)
    if isinstance(vae, DiffusersVAE):
        return DiffusersVAE(vae, vae.layout, vae.weights, tiling, kernels)
    classes = [name for family in FAMILIES for name in family.diffusers_classes]
    if not any(kind.__name__ in classes for kind in type(vae).__mro__):
        raise InputError(f"for_diffusers got a {type(vae).__name__}. Give it an {' or an '.join(classes)}.")
    if any(tensor.is_meta for tensor in vae.parameters()):
        raise InputError("This VAE's weights are offloaded. Call for_diffusers before you turn offloading on.")
    checkpoint = Checkpoint.of_tensors("diffusers", vae.state_dict(), dict(vae.config))
    try:
        layout = recognise(checkpoint, "").as_diffusers_runs_it(_padding_mode(vae.encoder), _padding_mode(vae.decoder))
        weights = read_weights(checkpoint, layout, vae.device, vae.dtype)
    except FileError as error:
        raise InputError(
            f"This VAE is not built like a released one, so keep the original. It {error.cause}"
        ) from error
    # In diffusers the pipeline applies the latent statistics, so here the deviation is 1 and the mean is 0.
    for name, value in zip(layout.statistics or (), (1, 0), strict=False):
        weights.tensor(name).fill_(value)
    return DiffusersVAE(vae, layout, weights, tiling, kernels)


def _padding_mode(network: nn.Module) -> str:
    """Return the padding mode of the first 3-D convolution of an encoder or a decoder."""
    return next(layer.padding_mode for layer in network.modules() if isinstance(layer, nn.Conv3d))


class DiffusersVAE(nn.Module):
    """A tiled VAE with diffusers' interface.

    It has the original's config, plain attributes and buffers, which pipelines read.
    """

    def __init__(self, original: Any, layout: Layout, weights: Weights, tiling: Tiling | None, kernels: str) -> None:
        super().__init__()
        for name, value in vars(original).items():
            if not name.startswith("_") and isinstance(value, int | float | str | list | tuple):
                setattr(self, name, value)
        for name, buffer in original.named_buffers(recurse=False):
            self.register_buffer(name, buffer.clone())
        self.config = original.config
        self.layout = layout
        self.weights = weights
        self.tiling = tiling
        self.kernels = kernels
        # These name the arguments after the tensor in `encode` and `decode`, whose order differs between the classes.
        self.positional: dict[str, list[str]] = getattr(original, "positional", None) or {
            verb: list(inspect.signature(getattr(original, verb)).parameters)[1:] for verb in ("encode", "decode")
        }

    def __getattr__(self, name: str) -> Any:
        """Make diffusers' switches for tiling and slicing do nothing, because this VAE always tiles, and exactly."""
        return (lambda *_, **__: None) if name in _IGNORED_METHODS else super().__getattr__(name)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Drop the prepared weights when the module is moved or cast, by `to`, `cuda`, `half` and the like."""
        self.weights.prepared.clear()
        return super()._apply(*arguments, **options)

    def _video_vae(self, layout: Layout) -> VideoVAE:
        """Bring offloaded weights back to the device, and return a `VideoVAE` that runs them with this layout."""
        # enable_model_cpu_offload adds this hook, which only `forward` would call.
        if hook := getattr(self, "_hf_hook", None):
            hook.pre_forward(self)
        if self.device.type == "meta":
            raise InputError("Sequential offloading has taken this VAE's weights. Use enable_model_cpu_offload.")
        return VideoVAE(layout, self.weights, self.device, self.dtype, self.kernels)

    def encode(self, x: Tensor, *arguments: Any, **options: Any) -> Any:
        return self._encode(x, **dict(zip(self.positional["encode"], arguments, strict=False)), **options)

    def decode(self, z: Tensor, *arguments: Any, **options: Any) -> Any:
        return self._decode(z, **dict(zip(self.positional["decode"], arguments, strict=False)), **options)

    def _encode(self, x: Tensor, causal: bool | None = None, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
        from diffusers.models.modeling_outputs import AutoencoderKLOutput

        if causal is False:
            raise InputError("causal=False is not supported for encoding. Leave it out, or use the original VAE.")
        moments = self._video_vae(replace(self.layout, moments=True)).encode(x, self.tiling)
        channels = self.layout.latent_channels
        mean = moments[:, :channels]
        log_variance = moments[:, channels:]  # LTX has one variance for all channels
        distribution = DiagonalGaussianDistribution(torch.cat([mean, log_variance.expand_as(mean)], dim=1))
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def _decode(
        self, z: Tensor, temb: Tensor | None = None, causal: bool | None = None, return_dict: bool = True
    ) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        video_vae = self._video_vae(self.layout if causal is None else replace(self.layout, causal=causal))
        timesteps = [None] * len(z) if temb is None else temb.flatten().expand(len(z)).tolist()
        # Neighbouring batch items that have the same timestep are decoded in one call.
        groups = [(timestep, len(list(items))) for timestep, items in itertools.groupby(timesteps)]
        latents = z.split([item_count for _, item_count in groups])
        clips = [
            video_vae.decode(
                latent, self.tiling, timestep=timestep, noise_scale=0
            )  # the pipeline has mixed the noise in
            for latent, (timestep, _) in zip(latents, groups, strict=True)
        ]
        sample = clips[0] if len(clips) == 1 else torch.cat(clips)
        if self.layout.diffusers_clamps:
            sample.clamp_(-1, 1)
        return DecoderOutput(sample=sample) if return_dict else (sample,)
