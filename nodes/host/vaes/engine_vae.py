"""From a ComfyUI `VAE` to a job of the engine.

It has the same attributes as a stock `VAE`, and reads them at each call. So what other packs set, before or after it
was made, is honoured. Where the engine would not give the stock result, `obstacle` says why.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from ....errors import InputError
from ....media.reading.footage import Footage
from ....notices import warning
from ....pixel_range import to_unit_range_
from ....tiling.settings import Tiling
from ....vae.families.layout import Layout
from ....vae.families.tiny.graphs import with_scaling
from ....vae.jobs.job import Job
from ....vae.jobs.memory_provider import MemoryProvider
from ....vae.loading import DTYPES
from ....vae.network import Conditioning
from ....vae.sources.latents import Latents
from ....vae.sources.pixels import Pixels
from ....vae.sources.source import Sink, Source, needs_gradient
from .. import changes, folders
from ..jobs import running_job
from ..reporting.obstacle import Obstacle
from . import network_calls, stock_network
from .managed_model import ManagedModel
from .memory import ComfyMemory
from .model_view import NO_LAYERS


class EngineVAE(comfy.sd.VAE):
    """Makes sources with `latents` and `pixels`, and plans them with `job`. Our own nodes need no more than that."""

    tiling = Tiling()
    latent_scaling = "auto"
    kernels = "auto"
    file_name = ""  # of an adopted model. Without it, the result is ComfyUI's even if its loader has guessed wrong
    layers_were_requested = False  # another pack has looked for layers in our loader's model

    @property
    def model(self) -> Any:
        """The network itself, never a view of it."""
        return vars(self)["first_stage_model"]

    @property
    def is_adopted(self) -> bool:
        """Whether the model is another loader's, of whose weights the engine has a copy."""
        return not isinstance(self.model, ManagedModel)

    @property
    def layout(self) -> Layout:
        layout = stock_network.layout_of(self.model, self.file_name) if self.is_adopted else self.model.vae.layout
        return with_scaling(layout, self.latent_scaling)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The VAE's precision, unless another node has set one on its patcher."""
        patches = getattr(self.patcher, "object_patches", {})
        return patches.get(changes.COMPUTE_DTYPE) or self.vae_dtype

    @property
    def settings(self) -> Tiling:
        """This VAE's own tiling settings, over those of the job's switch."""
        return self.tiling.with_defaults_from(running_job.switch().tiling)

    @property
    def engine_patcher(self) -> Any:
        """The patcher of the weights that the engine reads, which are our copy if the model is adopted."""
        if self.is_adopted:
            return stock_network.patcher_of_copy(self.model, self.device, self.compute_dtype)
        return self.patcher

    def obstacle(self, verb: str, values: Any = None) -> Obstacle | None:
        """Return why the engine would not give what the stock `decode` or `encode` gives for these values."""
        if found := self._network_obstacle(verb, values):
            return found
        if changes.is_replaced(self.model, verb):
            return Obstacle.from_another_node(f"replaced its network's {verb}")
        if (self.latent_dim == 3) != self.layout.latent_format.has_frames:
            return Obstacle(f"it is set up as {'a video' if self.latent_dim == 3 else 'an image'} VAE")
        if verb == "encode" and getattr(self, "format_encoded", None):
            return Obstacle("its latents are reformatted after encoding")
        if verb == "encode" and isinstance(values, Tensor):
            ratio = self.layout.space_ratio
            crops = getattr(self, "crop_input", True)
            needs_crop = any(side % ratio for side in values.shape[-3:-1])
            if self.spacial_compression_encode() != ratio or (
                needs_crop and not crops and self.layout.stock.takes_ragged_sides
            ):
                return Obstacle.from_another_node("changed how it crops")
        return None

    def _network_obstacle(self, verb: str, values: Any) -> Obstacle | None:
        """Return why the engine cannot stand in for an adopted network, whatever the VAE around it does."""
        if not self.is_adopted:
            return None
        if found := stock_network.obstacle(self.model, self.patcher, verb):
            return found
        if isinstance(values, Tensor) and needs_gradient(values):
            return Obstacle("its input requires a gradient")
        if self.compute_dtype not in DTYPES.values():
            return Obstacle(f"it runs in {self.compute_dtype}")
        return None

    def processed(self, pixels: Tensor) -> Tensor:
        """Pass the engine's pixels [B, F, H, W, C] through `process_output`, in place where that allows."""
        process = self.process_output
        if self.layout.stock.takes_unit_range:
            as_images_(pixels, clamped=False)
        elif changes.is_stock(process):
            return as_images_(pixels)  # the stock function goes over the whole clip three times
        result = process(pixels.movedim(4, 1))
        return pixels if result is None else result.movedim(1, 4)

    def _conditioning(self) -> Conditioning:
        """Return the timestep, noise scale and seed of a decode, with any that other packs have set."""
        return network_calls.conditioning(self.layout, self.model, getattr(self, "seed", None) or 0)

    def latents(self, latent: Tensor, conditioning: Conditioning | None = None, **options: Any) -> Latents:
        """Return the source of a decode. `options` go to `Latents`."""
        return Latents(self.layout, latent, conditioning or self._conditioning(), **options)

    def pixels(self, clip: Tensor | Footage, **options: Any) -> Pixels:
        """Return the source of an encode. `options` go to `Pixels`.

        A tensor is one clip [F, H, W, C], or several. Footage is read in pieces, unless another pack's code must see
        it first.
        """
        layout = self.layout
        custom_input = not changes.is_stock(self.process_input)
        custom_crop = not changes.is_stock(self.vae_encode_crop_pixels)
        custom_alpha = getattr(self, "pad_channel_value", 1) != 1 and clip.shape[-1] < layout.input_channels
        is_customised = custom_input or custom_crop or custom_alpha
        frames_are_stills = getattr(self, "not_video", False) and layout.has_time_axis  # an image VAE takes them so
        if isinstance(clip, Footage) and not (is_customised or frames_are_stills):
            return Pixels(layout, clip, **options).with_file_facts(clip.facts, clip.notices)

        pixels = as_image(clip)
        clips = as_clips(pixels, frames_are_stills)
        if is_customised or pixels.shape[-1] < min(3, layout.input_channels):
            clips = self.vae_encode_crop_pixels(clips.flatten(0, 1)).unflatten(0, (len(clips), -1))
        if custom_input:
            clips = self.process_input(clips.movedim(4, 1)).movedim(1, 4)
        unit_range = not custom_input or layout.stock.takes_unit_range
        source = Pixels(layout, clips[..., :4], unit_range=unit_range, **options)

        was_cropped = clips.shape[2:4] != pixels.shape[-3:-1]
        if was_cropped and options.get("extra_pixels") == "pad":
            source.notices.append(
                warning("extra_pixels = pad is ignored: with another node's changes, the VAE crops first.")
            )
        if isinstance(clip, Footage):
            source.with_file_facts(clip.facts, clip.notices)
            source.notices.append(warning("Another node changed how this VAE reads pixels, so all are held."))
        return source

    def job(
        self,
        source: Source,
        tiling: Tiling,
        sink: Sink | None = None,
        at_most: bool = False,
        provider: Callable[[Any, torch.device], MemoryProvider] | None = None,
    ) -> Job:
        """Load the weights and plan a job. What `tiling` leaves automatic comes from this VAE's own settings.

        With `at_most`, the tile sizes are only upper limits. `provider` is called with the patcher and the device.
        """
        self._note_ignored_changes(source)
        patcher = self.engine_patcher
        device = torch.device(self.device)
        if provider:
            memory = provider(patcher, device)
        else:
            memory = ComfyMemory(patcher, device, self.model if self.is_adopted else None)
        kernels = running_job.switch().kernels if self.kernels == "auto" else self.kernels
        video_vae = replace(
            patcher.model.vae, layout=source.layout, device=device, dtype=self.compute_dtype, kernels=kernels
        )
        if sink is None:
            file_folders = folders.for_frames() if source.verb == "decode" else ()
            sink = Sink(self.output_device, self.vae_output_dtype(), folders=file_folders)
        if tiling.temporal_overlap and source.layout.why_no_overlap:
            tiling = replace(tiling, temporal_overlap=0)  # it is ignored, so it conflicts with no tile_frames
        return video_vae.job(source, sink, tiling.with_defaults_from(self.settings), memory, at_most)

    def _note_ignored_changes(self, source: Source) -> None:
        """Add a warning to the source if another node has tried to change the layers of our loader's model.

        Such a change has no effect, because that model has no code of its own to hand over to.
        """
        if self.is_adopted:
            return
        change = changes.change_in_patcher(self.patcher, source.verb, weights_too=False)
        if not change:
            change = changes.change_in_network(self.model, source.verb, {})
        if change:
            source.why_inexact = f"another node {change}, to no effect"
        if change or self.layers_were_requested:
            source.notices.append(warning(NO_LAYERS))


def as_clips(pixels: Tensor, frames_are_stills: bool) -> Tensor:
    """View pixels as [B, F, H, W, C]. An IMAGE is one clip, or with `frames_are_stills` a batch of one-frame clips."""
    if pixels.ndim not in (4, 5):
        raise InputError(f"The pixels have the shape {list(pixels.shape)}. Give [frames, height, width, channels].")
    if pixels.ndim == 5:
        return pixels
    return pixels[:, None] if frames_are_stills else pixels[None]


def as_image(clip: Tensor | Footage) -> Tensor:
    """Read all frames of footage into an IMAGE. A tensor is returned as it is."""
    return clip if isinstance(clip, Tensor) else to_unit_range_(clip.frames(0, clip.shape[0]))


def as_images_(pixels: Tensor, clamped: bool = True) -> Tensor:
    """Map pixels [B, F, H, W, C] from [-1, 1] to [0, 1] in place. It goes frame by frame, as they may lie in a file."""
    for clip in pixels:
        for frame in clip:
            to_unit_range_(frame)
            if clamped:
                frame.clamp_(0, 1)
    return pixels
