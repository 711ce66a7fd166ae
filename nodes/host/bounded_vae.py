"""A ComfyUI `VAE` that runs the engine behind every method, so that stock nodes stay within its budget.

It has the very attributes of a stock `VAE`, and reads them at each call. So what other packs set, before or after it
was made, is honoured. Where the engine would not give the stock result, `obstacle` says why, and stock code runs.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.sd
import einops
import torch
from torch import Tensor, nn

from ...errors import InputError
from ...media.footage import Footage
from ...notices import warning
from ...pixel_range import to_unit_range_
from ...tiling.settings import Tiling
from ...vae.decoding import Latents, placeholder
from ...vae.encoding import Pixels
from ...vae.families.layout import Layout
from ...vae.job import Job
from ...vae.loading import DTYPES
from ...vae.memory_provider import MemoryProvider
from ...vae.network import Conditioning
from ...vae.source import Sink, Source, needs_gradient
from . import changes, network_calls, reports, stock_network, versions
from .latents import video_part
from .managed_model import ManagedModel
from .memory import ComfyMemory, MemoryAsItIs, MemoryForEstimates
from .model_view import NO_LAYERS, model_behind, view_of
from .obstacle import Obstacle
from .progress import Bar
from .rescue import Rescue


def _estimate(verb: str) -> property:
    """`memory_used_decode` or `memory_used_encode`: ours, unless stock code will run or a pack has set its own."""
    name = f"memory_used_{verb}"

    def get(vae: "BoundedVAE") -> Callable[..., int]:
        given = vars(vae)[name]
        return (
            functools.partial(vae._working_bytes, verb) if changes.is_stock(given) and not vae.obstacle(verb) else given
        )

    return property(get, lambda vae, value: vars(vae).update({name: value}))


class _HoldsView:
    __slots__ = ("_view",)  # outside the attributes, so that no copy takes it along
    _view: Any


class BoundedVAE(_HoldsView, comfy.sd.VAE):
    """Shallow copies share the weights, and each has its own settings."""

    tiling, latent_scaling, kernels = Tiling(), "auto", "auto"
    file_config: Any = None
    searched = False  # another pack has looked for layers in our loader's model
    memory_used_decode, memory_used_encode = _estimate("decode"), _estimate("encode")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def sharing_attributes(self, kind: type = comfy.sd.VAE) -> Any:
        """The same VAE with the methods of `kind`."""
        other: Any = object.__new__(kind)
        other.__dict__ = vars(self)
        return other

    def clone(self) -> "BoundedVAE":
        result = copy.copy(self)
        result.patcher = self.patcher.clone()
        return result

    @property
    def model(self) -> Any:
        return vars(self)["first_stage_model"]

    @property
    def first_stage_model(self) -> Any:
        if not (isinstance(self.model, nn.Module) and changes.is_stock(type(self.model))):
            return self.model
        if model_behind(getattr(self, "_view", None)) is not self.model:
            # Not `self`: with a cycle the weights would wait for a garbage collection.
            self._view = view_of(self.model, self.sharing_attributes(BoundedVAE))
        return self._view

    @first_stage_model.setter
    def first_stage_model(self, model: Any) -> None:
        self.__dict__["first_stage_model"] = model_behind(model)

    @property
    def is_adopted(self) -> bool:
        """Whether the model is another loader's, of whose weights the engine has a copy."""
        return not isinstance(self.model, ManagedModel)

    @property
    def layout(self) -> Layout:
        layout = stock_network.layout_of(self.model) if self.is_adopted else self.model.vae.layout
        return layout if self.latent_scaling == "auto" else layout.with_scaling(self.latent_scaling)

    @property
    def engine_patcher(self) -> Any:
        return stock_network.copy_of(self.model, self.device, self.vae_dtype) if self.is_adopted else self.patcher

    def get_sd(self) -> dict[str, Tensor]:
        if self.is_adopted:
            return dict(self.model.state_dict())
        implied = {name: torch.tensor(value) for name, value in self.layout.implied_tensors().items()}
        return implied | self.model.vae.weights.plain_tensors()

    def obstacle(self, verb: str, values: Any = None) -> Obstacle | None:
        """Return why the engine would not give what the stock `decode` or `encode` gives for these values."""
        if found := self._network_obstacle(verb, values):
            return found
        if changes.is_replaced(self.model, verb):
            return Obstacle.from_another_node(f"replaced its network's {verb}")
        if self.latent_dim != 3:
            return Obstacle("it is set up as an image VAE")
        if verb == "encode" and getattr(self, "format_encoded", None):
            return Obstacle("its latents are reformatted after encoding")
        if verb == "encode" and isinstance(values, Tensor):
            ratio = self.layout.space_ratio
            cropped = getattr(self, "crop_input", True) or not any(side % ratio for side in values.shape[-3:-1])
            if self.spacial_compression_encode() != ratio or not cropped:
                return Obstacle.from_another_node("changed how it crops")
        return None

    def _network_obstacle(self, verb: str, values: Any) -> Obstacle | None:
        if not self.is_adopted:
            return None
        if found := stock_network.obstacle(self.model, self.patcher, verb):
            return found
        if isinstance(values, Tensor) and needs_gradient(values):
            return Obstacle("its input requires a gradient")
        if self.vae_dtype not in DTYPES.values():
            return Obstacle(f"it runs in {self.vae_dtype}")
        return None

    def decode(self, samples_in: Any, vae_options: Any = None) -> Tensor:
        with Rescue({"samples": samples_in}) as rescue:
            latent = video_part(samples_in)
            if obstacle := self.obstacle("decode", latent):
                return self._by_stock(obstacle, "decode", latent, vae_options or {})
            if vae_options:
                return self._by_stock(Obstacle("it was given vae_options"), "decode", latent, vae_options)
            return self._decode(latent, None, [], rescue)

    def decode_tiled(
        self,
        samples: Any,
        tile_x: int | None = None,
        tile_y: int | None = None,
        overlap: int | None = None,
        tile_t: int | None = None,
        overlap_t: int | None = None,
    ) -> Tensor:
        """Sizes are in latent cells, and are upper limits. Nothing overlaps."""
        with Rescue({"samples": samples}) as rescue:
            latent = video_part(samples)
            if obstacle := self.obstacle("decode", latent):
                return self._by_stock(obstacle, "decode_tiled", latent, tile_x, tile_y, overlap, tile_t, overlap_t)
            sides = [side * self.layout.space_ratio for side in (tile_x, tile_y) if side]
            return self._decode(latent, tile_t, sides, rescue)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        if obstacle := self.obstacle("encode", pixel_samples):
            return self._by_stock(obstacle, "encode", pixel_samples)
        return self._encode(pixel_samples, None, [])

    def encode_tiled(
        self,
        pixel_samples: Tensor,
        tile_x: int | None = None,
        tile_y: int | None = None,
        overlap: int | None = None,
        tile_t: int | None = None,
        overlap_t: int | None = None,
    ) -> Tensor:
        """Sizes are in pixels and frames, and are upper limits. Nothing overlaps."""
        if obstacle := self.obstacle("encode", pixel_samples):
            return self._by_stock(obstacle, "encode_tiled", pixel_samples, tile_x, tile_y, overlap, tile_t, overlap_t)
        frames = max(1, tile_t // self.layout.time_ratio) if tile_t else None
        return self._encode(pixel_samples, frames, [side for side in (tile_x, tile_y) if side])

    def as_network(self, verb: str, values: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        """Run a call that another pack has made on `first_stage_model.decode` or `.encode`."""
        obstacle = self._network_obstacle(verb, values)
        if not obstacle and self.is_adopted and (arguments or options.keys() - {"output_buffer", "device"}):
            obstacle = Obstacle("it was given options")
        if obstacle:
            reports.tell(obstacle.warning)
            return getattr(type(self.model), verb)(self.model, values, *arguments, **options)
        job = functools.partial(self.job, tiling=Tiling(), sink=Sink(), provider=MemoryAsItIs)
        if verb == "encode":
            return network_calls.encode(self.layout, job, values).to(options.get("device") or values.device)
        pixels = network_calls.decode(self.layout, job, values, self._conditioning())
        pixels = self._as_stock_leaves_them(pixels.movedim(1, 4)).movedim(4, 1)
        return pixels if options.get("output_buffer") is None else options["output_buffer"].copy_(pixels)

    def _by_stock(self, obstacle: Obstacle, method: str, *arguments: Any) -> Tensor:
        reports.tell(obstacle.warning)
        return getattr(comfy.sd.VAE, method)(self.sharing_attributes(), *arguments)

    def _decode(self, latent: Tensor, tile_frames: int | None, tile_sides: list[int], rescue: Rescue) -> Tensor:
        job = self._job_for_a_stock_node(self.latents(latent), tile_frames, tile_sides)
        rescue.save_if_risky(job)
        bar = Bar()
        return self.processed(self._as_stock_leaves_them(job.run(bar, on_frame=bar.show)))

    @reports.errors_for_the_editor()
    def _encode(self, pixels: Tensor, tile_frames: int | None, tile_sides: list[int]) -> Tensor:
        return self._job_for_a_stock_node(self.pixels(pixels), tile_frames, tile_sides).run(Bar()).movedim(4, 1)

    def _as_stock_leaves_them(self, pixels: Tensor) -> Tensor:
        """ComfyUI does not shuffle a 2x head's channels, and the nodes that are made for it expect that."""
        scale = self.layout.output_scale if self.is_adopted else 1
        return einops.rearrange(pixels, "b f (h y) (w x) c -> b f h w (c y x)", y=scale, x=scale)

    def processed(self, pixels: Tensor) -> Tensor:
        """From the engine's [B, F, H, W, C] through `process_output`, in place where that allows."""
        process = self.process_output
        if self.layout.stock_takes_unit_range:
            to_unit_range_(pixels)
        elif changes.is_stock(process):
            process = to_clamped_image  # older versions' makes two copies
        result = process(pixels.movedim(4, 1))
        return pixels if result is None else result.movedim(1, 4)

    def _conditioning(self) -> Conditioning:
        return network_calls.conditioning(self.layout, self.model, getattr(self, "seed", None) or 0)

    def latents(self, latent: Tensor, conditioning: Conditioning | None = None, **part: Any) -> Latents:
        return Latents(self.layout, latent, conditioning or self._conditioning(), **part)

    def pixels(self, clip: Tensor | Footage, **fitting: Any) -> Pixels:
        """A tensor is one clip [F, H, W, C], or several. Footage is read in pieces, unless another pack's code is to
        see it first."""
        own_input, own_crop = (not changes.is_stock(each) for each in (self.process_input, self.vae_encode_crop_pixels))
        own_alpha = getattr(self, "pad_channel_value", 1) != 1 and clip.shape[-1] < self.layout.input_channels
        if isinstance(clip, Footage) and not (own_input or own_crop or own_alpha or getattr(self, "not_video", False)):
            return Pixels(self.layout, clip, **fitting).taken_from(clip.facts, clip.notices)
        pixels = as_image(clip)
        if pixels.ndim not in (4, 5):
            raise InputError(f"The pixels have the shape {list(pixels.shape)}. Give [frames, height, width, channels].")
        layout, channels = self.layout, pixels.shape[-1]
        clips = pixels if pixels.ndim == 5 else pixels[:, None] if getattr(self, "not_video", False) else pixels[None]
        if own_input or own_crop or own_alpha or channels < min(3, layout.input_channels):
            clips = self.vae_encode_crop_pixels(clips.flatten(0, 1)).unflatten(0, (len(clips), -1))
        if own_input:
            clips = self.process_input(clips.movedim(4, 1)).movedim(1, 4)
        source = Pixels(layout, clips[..., :4], unit_range=not own_input or layout.stock_takes_unit_range, **fitting)
        if clips.shape[2:4] != pixels.shape[-3:-1] and fitting.get("extra_pixels") == "pad":
            source.notices.append(
                warning("extra_pixels = pad is ignored: with another node's changes, the VAE crops first.")
            )
        if isinstance(clip, Footage):
            source.taken_from(clip.facts, clip.notices)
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
        """Load the weights and plan. What `tiling` leaves automatic comes from this VAE's own."""
        self._note_lost_changes(source)
        patcher, device = self.engine_patcher, torch.device(self.device)
        memory = (
            provider(patcher, device)
            if provider
            else ComfyMemory(patcher, device, self.model if self.is_adopted else None)
        )
        engine = replace(
            patcher.model.vae, layout=source.layout, device=device, dtype=self.vae_dtype, kernels=self.kernels
        )
        sink = sink or Sink(self.output_device, versions.output_dtype(self))
        if tiling.temporal_overlap and source.overlap(tiling.temporal_overlap)[0] is None:
            tiling = replace(tiling, temporal_overlap=0)  # it is ignored, so it conflicts with no tile_frames
        job = engine.job(source, sink, tiling.over(self.tiling), memory, at_most)
        if device.type == "cpu":  # after loading, which applies patches
            patcher.model.drop_stale_preparations()
        return job

    def _note_lost_changes(self, source: Source) -> None:
        """Our loader's model has no code of its own to hand over to."""
        if not self.is_adopted:
            change = changes.change_in_patcher(self.patcher, source.verb, weights_too=False)
            if change := change or changes.change_in_network(self.model, source.verb, {}):
                source.why_inexact = f"another node {change}, to no effect"
            if change or self.searched:
                source.notices.append(warning(NO_LAYERS))

    def _job_for_a_stock_node(self, source: Source, frames: int | None, sides: list[int]) -> Job:
        """Plan with that node's tile sizes as upper limits, and show the plan's warnings on it."""

        def least(*limits: int | None) -> int | None:
            return min(filter(None, limits), default=None)

        limits = Tiling(None, least(frames, self.tiling.tile_frames), least(*sides, self.tiling.tile_size))
        job = self.job(source, limits, at_most=bool(frames or sides))
        reports.tell_warnings(job.plan.notices)
        return job

    def _working_bytes(self, verb: str, shape: torch.Size, dtype: torch.dtype) -> int:
        values = placeholder(shape)
        source = self.latents(values) if verb == "decode" else Pixels(self.layout, values.movedim(1, -1))
        return self.job(source, Tiling(), provider=MemoryForEstimates).plan.working_bytes


def as_image(clip: Tensor | Footage) -> Tensor:
    return clip if isinstance(clip, Tensor) else to_unit_range_(clip.frames(0, clip.shape[0]))


def to_clamped_image(pixels: Tensor) -> Tensor:
    """In place, and returned: versions of ComfyUI rely on either."""
    return to_unit_range_(pixels).clamp_(0, 1)
