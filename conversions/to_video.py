"""The one way from decoded frames to a video file, for the node, the command line and Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ..media.formats import Encoding
from ..media.joining import EarlierVideo
from ..media.rates import is_same_rate
from ..media.sound import Sound
from ..media.sound_file import SoundFile
from ..notices import Notice, naming, note, warning
from .frames import Frames
from .output import check_video_replaceable
from .parts import record
from .ranks import Ranks


@dataclass(frozen=True, kw_only=True)
class VideoOutput:
    """Where and how the user wants a video to be written."""

    path: Path
    parts_folder: Path  # where finished parts wait until they are joined
    format: str
    quality: str
    frame_rate: float | Fraction  # 0 is the latent's own, else its family's
    first_number: int = 1  # of numbered pictures
    audio: Sound | Path | None = None  # it starts with the whole clip's first frame
    earlier: Path | None = None  # a video that the new frames follow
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
        self.encoding = encoding._replace(pixel_aspect=facts.pixel_aspect, tags=facts.tags, alpha=channels == 4)
        self._notices += self.encoding.warnings(height, width)
        self._sound = self._checked_sound()
        self._earlier = EarlierVideo(output.earlier, height, width, encoding.rate) if output.earlier else None
        self._notices += check_video_replaceable(output.path, encoding.form, output.first_number, self.frame_count)
        frames.prepare(self.encoding, self._notices)

    def _frame_rate(self) -> float | Fraction:
        """Return the rate to write at: the user's, else the latent's own, else its family's."""
        asked = self.output.frame_rate
        own = self.frames.facts.frame_rate
        if own and (not asked or is_same_rate(asked, own)):
            return own
        if not asked:
            usual = self.frames.usual_frame_rate
            assumed = f"The latent has no frame rate, so {usual} is assumed."
            self._notices.append(warning(assumed, naming("frame_rate", "{} overrides it.")))
            return usual
        if own:
            self._notices.append(
                warning(
                    f"The latent's clip has {float(own):.5g} frames per second, but is written at {float(asked):.5g}, "
                    "which changes its speed. Set frame_rate to 0 to keep its own."
                )
            )
        return asked

    def _checked_sound(self) -> Sound | SoundFile | None:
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

    def run(self, ranks: Ranks | None = None, on_resume: Callable[[str], None] | None = None) -> list[Notice]:
        """Decode and write the video. Return the notices that arose while doing so."""
        notices = []

        def report_resuming(text: str) -> None:
            notices.append(note(text))
            if on_resume:
                on_resume(text)

        output = self.output
        record(
            output.path,
            self.frames,
            self.encoding,
            output.parts_folder,
            self._sound,
            self._earlier,
            ranks,
            report_resuming,
            output.first_number,
            output.metadata,
        )
        if self._earlier:
            total = self._earlier.frames + self.frame_count
            joined = (
                f"Joined {self.frame_count} new frames to the earlier video's {self._earlier.frames}: {total} frames, "
                f"{float(total / self.encoding.rate):.2f} s."
            )
            notices += [note(joined), *self._earlier.notices]
        return notices
