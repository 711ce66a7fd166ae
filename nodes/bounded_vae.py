"""A ComfyUI `VAE` that runs the engine behind every method, so that stock nodes stay within its budget."""

import copy
import logging
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor

from ..errors import InputError
from ..tiling.settings import Tiling
from ..vae.decoding import Latents, placeholder
from ..vae.encoding import Pixels
from ..vae.job import Job
from ..vae.network import Conditioning
from ..vae.source import Sink, Source
from ..vae.video_vae import VideoVAE
from . import versions
from .latents import video_part
from .lending import ComfyLender, Estimator, Patcher
from .managed_model import ManagedModel
from .rescue import rescuing


class BoundedVAE(comfy.sd.VAE):
    """Shallow copies share the weights, and each has its own `tiling`, `latent_scaling` and `kernels`."""

    def __init__(self, model: ManagedModel) -> None:
        vae, layout = model.vae, model.vae.layout
        # The one state dict that sets each ComfyUI version's defaults without building a network.
        super().__init__(sd={"pixel_space_vae": torch.tensor(1.0)}, device=vae.device, dtype=vae.dtype)
        self.first_stage_model = model
        self.patcher = Patcher(model, vae.device, management.vae_offload_device())
        self.size = None
        self.disable_offload = True  # ComfyUI cannot cast our layers one by one, so it must load them all
        self.tiling, self.latent_scaling, self.kernels = Tiling(), "auto", vae.kernels
        self.stock: Any = None  # the stock VAE that the weights were copied from
        self.file_config: Any = None

        time, space, picture = layout.time_ratio, layout.space_ratio, layout.space_ratio * layout.output_scale
        self.latent_dim, self.latent_channels = 3, layout.latent_channels
        self.output_channels, self.conv_out_channels = layout.input_channels, layout.output_channels
        self.pad_channel_value = 1.0
        self.working_dtypes = list(layout.dtypes)
        self.downscale_ratio = (lambda frames: max(0, (frames + time - 1) // time), space, space)
        self.upscale_ratio = (lambda frames: max(0, frames * time - time + 1), picture, picture)
        self.downscale_index_formula, self.upscale_index_formula = (time, space, space), (time, picture, picture)
        self.process_output = to_unit_range
        del self.memory_used_decode, self.memory_used_encode  # the base class's estimates would hide the methods

    @property
    def engine(self) -> VideoVAE:
        vae = replace(self.first_stage_model.vae, device=self.device, dtype=self.vae_dtype, kernels=self.kernels)
        return vae.with_scaling(self.latent_scaling)

    def clone(self) -> "BoundedVAE":
        return copy.copy(self)

    def get_sd(self) -> dict[str, Tensor]:
        tensors = self.engine.weights.plain_tensors()
        implied = {name: torch.tensor(value) for name, value in self.engine.layout.implied_tensors().items()}
        return implied | tensors

    def memory_used_decode(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self._estimate_bytes(self.latents(placeholder(shape)))

    def memory_used_encode(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self._estimate_bytes(self.pixels(placeholder(shape).movedim(1, -1)))

    def _estimate_bytes(self, source: Source) -> int:
        sink = Sink(self.output_device, versions.output_dtype())
        return self.engine.job(source, sink, self.tiling, Estimator(self.patcher, self.device)).plan.working_bytes

    def decode(self, samples_in: Any, vae_options: Any = None) -> Tensor:
        return self.decode_tiled(samples_in)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        return self.encode_tiled(pixel_samples)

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
        with rescuing({"samples": samples}):
            sides = [side * self.engine.space_ratio for side in (tile_x, tile_y) if side]
            job = self._job_below(self.latents(video_part(samples)), tile_t, sides)
            return to_unit_range(job.run(versions.progress()))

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
        source = self.pixels(pixel_samples)
        for loss in source.losses:
            logging.warning("Tiled Video VAE: %s", loss)
        frames = tile_t and max(1, tile_t // self.engine.time_ratio)
        job = self._job_below(source, frames, [side for side in (tile_x, tile_y) if side])
        return job.run(versions.progress()).movedim(4, 1)

    def latents(self, latent: Tensor, conditioning: Conditioning | None = None, frames: int | None = None) -> Latents:
        conditioning = conditioning or self.first_stage_model.conditioning(getattr(self, "seed", None) or 0)
        return Latents(self.engine.layout, latent, conditioning, frames)

    def pixels(self, pixels: Tensor, extra_frames: str = "trim") -> Pixels:
        """`pixels` is one clip [F, H, W, C], or several."""
        if pixels.ndim not in (4, 5):
            raise InputError(f"The pixels have the shape {list(pixels.shape)}. Give [frames, height, width, channels].")
        clips = (pixels[None] if pixels.ndim == 4 else pixels).detach()
        return Pixels(self.engine.layout, clips, extra_frames, unit_range=True)

    def job(self, source: Source, tiling: Tiling, sink: Sink | None = None, at_most: bool = False) -> Job:
        """Load the weights and plan. What `tiling` leaves automatic comes from this VAE's own."""
        lender = ComfyLender(self.patcher, self.device, self.stock and self.stock.patcher)
        sink = sink or Sink(self.output_device, versions.output_dtype())
        return self.engine.job(source, sink, tiling.over(self.tiling), lender, at_most)

    def _job_below(self, source: Source, frames: int | None, sides: list[int]) -> Job:
        def least(*limits: int | None) -> int | None:
            return min(filter(None, limits), default=None)

        limits = Tiling(None, least(frames, self.tiling.tile_frames), least(*sides, self.tiling.tile_size))
        return self.job(source, limits, at_most=bool(frames or sides))


def to_unit_range(pixels: Tensor) -> Tensor:
    """In place, and returned: versions of ComfyUI rely on either."""
    return pixels.add_(1).div_(2).clamp_(0, 1)
