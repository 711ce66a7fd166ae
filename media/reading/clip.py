"""A video that is open for reading, with its sound."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from .footage import Footage
from .sound import Sound


class Clip(NamedTuple):
    footage: Footage
    read_sound: Callable[[Fraction, Fraction], Sound | None]  # takes a start in the source and a duration, in seconds
    path: Path | None = None  # of the file or the numbered pictures. It is None if the frames are held in memory

    def sound(self, seconds: Fraction) -> Sound | None:
        """Return so many seconds of sound from the footage's first frame on, or None if the video has none."""
        return self.read_sound(self.footage.facts.start_seconds or Fraction(0), seconds)
