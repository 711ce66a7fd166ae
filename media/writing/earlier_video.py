"""A video that new frames follow. Joining never makes it worse without a warning: the new clip is fitted to it."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from torch import Tensor

from ...errors import InputError, check_choice
from ...notices import Notice, naming, note, warning
from ...pixel_range import to_unit_range_
from ..formats import Encoding
from ..latent_files.facts import ClipFacts
from ..rates import is_same_rate
from ..reading.clip import Clip
from ..reading.sound import Sound
from ..reading.timecode import timecode_of
from ..reading.video_file import opened, stored_size
from ..sequences import sequence_at
from .encoded_track import encoded_rate
from .joining import Piece
from .video_writer import write_pictures

AUDIO_STARTS = ("auto", "new_frames", "earlier_video")
_SAME_LENGTH_SECONDS = Fraction(1, 5)
_LOSSLESS_FORMATS = ("ffv1", "png", "exr")


class EarlierVideo:
    """It is checked here, before any work. `notices` collects what joining does to it or to the new clip."""

    def __init__(self, clip: Clip, height: int, width: int, rate: Fraction) -> None:
        self.notices: list[Notice] = []
        self.frames, own_height, own_width, _ = clip.footage.shape
        self.seconds = self.frames / rate
        self._clip = clip
        own_rate = clip.footage.facts.frame_rate or rate
        if (own_height, own_width) != (height, width):
            raise InputError(
                f"The earlier video is {own_width} x {own_height} pixels, but the new one is {width} x {height}. "
                "Make them the same size."
            )
        if not is_same_rate(own_rate, rate):
            raise InputError(
                f"The earlier video has {float(own_rate):.6g} frames per second, but the new one {float(rate):.6g}. "
                "Set frame_rate to the earlier one's, or to 0."
            )

    def fitted(self, encoding: Encoding, new: ClipFacts) -> Encoding:
        """Return the encoding with this video's tags, pixel shape and alpha. `new` is what is known of the new clip."""
        own = self._clip.footage.facts
        encoding = encoding._replace(alpha=encoding.alpha or self._clip.footage.shape[3] == 4)
        if self._clip.path is None:  # frames in memory have no tags
            return encoding
        differences = {
            "primaries": (own.tags.primaries, new.colour_primaries),
            "transfer curve": (own.tags.transfer, new.colour_transfer),
            "pixel shape": (own.pixel_aspect or 1, new.pixel_aspect),
        }
        for name, (kept, lost) in differences.items():
            if lost is not None and lost != kept:
                self._warn(f"The new clip gets the earlier video's {name}, {kept}, for its own {lost}, unconverted.")
        return encoding._replace(tags=own.tags, pixel_aspect=own.pixel_aspect)

    def as_piece(self, sample: Path, encoding: Encoding) -> Piece:
        """Return this video in a form that can be joined to frames coded as `sample`, beside which any copy is put."""
        path = self._clip.path
        numbers = self._clip.footage.source_numbers
        if path is None:
            self.notices.append(note("The earlier video was encoded from its uncompressed frames."))
        elif reason := self._why_not_copied(path, sample, encoding):
            self._tell_of_encoding_again(path, reason, encoding)
        else:
            return Piece(path, numbers.start, numbers.stop)
        write_pictures(sample.with_name("earlier"), self._pictures(), encoding)
        return Piece(sample.with_name("earlier"))

    def _pictures(self) -> Iterator[Tensor]:
        for number in range(self.frames):
            yield to_unit_range_(self._clip.footage.frames(number, number + 1))[0]

    def _why_not_copied(self, path: Path, sample: Path, encoding: Encoding) -> str | None:
        """Return why this video's packets cannot go before those of `sample`, phrased to follow "is", or None."""
        is_sequence = sequence_at(path) is not None
        if is_sequence != encoding.form.is_sequence:
            return "in another format"
        with opened(_first_file(path)) as file, opened(sample) as new:
            codec = file.stream.codec_context
            if codec.name != new.stream.codec_context.name:
                return "in another format"
            if _settings(codec, is_sequence) != _settings(new.stream.codec_context, is_sequence):
                return "coded with other settings"
            if next(file.frames()).side_data.get("DISPLAYMATRIX"):
                return "stored on its side"
        if is_sequence:
            return None
        if self._clip.footage.is_uneven:
            return "of a frame rate that varies"
        shown_frames, _, _ = stored_size(path)
        key_frames = [packet.is_keyframe for packet in Piece(path).packets()]
        if shown_frames != len(key_frames):
            return "cut by an edit list"
        if self.frames != shown_frames and not all(key_frames):
            return "trimmed between its key frames"
        return None

    def _tell_of_encoding_again(self, path: Path, reason: str, encoding: Encoding) -> None:
        text = f"The earlier video is {reason}, so it was encoded again"
        if encoding.format in _LOSSLESS_FORMATS:
            self.notices.append(note(f"{text}, without compression losses."))
        else:
            self._warn(f"{text}, which loses a little. The ffv1 format would not.")
        with opened(_first_file(path)) as file:
            own_bits = file.stream.format.components[0].bits
        bits = av.VideoFormat(encoding.pixel_format(*self._clip.footage.shape[1:3])).components[0].bits
        if bits < own_bits:
            self._warn(f"The earlier video has {own_bits} bits of colour, and {encoding.form.label} keeps {bits}.")
        # The reader's remedies name inputs of an encode, so only what it found is passed on.
        found = (notice.sentences[0] for notice in self._clip.footage.notices if notice.is_warning)
        self.notices += [warning("In the earlier video:", sentence) for sentence in found]

    def spans_the_film(self, audio: Sound, new_seconds: Fraction, audio_starts_with: str) -> bool:
        """Say whether the user's audio starts with this video. Left automatic, it does if it is as long as the film."""
        check_choice("audio_starts_with", audio_starts_with, AUDIO_STARTS)
        if audio_starts_with != "auto":
            return audio_starts_with == "earlier_video"
        surplus_seconds = audio.seconds - self.seconds - new_seconds
        if abs(surplus_seconds) < min(_SAME_LENGTH_SECONDS, self.seconds / 2):
            return True
        if surplus_seconds > 0:
            remedy = naming("audio_starts_with", "To lay it under the whole film, set {} to earlier_video.")
            self.notices.append(note("The audio starts with the new frames.", remedy))
        return False

    def replaced_by(self, audio: Sound) -> Sound:
        """Return the user's audio as the sound of the whole film, and tell of it."""
        if self._clip.sound(Fraction(0)) is None:
            self.notices.append(note("The audio spans the whole film."))
        else:
            self._warn("The audio spans the whole film, in place of the earlier video's own sound.")
        return audio

    def followed_by(self, new: Sound | None, encoding: Encoding) -> Sound | None:
        """Return this video's sound, padded or cut to its picture, and then the new one, fitted to it."""
        own = self._clip.sound(self.seconds)
        if own and encoding.form.is_sequence:
            self._warn("Numbered pictures hold no sound, so the earlier video's is left out.")
            return None
        self._warn_of_other_tracks()
        if own is None:
            if new is None:
                return None
            own = Sound(torch.zeros(len(new.waveform), round(self.seconds * new.sample_rate)), new.sample_rate)
        elif (rate := encoded_rate(own.sample_rate, encoding)) != own.sample_rate:
            self._warn(f"AAC cannot keep the earlier video's {own.sample_rate} Hz, so its sound gets {rate} Hz.")
        if new is None:
            return own
        own = own.checked_for(self.seconds)
        if len(new.waveform) > len(own.waveform) or new.sample_rate > own.sample_rate:
            self._warn(f"The new sound, {_form_of(new)}, is reduced to the earlier video's {_form_of(own)}.")
        waveforms = [own.waveform.to("cpu", torch.float32), new.fitted_to(own).waveform]
        return Sound(torch.cat(waveforms, dim=1), own.sample_rate)

    def _warn_of_other_tracks(self) -> None:
        path = self._clip.path
        if path is None or sequence_at(path):
            return
        with opened(path) as file:
            if (tracks := len(file.container.streams.audio)) > 1:
                self._warn(f"The earlier video has {tracks} sound tracks, and only the one that plays is kept.")
            if timecode_of(file.container):
                self._warn("The earlier video's timecode is left out.")

    def _warn(self, text: str) -> None:
        self.notices.append(warning(text))


def _first_file(path: Path) -> Path:
    pictures = sequence_at(path)
    return pictures.files()[0] if pictures else path


def _settings(codec: Any, is_sequence: bool) -> list[Any]:
    """Return what must be equal in two videos of one codec for their packets to be joined.

    In H.264 and H.265, `extradata` holds the parameter sets, which cover all else, the rate included.
    """
    names = ["pix_fmt"]
    if not is_sequence:
        names += ["extradata", "profile", "colorspace", "color_primaries", "color_trc"]
    return [getattr(codec, name) for name in names]


def _form_of(sound: Sound) -> str:
    channels = {1: "mono", 2: "stereo"}.get(len(sound.waveform), f"{len(sound.waveform)} channels")
    return f"{channels} at {sound.sample_rate} Hz"
