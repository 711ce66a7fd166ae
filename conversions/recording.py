"""From frames to a finished file: guard the output, try the writing, make the parts, and join them."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ..disk.atomic import explaining_write_errors, replacing
from ..errors import InputError
from ..media.formats import Encoding
from ..media.reading.sound import Sound
from ..media.sequences import PictureSequence
from ..media.writing.earlier_video import EarlierVideo
from ..media.writing.joining import Piece, join, try_writing, unpack
from ..media.writing.sound_file import SoundFile
from ..notices import Notice
from . import parts_folders
from .frames import Frames
from .output import guarded
from .parts import Parts
from .ranks import Ranks


class Listeners(NamedTuple):
    on_resume: Callable[[str], None] = lambda text: None
    on_notice: Callable[[Notice], None] = lambda notice: None  # is told of finished parts that are discarded


class Recording(NamedTuple):
    """One video that is to be written. Its parts wait in a hidden folder under `parts_parent`."""

    path: Path
    frames: Frames
    encoding: Encoding
    parts_parent: Path
    sound: Sound | SoundFile | None = None  # of the whole file
    earlier: EarlierVideo | None = None  # the frames follow it
    first_number: int = 1  # of numbered pictures
    metadata: Mapping[str, str] | None = None

    @property
    def frame_count(self) -> int:
        """The frames of the whole file."""
        items, length = self.frames.shape[:2]
        return items * length + (self.earlier.frames if self.earlier else 0)

    @property
    def picture_numbers(self) -> range:
        """The numbers of the files, if the output is a sequence of pictures."""
        return range(self.first_number, self.first_number + self.frame_count)

    def run(self, ranks: Ranks | None = None, listeners: Listeners | None = None) -> None:
        try:
            self._run(ranks or Ranks(), listeners or Listeners())
        finally:
            # PyAV leaves the filter graphs that convert sound in reference cycles. They own threads, and a process
            # that is forked before they are collected hangs when it frees them.
            if self.sound is not None:
                gc.collect()

    def _run(self, ranks: Ranks, listeners: Listeners) -> None:
        sound = self.sound
        if isinstance(sound, Sound):
            sound = sound.checked_for(self.frame_count / self.encoding.rate)
        parts = Parts(self.frames, self.encoding, ranks)
        if len(set(ranks.gather(parts.manifest))) > 1:
            raise InputError("The ranks have different latents, VAEs or settings. Give them all the same.")
        with ExitStack() as stack:
            if ranks.rank == 0:
                stack.enter_context(guarded(self.path, self.encoding.form, self.picture_numbers))
            stack.enter_context(explaining_write_errors(self.path))
            claim = parts_folders.claimed(self.parts_parent, parts.digest, ranks, listeners.on_notice)
            folder = stack.enter_context(claim)
            try:
                if ranks.rank == 0:
                    self._write(parts, folder, sound, listeners)
                else:
                    parts.complete(folder, *listeners)
            except BaseException:
                # The folder stays if a later run can resume from it, or if other ranks may still be writing to it.
                if not (parts_folders.finished_parts(folder) or ranks.size > 1):
                    parts_folders.discard(folder)
                raise
            ranks.gather(None)  # all wait here: until the output is complete, any rank's parts may be needed again
            parts_folders.discard(folder)

    def _write(self, parts: Parts, folder: Path, sound: Sound | SoundFile | None, listeners: Listeners) -> None:
        """Do all that can fail in writing, then complete the parts, and join them."""
        scratch = folder / "scratch"
        parts_folders.discard(scratch)  # a killed run's
        with ExitStack() as stack:
            stack.callback(parts_folders.discard, scratch)
            scratch.mkdir()  # a temporary directory would give its files permissions of its own
            pictures = PictureSequence.of(self.path) if self.encoding.form.is_sequence else None
            partial = self.path if pictures else stack.enter_context(replacing(self.path))
            sample = try_writing(scratch, self.frames.shape[2:4], self.encoding, sound, self.metadata)
            pieces = [self.earlier.as_piece(sample, self.encoding)] if self.earlier else []
            pieces += map(Piece, parts.complete(folder, *listeners))
            if pictures:
                unpack(pictures, self.first_number, pieces, scratch, self.metadata)
            else:
                join(partial, pieces, self.encoding, sound, self.metadata)
