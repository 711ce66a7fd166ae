"""The loaded model, as Python users see it."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..tiling.errors import InputError
from ..tiling.executor import Progress
from ..tiling.plan import Plan, Tiling
from .decoding import DecodeJob, placeholder
from .encoding import EncodeJob, FrameReader
from .families.layout import Layout
from .families.tiny import TinyLayout
from .network import Conditioning
from .weights import Weights

LATENT_SCALINGS = ("auto", "raw", "normalised")
_HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class VideoVAE:
    """It holds no settings: tiling and noise belong to a call.

    Results come back on the input's device and in its dtype, wherever the tiles run. `progress(done, total)` is
    called after each tile, and may raise to cancel.
    """

    layout: Layout
    weights: Weights = field(repr=False)
    device: torch.device  # where tiles run
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.layout.name

    @property
    def latent_channels(self) -> int:
        return self.layout.latent_channels

    @property
    def time_ratio(self) -> int:
        return self.layout.time_ratio

    @property
    def space_ratio(self) -> int:
        return self.layout.space_ratio

    @property
    def timestep_conditioned(self) -> bool:
        """Whether decoding uses `timestep`, `noise_scale` and `seed`."""
        return self.layout.timestep_conditioned

    def encode(
        self, x: Tensor, tiling: Tiling | None = None, *, extra_frames: str = "trim", progress: Progress | None = None
    ) -> Tensor:
        """[B, 3, F, H, W] in [-1, 1] to [B, C, t, h, w], the values of ComfyUI's LATENT.

        Frames past the last whole group are dropped with a warning ("trim"), filled up ("pad"; then decode with
        `frames=F`), or refused ("error").
        """
        job = _warned(EncodeJob(self, _channels_last_clips(x), extra_frames))
        return job.run(job.plan(tiling or Tiling()), progress).movedim(4, 1).contiguous()

    def encode_stream(
        self,
        reader: FrameReader,
        tiling: Tiling | None = None,
        *,
        extra_frames: str = "trim",
        progress: Progress | None = None,
    ) -> Iterator[Tensor]:
        """Like `encode`, for a clip that is read in pieces. Yields float32 [1, C, t, h, w] on the CPU, in order."""
        job = _warned(EncodeJob(self, reader, extra_frames))
        return _channels_first(job.stream(job.plan(tiling or Tiling()), progress))

    def decode(
        self,
        z: Tensor,
        tiling: Tiling | None = None,
        *,
        timestep: float | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        frames: int | None = None,
        progress: Progress | None = None,
    ) -> Tensor:
        """[B, C, t, h, w] to [B, 3, F, H, W] in about [-1, 1], unclamped. `frames` keeps only the first so many."""
        job = DecodeJob(self, z, self.conditioning(timestep, noise_scale, seed), frames=frames)
        return job.run(job.plan(tiling or Tiling()), progress).movedim(4, 1)

    def decode_stream(
        self,
        z: Tensor,
        tiling: Tiling | None = None,
        *,
        timestep: float | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        frames: int | None = None,
        progress: Progress | None = None,
    ) -> Iterator[Tensor]:
        """Like `decode`, but yields [B, 3, f, H, W] in order, so that memory does not grow with the clip."""
        job = DecodeJob(self, z, self.conditioning(timestep, noise_scale, seed), frames=frames, stream=True)
        return _channels_first(job.stream(job.plan(tiling or Tiling()), progress))

    def plan_decode(self, shape: Sequence[int], tiling: Tiling | None = None, *, stream: bool = False) -> Plan:
        """What `decode`, or `decode_stream`, would do with a float32 latent of this shape in host memory."""
        job = DecodeJob(self, placeholder(shape), self.conditioning(), stream=stream, device=_HOST)
        return job.plan(tiling or Tiling())

    def plan_encode(self, shape: Sequence[int], tiling: Tiling | None = None, *, extra_frames: str = "trim") -> Plan:
        """What `encode` would do with a float32 clip of this shape in host memory."""
        job = EncodeJob(self, _channels_last_clips(placeholder(shape)), extra_frames, device=_HOST)
        return job.plan(tiling or Tiling())

    def conditioning(
        self, timestep: float | None = None, noise_scale: float | None = None, seed: int = 0
    ) -> Conditioning:
        """With the config's values for those not given."""
        defaults = self.layout.conditioning
        return Conditioning(
            defaults.timestep if timestep is None else timestep,
            defaults.noise_scale if noise_scale is None else noise_scale,
            seed,
        )

    def with_scaling(self, latent_scaling: str) -> "VideoVAE":
        """The same weights, taking "raw" or "normalised" latents. Only a tiny Wan VAE leaves that open."""
        if latent_scaling not in LATENT_SCALINGS:
            raise InputError(f"latent_scaling is {latent_scaling!r}. Use one of {', '.join(LATENT_SCALINGS)}.")
        if latent_scaling == "auto":
            return self
        if isinstance(self.layout, TinyLayout) and self.layout.has_statistics:
            return replace(self, layout=self.layout.with_scaling(latent_scaling, "as set by latent_scaling"))
        notes = dict.fromkeys(
            (*self.layout.assumptions, "latent_scaling is ignored: it applies to tiny Wan VAEs only.")
        )
        return replace(self, layout=replace(self.layout, assumptions=tuple(notes)))


def _channels_last_clips(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.ndim != 5 or not x.is_floating_point():
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"The clip must be a float tensor [batch, 3, frames, height, width] in [-1, 1], not {found}.")
    return x.detach().movedim(1, 4)


def _channels_first(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
    for slab in slabs:
        yield slab.movedim(4, 1)


def _warned(job: EncodeJob) -> EncodeJob:
    for loss in job.losses:
        warnings.warn(loss, stacklevel=3)
    return job
