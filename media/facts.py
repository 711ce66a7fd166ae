"""What a latent remembers of its clip, and its form as a file's metadata."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from ..errors import InputError
from .rates import as_standard
from .tags import MATRIX_TAGS, PRIMARIES_TAGS, RANGE_TAGS, TRANSFER_TAGS, Tags

LATENT_VALUES = ("raw", "normalised")
_VERSION_KEY, _VERSION = "tiled_video_vae", "2"
_OF_VERSION_1 = ("frames", "frame_rate", "pixel_aspect")  # which has no version key
_COUNTS, _RATIOS = ("frames", "width", "height"), ("frame_rate", "pixel_aspect", "start_seconds")
_CHOICES = {
    "colour_primaries": PRIMARIES_TAGS,
    "colour_transfer": TRANSFER_TAGS,
    "colour_matrix": MATRIX_TAGS,
    "colour_range": RANGE_TAGS,
    "latent_values": LATENT_VALUES,
}


@dataclass(frozen=True, kw_only=True)
class ClipFacts:
    """None is unknown. The colour tags have FFmpeg's names."""

    frames: int | None = None  # this and the size are without any padding
    width: int | None = None
    height: int | None = None
    frame_rate: Fraction | None = None
    pixel_aspect: Fraction | None = None  # width over height
    start_seconds: Fraction | None = None  # of its first frame in the source
    colour_primaries: str | None = None
    colour_transfer: str | None = None
    colour_matrix: str | None = None
    colour_range: str | None = None
    family: str | None = None  # of the VAE that encoded it
    latent_values: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.known().items():
            if name in _RATIOS and isinstance(value, numbers.Real) and 0 <= float(value) < 1e9:
                exact = Fraction(float(value)).limit_denominator(10**6)
                object.__setattr__(self, name, as_standard(exact) if name == "frame_rate" else exact)
            elif name in _RATIOS or (name in _COUNTS and not (isinstance(value, numbers.Integral) and int(value) > 0)):
                raise InputError(f"{name} is {value!r}. Give a {'whole ' * (name in _COUNTS)}number above 0.")
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise InputError(f"{name} is {str(value)[:20]!r}. Use one of {', '.join(_CHOICES[name])}.")

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def tags(self) -> Tags:
        """For a video that is written. What is unknown is as in HD video."""
        found = self.colour_primaries, self.colour_transfer, self.colour_matrix, self.colour_range
        usual = Tags(matrix="bt2020nc" if self.colour_primaries == "bt2020" else "bt709")
        return Tags(*(tag or default for tag, default in zip(found, usual, strict=True)))

    def as_metadata(self) -> dict[str, str]:
        return {_VERSION_KEY: _VERSION} | {name: str(value) for name, value in self.known().items() if value}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> "ClipFacts":
        """Raises `ValueError`."""
        names = ClipFacts.__dataclass_fields__ if _VERSION_KEY in metadata else _OF_VERSION_1
        values: dict[str, Any] = {name: metadata[name] for name in names if name in metadata}
        for name in values.keys() & {*_COUNTS, *_RATIOS}:
            if not re.fullmatch(r"\d{1,20}(\.\d{1,20}|/[1-9]\d{0,19})?", values[name]):
                raise ValueError(f"its {name} is {values[name][:20]!r}")
            values[name] = (int(Fraction(values[name])) if name in _COUNTS else Fraction(values[name])) or None
        return ClipFacts(**values)
