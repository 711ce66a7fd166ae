"""What every family answers, and reading widths from tensor shapes."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...errors import FileError
from ..network import Conditioning, Network
from .latent_format import LatentFormat

Shapes = Mapping[str, tuple[int, ...]]
Config = Mapping[str, Any] | None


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
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)  # that it is known to work in, best first
    assumptions: tuple[str, ...] = ()  # about what the file cannot tell

    @abstractmethod
    def decoder(self, net: Network) -> None:
        """Append the layers from a LATENT's values (value 0) to pixels in [-1, 1]."""

    @abstractmethod
    def encoder(self, net: Network) -> None:
        """Append the layers from pixels in [-1, 1] to a LATENT's values."""

    @abstractmethod
    def narrowed(self, divisor: int) -> "Layout":
        """The same layers with fewer channels inside."""

    def named(self, file_name: str) -> "Layout":
        """With what only the file's name can tell."""
        return self

    def as_stock_loads_it(self, takes_raw_latents: bool) -> "Layout":
        """With what ComfyUI's loader, which hides the file's name, made of it."""
        return self

    def with_scaling(self, scaling: str) -> "Layout":
        """Taking "raw" or "normalised" latents, where the family leaves that open."""
        notes = dict.fromkeys((*self.assumptions, "latent_scaling is ignored: it applies to tiny Wan VAEs only."))
        return replace(self, assumptions=tuple(notes))

    def without_noise(self) -> "Layout":
        """Between the decoder's layers."""
        return self

    def as_diffusers_runs_it(self, encoder_padding: str, decoder_padding: str) -> "Layout":
        """With what its config does not say."""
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

    def ignores(self, tensor_name: str) -> bool:
        """Say whether a file may hold this tensor although the network does not read it."""
        return False

    @property
    def diffusers_clamps(self) -> bool:
        """Whether diffusers' class clamps the decoded pixels to [-1, 1]."""
        return False

    @property
    def stock_takes_unit_range(self) -> bool:
        """Whether the pixels of ComfyUI's network for this family are in [0, 1], not in [-1, 1]."""
        return False

    @property
    def stock_runs_it(self) -> bool:
        """Whether ComfyUI's own `VAE`, if it can build this network at all, gives the right picture."""
        return self.output_scale == 1

    @property
    def stock_class_name(self) -> str:
        """Of ComfyUI's network for this family, where other packs look at it."""
        return "VideoVAE"

    @property
    def statistics(self) -> tuple[str, str] | None:
        """The names of the latent's stored deviation and mean."""
        return None

    def implied_tensors(self) -> dict[str, float]:
        """Scalars that a file may leave out, but ComfyUI's loader needs."""
        return {}

    def facts(self) -> dict[str, str]:
        """For `inspect`, beyond what every family has."""
        return {}

    def pixel_frames(self, latent_frames: int) -> int:
        return (latent_frames - 1) * self.time_ratio + 1

    def decoder_frames(self, latent_frames: int) -> int:
        """How many frames the decoder reads for a latent of that many. The last one is repeated."""
        return latent_frames

    def encoder_frames(self, latent_frames: int) -> int:
        """How many frames the encoder reads to make that many."""
        return self.pixel_frames(latent_frames)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the network reads, found by building it."""
        net = Network((self.decoder_frames(2), 2, 2), self.latent_channels)
        self.decoder(net)
        if not self.has_encoder:
            return net.expected
        back = Network((self.encoder_frames(2), 2 * self.space_ratio, 2 * self.space_ratio), self.input_channels)
        self.encoder(back)
        return back.expected | net.expected


def missing(name: str) -> FileError:
    return FileError(f"lacks the tensor {name}.", "Download it again, or use the original release.")


def elements(shapes: Shapes, name: str) -> int:
    """Counts, unlike shapes, survive the converters that merge a kernel's first two axes."""
    if name not in shapes:
        raise missing(name)
    if 0 in shapes[name]:
        raise FileError(f"has an empty tensor: {name}.", "Download it again, or use the original release.")
    return math.prod(shapes[name])


def agreed_width(shapes: Shapes, *names: str) -> int:
    """The length of vectors that should be equal. The majority wins, so that an error blames the odd one."""
    return statistics.median_low(elements(shapes, name) for name in names)


def count_numbered(shapes: Shapes, prefix: str) -> int:
    """How many n there are among the names that start with `prefix`.n. They must run from 0 without a gap."""
    parts = {name[len(prefix) + 1 :].split(".")[0] for name in shapes if name.startswith(prefix + ".")}
    count = sum(part.isdecimal() for part in parts)
    if absent := [number for number in range(count) if str(number) not in parts]:
        raise missing(f"{prefix}.{absent[0]}.*")
    return count
