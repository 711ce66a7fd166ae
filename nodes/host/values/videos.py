"""ComfyUI's VIDEO: reading one in pieces, and making one of a file."""

import functools
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import Input, InputImpl

from ....disk.atomic import replacing
from ....media.formats import Encoding
from ....media.latent_files.facts import ClipFacts
from ....media.rates import checked_rate
from ....media.reading.clip import Clip
from ....media.reading.colour import Colour
from ....media.reading.footage import Footage, Selection, footage_of
from ....media.reading.sound import Sound, read_sound
from ....media.reading.video_reader import VideoReader
from ....media.writing.joining import Piece, join
from ....media.writing.video_writer import write_pictures
from ....notices import Notice, warning
from ....vae.sources.repeated_frames import repeated_frames_in
from ....vae.sources.source import check_size
from .. import versions
from ..reporting.progress import check_cancel

_NO_SOUND = "tiled_video_vae_no_sound"  # a key of an AUDIO
_SILENCE_RATE = 44100
_READ_FROM_A_COPY = warning(
    "This video is more than a range of a file's frames, so it is read from a compressed copy that ComfyUI made.",
    "Leave out the node that changed it to have the file itself read.",
)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yield a new path in ComfyUI's temporary folder, and delete its file afterwards."""
    path = Path(folder_paths.get_temp_directory(), f"tiled_video_vae_{uuid.uuid4().hex}.mp4")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        with suppress(OSError):  # ComfyUI empties the folder itself in the end
            path.unlink()


class _Saved:
    """A saved result in a format that an MP4 cannot hold.

    Our nodes read the file itself. Stock nodes, which would fail on it, get an H.264 copy, which holds any trim.
    """

    def __init__(self, path: Path, encoding: Encoding, copy: Any) -> None:
        self.path = path
        self.encoding = encoding
        self.copy = copy


def viewing_copy(source: Path, encoding: Encoding, metadata: dict[str, str]) -> Path:
    """Write an H.264 copy of a saved result. Like ComfyUI's own previews, it stays until the server starts again."""
    name = source.parent.name if encoding.form.is_sequence else source.name
    path = Path(folder_paths.get_temp_directory(), "viewing_copies", uuid.uuid4().hex, f"{name}.preview.mp4")
    encoding = encoding._replace(format="h264", quality="high")
    with _scratch_file() as silent, VideoReader(source, on_frame=check_cancel) as reader, replacing(path) as partial:
        encoding = encoding.with_the_assumed_matrix(*reader.shape[1:3])
        write_pictures(silent, reader.pictures(), encoding)
        sound = read_sound(source, Fraction(0), reader.shape[0] / encoding.rate)
        join(partial, [Piece(silent)], encoding, sound, metadata)
    return path


def _forwarded_to_the_copy(name: str) -> Callable[..., Any]:
    """Make a method for `SavedVideo` that calls the H.264 copy's method of that name."""

    def method(self: _Saved, *arguments: Any, **options: Any) -> Any:
        result = getattr(self.copy, name)(*arguments, **options)
        if isinstance(result, Input.Video):  # as from `as_trimmed`
            return SavedVideo(self.path, self.encoding, result)
        return result

    return method


# The class is built here so that it forwards every public method of VIDEO, whichever this version of ComfyUI has.
SavedVideo = type(
    "SavedVideo",
    (_Saved, Input.Video),
    {name: _forwarded_to_the_copy(name) for name in dir(Input.Video) if not name.startswith("_")},
)


@contextmanager
def _as_a_file(video: Any) -> Iterator[tuple[Path, tuple[float, float], list[Notice]]]:
    """Yield a file that holds a VIDEO, the seconds in it at which the VIDEO starts and ends, and any warning."""
    source, trim = versions.source_of(video.copy if isinstance(video, _Saved) else video)
    if isinstance(source, str):
        yield Path(video.path if isinstance(video, _Saved) else source), trim, []
        return
    with _scratch_file() as path:
        if source is None:
            video.save_to(str(path), metadata={"prompt": {}})  # that tag shows that ComfyUI wrote the file's colours
            yield path, trim, [_READ_FROM_A_COPY]
            return
        with path.open("wb") as file:
            shutil.copyfileobj(source, file)
        yield path, trim, []


@contextmanager
def clip_in(video: Any, selection: Selection, colour: Colour) -> Iterator[Clip]:
    """Yield a VIDEO's selected frames and its sound. A trim is applied to the source's own file."""
    if isinstance(video, InputImpl.VideoFromComponents):  # such a VIDEO holds its frames in memory already
        components = video.get_components()
        images = components.images
        facts = ClipFacts(frame_rate=checked_rate(components.frame_rate))
        repeated = repeated_frames_in(images)
        footage = Footage(images.__getitem__, images.shape, facts, selection, repeated_pictures=repeated)
        yield Clip(footage, functools.partial(_cut_sound, components.audio))
        return
    rate = video.encoding.rate if isinstance(video, _Saved) else None
    with (
        _as_a_file(video) as (path, trim, notices),
        footage_of(path, selection, check_size, colour, trim, rate, check_cancel) as footage,
    ):
        footage.notices += notices
        if isinstance(video, _Saved):  # FFV1 and EXR files cannot say all of this themselves
            tags = video.encoding.tags
            footage.facts = replace(
                footage.facts,
                pixel_aspect=video.encoding.pixel_aspect or Fraction(1),
                colour_primaries=tags.primaries,
                colour_transfer=tags.transfer,
            )
        yield Clip(footage, functools.partial(read_sound, path), path)


def _cut_sound(audio: dict[str, Any] | None, start: Fraction, seconds: Fraction) -> Sound | None:
    """Return so many seconds of an AUDIO from `start` on, padded with silence where it ends too soon."""
    if (whole := sound_of(audio)) is None:
        return None
    sound = whole.after(start)
    missing_samples = round(seconds * sound.sample_rate) - sound.waveform.shape[1]
    waveform = torch.nn.functional.pad(sound.waveform, (0, missing_samples))  # a negative count cuts the end off
    return Sound(waveform, sound.sample_rate)


def sound_of(audio: dict[str, Any] | None) -> Sound | None:
    """Return the sound of an AUDIO's first batch item, or None if the AUDIO only stands for a video's lack of sound."""
    if not audio or (audio.get(_NO_SOUND) and not audio["waveform"].any()):
        return None
    return Sound(audio["waveform"][0], round(float(audio["sample_rate"])))  # some packs give the rate as a float


def as_audio(sound: Sound | None, seconds: Fraction) -> dict[str, Any]:
    """Return a sound as an AUDIO. Stock nodes fail on None, so no sound becomes so many seconds of silence."""
    if sound is None:
        silence = torch.zeros(1, 1, round(seconds * _SILENCE_RATE))
        return {"waveform": silence, "sample_rate": _SILENCE_RATE, _NO_SOUND: True}
    return {"waveform": sound.waveform[None], "sample_rate": sound.sample_rate}
