"""A `VideoVAE` over the weights that a diffusers VAE has at this moment.

One is made for each call. Nothing that is derived from the weights outlives it, so nothing can go stale.
"""

import functools
import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import FileError, InputError, warn_the_caller
from ...tiling.settings import Tiling
from ..families.layout import Layout
from ..files.checkpoint import Checkpoint
from ..files.naming import in_original_names
from ..loading import recognise
from ..sources.source import Source, needs_gradient
from ..video_vae import VideoVAE
from ..weights import Weights
from .changes import change_in, padding_modes
from .classes import is_used, pristine
from .offloading import execution_device, stored_tensors


class UnknownBuildError(InputError):
    """The engine does not run a network like this one."""


class Snapshot(VideoVAE):
    """A `VideoVAE` whose weights belong to a diffusers VAE."""

    def run(self, source: Source, given: Tensor, tiling: Tiling | None) -> Tensor:
        """Return a source's result, contiguous as diffusers' is. A gradient flows back to `given` if it needs one."""
        source.channels_first = True
        warn_the_caller(source.notices)
        if not needs_gradient(given):
            return self._result(source, None, tiling, None, None)
        exact = tiling and replace(tiling, temporal_overlap=None)  # only the exact result has a gradient
        return self._result(source, given, exact, None, None)


def snapshot(vae: Any, verb: str, with_statistics: bool) -> Snapshot:
    """Return a VAE that can "encode" or "decode" with the present weights. The other half's are placeholders.

    Without statistics, its latents are those of diffusers' `encode` and `decode`, which leave them to the pipeline.
    """
    device = execution_device(vae)
    present = stored_tensors(vae)
    other_verb = "encode" if verb == "decode" else "decode"
    other_half = pristine(vae).state_dict() if change_in(vae, other_verb) else present
    tensors = {name: tensor.to("meta") for name, tensor in other_half.items() if not is_used(name, verb)}
    tensors |= {name: tensor for name, tensor in present.items() if is_used(name, verb)}
    layout = layout_of(vae, tensors)
    stored = in_original_names(Checkpoint.of_tensors("diffusers", tensors))
    weights = {name: stored.read(name).reshape(shape) for name, shape in _tensor_shapes(layout).items()}
    if layout.statistics and not with_statistics:
        deviation, mean = layout.statistics
        weights[deviation] = torch.ones(layout.latent_channels, device=device)
        weights[mean] = torch.zeros(layout.latent_channels, device=device)
    return Snapshot(layout, Weights(weights), device, vae.dtype, vae.kernels)


def layout_of(vae: Any, tensors: dict[str, Tensor]) -> Layout:
    """Return the layout of a VAE that has these tensors, or raise an `UnknownBuildError`."""
    shapes = tuple((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    paddings = [min(padding_modes(getattr(vae, half, None)), default="zeros") for half in ("encoder", "decoder")]
    try:
        return _recognised(shapes, vae.to_json_string(), *paddings)
    except FileError as error:
        raise UnknownBuildError(
            f"This VAE is not built like a released one: it {error.cause}", "Keep the original."
        ) from error


@functools.lru_cache(maxsize=8)
def _recognised(
    shapes: tuple[tuple[str, tuple[int, ...]], ...], config_json: str, encoder_padding: str, decoder_padding: str
) -> Layout:
    config = json.loads(config_json)
    placeholders = {name: torch.empty(shape, device="meta") for name, shape in shapes}
    layout = recognise(Checkpoint.of_tensors("diffusers", placeholders, config), "")
    return layout.as_diffusers_builds_it(config, encoder_padding, decoder_padding)


@functools.lru_cache(maxsize=8)
def _tensor_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return layout.tensor_shapes()
