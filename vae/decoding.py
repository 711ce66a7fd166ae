"""The source of a decode: checking the latent, and mixing in the noise of a timestep-conditioned VAE."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, check_choice
from ..media.facts import LATENT_VALUES, ClipFacts
from ..tiling.graph.span import extent, whole
from ..tiling.running.executor import Reader
from .families.layout import Layout
from .families.wan_statistics import rescaled
from .network import Conditioning, Network
from .noise import latent_noise, pixel_noise_key
from .part import Crop, box_of, unpadded
from .source import Source, check_size, first_bad_frame, gradient_warnings, plain_floats, repeating_the_last

IGNORED_CONDITIONING = "This VAE is not timestep-conditioned, so the timestep, noise scale and seed were ignored."
_IGNORED_TIMESTEP = "The timestep and the noise scale do not apply to this decoder, and were ignored."
_RIGHT_VAE = {
    16: "Use the Wan 2.1 VAE (wan_2.1_vae): the Wan 2.2 14B models use it too, and only the 5B uses the Wan 2.2 VAE.",
    48: "It comes from the Wan 2.2 5B model: use the Wan 2.2 VAE (wan2.2_vae).",
    128: "Use the LTX video VAE that was released with the model that made it.",
}


class Latents(Source):
    verb = "decode"
    too_long_remedy = "Decode straight to a file with Tiled Decode to Video (decode_stream in Python), or free memory."

    def __init__(
        self,
        layout: Layout,
        latent: Tensor,
        conditioning: Conditioning,
        frames: int | slice | None = None,
        noise: Tensor | None = None,
        crop: Crop | None = None,
        facts: ClipFacts | None = None,
        latent_values: str = "raw",
    ) -> None:
        """`noise` [B, C, F, H, W] replaces the seeded noise. What the `facts` show to be padding is cut off."""
        check_choice("latent_values", latent_values, LATENT_VALUES)
        given, latent, self.facts = latent, _checked_latent(layout, latent), facts or ClipFacts()
        self.latent = rescaled(latent, "raw") if latent_values == "normalised" and layout.normalises else latent
        _check_conditioning(conditioning)
        batch, channels, length, height, width = latent.shape
        net = Network((layout.decoder_frames(length), height, width), channels)
        layout.decoder(net)
        super().__init__(layout, net.graph, batch, latent.device, latent.dtype)
        self.conditioning = conditioning
        self.warnings += gradient_warnings(given) + _contradictions(self.facts, layout, latent_values)
        if given.ndim == 4 and batch == channels:
            self.warnings.append(
                f"The latent {list(given.shape)} has four axes, and is read as {batch} still images. If it is one "
                "clip [channels, frames, height, width], put a batch axis in front."
            )
        if noise is not None:
            self.noises = _checked_noise(layout, noise, self.output_shape).unbind()
        elif layout.takes_noise:
            self.noises = [pixel_noise_key(conditioning.seed, item) for item in range(batch)]
            self.notes.append(
                f"Seed {conditioning.seed}. The noise is this pack's own, so fine grain differs from stock's."
            )
        self.tile_copies = 2 * (layout.decoder_frames(length) > length)
        self.size = unpadded(
            net.graph.sizes[-1], self.facts, layout.time_ratio, layout.space_ratio, layout.output_scale
        )  # of the whole clip
        self.box, self.is_part = box_of(self.size, frames, crop), isinstance(frames, slice) or crop is not None
        if self.is_part:
            time, rows, columns = self.box
            self.notes.append(
                f"Frames {time.start} to {time.stop - 1} of {self.size[0]}: {extent(columns)} x {extent(rows)} pixels "
                f"at x = {columns.start}, y = {rows.start}."
            )
        self.noisy = layout.timestep_conditioned and conditioning.noise_scale > 0
        self.copy_bytes = self.noisy * (length + 2) * channels * height * width * max(4, latent.element_size())
        if layout.timestep_conditioned:
            self.notes.append(str(conditioning))

    def overlap(self, asked: int | None) -> tuple[int | None, str | None]:
        if asked is not None and self.is_part:
            raise InputError(
                "temporal_overlap cannot be used with a range of frames or a crop, which are parts of the exact "
                "result. Set temporal_overlap to -1, or decode the whole clip."
            )
        if asked is not None and self.layout.causal:
            return None, "temporal_overlap is ignored: this VAE never looks at later frames."
        if asked is not None and self.layout.takes_noise:
            return None, "temporal_overlap is ignored: it is for the convolutional LTX decoders."
        return asked, None

    def note_unused(self, timestep_given: bool, seed_given: bool) -> None:
        """For a caller that was told a timestep or a noise scale, or a seed."""
        if self.layout.takes_noise:
            self.notes += [_IGNORED_TIMESTEP] * timestep_given
        elif not self.layout.timestep_conditioned and (timestep_given or seed_given):
            self.notes.append(IGNORED_CONDITIONING)

    def with_its_noise_mixed_in(self) -> "Latents":
        """For a comparison with other code, which would draw other noise. None is left to draw."""
        everything = whole((self.latent.shape[2], self.latent.shape[3], self.latent.shape[4]))
        clips = [self.reader(item, self.dtype)(everything) for item in self.items] if self.noisy else []
        latent = torch.stack(clips).movedim(4, 1) if clips else self.latent
        quiet = Latents(
            self.layout.without_noise(), latent, replace(self.conditioning, noise_scale=0), facts=self.facts
        )
        quiet.notes = self.notes + ["The noise between the layers is left out."] * (quiet.layout != self.layout)
        quiet.warnings = self.warnings
        return quiet

    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        clip = self.latent[item].movedim(0, 3)
        if self.noisy and not clip.is_meta:
            scale, seed = self.conditioning.noise_scale, self.conditioning.seed
            clip = clip.to("cpu", copy=True, dtype=torch.promote_types(clip.dtype, torch.float32))
            for number, frame in enumerate(clip):
                frame.mul_(1 - scale).add_(latent_noise(seed, item, number, *frame.shape), alpha=scale)
        return lambda box: repeating_the_last(clip[min(box[0].start, len(clip) - 1) : box[0].stop, box[1], box[2]], box)


def _contradictions(facts: ClipFacts, layout: Layout, latent_values: str) -> list[str]:
    found, families = [], {facts.family or layout.family, layout.family}
    if len(families - {"LTX"}) > 1:  # a tiny VAE does not say for which LTX it is
        found.append(
            f"The latent was encoded with a VAE of {facts.family}, but this one is of {layout.family}. If the picture "
            "is wrong, use the other."
        )
    if layout.normalises and facts.latent_values not in (None, latent_values):
        found.append(
            f"The latent was encoded with {facts.latent_values} values, but is decoded as {latent_values}. If the "
            "picture is washed out or burnt, change latent_values."
        )
    return found


def placeholder(shape: Sequence[int]) -> Tensor:
    """Stands for an input that is planned for but never read."""
    if any(not isinstance(length, numbers.Integral) or length < 1 for length in shape):
        raise InputError(f"The shape {list(shape)} is not made of whole numbers above 0. Check the clip's size.")
    if math.prod(map(int, shape)) >= 2**62:
        raise InputError(f"The shape {list(shape)} is too large for any tensor. Check the clip's size.")
    return torch.empty((), device="meta").expand(*shape)


def _checked_latent(layout: Layout, latent: Tensor) -> Tensor:
    if not isinstance(latent, Tensor) or latent.ndim not in (4, 5) or not latent.is_floating_point():
        found = f"{latent.dtype} {list(latent.shape)}" if isinstance(latent, Tensor) else type(latent).__name__
        raise InputError(f"The latent must be a float tensor [batch, channels, frames, height, width], not {found}.")
    shape, latent = list(latent.shape), plain_floats(latent[:, :, None] if latent.ndim == 4 else latent)
    _, channels, length, height, width = latent.shape
    if channels != layout.latent_channels:
        raise _wrong_channels(layout, shape)
    if 0 in latent.shape:
        raise InputError(f"The latent is empty: its shape is {list(latent.shape)}. Check the node that made it.")
    check_size(
        layout.pixel_frames(length), height * layout.space_ratio, width * layout.space_ratio, layout.time_ratio - 1
    )
    if (bad := first_bad_frame(latent, 2)) is not None:
        raise InputError(
            f"The input latent holds NaN or infinity, first in latent frame {bad} (counting from 0). The VAE is not "
            "the cause: check the sampler, and the precision and attention mode of the diffusion model."
        )
    return latent


def _checked_noise(layout: Layout, noise: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As [B, F, H, W, C], which `shape` is."""
    if not layout.takes_noise:
        raise InputError(
            f"noise was given, but only a diffusion decoder takes it, and this is {layout.name}. Leave it out."
        )
    wanted = [shape[0], shape[4], *shape[1:4]]
    if not (isinstance(noise, Tensor) and noise.is_floating_point() and list(noise.shape) == wanted):
        found = f"{noise.dtype} {list(noise.shape)}" if isinstance(noise, Tensor) else type(noise).__name__
        raise InputError(f"The noise must be a float tensor of the whole result's shape, {wanted}, not {found}.")
    if (bad := first_bad_frame(noise := plain_floats(noise), 2)) is not None:
        raise InputError(f"The noise holds NaN or infinity, first in frame {bad}. Draw it with torch.randn.")
    return noise.movedim(1, 4)


