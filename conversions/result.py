"""What a conversion gives back."""

from dataclasses import dataclass
from pathlib import Path

from ..media.latent_files.facts import ClipFacts
from ..tiling.planning.plan import Plan


@dataclass(frozen=True)
class FileResult:
    """The file that `encode_file` or `decode_file` has written, and how it was made."""

    path: Path
    facts: ClipFacts  # of what was written
    latent_shape: tuple[int, ...]
    plan: Plan  # the last that ran. It has the warnings
