"""What a latent remembers of its clip, and its form as a file's metadata."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from ...errors import InputError
from ..rates import as_standard
from ..tags import MATRIX_TAGS, PRIMARIES_TAGS, RANGE_TAGS, TRANSFER_TAGS, Tags

LATENT_VALUES = ("raw", "normalised")
_VERSION_KEY = "tiled_video_vae"
_VERSION = "2"
_VERSION_1_FACTS = ("frames", "frame_rate", "pixel_aspect")  # files of that version have no version key
_COUNTS = ("frames", "width", "height")
_RATIOS = ("frame_rate", "pixel_aspect", "start_seconds", "upscaled_by")
_CHOICES = {
    "colour_primaries": PRIMARIES_TAGS,
    "colour_transfer": TRANSFER_TAGS,
    "colour_matrix": MATRIX_TAGS,
    "colour_range": RANGE_TAGS,
    "latent_values": LATENT_VALUES,
}


@dataclass(frozen=True, kw_only=True)
class ClipFacts:
    """What is known of the clip that a latent was made from. None is unknown. The colour tags have FFmpeg's names."""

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
    upscaled_by: Fraction | None = None  # the latent was enlarged after encoding, and so were its size and its padding
    made_from: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # as `origin.marks_of` gives

    def __post_init__(self) -> None:
        """Check each known fact, and store the ratios as fractions."""
        for name, value in self.known().items():
            if name in _RATIOS:
                if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e9):
                    raise InputError(f"{name} is {value!r}. Give a number above 0.")
                exact = Fraction(float(value)).limit_denominator(10**6)
                object.__setattr__(self, name, as_standard(exact) if name == "frame_rate" else exact)
            elif name in _COUNTS and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise InputError(f"{name} is {value!r}. Give a whole number above 0.")
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise InputError(f"{name} is {str(value)[:20]!r}. Use one of {', '.join(_CHOICES[name])}.")

    def known(self) -> dict[str, Any]:
        """Return the facts that are not None and mean something to a reader, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None and name != "made_from"}

    @property
    def tags(self) -> Tags:
        """The colour tags for a video that is written of this clip. Those that are unknown are as in HD video."""
        usual = Tags(matrix="bt2020nc" if self.colour_primaries == "bt2020" else "bt709")
        return Tags(
            primaries=self.colour_primaries or usual.primaries,
            transfer=self.colour_transfer or usual.transfer,
            matrix=self.colour_matrix or usual.matrix,
            range=self.colour_range or usual.range,
        )

    def as_metadata(self) -> dict[str, str]:
        """Return the facts as a safetensors file's metadata. Those that are unknown or 0 are left out."""
        facts = self.known() | {"made_from": " ".join(sorted(self.made_from))}
        return {_VERSION_KEY: _VERSION} | {name: str(value) for name, value in facts.items() if value}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> "ClipFacts":
        """Read the facts from a file's metadata, or raise `ValueError` if one is malformed. A 0 counts as unknown."""
        names = ClipFacts.__dataclass_fields__ if _VERSION_KEY in metadata else _VERSION_1_FACTS
        values: dict[str, Any] = {name: metadata[name] for name in names if name in metadata}
        for name in values.keys() & {*_COUNTS, *_RATIOS}:
            text = values[name]
            if not re.fullmatch(r"\d{1,20}(\.\d{1,20}|/[1-9]\d{0,19})?", text):  # as in 24, 29.97 or 30000/1001
                raise ValueError(f"its {name} is {text[:20]!r}")
            number = int(Fraction(text)) if name in _COUNTS else Fraction(text)
            values[name] = None if number == 0 else number
        marks = values.get("made_from") or metadata.get("source", "")  # up to release 1.2.0, only the path's was stored
        values["made_from"] = frozenset(marks.split())
        return ClipFacts(**values)
