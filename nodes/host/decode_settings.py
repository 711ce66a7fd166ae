"""The inputs that all decode nodes share."""

from typing import Any, NamedTuple

from ...errors import InputError
from ...tiling.graph.span import Size
from ...tiling.settings import Tiling
from ...vae.network import Conditioning
from ...vae.part import Crop, box_of


class Part(NamedTuple):
    """The part of a clip that is wanted. A count or a side of 0 reaches to the end."""

    first_frame: int = 0
    frame_count: int = 0
    crop_x: int = 0
    crop_y: int = 0
    crop_width: int = 0
    crop_height: int = 0
    repeated_frames: int = 0  # so many at its start repeat an earlier video's, and are dropped

    def frames_of(self, size: Size) -> slice | None:
        """Return the wanted frames of a clip of this size, or None for all."""
        if not (self.first_frame or self.frame_count or self.repeated_frames):
            return None
        # `box_of` checks each range, and resolves a first frame that counts from the end.
        start = box_of(size, slice(self.first_frame, None), None)[0].start
        asked_stop = start + self.frame_count if self.frame_count else None
        stop = box_of(size, slice(start, asked_stop), None)[0].stop
        if self.repeated_frames >= stop - start:
            raise InputError(
                f"repeated_frames is {self.repeated_frames}, which leaves none of the {stop - start}. Lower it."
            )
        return slice(start + self.repeated_frames, stop)

    def crop_of(self, size: Size) -> Crop | None:
        """Return the wanted pixels of a clip of this size, or None for all."""
        if not (self.crop_x or self.crop_y or self.crop_width or self.crop_height):
            return None
        _, height, width = size
        return (
            self.crop_x,
            self.crop_y,
            self.crop_width or width - self.crop_x,
            self.crop_height or height - self.crop_y,
        )


class DecodeSettings(NamedTuple):
    tiling: Tiling
    part: Part
    latent_values: str
    conditioning: Conditioning | None  # None leaves it to the VAE

    @staticmethod
    def from_inputs(
        latent_values: str = "raw", conditioning: Conditioning | None = None, **inputs: Any
    ) -> "DecodeSettings":
        part = Part(**{name: value for name, value in inputs.items() if name in Part._fields})
        tiling = Tiling.from_inputs(**{name: value for name, value in inputs.items() if name not in Part._fields})
        return DecodeSettings(tiling, part, latent_values, conditioning)
