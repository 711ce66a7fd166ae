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

_WHOLE = (0, math.inf)


class _TemporaryPath(str):
    """Its file goes when it does. A VIDEO holds it, and hands it on to any that is trimmed from that one."""

    def __deepcopy__(self, memo: Any) -> "_TemporaryPath":
        return self


def temporary_path() -> Path:
    return Path(folder_paths.get_temp_directory(), f"tiled_video_vae_{uuid.uuid4().hex}.mp4")


def temporary_video(path: Path) -> Any:
    name = _TemporaryPath(path)
    weakref.finalize(name, _remove, path)
    return InputImpl.VideoFromFile(name)


def _remove(path: Path) -> None:
    with suppress(OSError):  # ComfyUI empties the folder itself in the end
        path.unlink()


@contextmanager
def _scratch() -> Iterator[Path]:
    path = temporary_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        _remove(path)


class _Saved:
    """A result in a format that an MP4 cannot hold. Our nodes read the file itself. Stock nodes, which would fail on
    it, get an H.264 copy, made when the first of them asks."""

    def __init__(self, path: Path, encoding: Encoding) -> None:
        self.path, self.encoding = path, encoding

    @functools.cached_property
    def copy(self) -> Any:
        path, encoding = temporary_path(), self.encoding._replace(format="h264", quality="high")
        with _scratch() as silent, VideoReader(self.path, on_frame=check_cancel) as reader:
            write_pictures(silent, reader.pictures(), encoding)
            video = temporary_video(path)
            join(path, [silent], encoding, read_sound(self.path, Fraction(0), reader.shape[0] / encoding.rate))
        return video


def _of_the_copy(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: getattr(self.copy, name)(*arguments, **options)


SavedVideo = type(
    "SavedVideo", (_Saved, Input.Video), {name: _of_the_copy(name) for name in dir(Input.Video) if name[0] != "_"}
)


@contextmanager
def _as_a_file(video: Any) -> Iterator[tuple[Path, tuple[float, float]]]:
    """And the seconds of it that the VIDEO runs from and to."""
    source, trim = (str(video.path), _WHOLE) if isinstance(video, _Saved) else versions.source_of(video)
    if isinstance(source, str):
        yield Path(source), trim
        return
    with _scratch() as path:
        if source is None:
            _save(video, path)
        else:
            with path.open("wb") as file:
                shutil.copyfileobj(source, file)
        yield path, trim


def _save(video: Any, path: Path) -> None:
    video.save_to(str(path), metadata={"prompt": {}})  # which marks its colours as ComfyUI's


@contextmanager
def as_a_whole_file(video: Any) -> Iterator[Path]:
    with _as_a_file(video) as (path, trim), _scratch() as trimmed:
        if trim != _WHOLE:
            _save(video, trimmed)
        yield path if trim == _WHOLE else trimmed


@contextmanager
def footage_in(video: Any, selection: Selection, colour: Colour) -> Iterator[tuple[Footage, Callable[..., Any]]]:
    """And a call that gives the sound from a start, for so many seconds."""
    if isinstance(video, InputImpl.VideoFromComponents):  # which holds its frames already
        held = video.get_components()
        facts = ClipFacts(frame_rate=checked_rate(held.frame_rate))
        repeated = repeated_frames_in(held.images)
        footage = Footage(held.images.__getitem__, held.images.shape, facts, selection, repeated_pictures=repeated)
        yield footage, functools.partial(_cut, held.audio)
        return
    rate = video.encoding.rate if isinstance(video, _Saved) else None
    with (
        _as_a_file(video) as (path, trim),
        footage_of(path, selection, check_size, colour, trim, rate, check_cancel) as footage,
    ):
        yield footage, functools.partial(read_sound, path)


def _cut(audio: dict[str, Any] | None, start: Fraction, seconds: Fraction) -> Sound | None:
    if (whole := sound_of(audio)) is None:
        return None
    sound = whole.after(start)
    missing = round(seconds * sound.sample_rate) - sound.waveform.shape[1]
    return Sound(torch.nn.functional.pad(sound.waveform, (0, missing)), sound.sample_rate)


def sound_of(audio: dict[str, Any] | None) -> Sound | None:
    """Return the sound of an AUDIO's first batch item."""
    return Sound(audio["waveform"][0], audio["sample_rate"]) if audio else None
