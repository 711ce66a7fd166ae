"""A ComfyUI `VAE` that runs the engine behind every method, so that stock nodes stay within its budget."""

import copy
import logging
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import torch
from torch import Tensor

from ..tiling.errors import InputError
from ..tiling.plan import Plan, Tiling
from ..vae.decoding import DecodeJob, placeholder
from ..vae.encoding import EncodeJob
from ..vae.families.ltx import MULTIPLIER
from ..vae.job import Job
from ..vae.network import Conditioning
from ..vae.video_vae import VideoVAE
from . import host, memory
from .host_model import HostModel
from .latents import rescuing, video_part


class BoundedVAE(comfy.sd.VAE):
    """Shallow copies share the weights, and each has its own `tiling` and `latent_scaling`."""

    def __init__(self, model: HostModel) -> None:
        vae, layout = model.vae, model.vae.layout
        # The one state dict that sets each host version's defaults without building a network.
        super().__init__(sd={"pixel_space_vae": torch.tensor(1.0)}, device=vae.device, dtype=vae.dtype)
        self.first_stage_model = model
        self.patcher = comfy.model_patcher.ModelPatcher(model, vae.device, management.vae_offload_device())
        self.size = None
        self.disable_offload = True  # the host cannot cast our layers one by one, so it must load them all
        self.tiling, self.latent_scaling = Tiling(), "auto"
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
        vae = replace(self.first_stage_model.vae, device=self.device, dtype=self.vae_dtype)
        return vae.with_scaling(self.latent_scaling)

    def clone(self) -> "BoundedVAE":
        return copy.copy(self)

    def get_sd(self) -> dict[str, Tensor]:
        tensors = self.engine.weights.plain_tensors()
        if self.engine.timestep_conditioned:
            tensors.setdefault(MULTIPLIER, torch.tensor(1000.0))  # the stock loader would leave it uninitialised
        return tensors

    def memory_used_decode(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self._estimate_bytes(self.decode_job(placeholder(shape)))

    def memory_used_encode(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self._estimate_bytes(self.encode_job(placeholder(shape).movedim(1, -1)))

    def _estimate_bytes(self, job: Job) -> int:
        """Callers ask before they load, to learn what to evict, so what is free now does not count."""
        return job.plan(self.tiling, memory.empty_card_bytes(self.patcher, self.device)).working_bytes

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
            job = self.decode_job(video_part(samples))
            return to_unit_range(job.run(self._plan_below(job, tile_t, sides), host.progress()))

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
        job = self.encode_job(pixel_samples)
        for loss in job.losses:
            logging.warning("Tiled Video VAE: %s", loss)
        frames = tile_t and max(1, tile_t // self.engine.time_ratio)
        plan = self._plan_below(job, frames, [side for side in (tile_x, tile_y) if side])
        return job.run(plan, host.progress()).movedim(4, 1).contiguous()

    def decode_job(self, latent: Tensor, conditioning: Conditioning | None = None, **options: Any) -> DecodeJob:
        conditioning = conditioning or self.first_stage_model.conditioning(getattr(self, "seed", None) or 0)
        options = {"device": self.output_device, "dtype": host.output_dtype(), **options}
        return DecodeJob(self.engine, latent, conditioning, **options)

    def encode_job(self, pixels: Tensor, extra_frames: str = "trim") -> EncodeJob:
        """`pixels` is one clip [F, H, W, C], or several."""
        if pixels.ndim not in (4, 5):
            raise InputError(f"The pixels have the shape {list(pixels.shape)}. Give [frames, height, width, channels].")
        clips = (pixels[None] if pixels.ndim == 4 else pixels).detach()
        device, dtype = self.output_device, host.output_dtype()
        return EncodeJob(self.engine, clips, extra_frames, unit_range=True, device=device, dtype=dtype)

    def plan(self, job: Job, tiling: Tiling, at_most: bool = False) -> Plan:
        """Load the weights and plan. What `tiling` leaves automatic comes from this VAE's own."""
        if self.stock is not None:
            memory.unload(self.stock.patcher)
        return memory.load_and_plan(job, tiling.over(self.tiling), self.patcher, at_most)

    def _plan_below(self, job: Job, frames: int | None, sides: list[int]) -> Plan:
        def least(*limits: int | None) -> int | None:
            return min(filter(None, limits), default=None)

        limits = Tiling(None, least(frames, self.tiling.tile_frames), least(*sides, self.tiling.tile_size))
        return self.plan(job, limits, at_most=bool(frames or sides))


def to_unit_range(pixels: Tensor) -> Tensor:
    """In place, and returned: hosts rely on either."""
    return pixels.add_(1).div_(2).clamp_(0, 1)
