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


class Numbered(NamedTuple):
    folder: Path
    before: str
    digits: int  # the least
    after: str

    @staticmethod
    def of(path: Path) -> "Numbered | None":
        """None for the name of one file."""
        found = re.fullmatch(r"(.*)%(0?\d)?d(.*)", path.name, re.DOTALL)
        if not found or path.suffix.lower() not in PICTURE_SUFFIXES:
            return None
        return Numbered(path.parent, found[1], max(1, int(found[2] or 1)), found[3])

    @property
    def pattern(self) -> Path:
        return self.folder / f"{self.before}%0{self.digits}d{self.after}"

    @property
    def stem(self) -> str:
        return self.before.rstrip("_-. ") or self.folder.resolve().name

    def path(self, number: int) -> Path:
        return self.folder / f"{self.before}{number:0{self.digits}}{self.after}"

    def present(self) -> list[int]:
        """The numbers of its files, in order."""
        name = re.compile(rf"{re.escape(self.before)}([0-9]+){re.escape(self.after)}")
        matches = (name.fullmatch(path.name) for path in self.folder.glob("*"))
        return sorted(int(found[1]) for found in matches if found and self.path(int(found[1])).name == found[0])

    def files(self) -> list[Path]:
        """A gap is refused: it would put the picture out of step with its sound."""
        numbers = self.present()
        if not numbers:
            raise FileError(f"{self.pattern} names no file, such as {self.path(1).name}. Check the number of digits.")
        for expected, number in enumerate(numbers, numbers[0]):
            if number != expected:
                raise FileError(f"{self.path(expected)} is missing from its sequence. Add it, or renumber the rest.")
        return list(map(self.path, numbers))


def sequence_at(path: Path) -> Numbered | None:
    """For reading, where a file that has that very name comes first."""
    return None if os.path.exists(path) else Numbered.of(path)


def sequences_among(pictures: list[Path]) -> list[Numbered]:
    """Two or more pictures whose names differ in one number: the last, or else an earlier one, as in s_0001_v2.png."""
    found, left = list[Numbered](), set(pictures)
    for place in -1, -2:
        groups = collections.defaultdict[tuple[Path, str, str], dict[Path, int]](dict)
        for path in sorted(left):
            if len(numbers := list(re.finditer("[0-9]+", path.stem))) >= -place and len(numbers[place][0]) < 10:
                lo, hi = numbers[place].span()
                groups[path.parent, path.name[:lo], path.name[hi:]][path] = hi - lo
        for (folder, before, after), digits in groups.items():
            if len(digits) > 1:
                found.append(Numbered(folder, before, min(digits.values()), after))
                left -= digits.keys()
    return found
