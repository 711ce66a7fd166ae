"""What the user asks for."""

import numbers
from dataclasses import astuple, dataclass

from ..errors import InputError
from ..notices import Wording


@dataclass(frozen=True)
class Tiling:
    """The settings of one call. None lets the planner choose.

    Tile sizes are used as given where they fit the memory, and are upper limits where they do not.
    """

    memory_gib: float | None = None  # all that the call allocates on the compute device, apart from its result
    tile_frames: int | None = None  # latent frames, for encoding too
    tile_size: int | None = None  # pixels, rounded down to whole latent cells
    temporal_overlap: int | None = None  # latent frames. Any value selects the approximate scheme
    host_gib: float | None = None  # all that it allocates in host memory, a result there included

    def __post_init__(self) -> None:
        for name, size in ("memory_gib", self.memory_gib), ("host_gib", self.host_gib):
            if size is not None and not (isinstance(size, numbers.Real) and size > 0):
                raise InputError(f"{name} is {size!r}. Give a number above 0, or leave it automatic.")
        for name, least in (("tile_frames", 1), ("tile_size", 1), ("temporal_overlap", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
                raise InputError(f"{name} is {value!r}. Give a whole number from {least} up, or leave it automatic.")
        frames = self.tile_frames
        overlap = self.temporal_overlap
        if frames and overlap is not None and overlap >= frames:
            remedy = f"for the exact result, or to at most {frames - 1}, or raise tile_frames to {overlap + 1}."
            raise InputError(
                f"temporal_overlap ({overlap}) must be smaller than tile_frames ({frames}).",
                Wording(
                    f"Set it to None {remedy}", command_line=f"Set it to -1 {remedy}", editor=f"Set it to -1 {remedy}"
                ),
            )

    @staticmethod
    def from_inputs(
        memory_gib: float = 0, tile_frames: int = 0, tile_size: int = 0, temporal_overlap: int = -1, host_gib: float = 0
    ) -> "Tiling":
        """Make the settings from widgets or flags, where 0 is automatic and an overlap of -1 is off."""
        overlap = None if temporal_overlap == -1 else temporal_overlap
        return Tiling(memory_gib or None, tile_frames or None, tile_size or None, overlap, host_gib or None)

    def with_defaults_from(self, base: "Tiling") -> "Tiling":
        """Return these settings, with those of `base` wherever these are automatic."""
        return Tiling(
            *(theirs if ours is None else ours for ours, theirs in zip(astuple(self), astuple(base), strict=True))
        )
