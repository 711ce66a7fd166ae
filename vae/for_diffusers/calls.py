"""Encoding and decoding on the engine, with the arguments and the results of diffusers' methods."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, warn_the_caller
from ...notices import warning
from ...tiling.graph.span import whole
from ..families.layout import Layout
from ..network import Network
from ..sources.latents import Latents
from ..sources.pixels import Pixels
from ..sources.source import needs_gradient
from .classes import can_encode
from .snapshot import Snapshot


def unsupported_argument(layout: Layout, values: Tensor, options: Mapping[str, Any]) -> str | None:
    """Describe, as a clause, an argument for which the engine would not give diffusers' result, or return None."""
    if layout.takes_noise and needs_gradient(values):
        return "a gradient must pass through the diffusion decoder"
    if (steps := options.get("num_inference_steps") or 1) != 1:
        return f"num_inference_steps is {steps}, not 1"
    timesteps = options.get("temb")
    if timesteps is not None and layout.timestep_conditioned:
        if needs_gradient(timesteps):
            return "temb requires a gradient"
        if timesteps.min() < 0 or timesteps.max() > 1:
            return "temb lies outside [0, 1]"
    return None


def moments(vae: Any, engine: Snapshot, x: Tensor) -> Tensor:
    """Encode clips [B, C, F, H, W] to the mean and the log-variance of their latents, [B, 2 * channels, t, h, w]."""
    layout = replace(engine.layout, moments=True)
    clips = _fitted(vae, layout, x).movedim(1, 4)
    result = engine.run(_RaggedPixels(layout, clips.detach()), clips, vae.tiling)
    mean = result[:, : engine.latent_channels]
    log_variance = result[:, engine.latent_channels :]  # LTX has one variance for all channels
    return torch.cat([mean, log_variance.expand_as(mean)], dim=1)


def _fitted(vae: Any, layout: Layout, x: Tensor) -> Tensor:
    """Drop the frames past the last whole group. Where diffusers' code would fail, warn, and crop ragged sides too."""
    if x.ndim != 5 or 0 in x.shape:
        raise InputError(f"The clip has the shape {list(x.shape)}.", "Give [batch, channels, frames, height, width].")
    _, channels, frames, height, width = x.shape
    extra_frames = (frames - 1) % layout.time_ratio
    extra_rows = height % layout.space_ratio
    extra_columns = width % layout.space_ratio
    if not (extra_frames or extra_rows or extra_columns):
        return x
    x = x[:, :, : frames - extra_frames]
    short_frames = min(frames, 1 + layout.time_ratio + extra_frames)  # whole groups after the first tell nothing new
    if can_encode(vae, (1, channels, short_frames, height, width)):
        return x
    if min(height, width) < layout.space_ratio:
        raise InputError(f"The clip is {width} x {height} pixels.", f"Give at least {layout.space_ratio} a side.")
    top = extra_rows // 2
    left = extra_columns // 2
    x = x[..., top : top + height - extra_rows, left : left + width - extra_columns]
    frame_rule = f"{layout.time_ratio}n + 1 frames, and " if layout.has_time_axis else ""
    cut = warning(
        f"The clip was cut from {frames} frames of {width} x {height} pixels to {x.shape[2]} of {x.shape[4]} x "
        f"{x.shape[3]}: this VAE takes {frame_rule}sides that are multiples of {layout.space_ratio}.",
        "Resize or pad the clip to keep all of it.",
    )
    warn_the_caller([cut])
    return x


class _RaggedPixels(Pixels):
    """Clips that go through the encoder at their own size, so that each strided layer rounds it as in diffusers."""

    def __init__(self, layout: Layout, clips: Tensor) -> None:
        super().__init__(layout, clips, extra_pixels="pad")
        size = self.graph.sizes[0][0], self.height, self.width
        net = Network(size, layout.input_channels, self.graph.cells_per_unit)
        layout.encoder(net)
        self.graph = net.graph
        self.box = whole(net.graph.sizes[-1])


def sample(vae: Any, engine: Snapshot, z: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Decode latents [B, C, t, h, w] to clips [B, C, F, H, W]."""
    layout = engine.layout
    layout = replace(
        layout,
        causal=layout.causal or bool(options.get("causal")),  # diffusers reads False as it reads None
        output_channels=layout.output_channels * layout.output_scale**2,  # it leaves an upscaling head unshuffled
        output_scale=1,
    )
    noise = _pixel_noise(layout, z, options.get("generator")) if layout.takes_noise else None
    clips = []
    for timestep, latents in _by_timestep(z, options.get("temb") if layout.timestep_conditioned else None):
        conditioning = engine.conditioning(timestep, noise_scale=0)  # the pipeline has mixed its noise in already
        clips.append(engine.run(Latents(layout, latents.detach(), conditioning, noise=noise), latents, vae.tiling))
    result = clips[0] if len(clips) == 1 else torch.cat(clips)
    if not layout.diffusers_clamps:
        return result
    return result.clamp(-1, 1) if result.requires_grad else result.clamp_(-1, 1)


def _by_timestep(z: Tensor, timesteps: Tensor | None) -> list[tuple[float | None, Tensor]]:
    """Split a batch into the runs of neighbouring items that have the same timestep."""
    if timesteps is None:
        return [(None, z)]
    values = timesteps.flatten().expand(len(z)).tolist()
    runs = [(value, len(list(items))) for value, items in itertools.groupby(values)]
    parts = z.split([item_count for _, item_count in runs])
    return [(value, part) for (value, _), part in zip(runs, parts, strict=True)]


def _pixel_noise(layout: Layout, z: Tensor, generator: Any) -> Tensor:
    """Draw the noise [B, C, F, H, W] that diffusers' untiled decoder draws from this generator."""
    from diffusers.utils.torch_utils import randn_tensor

    if z.ndim != 5:
        raise InputError(f"The latent has the shape {list(z.shape)}.", "Give [batch, channels, frames, height, width].")
    batch, _, frames, height, width = z.shape
    size = layout.pixel_frames(frames), height * layout.space_ratio, width * layout.space_ratio
    return randn_tensor((batch, layout.output_channels, *size), generator, z.device, z.dtype)
