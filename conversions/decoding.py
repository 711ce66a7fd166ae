"""From a latent file to a video file."""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from ..errors import InputError
from ..media.formats import FORMATS, format_of
from ..media.latents import read_latent
from ..media.recording import cache_in, record
from ..media.sound_file import SoundFile
from ..media.team import Team, joined
from ..tiling.running.executor import Progress
from ..tiling.settings import Tiling
from ..vae.decoding import Latents
from ..vae.filming import Filming, encoding_for
from ..vae.part import Crop
from ..vae.source import warned
from ..vae.video_vae import OnPlan, VideoVAE
from .output import check_not_an_input, check_video_replaceable, is_pipe
from .result import FileResult


def decode_file(
    vae: VideoVAE,
    latent: str | os.PathLike[str],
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
    """Decode a latent file to a video or to numbered pictures, a few frames at a time. A call that was stopped resumes.

    The output's name picks the format. `audio` is a file whose sound tracks and timecode are taken over.
    `latent_values` defaults to what the file says, else "raw". With `across_ranks`, torchrun's ranks share the work.
    """
    latent, output, audio = Path(latent), Path(output), None if audio is None else Path(audio)
    check_not_an_input(output, latent, audio)
    format = (format or "h264") if is_pipe(output) else format_of(output, format)
    stored, conditioning = read_latent(latent, key, rescale), vae.conditioning(timestep, noise_scale, seed)
    values = latent_values or stored.facts.latent_values or "raw"
    source = Latents(vae.layout, stored.samples, conditioning, frames, None, crop, stored.facts, values)
    source.note_unused(timestep is not None or noise_scale is not None, seed != 0)
    source.warnings += stored.doubts(values_given=latent_values is not None)
    if stored.audio is not None:
        source.warnings.append("The latent's audio part is left out: decode it in ComfyUI, with the audio VAE.")
    encoding = encoding_for(source, frame_rate, quality, format)
    count, start, sound = source.batch * source.frames, source.box[0].start / encoding.rate, None
    if audio and FORMATS[format].is_sequence:
        source.warnings.append(f"Numbered pictures hold no sound, so that of {audio.name} is left out.")
    elif audio:
        began, rate = stored.facts.start_seconds or Fraction(0), stored.facts.frame_rate or encoding.rate
        in_source = began + source.box[0].start / rate, began + (source.box[0].stop - 1) / rate
        sound = SoundFile(audio, encoding, in_source, start, count / encoding.rate)
        source.notes, source.warnings = source.notes + sound.notes, source.warnings + sound.warnings
    source.warnings += check_video_replaceable(output, FORMATS[format], first_number, count)

    with joined(vae.device) if across_ranks else nullcontext(Team()) as team:
        if team.size > 1 and tiling and tiling.temporal_overlap is not None:
            raise InputError("temporal_overlap cannot be shared among ranks, as each decodes a part. Leave it at -1.")
        filming = Filming(
            warned(source),
            encoding,
            lambda part, sink: vae.job(part, sink, tiling),
            lambda slab: slab[0].add_(1).div_(2),
            *((progress, on_plan) if team.rank == 0 else ()),
        )
        film = filming.film() if team.size == 1 else filming.shared_film()
        record(
            output,
            film,
            _cache_for(output),
            sound,
            team=team,
            on_resume=on_resume if team.rank == 0 else None,
            first_number=first_number,
        )
    _, _, height, width, _ = source.output_shape
    facts = replace(stored.facts, frames=count, width=width, height=height, frame_rate=encoding.rate)
    return FileResult(output, facts, tuple(stored.samples.shape), filming.job.plan)


def _cache_for(output: Path) -> Path:
    if is_pipe(output):
        return cache_in(Path(tempfile.gettempdir()), str(output))
    return cache_in(output.resolve().parent, output.resolve().name)
