"""A ComfyUI `VAE` that runs the engine behind every method, so that stock nodes stay within its budget.

Where the engine would not give the stock result, stock code runs.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import comfy.sd
import einops
import torch
from torch import Tensor, nn

from ....media.latent_files.facts import ClipFacts
from ....pixel_range import to_unit_range_
from ....tiling.settings import Tiling
from ....vae.jobs.job import Job
from ....vae.sources.latents import placeholder
from ....vae.sources.source import Sink, Source
from .. import changes, folders
from ..jobs import running_job
from ..reporting import showing
from ..reporting.obstacle import Obstacle
from ..reporting.progress import Bar
from ..reporting.report import Report
from ..values.latents import in_stock_shape, video_part
from ..values.rescue import Rescue
from . import chunked_decoding, chunked_encoding, handover, network_calls
from .chunked_vae import ChunkedVAE
from .engine_vae import EngineVAE, as_clips
from .memory import FreeMemoryOnly, MemoryForEstimates
from .model_view import model_behind, view_of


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


class BoundedVAE(_HoldsView, EngineVAE):
    """A `VAE` that tiles within a memory budget. Shallow copies share the weights, and each has its own settings."""

    own_call: Callable[[], Tensor] | None = None  # the stock call that this object was made to answer
    has_known_network = True  # else every call is handed over, and the VAE is wrapped only to report on it
    file_config: Any = None  # the config of the file that our loader read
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

    def get_sd(self) -> dict[str, Tensor]:
        """Return the state dict in the form that ComfyUI's loader reads."""
        if self.is_adopted:
            return dict(self.model.state_dict())
        implied = {name: torch.tensor(value) for name, value in self.layout.stock.implied_tensors.items()}
        return implied | self.model.vae.weights.plain_tensors()

    def decode(self, samples_in: Any, vae_options: Any = None) -> Tensor:
        with Rescue(running_job.node_run().whole_of({"samples": samples_in})) as rescue:
            latent = video_part(samples_in)
            handover.note_call("decode", latent)
            obstacle = self.obstacle("decode", latent)
            if not vae_options and (chunked := ChunkedVAE.of(self, obstacle)):
                return self._decode_in_chunks(chunked, latent)
            if obstacle:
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
            obstacle = self.obstacle("decode", latent)
            if chunked := ChunkedVAE.of(self, obstacle):
                return self._decode_in_chunks(chunked, latent)
            if obstacle:
                return self._by_stock(obstacle, "decode_tiled", latent, tile_x, tile_y, overlap, tile_t, overlap_t)
            sides = [side * self.layout.space_ratio for side in (tile_x, tile_y) if side]
            return self._decode(latent, tile_t, sides, rescue)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        obstacle = self.obstacle("encode", pixel_samples)
        if chunked := ChunkedVAE.of(self, obstacle):
            return self._encode_in_chunks(chunked, pixel_samples)
        if obstacle:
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
        obstacle = self.obstacle("encode", pixel_samples)
        if chunked := ChunkedVAE.of(self, obstacle):
            return self._encode_in_chunks(chunked, pixel_samples)
        if obstacle:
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
            showing.tell(obstacle.warning)
        result, call = handover.hand_over(self, verb, obstacle, values, self.own_call or own_code)
        showing.show_on_running_node(Report(calls=[call]))
        return result

    def _decode(self, latent: Tensor, tile_frames: int | None, tile_sides: list[int], rescue: Rescue) -> Tensor:
        job = self._job_for_a_stock_node(self.latents(latent), tile_frames, tile_sides)
        rescue.save_if_risky(job)
        clips = self.processed(self._unshuffled_if_adopted(network_calls.run_and_report(job, Bar())))
        return clips if job.source.layout.latent_format.has_frames else clips.flatten(0, 1)

    @showing.errors_for_the_editor()
    def _encode(self, pixels: Tensor, tile_frames: int | None, tile_sides: list[int]) -> Tensor:
        job = self._job_for_a_stock_node(self.pixels(pixels), tile_frames, tile_sides)
        return in_stock_shape(network_calls.run_and_report(job, Bar()).movedim(4, 1), job.source.layout)

    def _decode_in_chunks(self, chunked: ChunkedVAE, latent: Tensor) -> Tensor:
        latent = chunked_decoding.checked(chunked, latent, ClipFacts())
        clips, report = chunked_decoding.decode(chunked, latent, self.settings.host_gib)
        showing.show_on_running_node(report)
        return clips

    @showing.errors_for_the_editor()
    def _encode_in_chunks(self, chunked: ChunkedVAE, pixels: Tensor) -> Tensor:
        clips = as_clips(pixels, frames_are_stills=getattr(self, "not_video", False))
        latent, _, notices = chunked_encoding.encode(chunked, clips)
        showing.show_warnings_on_running_node(notices)
        showing.show_on_running_node(chunked.report("encode"))
        return latent

    def _unshuffled_if_adopted(self, pixels: Tensor) -> Tensor:
        """Undo the pixel shuffle of an adopted VAE with a 2x head, in pixels [B, F, H, W, C].

        ComfyUI does not shuffle such a head's channels, and the nodes that are made for it expect that.
        """
        scale = self.layout.output_scale if self.is_adopted else 1
        return einops.rearrange(pixels, "... (h y) (w x) c -> ... h w (c y x)", y=scale, x=scale)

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


def to_clamped_image(pixels: Tensor) -> Tensor:
    """Map pixels from [-1, 1] to [0, 1] and clamp them.

    It works in place and also returns the tensor, because some versions of ComfyUI rely on one and some on the other.
    """
    return to_unit_range_(pixels).clamp_(0, 1)