def _wrong_channels(layout: Layout, shape: list[int]) -> InputError:
    channels, wanted = shape[1], layout.latent_channels
    remedy = _RIGHT_VAE.get(channels, "It is not a Wan or LTX video latent: use the VAE of the model that made it.")
    # Wan's own code leaves out the batch, taehv puts frames first, and some tools put channels last.
    others = [0] if len(shape) == 4 else [2]
    others += [] if channels in _RIGHT_VAE else [len(shape) - 1]
    axis = next((axis for axis in others if shape[axis] == wanted), None)
    if axis is None:
        return InputError(f"The latent has {channels} channels, but this VAE ({layout.name}) takes {wanted}. {remedy}")
    move = "put a batch axis in front (latent[None])" if axis == 0 else f"move it (latent.movedim({axis}, 1))"
    other_vae = f" If it has {channels} channels, this is the wrong VAE. {remedy}" if channels in _RIGHT_VAE else ""
    return InputError(
        f"The latent is {shape}, but this VAE ({layout.name}) takes [batch, {wanted} channels, frames, height, width]. "
        f"If axis {axis} holds the channels, {move}, and set latent_values if its maker normalises.{other_vae}"
    )


def _check_conditioning(conditioning: Conditioning) -> None:
    for name in ("timestep", "noise_scale"):
        value = getattr(conditioning, name)
        if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise InputError(f"The decode {name} is {value!r}. Give a number from 0 to 1.")
    if not (isinstance(conditioning.seed, numbers.Integral) and 0 <= conditioning.seed < 2**64):
        raise InputError(f"The seed is {conditioning.seed!r}. Give a whole number from 0 to 2^64 - 1.")
