"""The base class of every family's layout, and helpers that read widths and counts from tensor shapes."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from ...errors import FileError
from ...notices import Notice, warning
from ..network import Conditioning, Network
from .latent_format import LatentFormat

Shapes = Mapping[str, tuple[int, ...]]  # by tensor name
Config = Mapping[str, Any] | None  # None where a file has none


class StockNetwork(NamedTuple):
    """How ComfyUI's own network for a layout behaves, where the nodes have to do the same."""

    class_name: str = "VideoVAE"  # other packs look at it
    is_right: bool = True  # it gives the right picture, if ComfyUI can build it at all
    takes_ragged_sides: bool = True  # it can encode sides that are no multiple of the space ratio
    takes_unit_range: bool = False  # its pixels are in [0, 1], not in [-1, 1]
    takes_frames_first: bool = False  # it also decodes a latent [B, t, C, h, w], with or without the batch axis
    implied_tensors: Mapping[str, float] = {}  # scalars that a file may leave out, but that ComfyUI's loader needs


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """One architecture at one set of widths. It holds no tensor."""

    name: str
    latent_channels: int
    time_ratio: int
    space_ratio: int
    input_channels: int = 3
    output_channels: int = 3
    output_scale: int = 1  # the decoder's picture is this many times the size of the encoder's
    has_encoder: bool = True
    moments: bool = False  # the encoder gives its log-variances too, after the mean, and does not scale it
    causal: bool = True  # the decoder never looks at later frames
    timestep_conditioned: bool = False
    takes_noise: bool = False  # it starts from noise on the pixels, which the seed decides
    conditioning: Conditioning = field(default_factory=Conditioning)  # the config's defaults
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)  # it is known to work in these, best first
    assumptions: tuple[str, ...] = ()  # notes for the user on what was assumed because the file does not say
    guess: str = field(default="", repr=False, compare=False)  # a warning, if the picture may be wrong for a guess

    has_time_axis: ClassVar[bool] = True  # frames affect one another. An image VAE takes each frame as a still
    diffusers_clamps: ClassVar[bool] = False  # diffusers' class clamps the decoded pixels to [-1, 1]

    @abstractmethod
    def decoder(self, net: Network) -> None:
        """Append the layers from a LATENT's values (value 0) to pixels in [-1, 1]."""

    @abstractmethod
    def encoder(self, net: Network) -> None:
        """Append the layers from pixels in [-1, 1] to a LATENT's values."""

    @abstractmethod
    def narrowed(self, divisor: int) -> "Layout":
        """Return a layout with the same layers, whose inner widths are divided by `divisor`."""

    def notices(self) -> list[Notice]:
        """Return what every encode and decode tells the user about this VAE."""
        details = [Notice((text,), is_warning=False, is_detail=True) for text in self.assumptions]
        return [*details, warning(self.guess)] if self.guess else details

    @property
    def stock(self) -> StockNetwork:
        return StockNetwork(is_right=self.output_scale == 1)

    def as_stock_loads_it(self, scaled_as: str | None, file_name: str = "") -> "Layout":
        """Return this layout, completed with what ComfyUI's loader made of the file, unless its name says otherwise.

        `scaled_as` names the class in `comfy.latent_formats` by which that network scales its latents, if any.
        """
        return self

    def as_diffusers_builds_it(self, config: Mapping[str, Any], encoder_padding: str, decoder_padding: str) -> "Layout":
        """Return this layout as diffusers' class runs it, or raise a `FileError` if the engine would differ."""
        return self

    @property
    @abstractmethod
    def latent_format(self) -> LatentFormat: ...

    @property
    def family(self) -> str:
        """The name that a latent file records. VAEs of one family take the same latents."""
        return self.latent_format.family

    def takes_latents_of(self, family: str) -> bool:
        """Say whether a latent that records this family is meant for this VAE."""
        return family == self.family

    def mismatch_warning(self, family: str | None, latent_frames: int) -> str | None:
        """Return a warning if a latent, which may record a family, seems meant for another VAE.

        `latent_frames` is for the image VAEs among the subclasses, to which a clip is such a sign too.
        """
        if not family or self.takes_latents_of(family):
            return None
        return (
            f"The latent was encoded with a VAE of {family}, but this one is of {self.family}. If the picture "
            "is wrong, use the other."
        )

    def ignores(self, tensor_name: str) -> bool:
        """Say whether a file may hold this tensor although the network does not read it."""
        return False

    @property
    def why_no_overlap(self) -> str | None:
        """Why `temporal_overlap` does not apply to this decoder, as a clause, or None if it does."""
        return "this VAE never looks at later frames" if self.causal else None

    @property
    def statistics(self) -> tuple[str, str] | None:
        """The names of the latent's stored deviation and mean."""
        return None

    def facts(self) -> dict[str, str]:
        """Return the labelled lines that `inspect` prints for this family, beyond those that every family has."""
        return {}

    def pixel_frames(self, latent_frames: int) -> int:
        """Return how many frames of video a latent of this many frames stands for."""
        return (latent_frames - 1) * self.time_ratio + 1

    def decoder_frames(self, latent_frames: int) -> int:
        """Return how many frames the decoder reads for a latent of this many. Any extra ones repeat the last."""
        return latent_frames

    def encoder_frames(self, latent_frames: int) -> int:
        """Return how many frames the encoder reads to make this many latent frames."""
        return self.pixel_frames(latent_frames)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every tensor that the network reads, found by building it for a small clip."""
        decoder = Network((self.decoder_frames(2), 2, 2), self.latent_channels)
        self.decoder(decoder)
        if not self.has_encoder:
            return decoder.expected
        encoder = Network((self.encoder_frames(2), 2 * self.space_ratio, 2 * self.space_ratio), self.input_channels)
        self.encoder(encoder)
        return encoder.expected | decoder.expected


def elements(shapes: Shapes, name: str) -> int:
    """Return how many values a tensor holds, or raise an error if it is missing or empty.

    Counts, unlike shapes, survive the converters that merge the first two axes of a convolution's filters.
    """
    if name not in shapes:
        raise missing_tensor_error(name)
    if 0 in shapes[name]:
        raise FileError(f"has an empty tensor: {name}.", "Download it again, or use the original release.")
    return math.prod(shapes[name])


def agreed_width(shapes: Shapes, *names: str) -> int:
    """Return the length of vectors that should be equally long.

    Where they differ the majority wins, so that a later error blames the odd one.
    """
    return statistics.median_low(elements(shapes, name) for name in names)


def count_numbered(shapes: Shapes, prefix: str) -> int:
    """Count the numbered modules `prefix`.0, `prefix`.1 and so on, and raise an error if a number is skipped."""
    children = {name.removeprefix(f"{prefix}.").split(".")[0] for name in shapes if name.startswith(f"{prefix}.")}
    count = sum(child.isdecimal() for child in children)
    for number in range(count):
        if str(number) not in children:
            raise missing_tensor_error(f"{prefix}.{number}.*")
    return count


def missing_tensor_error(name: str) -> FileError:
    return FileError(f"lacks the tensor {name}.", "Download it again, or use the original release.")
