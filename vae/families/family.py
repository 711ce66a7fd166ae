"""What a family of VAEs tells the rest of the pack. Each one is listed in `registry`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .latent_format import LatentFormat
from .layout import Config, Layout, Shapes

RenamingRules = Iterable[tuple[str, str]]  # regular expressions and their replacements, in order


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to recognise one family's files, and which of its models are published.

    Tensors go by their original names: those of the makers' own code, which ComfyUI uses too.
    """

    description: str  # its entry where an error lists the VAEs that the pack knows
    matches: Callable[[Shapes], bool]  # says whether these tensors are of this family
    recognise: Callable[[Shapes, Config], Layout]  # reads the layout from them, or raises a `FileError`
    released: Mapping[str, Layout]  # the published models, by their names on the command line
    latent_formats: tuple[LatentFormat, ...] = ()  # those that no other family brings

    # How its tensors' names start, in any form of file, where that is not "encoder." or "decoder.".
    other_name_starts: tuple[str, ...] = ()
    # Maps diffusers' names to the original ones. It returns None for any names that are not this family's in diffusers.
    from_diffusers_names: Callable[[list[str]], dict[str, str] | None] = lambda names: None
    diffusers_classes: tuple[str, ...] = ()  # the names of the classes that `for_diffusers` takes


def renamed(name: str, rules: RenamingRules) -> str:
    """Return a tensor's name after each of the rules has been applied to it in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
