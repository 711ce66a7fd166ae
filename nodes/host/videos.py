"""ComfyUI's VIDEO: reading one in pieces, and making one of a file."""

import functools
import math
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy_api.latest import Input, InputImpl

from ...media.atomic import replacing
from ...media.colour import Colour
from ...media.facts import ClipFacts
from ...media.footage import Footage, Selection, footage_of
from ...media.formats import Encoding
from ...media.joining import join
from ...media.rates import checked_rate
from ...media.sound import Sound, read_sound
from ...media.video_reader import VideoReader
from ...media.video_writer import write_pictures
from ...vae.repeated_frames import repeated_frames_in
from ...vae.source import check_size
from . import versions
from .progress import check_cancel

_UNTRIMMED = (0, math.inf)  # a trim is a start and an end, in seconds


class _TemporaryPath(str):
    """A path whose file is deleted when this object is collected.

    A VIDEO holds it, and hands it on to any VIDEO that is trimmed from that one.
    """

    def __deepcopy__(self, memo: Any) -> "_TemporaryPath":
        return self


def temporary_path() -> Path:
    return Path(folder_paths.get_temp_directory(), f"tiled_video_vae_{uuid.uuid4().hex}.mp4")


def temporary_video(path: Path) -> Any:
    """Return a VIDEO of a file, which is deleted once no VIDEO needs it."""
    name = _TemporaryPath(path)
    weakref.finalize(name, _remove, path)
    return InputImpl.VideoFromFile(name)


def _remove(path: Path) -> None:
    with suppress(OSError):  # ComfyUI empties the folder itself in the end
        path.unlink()


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yield a new path in ComfyUI's temporary folder, and delete its file afterwards."""
    path = temporary_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        _remove(path)


class _Saved:
    """A saved result in a format that an MP4 cannot hold.

    Our nodes read the file itself. Stock nodes, which would fail on it, get an H.264 copy.
    """

    def __init__(self, path: Path, encoding: Encoding, copy: Any) -> None:
        self.path = path
        self.encoding = encoding
        self.copy = copy


def viewing_copy(source: Path, encoding: Encoding, metadata: dict[str, str]) -> Path:
    """Write an H.264 copy of a saved result. Like ComfyUI's own previews, it stays until the server starts again."""
    path = Path(folder_paths.get_temp_directory(), "viewing_copies", f"{uuid.uuid4().hex}.mp4")
    encoding = encoding._replace(format="h264", quality="high")
    with _scratch_file() as silent, VideoReader(source, on_frame=check_cancel) as reader, replacing(path) as partial:
        write_pictures(silent, reader.pictures(), encoding)
        sound = read_sound(source, Fraction(0), reader.shape[0] / encoding.rate)
        join(partial, [silent], encoding, sound, metadata)
    return path


def _forwarded_to_the_copy(name: str) -> Callable[..., Any]:
    """Make a method for `SavedVideo` that calls the H.264 copy's method of that name."""

    def method(self: _Saved, *arguments: Any, **options: Any) -> Any:
        return getattr(self.copy, name)(*arguments, **options)

    return method


# The class is built here so that it forwards every public method of VIDEO, whichever this version of ComfyUI has.
SavedVideo = type(
    "SavedVideo",
    (_Saved, Input.Video),
    {name: _forwarded_to_the_copy(name) for name in dir(Input.Video) if not name.startswith("_")},
)


@contextmanager
def _as_a_file(video: Any) -> Iterator[tuple[Path, tuple[float, float]]]:
    """Yield a file that holds a VIDEO, and the seconds in that file at which the VIDEO starts and ends."""
    if isinstance(video, _Saved):
        yield Path(video.path), _UNTRIMMED
        return
    source, trim = versions.source_of(video)
    if isinstance(source, str):
        yield Path(source), trim
        return
    with _scratch_file() as path:
        if source is None:
            _save(video, path)
        else:
            with path.open("wb") as file:
                shutil.copyfileobj(source, file)
        yield path, trim


def _save(video: Any, path: Path) -> None:
    video.save_to(str(path), metadata={"prompt": {}})  # the prompt tag shows that ComfyUI wrote the file's colours


@contextmanager
def as_a_whole_file(video: Any) -> Iterator[Path]:
    """Yield a file that holds a VIDEO and nothing more. A trimmed VIDEO is saved to a temporary file for that."""
    with _as_a_file(video) as (path, trim), _scratch_file() as trimmed:
        if trim == _UNTRIMMED:
            yield path
        else:
            _save(video, trimmed)
            yield trimmed


@contextmanager
def footage_in(video: Any, selection: Selection, colour: Colour) -> Iterator[tuple[Footage, Callable[..., Any]]]:
    """Yield a VIDEO's selected frames as footage, and a function that reads its sound.

    The function takes a start and a duration, in seconds, and returns a `Sound`, or None if there is none.
    """
    if isinstance(video, InputImpl.VideoFromComponents):  # such a VIDEO holds its frames in memory already
        components = video.get_components()
        images = components.images
        facts = ClipFacts(frame_rate=checked_rate(components.frame_rate))
        repeated = repeated_frames_in(images)
        footage = Footage(images.__getitem__, images.shape, facts, selection, repeated_pictures=repeated)
        yield footage, functools.partial(_cut_sound, components.audio)
        return
    rate = video.encoding.rate if isinstance(video, _Saved) else None
    with (
        _as_a_file(video) as (path, trim),
        footage_of(path, selection, check_size, colour, trim, rate, check_cancel) as footage,
    ):
        yield footage, functools.partial(read_sound, path)


def _cut_sound(audio: dict[str, Any] | None, start: Fraction, seconds: Fraction) -> Sound | None:
    """Return so many seconds of an AUDIO from `start` on, padded with silence where it ends too soon."""
    if (whole := sound_of(audio)) is None:
        return None
    sound = whole.after(start)
    missing_samples = round(seconds * sound.sample_rate) - sound.waveform.shape[1]
    waveform = torch.nn.functional.pad(sound.waveform, (0, missing_samples))  # a negative count cuts the end off
    return Sound(waveform, sound.sample_rate)


def sound_of(audio: dict[str, Any] | None) -> Sound | None:
    """Return the sound of an AUDIO's first batch item."""
    return Sound(audio["waveform"][0], audio["sample_rate"]) if audio else None
