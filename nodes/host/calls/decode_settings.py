"""The inputs that all decode nodes share."""

from typing import Any, NamedTuple

from ....errors import InputError
from ....tiling.graph.span import Size
from ....tiling.settings import Tiling
from ....vae.network import Conditioning
from ....vae.sources.wanted_box import Crop


class WantedPart(NamedTuple):
    """The part of a clip that is wanted. A count or a side of 0 reaches to the end."""

    first_frame: int = 0
    frame_count: int = 0
    crop_x: int = 0
    crop_y: int = 0
    crop_width: int = 0
    crop_height: int = 0
    repeated_frames: int = 0  # the node's input: a count of frames at its start that an earlier video has, to drop

    def frames_of(self, size: Size) -> slice | None:
        """Return the wanted frames of a clip of this size, or None for all."""
        if not (self.first_frame or self.frame_count or self.repeated_frames):
            return None
        length, height, width = size
        whole = f"The clip has {length} frames of {width} x {height} pixels."
        if not -length <= self.first_frame < length:
            raise InputError(f"first_frame is {self.first_frame}. {whole}", f"Give {-length} to {length - 1}.")
        start = self.first_frame % length
        if not 0 <= self.frame_count <= length - start:
            raise InputError(
                f"frame_count is {self.frame_count}, from frame {start} on. {whole}",
                f"Give 1 to {length - start}, or 0 for all.",
            )
        stop = start + self.frame_count if self.frame_count else length
        if self.repeated_frames >= stop - start:
            raise InputError(
                f"repeated_frames is {self.repeated_frames}, which leaves none of the {stop - start}. Lower it."
            )
        return slice(start + self.repeated_frames, stop)

    def crop_of(self, size: Size) -> Crop | None:
        """Return the wanted pixels of a clip of this size, or None for all."""
        if not (self.crop_x or self.crop_y or self.crop_width or self.crop_height):
            return None
        length, height, width = size
        sides = (
            ("crop_x", self.crop_x, "crop_width", self.crop_width, width),
            ("crop_y", self.crop_y, "crop_height", self.crop_height, height),
        )
        for start_name, start, extent_name, extent, side in sides:
            if not (0 <= start < side and 0 <= extent <= side - start):
                raise InputError(
                    f"{start_name} = {start} and {extent_name} = {extent} reach outside the picture. The clip has "
                    f"{length} frames of {width} x {height} pixels.",
                    f"Lower them, so that they add up to at most {side}.",
                )
        crop_width = self.crop_width or width - self.crop_x
        return self.crop_x, self.crop_y, crop_width, self.crop_height or height - self.crop_y


class DecodeSettings(NamedTuple):
    tiling: Tiling
    part: WantedPart
    latent_values: str
    conditioning: Conditioning | None  # None leaves it to the VAE

    @staticmethod
    def from_inputs(
        latent_values: str = "raw", conditioning: Conditioning | None = None, **inputs: Any
    ) -> "DecodeSettings":
        part = WantedPart(**{name: value for name, value in inputs.items() if name in WantedPart._fields})
        tiling = Tiling.from_inputs(**{name: value for name, value in inputs.items() if name not in WantedPart._fields})
        return DecodeSettings(tiling, part, latent_values, conditioning)
