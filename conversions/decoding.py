"""From a latent to a video file."""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from torch import Tensor, nn

from ..errors import InputError, warn_the_caller
from ..media.formats import format_of
from ..media.latent_files.facts import ClipFacts
from ..media.latent_files.latent_file import TENSOR
from ..notices import Notice, warning
from ..pixel_range import to_unit_range_
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.for_diffusers.adapter import as_video_vae
from ..vae.jobs.job import Job, OnPlan
from ..vae.sources.latents import Latents
from ..vae.sources.source import Sink, Source
from ..vae.sources.wanted_box import Crop
from ..vae.video_vae import VideoVAE
from .frames import Callbacks, DecodedFrames
from .latents import LatentFile, read_latent
from .output import check_not_an_input, is_pipe
from .ranks import Ranks, joined_ranks
from .recording import Listeners
from .result import FileResult
from .to_video import VideoConversion, VideoOutput


def decode_file(
    vae: VideoVAE | nn.Module,
    latent: str | os.PathLike[str] | Tensor | LatentFile,
    output: str | os.PathLike[str],
    tiling: Tiling | None = None,
    *,
    format: str | None = None,
    quality: str = "high",
    frame_rate: float | Fraction = 0,
    audio: str | os.PathLike[str] | None = None,
    first_number: int = 1,
    key: str | None = None,
    latent_values: str | None = None,
    rescale: bool = True,
    timestep: float | None = None,
    noise_scale: float | None = None,
    seed: int = 0,
    frames: int | slice | None = None,
    crop: Crop | None = None,
    across_ranks: bool = False,
    progress: Progress | None = None,
    on_plan: OnPlan | None = None,
    on_resume: Callable[[str], None] | None = None,
) -> FileResult:
    """Decode a latent to a video or to numbered pictures, a few frames at a time. A call that was stopped resumes.

    `vae` comes from `load` or `for_diffusers`. `latent` is a file, or a tensor such as the VAE's `decode` takes.
    The output's name picks the format. `audio` is a file whose sound tracks and timecode are taken over.
    `latent_values` defaults to what the file says, else "raw". With `across_ranks`, torchrun's ranks share the work.
    """
    output = Path(output)
    audio = None if audio is None else Path(audio)
    check_not_an_input(output, Path(latent) if isinstance(latent, str | os.PathLike) else None, audio)
    video_output = VideoOutput(
        path=output,
        parts_parent=Path(tempfile.gettempdir()) if is_pipe(output) else output.resolve().parent,
        format=(format or "h264") if is_pipe(output) else format_of(output, format),
        quality=quality,
        frame_rate=frame_rate,
        first_number=first_number,
        audio=audio,
    )

    stored = _as_latent_file(latent, key, rescale)
    tiling = tiling or getattr(vae, "tiling", None)
    vae = as_video_vae(vae, "decode", with_statistics=latent_values is not None or not isinstance(latent, Tensor))
    stored = stored.for_a_vae(vae.latent_channels)
    conditioning = vae.conditioning(timestep, noise_scale, seed)
    values = latent_values or stored.facts.latent_values or "raw"
    source = Latents(vae.layout, stored.samples, conditioning, frames, None, crop, stored.facts, values)
    source.note_unused(timestep is not None or noise_scale is not None, seed != 0)
    source.notices += stored.assumptions(values_given=latent_values is not None)
    if stored.audio is not None:
        source.notices.append(warning("The latent's audio part is left out: decode it in ComfyUI, with the audio VAE."))

    with joined_ranks(vae.device) if across_ranks else nullcontext(Ranks()) as ranks:
        if ranks.size > 1 and tiling and tiling.temporal_overlap is not None:
            raise InputError("temporal_overlap cannot be shared among ranks, as each decodes a part. Leave it at -1.")
        is_first_rank = ranks.rank == 0  # the other ranks report nothing
        callbacks = Callbacks(progress, on_plan) if is_first_rank else Callbacks()
        decoded = DecodedFrames(source, _Decoder(vae, tiling), callbacks)
        conversion = VideoConversion(decoded, video_output)
        warn_the_caller(source.notices)
        discarded: list[Notice] = []
        listeners = Listeners(on_notice=discarded.append)
        if on_resume and is_first_rank:
            listeners = listeners._replace(on_resume=on_resume)
        try:
            conversion.run(listeners, ranks)
        finally:
            warn_the_caller(discarded)

    _, _, height, width, _ = source.output_shape
    rate = conversion.encoding.rate
    facts = replace(stored.facts, frames=conversion.frame_count, width=width, height=height, frame_rate=rate)
    plan = decoded.job.plan
    return FileResult(output, facts, tuple(stored.samples.shape), plan.with_notices(*plan.notices, *discarded))


def _as_latent_file(latent: object, key: str | None, rescale: bool) -> LatentFile:
    """Read a latent from its path, or take one that is in memory already."""
    if isinstance(latent, LatentFile):
        return latent
    if isinstance(latent, Tensor):
        return LatentFile(latent.detach(), ClipFacts(), None, TENSOR, rescaled=False)
    if not isinstance(latent, str | os.PathLike):
        raise InputError(f"The latent is a {type(latent).__name__}.", "Give a tensor, or the path of a latent file.")
    return read_latent(latent, key, rescale)


@dataclass(frozen=True)
class _Decoder:
    """The `Decoder` for a `VideoVAE`."""

    vae: VideoVAE
    tiling: Tiling | None
    is_repeatable: bool = True

    def job(self, source: Source, sink: Sink) -> Job:
        return self.vae.job(source, sink, self.tiling)

    def to_images(self, pixels: Tensor, clamped: bool) -> Tensor:
        """Convert the pixels in place, without clamping: a format that holds only [0, 1] clamps as it is written."""
        return to_unit_range_(pixels).flatten(0, 1)
