"""Where `temporal_overlap` applies. It asks for the approximate schedule in `tiling/graph/overlap.py`."""

from dataclasses import replace

from ...errors import InputError
from ...notices import Notice, warning
from ...tiling.settings import Tiling
from .latents import Latents
from .source import Source


def settled(tiling: Tiling, source: Source) -> tuple[Tiling, list[Notice]]:
    """Return the settings with the overlap that applies to this source, and a warning if it is ignored."""
    overlap = tiling.temporal_overlap
    exact = replace(tiling, temporal_overlap=None)
    if overlap is None or not isinstance(source, Latents):
        return exact, []
    if source.is_part:
        raise InputError(
            "temporal_overlap cannot be used with a range of frames or a crop, which are parts of the exact result.",
            "Set temporal_overlap to -1, or decode the whole clip.",
        )
    if reason := source.layout.why_no_overlap:
        return exact, [warning(f"temporal_overlap is ignored: {reason}.")]
    if source.is_differentiable:
        raise InputError(
            "temporal_overlap cannot be used with differentiable=True: only the exact result has a gradient.",
            "Set it to None.",
        )
    usual_tile_frames = 4 if overlap < 4 else 2 * overlap  # stable-diffusion.cpp's default, if the overlap fits in it
    return replace(tiling, tile_frames=tiling.tile_frames or usual_tile_frames), []
