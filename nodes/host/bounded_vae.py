"""A ComfyUI `VAE` that runs the engine behind every method, so that stock nodes stay within its budget.

It has the same attributes as a stock `VAE`, and reads them at each call. So what other packs set, before or after it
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
from . import changes, folders, handover, network_calls, reports, running_job, stock_network, versions
from .latents import in_stock_shape, video_part
from .managed_model import ManagedModel
from .memory import ComfyMemory, FreeMemoryOnly, MemoryForEstimates
from .model_view import NO_LAYERS, model_behind, view_of
from .obstacle import Obstacle
from .progress import Bar
from .report import Report
from .rescue import Rescue


def _memory_estimator(verb: str) -> property:
    """Make the property `memory_used_decode` or `memory_used_encode`.

    Its value is our own estimating function, unless stock code will run or another pack has set a function of its own.
    """
    name = f"memory_used_{verb}"

    def get_estimator(vae: "BoundedVAE") -> Callable[..., int]:
        stored = vars(vae)[name]
        if changes.is_stock(stored) and not vae.obstacle(verb):
            return functools.partial(vae._working_bytes, verb)
        return stored

    def set_estimator(vae: "BoundedVAE", estimator: Callable[..., int]) -> None:
        vae.__dict__[name] = estimator

    return property(get_estimator, set_estimator)


class _HoldsView:
    """Keeps the view of the model in a slot, outside `__dict__`, so that no copy of the VAE takes it along."""

    __slots__ = ("_view",)
    _view: Any


class BoundedVAE(_HoldsView, comfy.sd.VAE):
    """A `VAE` that tiles within a memory budget. Shallow copies share the weights, and each has its own settings."""

    tiling = Tiling()
    latent_scaling = "auto"
    kernels = "auto"
    own_call: Callable[[], Tensor] | None = None  # the stock call that this object was made to answer
    has_known_network = True  # else every call is handed over, and the VAE is wrapped only to report on it
    file_name = (
        ""  # of an adopted model. Where it is left out, the result is ComfyUI's even if its loader has guessed wrong
    )
    file_config: Any = None  # the config of the file that our loader read
    layers_were_requested = False  # another pack has looked for layers in our loader's model
    memory_used_decode = _memory_estimator("decode")
    memory_used_encode = _memory_estimator("encode")

    def __getstate__(self) -> dict[str, Any]:
        """Leave the view's slot out of copies."""
        return self.__dict__

    def sharing_attributes(self, kind: type = comfy.sd.VAE) -> Any:
        """Return an object that has the methods of the class `kind`, and shares this VAE's `__dict__`."""
        other: Any = object.__new__(kind)
        other.__dict__ = vars(self)
        return other

    def clone(self) -> "BoundedVAE":
        result = copy.copy(self)
        result.patcher = self.patcher.clone()
        return result

    @property
    def model(self) -> Any:
        """The network itself, never a view of it."""
        return vars(self)["first_stage_model"]

    @property
    def first_stage_model(self) -> Any:
        """The network as other packs get it: a view whose `decode` and `encode` tile, if its class is stock or ours."""
        if not (self.has_known_network and isinstance(self.model, nn.Module) and changes.is_stock(type(self.model))):
            return self.model
        if model_behind(getattr(self, "_view", None)) is not self.model:
            # The view must not hold `self`: with that cycle, the weights would wait for a garbage collection.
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
        layout = stock_network.layout_of(self.model, self.file_name) if self.is_adopted else self.model.vae.layout
        return layout if self.latent_scaling == "auto" else layout.with_scaling(self.latent_scaling)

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

    def get_sd(self) -> dict[str, Tensor]:
        """Return the state dict in the form that ComfyUI's loader reads."""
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
        if (self.latent_dim == 3) != self.layout.latent_format.has_frames:
            return Obstacle(f"it is set up as {'a video' if self.latent_dim == 3 else 'an image'} VAE")
        if verb == "encode" and getattr(self, "format_encoded", None):
            return Obstacle("its latents are reformatted after encoding")
        if verb == "encode" and isinstance(values, Tensor):
            ratio = self.layout.space_ratio
            crops = getattr(self, "crop_input", True)
            needs_crop = any(side % ratio for side in values.shape[-3:-1])
            if self.spacial_compression_encode() != ratio or (
                needs_crop and not crops and self.layout.stock_takes_ragged_sides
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

    def decode(self, samples_in: Any, vae_options: Any = None) -> Tensor:
        with Rescue(running_job.node_run().whole_of({"samples": samples_in})) as rescue:
            latent = video_part(samples_in)
            handover.note_call("decode", latent)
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
        """Decode in tiles of at most these sizes, which are in latent cells. The overlaps are ignored."""
        with Rescue(running_job.node_run().whole_of({"samples": samples})) as rescue:
            latent = video_part(samples)
            handover.note_call("decode", latent)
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
        """Encode in tiles of at most these sizes, which are in pixels and frames. The overlaps are ignored."""
        if obstacle := self.obstacle("encode", pixel_samples):
            return self._by_stock(obstacle, "encode_tiled", pixel_samples, tile_x, tile_y, overlap, tile_t, overlap_t)
        latent_frames = max(1, tile_t // self.layout.time_ratio) if tile_t else None
        sides = [side for side in (tile_x, tile_y) if side]
        return self._encode(pixel_samples, latent_frames, sides)

    def as_network(self, verb: str, values: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        """Run a call that another pack has made on `first_stage_model.decode` or `.encode`."""
        if self.file_name:  # the caller scales its latents for the network as ComfyUI has built it
            as_built = copy.copy(self)
            as_built.file_name = ""
            return as_built.as_network(verb, values, arguments, options)
        handover.note_call(verb, values)
        obstacle = self._network_obstacle(verb, values)
        if not obstacle and self.is_adopted and (arguments or options.keys() - {"output_buffer", "device"}):
            obstacle = Obstacle("it was given options")
        if obstacle:
            own_code = functools.partial(getattr(type(self.model), verb), self.model, values, *arguments, **options)
            return self._handed_over(verb, obstacle, values, own_code)
        sink = Sink(folders=folders.for_frames() if verb == "decode" else ())
        make_job = functools.partial(self.job, tiling=Tiling(), sink=sink, provider=FreeMemoryOnly)
        if verb == "encode":
            return network_calls.encode(self.layout, make_job, values).to(options.get("device") or values.device)
        pixels = network_calls.decode(self.layout, make_job, values, self._conditioning())
        pixels = self._unshuffled_if_adopted(pixels.movedim(1, -1)).movedim(-1, 1)
        output_buffer = options.get("output_buffer")
        return pixels if output_buffer is None else output_buffer.copy_(pixels)

    def _by_stock(self, obstacle: Obstacle, method: str, values: Tensor, *arguments: Any) -> Tensor:
        """Run the stock `VAE`'s method on this VAE's attributes."""
        verb = method.removesuffix("_tiled")
        if verb == "decode" and not self.has_known_network:
            handover.refuse_a_clip_for_an_image_vae(self, values)
        own_code = functools.partial(getattr(comfy.sd.VAE, method), self.sharing_attributes(), values, *arguments)
        return self._handed_over(verb, obstacle, values, own_code)

    def _handed_over(self, verb: str, obstacle: Obstacle, values: Tensor, own_code: Callable[[], Tensor]) -> Tensor:
        """Warn of the obstacle on the running node, run the VAE's own code, and show its figures there too."""
        if not handover.is_forbidden(self):
            reports.tell(obstacle.warning)
        result, call = handover.hand_over(self, verb, obstacle, values, self.own_call or own_code)
        reports.show_on_running_node(Report(calls=[call]))
        return result

    def _decode(self, latent: Tensor, tile_frames: int | None, tile_sides: list[int], rescue: Rescue) -> Tensor:
        job = self._job_for_a_stock_node(self.latents(latent), tile_frames, tile_sides)
        rescue.save_if_risky(job)
        clips = self.processed(self._unshuffled_if_adopted(network_calls.run_and_report(job, Bar())))
        return clips if job.source.layout.latent_format.has_frames else clips.flatten(0, 1)

    @reports.errors_for_the_editor()
    def _encode(self, pixels: Tensor, tile_frames: int | None, tile_sides: list[int]) -> Tensor:
        job = self._job_for_a_stock_node(self.pixels(pixels), tile_frames, tile_sides)
        return in_stock_shape(network_calls.run_and_report(job, Bar()).movedim(4, 1), job.source.layout)

    def _unshuffled_if_adopted(self, pixels: Tensor) -> Tensor:
        """Undo the pixel shuffle of an adopted VAE with a 2x head, in pixels [B, F, H, W, C].

        ComfyUI does not shuffle such a head's channels, and the nodes that are made for it expect that.
        """
        scale = self.layout.output_scale if self.is_adopted else 1
        return einops.rearrange(pixels, "... (h y) (w x) c -> ... h w (c y x)", y=scale, x=scale)

    def processed(self, pixels: Tensor) -> Tensor:
        """Pass the engine's pixels [B, F, H, W, C] through `process_output`, in place where that allows."""
        process = self.process_output
        if self.layout.stock_takes_unit_range:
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
        clips = _as_clips(pixels, frames_are_stills)
        if is_customised or pixels.shape[-1] < min(3, layout.input_channels):
            clips = self.vae_encode_crop_pixels(clips.flatten(0, 1)).unflatten(0, (len(clips), -1))
        if custom_input:
            clips = self.process_input(clips.movedim(4, 1)).movedim(1, 4)
        unit_range = not custom_input or layout.stock_takes_unit_range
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
            sink = Sink(self.output_device, versions.output_dtype(self), folders=file_folders)
        if tiling.temporal_overlap and source.overlap(tiling.temporal_overlap)[0] is None:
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

    def _job_for_a_stock_node(self, source: Source, tile_frames: int | None, tile_sides: list[int]) -> Job:
        """Plan with a stock node's tile sizes as upper limits.

        `tile_frames` is in latent frames, and `tile_sides` are in pixels.
        """
        limits = Tiling(
            tile_frames=_lowest_limit(tile_frames, self.settings.tile_frames),
            tile_size=_lowest_limit(*tile_sides, self.settings.tile_size),
        )
        return self.job(source, limits, at_most=bool(tile_frames or tile_sides))

    def _working_bytes(self, verb: str, shape: torch.Size, dtype: torch.dtype) -> int:
        """Estimate the working memory for an input of this shape. ComfyUI passes `dtype`, which is not needed."""
        values = placeholder(shape)
        source = self.latents(values) if verb == "decode" else network_calls.pixels(self.layout, values)
        return self.job(source, Tiling(), provider=MemoryForEstimates).plan.working_bytes


def _lowest_limit(*limits: int | None) -> int | None:
    """Return the lowest of the limits that are set, or None if all are None or 0."""
    return min((limit for limit in limits if limit), default=None)


def _as_clips(pixels: Tensor, frames_are_stills: bool) -> Tensor:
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


def to_clamped_image(pixels: Tensor) -> Tensor:
    """Map pixels from [-1, 1] to [0, 1] and clamp them.

    It works in place and also returns the tensor, because some versions of ComfyUI rely on one and some on the other.
    """
    return to_unit_range_(pixels).clamp_(0, 1)
