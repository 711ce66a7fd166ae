"""The list of families, with their released models and their latent formats."""

from ...media.latent_files.facts import ClipFacts
from .family import Family
from .hunyuan import files as hunyuan_files
from .latent_format import LatentFormat
from .ltx import diffusion_files as ltx_diffusion_files
from .ltx import files as ltx_files
from .minimax import MINIMAX_H3
from .tiny import files as tiny_files
from .wan import files as wan_files
from .wan import image_files as wan_image_files

# A file belongs to the first family that matches it.
FAMILIES: list[Family] = [
    wan_files.FAMILY,
    wan_image_files.FAMILY,
    ltx_diffusion_files.FAMILY,
    ltx_files.FAMILY,
    hunyuan_files.FAMILY,
    tiny_files.FAMILY,
]

# The layouts of all published models, by their names on the command line.
RELEASED = {name: layout for family in FAMILIES for name, layout in family.released.items()}


def formats_with(channels: int) -> list[LatentFormat]:
    """Return the known latent formats that have so many channels."""
    known = [*(each for family in FAMILIES for each in family.latent_formats), MINIMAX_H3]
    return [each for each in known if each.channels == channels]


def likely_format(channels: int, facts: ClipFacts) -> LatentFormat | None:
    """Guess a latent's format where no VAE is at hand. The family that its facts name settles it."""
    for candidate in formats_with(channels):
        if not facts.family or facts.family.startswith(candidate.family):
            return candidate
    return None
