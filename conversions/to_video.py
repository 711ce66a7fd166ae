"""The one way from decoded frames to a video file, for the node, the command line and Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ..media.formats import Encoding
from ..media.rates import is_same_rate, rates_that_fit
from ..media.reading.clip import Clip
from ..media.reading.sound import Sound
from ..media.writing.earlier_video import EarlierVideo
from ..media.writing.sound_file import SoundFile, stated_seconds
from ..notices import Notice, naming, note, warning
from .frames import Frames
from .output import check_not_the_footage, check_pictures
from .ranks import Ranks
from .recording import Listeners, Recording

_SOUND_SLACK_SECONDS = Fraction(1, 10)  # an audio VAE gives a few hundredths more or less than the picture has


@dataclass(frozen=True, kw_only=True)
class VideoOutput:
    """Where and how the user wants a video to be written."""

    path: Path
    parts_parent: Path  # finished parts wait in a hidden folder under it, until they are joined
    format: str
    quality: str
    frame_rate: float | Fraction  # 0 is the earlier video's, else the latent's own, else its family's
    first_number: int = 1  # of numbered pictures
    audio: Sound | Path | None = None  # it starts with the whole clip's first frame
    earlier: Clip | None = None  # a video that the new frames follow
    audio_starts_with: str = "auto"  # one of AUDIO_STARTS, if there is an earlier video
    may_lose_its_tags: bool = False  # a program that drops colour tags may encode it again
    metadata: Mapping[str, str] | None = None  # such as the workflow that made it


class VideoConversion:
    """Making one checks the output and plans the decode, so that a refusal comes before any work. `run` writes."""

    def __init__(self, frames: Frames, output: VideoOutput) -> None:
        self.frames = frames
        self.output = output
        self._notices: list[Notice] = []
        items, length, height, width, channels = frames.shape
        self.frame_count = items * length

        encoding = Encoding.checked(self._frame_rate(), output.quality, output.format)
        facts = frames.facts
        encoding = encoding._replace(pixel_aspect=facts.pixel_aspect, tags=facts.tags, alpha=channels == 4)
        if output.may_lose_its_tags and not facts.colour_matrix:
            encoding = encoding.with_the_assumed_matrix(height, width)
        self._earlier = EarlierVideo(output.earlier, height, width, encoding.rate) if output.earlier else None
        self.encoding = self._earlier.fitted(encoding, facts) if self._earlier else encoding
        self._notices += self.encoding.warnings(height, width)
        self._recording = Recording(
            path=output.path,
            frames=frames,
            encoding=self.encoding,
            parts_parent=output.parts_parent,
            sound=self._sound_of_the_film(),
            earlier=self._earlier,
            first_number=output.first_number,
            metadata=output.metadata,
        )
        check_not_the_footage(output.path, self._recording.picture_numbers, facts)
        if encoding.form.is_sequence:
            self._notices += check_pictures(output.path, encoding.form, self._recording.picture_numbers)
        frames.prepare(self.encoding, self._notices)

    def _frame_rate(self) -> float | Fraction:
        """Return the rate to write at: the user's, else the earlier video's, else the latent's, else its family's."""
        asked = self.output.frame_rate
        if not asked and self.output.earlier:
            asked = self.output.earlier.footage.facts.frame_rate or 0
        own = self.frames.facts.frame_rate
        if own and (not asked or is_same_rate(asked, own)):
            return own
        if not own:
            return self._rate_for_a_latent_with_none(asked)
        remedy = "" if self.output.earlier else " Set frame_rate to 0 to keep its own."
        self._notices.append(
            warning(
                f"The latent's clip has {float(own):.5g} frames per second, but is written at {float(asked):.5g}, "
                f"which changes its speed.{remedy}"
            )
        )
        return asked

    def _rate_for_a_latent_with_none(self, asked: float | Fraction) -> float | Fraction:
        """Return the rate that is asked for, else that of sound which was made with the clip, else the usual one."""
        rate = asked or self.frames.usual_frame_rate
        fitting: list[Fraction] = []
        if sound_seconds := self._seconds_of_the_clips_sound():
            fitting = rates_that_fit(self.frames.clip_frames, sound_seconds, _SOUND_SLACK_SECONDS)
            picture_seconds = self.frames.clip_frames / float(rate)
            if abs(picture_seconds - sound_seconds) <= _SOUND_SLACK_SECONDS:
                fitting = []
        if fitting and not asked and self.frames.is_made_with_sound:
            self._notices.append(note(f"The latent has no frame rate, but its sound's length gives {fitting[0]}."))
            return fitting[0]
        if not asked:
            assumed = f"The latent has no frame rate, so {rate} is assumed."
            self._notices.append(warning(assumed, naming("frame_rate", "{} overrides it.")))
        if fitting:
            lengths = f"The picture lasts {picture_seconds:.1f} s, but the sound {float(sound_seconds):.1f} s."
            self._notices.append(warning(lengths, naming("frame_rate", f"They agree with {{}} at {fitting[0]}.")))
        return rate

    def _seconds_of_the_clips_sound(self) -> Fraction:
        """Return the length of the sound, or 0 if there is none, or if it may also cover an earlier video."""
        audio = self.output.audio
        if audio is None or self.output.earlier:
            return Fraction(0)
        if isinstance(audio, Path):
            return stated_seconds(audio)
        return audio.seconds if audio.sample_rate > 0 else Fraction(0)

    def _sound_of_the_film(self) -> Sound | SoundFile | None:
        """Return the sound of the whole file, which an earlier video is a part of."""
        sound = self._sound_of_the_frames()
        if self._earlier is None:
            return sound
        if sound is None:
            return self._earlier.followed_by(None, self.encoding)
        audio = self.output.audio
        assert isinstance(sound, Sound) and isinstance(audio, Sound)
        new_seconds = self.frame_count / self.encoding.rate
        sound = sound.checked_for(new_seconds)
        if self._earlier.spans_the_film(audio, new_seconds, self.output.audio_starts_with):
            return self._earlier.replaced_by(audio)
        return self._earlier.followed_by(sound, self.encoding)

    def _sound_of_the_frames(self) -> Sound | SoundFile | None:
        """Return the sound that goes with the frames, which may be only a part of the clip."""
        audio = self.output.audio
        if audio is None:
            return None
        if self.encoding.form.is_sequence:
            what = f"that of {audio.name}" if isinstance(audio, Path) else "the audio"
            self._notices.append(warning(f"Numbered pictures hold no sound, so {what} is left out."))
            return None
        first_frame = self.frames.first_frame
        start_seconds = first_frame / self.encoding.rate
        if isinstance(audio, Sound):
            return audio.after(start_seconds)

        facts = self.frames.facts
        clip_start = facts.start_seconds or Fraction(0)
        source_rate = facts.frame_rate or self.encoding.rate
        last_frame = first_frame + self.frames.shape[1] - 1
        in_source = clip_start + first_frame / source_rate, clip_start + last_frame / source_rate
        sound = SoundFile(audio, self.encoding, in_source, start_seconds, self.frame_count / self.encoding.rate)
        self._notices += sound.notices
        return sound

    def run(self, listeners: Listeners, ranks: Ranks | None = None) -> list[Notice]:
        """Decode and write the video. Return the notices on resuming and on joining."""
        notices = []

        def report_resuming(text: str) -> None:
            notices.append(note(text))
            listeners.on_resume(text)

        self._recording.run(ranks, listeners._replace(on_resume=report_resuming))
        if self._earlier:
            total = self._recording.frame_count
            joined = (
                f"Joined {self.frame_count} new frames to the earlier video's {self._earlier.frames}: {total} frames, "
                f"{float(total / self.encoding.rate):.2f} s."
            )
            notices += [note(joined), *self._earlier.notices]
        return notices
