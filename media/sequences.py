"""Numbered pictures, named as in shot_%04d.png."""

import collections
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import FileError

PICTURE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".exr", ".tif", ".tiff", ".dpx", ".bmp", ".tga", ".webp", ".jp2", ".j2c", ".ppm", ".pgm",
    ".sgi",
)  # fmt: skip


class PictureSequence(NamedTuple):
    """The names of a sequence of pictures: a number between two fixed texts."""

    folder: Path
    before: str
    digits: int  # a shorter number is padded with zeros to this many
    after: str

    @staticmethod
    def of(path: Path) -> "PictureSequence | None":
        """Parse a name such as shot_%04d.png. Return None if it is the name of one file."""
        match = re.fullmatch(r"(.*)%(0?\d)?d(.*)", path.name, re.DOTALL)
        if not match or path.suffix.lower() not in PICTURE_SUFFIXES:
            return None
        before, digits, after = match.groups()
        return PictureSequence(path.parent, before, max(1, int(digits or 1)), after)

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
        numbers = self.present()
        if not numbers:
            raise FileError(f"{self.pattern} names no file, such as {self.path(1).name}. Check the number of digits.")
        for expected, number in enumerate(numbers, numbers[0]):
            if number != expected:
                raise FileError(f"{self.path(expected)} is missing from its sequence. Add it, or renumber the rest.")
        return list(map(self.path, numbers))


def sequence_at(path: Path) -> PictureSequence | None:
    """Return the sequence that an input's path names, or None. A file that has that very name comes first."""
    return None if os.path.exists(path) else PictureSequence.of(path)


def sequences_among(pictures: list[Path]) -> list[PictureSequence]:
    """Return the sequences among these files: two or more pictures whose names differ in one number.

    That is the last number in the name, or else the one before it, as in s_0001_v2.png.
    """
    sequences: list[PictureSequence] = []
    remaining = set(pictures)
    for place_from_end in 1, 2:
        # For each folder and text around the number, this holds the pictures, each with its count of digits.
        groups: dict[tuple[Path, str, str], dict[Path, int]] = collections.defaultdict(dict)
        for path in sorted(remaining):
            numbers = list(re.finditer("[0-9]+", path.stem))
            if len(numbers) < place_from_end:
                continue
            lo, hi = numbers[-place_from_end].span()
            if hi - lo < 10:
                groups[path.parent, path.name[:lo], path.name[hi:]][path] = hi - lo
        for (folder, before, after), digits_by_picture in groups.items():
            if len(digits_by_picture) > 1:
                sequences.append(PictureSequence(folder, before, min(digits_by_picture.values()), after))
                remaining -= digits_by_picture.keys()
    return sequences
