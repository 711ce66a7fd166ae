"""Numbered pictures, named as in shot_%04d.png."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import FileError

PICTURE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".exr", ".tif", ".tiff", ".dpx", ".bmp", ".tga", ".webp", ".jp2", ".j2c", ".ppm", ".pgm",
    ".sgi",
)  # fmt: skip
_PLACE = re.compile(r"%(0?[0-9])d|%d(?![^\W\d_]{2})")  # a %d that starts a word, as in 50%dark, is text


class PictureSequence(NamedTuple):
    """The names of a sequence of pictures: a number between two fixed texts."""

    folder: Path
    before: str
    digits: int  # a shorter number is padded with zeros to this many
    after: str

    @staticmethod
    def of(path: Path) -> "PictureSequence | None":
        """Parse a name such as shot_%04d.png. Return None if it is the name of one file. Any other % is text."""
        return next(iter(_readings(path)), None)

    @property
    def pattern(self) -> Path:
        """The path that names the whole sequence, as in shot_%04d.png."""
        return self.folder / f"{self.before}%0{self.digits}d{self.after}"

    @property
    def stem(self) -> str:
        """A name for the sequence: the text before the number, or else its folder's name."""
        return self.before.rstrip("_-. ") or self.folder.resolve().name

    def path(self, number: int) -> Path:
        return self.folder / f"{self.before}{number:0{self.digits}}{self.after}"

    def present(self) -> list[int]:
        """Return the numbers of the pictures that exist, in order."""
        pattern = re.compile(rf"{re.escape(self.before)}([0-9]+){re.escape(self.after)}")
        numbers = []
        for path in self.folder.glob("*"):
            match = pattern.fullmatch(path.name)
            if match and self.path(int(match[1])).name == path.name:  # a number padded otherwise is not one of ours
                numbers.append(int(match[1]))
        return sorted(numbers)

    def files(self) -> list[Path]:
        """Return the pictures' paths in order. A gap is refused: it would put the video out of step with its sound."""
        return ListedSequence(self, tuple(self.present())).files()


@dataclass(frozen=True)
class ListedSequence:
    """A sequence whose pictures have been found, so that it can be read without listing its folder again.

    It can stand where a path is wanted, and is then the sequence's pattern.
    """

    names: PictureSequence
    numbers: tuple[int, ...]  # in order
    ambiguity: str = ""  # a sentence that says why the pictures may not be one clip

    def __fspath__(self) -> str:
        return str(self.names.pattern)

    def files(self) -> list[Path]:
        """Return the pictures' paths in order. A gap is refused: it would put the video out of step with its sound."""
        names = self.names
        if not self.numbers:
            raise FileError(f"{names.pattern} names no file, such as {names.path(1).name}. Check the number of digits.")
        for expected, number in enumerate(self.numbers, self.numbers[0]):
            if number != expected:
                raise FileError(f"{names.path(expected)} is missing from its sequence. Add it, or renumber the rest.")
        return list(map(names.path, self.numbers))


ClipPath = Path | ListedSequence  # a path names a video file or numbered pictures


def _readings(path: Path) -> list[PictureSequence]:
    """Return each sequence that a name could stand for, the likeliest first.

    The likeliest place for the number is padded, as %04d is. Of several such, it is the last that no letter follows.
    """
    name = path.name
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        return []

    def likelihood(place: re.Match[str]) -> tuple[bool, bool, int]:
        return place[0].startswith("%0"), not name[place.end()].isalpha(), place.start()

    return [
        PictureSequence(path.parent, name[: place.start()], max(1, int(place[1] or 1)), name[place.end() :])
        for place in sorted(_PLACE.finditer(name), key=likelihood, reverse=True)
    ]


def sequence_at(path: Path) -> PictureSequence | None:
    """Return the sequence that an input's path names, or None. A file that has that very name comes first.

    If the name can be read in several ways, the pictures that exist decide.
    """
    readings = _readings(path)
    if not readings or os.path.exists(path):
        return None
    if len(readings) == 1:
        return readings[0]
    return max(readings, key=lambda reading: bool(reading.present()))


def listed(clip: str | os.PathLike[str]) -> ClipPath:
    """Return a video file's path, or numbered pictures with their numbers. A folder is listed only if it has to be."""
    if isinstance(clip, ListedSequence):
        return clip
    path = Path(clip)
    names = sequence_at(path)
    return ListedSequence(names, tuple(names.present())) if names else path
