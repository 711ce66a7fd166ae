"""The loaded model, as Python users see it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import InputError, check_choice, warn_the_caller
from ..tiling.planning.plan import Plan
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from .families.layout import Layout
from .families.tiny.graphs import with_scaling
from .jobs.differentiable import DifferentiableJob, wants_gradient
from .jobs.job import Compute, Job, OnPlan
from .jobs.memory_provider import MemoryProvider
from .live import LiveDecoder, LiveEncoder
from .network import Conditioning
from .sources.latents import Latents, placeholder
from .sources.pixels import FrameReader, Pixels
from .sources.source import Sink, Source
from .sources.wanted_box import Crop
from .weights import Weights

LATENT_SCALINGS = ("auto", "raw", "normalised")
KERNEL_SETTINGS = ("auto", "plain")
_HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class VideoVAE:
    """A loaded VAE that encodes and decodes in tiles. It holds no settings: tiling and noise belong to a call.

    Results come back on the input's device and in its dtype, wherever the tiles run. `progress(done, total)` is
    called after each tile, and may raise to cancel. `on_plan(plan)` is called before the first tile, and again if
    memory runs out and a smaller plan takes over.
    """

    layout: Layout
    weights: Weights = field(repr=False)
    device: torch.device  # where tiles run
    dtype: torch.dtype
    kernels: str = "auto"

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

    def job(
        self,
        source: Source,
        sink: Sink | None = None,
        tiling: Tiling | None = None,
        provider: MemoryProvider | None = None,
        at_most: bool = False,
    ) -> Job:
        """Make a job and plan it. The methods below, the nodes and the commands all go through this.

        With `at_most`, the tile sizes are only upper limits.
        """
        provider = provider or MemoryProvider(self.device)
        return Job(self._compute, source, sink or Sink(), tiling or Tiling(), provider, at_most)

    @property
    def _compute(self) -> Compute:
        return Compute(self.weights, self.device, self.dtype, self.kernels != "plain")

    def _result(
        self,
        source: Source,
        tracked: Tensor | None,
        tiling: Tiling | None,
        progress: Progress | None,
        on_plan: OnPlan | None,
    ) -> Tensor:
        """Return a source's whole result as [B, C, T, H, W]. Autograd can go back through it to `tracked`, if any."""
        if tracked is None:
            return self.job(source, Sink(), tiling).run(progress, on_plan).movedim(4, 1)
        job = DifferentiableJob(self._compute, source, tiling or Tiling(), progress, on_plan)
        return job.run_recorded(tracked).movedim(4, 1)

    def encode(
        self,
        x: Tensor,
        tiling: Tiling | None = None,
        *,
        extra_frames: str = "trim",
        progress: Progress | None = None,
        on_plan: OnPlan | None = None,
        extra_pixels: str = "crop",
        latent_values: str = "raw",
        differentiable: bool = False,
    ) -> Tensor:
        """Encode clips [B, 3, F, H, W] in [-1, 1] to latents [B, C, t, h, w], with the values of ComfyUI's LATENT.

        Frames past the last whole group are dropped with a warning ("trim"), filled up ("pad"; then decode with
        `frames=F`), or refused ("error"). Ragged sides are cut around the centre ("crop") or filled up ("pad"; then
        decode with `crop=(0, 0, W, H)`). `latent_values="normalised"` gives what the diffusion model sees.
        With `differentiable`, autograd can go back through the result to `x`, within the same memory limits.
        """
        clips = _channels_last_clips(x)
        tracked = clips if differentiable and wants_gradient(self.weights, x) else None
        values = clips if tracked is None else clips.detach()
        source = Pixels(self.layout, values, extra_frames, extra_pixels, latent_values)
        warn_the_caller(source.notices)
        return self._result(source, tracked, tiling, progress, on_plan)

    def encode_stream(
        self,
        reader: FrameReader,
        tiling: Tiling | None = None,
        *,
        extra_frames: str = "trim",
        progress: Progress | None = None,
        on_plan: OnPlan | None = None,
        extra_pixels: str = "crop",
        latent_values: str = "raw",
    ) -> Iterator[Tensor]:
        """Encode as `encode` does, but read in pieces, and yield float32 [1, C, t, h, w] on the CPU, in order."""
        source = Pixels(self.layout, reader, extra_frames, extra_pixels, latent_values)
        warn_the_caller(source.notices)
        return _channels_first(self.job(source, Sink(stream=True), tiling).stream(progress, on_plan))

    def decode(
        self,
        z: Tensor,
        tiling: Tiling | None = None,
        *,
        timestep: float | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        frames: int | slice | None = None,
        progress: Progress | None = None,
        on_plan: OnPlan | None = None,
        noise: Tensor | None = None,
        crop: Crop | None = None,
        latent_values: str = "raw",
        differentiable: bool = False,
    ) -> Tensor:
        """Decode latents [B, C, t, h, w] to clips [B, 3, F, H, W] in about [-1, 1], unclamped.

        `frames` is a slice of the frames, or a number of them from the start, and `crop` is (x, y, width, height) in
        pixels. Only what that part needs is computed. For a diffusion decoder, `noise` [B, 3, F, H, W] replaces the
        seeded noise. With `differentiable`, autograd can go back through the result to `z`, within the same memory
        limits.
        """
        conditioning = self.conditioning(timestep, noise_scale, seed)
        tracked = z if differentiable and wants_gradient(self.weights, z, noise) else None
        values = z if tracked is None else z.detach()
        source = Latents(self.layout, values, conditioning, frames, noise, crop, latent_values=latent_values)
        warn_the_caller(source.notices)
        return self._result(source, tracked, tiling, progress, on_plan)

    def decode_stream(
        self,
        z: Tensor,
        tiling: Tiling | None = None,
        *,
        timestep: float | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        frames: int | slice | None = None,
        progress: Progress | None = None,
        on_plan: OnPlan | None = None,
        noise: Tensor | None = None,
        crop: Crop | None = None,
        latent_values: str = "raw",
    ) -> Iterator[Tensor]:
        """Decode as `decode` does, but yield [B, 3, f, H, W] in order, so that memory does not grow with the clip."""
        conditioning = self.conditioning(timestep, noise_scale, seed)
        source = Latents(self.layout, z, conditioning, frames, noise, crop, latent_values=latent_values)
        warn_the_caller(source.notices)
        return _channels_first(self.job(source, Sink(stream=True), tiling).stream(progress, on_plan))

    def live_decoder(
        self,
        tiling: Tiling | None = None,
        *,
        timestep: float | None = None,
        noise_scale: float | None = None,
        seed: int = 0,
        on_plan: OnPlan | None = None,
        crop: Crop | None = None,
        latent_values: str = "raw",
    ) -> LiveDecoder:
        """Open a decode of latents that arrive a few frames at a time. Use it in a `with` block.

        `push(block)` returns the frames that are now final, and `finish()` the rest. Joined, they equal `decode`.
        """
        conditioning = self.conditioning(timestep, noise_scale, seed)
        return LiveDecoder(self._compute, self.layout, tiling or Tiling(), on_plan, conditioning, crop, latent_values)

    def live_encoder(
        self,
        tiling: Tiling | None = None,
        *,
        extra_frames: str = "trim",
        on_plan: OnPlan | None = None,
        extra_pixels: str = "crop",
        latent_values: str = "raw",
    ) -> LiveEncoder:
        """Open an encode of frames that arrive a few at a time. It is used as `live_decoder` is."""
        tiling = tiling or Tiling()
        return LiveEncoder(self._compute, self.layout, tiling, on_plan, extra_frames, extra_pixels, latent_values)

    def plan_decode(
        self,
        shape: Sequence[int],
        tiling: Tiling | None = None,
        *,
        stream: bool = False,
        frames: int | slice | None = None,
        crop: Crop | None = None,
    ) -> Plan:
        """Return what `decode`, or `decode_stream`, would do with a float32 latent of this shape in host memory."""
        source = Latents(self.layout, placeholder(shape), self.conditioning(), frames, crop=crop)
        return self.job(source, Sink(_HOST, stream=stream), tiling).plan

    def plan_encode(
        self,
        shape: Sequence[int],
        tiling: Tiling | None = None,
        *,
        extra_frames: str = "trim",
        extra_pixels: str = "crop",
    ) -> Plan:
        """Return what `encode` would do with a float32 clip of this shape in host memory."""
        source = Pixels(self.layout, _channels_last_clips(placeholder(shape)), extra_frames, extra_pixels)
        return self.job(source, Sink(_HOST), tiling).plan

    def conditioning(
        self, timestep: float | None = None, noise_scale: float | None = None, seed: int = 0
    ) -> Conditioning:
        """Return the conditioning for a decode, with the config's values for those that are not given."""
        defaults = self.layout.conditioning
        return Conditioning(
            defaults.timestep if timestep is None else timestep,
            defaults.noise_scale if noise_scale is None else noise_scale,
            seed,
        )

    def with_scaling(self, latent_scaling: str) -> "VideoVAE":
        """Return a VAE with the same weights that takes "raw" or "normalised" latents.

        Only a tiny VAE for Wan or HunyuanVideo leaves that choice open.
        """
        check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
        return self if latent_scaling == "auto" else replace(self, layout=with_scaling(self.layout, latent_scaling))


def _channels_last_clips(x: Tensor) -> Tensor:
    """Check the user's clips [B, C, F, H, W], and return a view of them as [B, F, H, W, C]."""
    if not isinstance(x, Tensor) or x.ndim != 5 or not x.is_floating_point():
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"The clip must be a float tensor [batch, 3, frames, height, width] in [-1, 1], not {found}.")
    return x.movedim(1, 4)


def _channels_first(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
    for slab in slabs:
        yield slab.movedim(4, 1)
