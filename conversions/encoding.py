"""From a video file to a latent file."""

import os
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

from torch import nn

from ..errors import InputError, warn_the_caller
from ..media.latent_files.facts import ClipFacts
from ..media.latent_files.latent_file import write_slabs
from ..media.latent_files.origin import path_digest
from ..media.reading.colour import Colour
from ..media.reading.footage import Selection, footage_of
from ..media.sequences import listed
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.for_diffusers.adapter import as_video_vae
from ..vae.jobs.job import OnPlan
from ..vae.sources.pixels import Pixels
from ..vae.sources.source import Sink, check_size
from ..vae.video_vae import VideoVAE
from .output import check_not_an_input, guarded
from .result import FileResult


def encode_file(
    vae: VideoVAE | nn.Module,
    video: str | os.PathLike[str],
    output: str | os.PathLike[str],
    tiling: Tiling | None = None,
    *,
    first_frame: int = 0,
    frame_count: int = 0,
    width: int = 0,
    height: int = 0,
    frame_rate: float | Fraction = 0,
    extra_frames: str = "trim",
    extra_pixels: str = "crop",
    latent_values: str = "raw",
    colour_matrix: str | None = None,
    colour_range: str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    on_plan: OnPlan | None = None,
) -> FileResult:
    """Encode a video, or numbered pictures such as shot_%04d.png, to a .latent file, a few frames at a time.

    The keywords are the inputs of Tiled Encode Video. `metadata` is stored beside the clip's facts.
    """
    clip = listed(video)
    video = Path(video)
    output = Path(output)
    metadata = metadata or {}
    selection = Selection.to_be_encoded(extra_pixels, first_frame, frame_count, width, height, frame_rate)
    check_not_an_input(output, video)
    _check_metadata(metadata)
    tiling = tiling or getattr(vae, "tiling", None)
    vae = as_video_vae(vae, "encode")
    with footage_of(clip, selection, check_size, Colour.checked(colour_matrix, colour_range)) as footage:
        source = Pixels(vae.layout, footage, extra_frames, extra_pixels, latent_values)
        source.with_file_facts(footage.facts, footage.notices)
        warn_the_caller(source.notices)
        job = vae.job(source, Sink(stream=True), tiling)
        batch, frames, *sides, channels = source.output_shape
        is_image = frames == 1 and not vae.layout.latent_format.has_frames
        shape = (batch, channels, *sides) if is_image else (batch, channels, frames, *sides)
        slabs = (slab.movedim(4, 1) for slab in job.stream(progress, on_plan))
        stored = {**metadata, **source.facts.as_metadata(), "source": path_digest(video)}
        with guarded(output, None):
            write_slabs(output, shape, slabs, stored)
    return FileResult(output, source.facts, shape, job.plan)


def _check_metadata(metadata: Mapping[str, str]) -> None:
    """Raise unless the caller's metadata holds only strings, under keys that the clip's facts do not use."""
    if not all(isinstance(key, str) and isinstance(value, str) for key, value in metadata.items()):
        raise InputError("metadata must map strings to strings. Convert its values with str.")
    if taken := metadata.keys() & ClipFacts.__dataclass_fields__.keys():
        raise InputError(f"metadata has the key {min(taken)!r}, which is one of the clip's facts. Rename it.")
