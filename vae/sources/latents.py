"""The source of a decode: checking the latent, and mixing in the noise of a timestep-conditioned VAE."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, check_choice
from ...media.latent_files.facts import LATENT_VALUES, ClipFacts
from ...notices import Notice, Wording, note, warning
from ...tiling.graph.graph import Graph
from ...tiling.graph.span import Box, extent, whole
from ...tiling.running.executor import Reader
from ..families.layout import Layout
from ..families.ltx.graphs import without_noise
from ..families.registry import likely_format
from ..network import Conditioning, Network
from ..noise import latent_noise, pixel_noise_key
from .source import NO_GRADIENT, Source, check_size, first_bad_frame, needs_gradient, pad_by_repeating, plain_floats
from .wanted_box import Crop, box_of, unpadded

IGNORED_CONDITIONING = note("This VAE is not timestep-conditioned, so the timestep, noise scale and seed were ignored.")
_IGNORED_TIMESTEP = note("The timestep and the noise scale do not apply to this decoder, and were ignored.")


class Latents(Source):
    """A checked latent [B, C, t, h, w], its decoder's graph, and the part of the result that is wanted."""

    verb = "decode"
    too_long_remedy = Wording(
        python="Decode in pieces with decode_stream (Tiled Decode to Video in ComfyUI), or free memory.",
        editor="Decode straight to a file with Tiled Decode to Video, or free memory.",
    )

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
        first_frame: int = 0,
    ) -> None:
        """Check the arguments and build the graph.

        `noise` [B, C, F, H, W] replaces the seeded noise. What the `facts` show to be padding is cut off.
        `first_frame` is the latent's place in a longer clip, by which each frame's noise is drawn.
        """
        check_choice("latent_values", latent_values, LATENT_VALUES)
        _check_conditioning(conditioning)
        self.facts = facts or ClipFacts()
        checked = checked_latent(layout.name, layout.latent_channels, latent, self.facts)
        batch, channels, length, height, width = checked.shape
        ratio = layout.space_ratio
        check_size(layout.pixel_frames(length), height * ratio, width * ratio, layout.time_ratio - 1, batch)
        check_finite_latent(checked, first_frame)
        self._given_shape = latent.shape
        self._is_rescaled = latent_values == "normalised" and layout.latent_format.normalises
        self.latent = layout.latent_format.rescaled(checked, "raw") if self._is_rescaled else checked
        self.layout = layout
        super().__init__(layout, self.graph_for(layout.decoder_frames(length)), batch, checked.device, checked.dtype)
        self._first_frame = first_frame
        self.conditioning = conditioning
        self.notices += _possible_mistakes(layout, latent, self.facts, latent_values)

        if noise is not None:
            self.noises = _checked_noise(layout, noise, self.output_shape).unbind()
        elif layout.takes_noise:
            self.noises = [pixel_noise_key(conditioning.seed, item) for item in range(batch)]
            self.notices.append(
                note(f"Seed {conditioning.seed}. The noise is this pack's own, so fine grain differs from stock's.")
            )

        padded_size = self.graph.sizes[-1]
        self.size = unpadded(padded_size, self.facts, layout.time_ratio, layout.space_ratio, layout.output_scale)
        self.box = box_of(self.size, frames, crop)
        self.is_part = isinstance(frames, slice) or crop is not None
        if self.is_part:
            time, rows, columns = self.box
            pixels = f"{extent(columns)} x {extent(rows)} pixels at x = {columns.start}, y = {rows.start}"
            self.notices.append(note(f"{_frames_text(time, self.size[0])}: {pixels}."))

        if layout.decoder_frames(length) > length:  # filling up a tile with the last frame copies it
            self.tile_copies = 2
        self._mixes_in_noise = layout.timestep_conditioned and conditioning.noise_scale > 0
        if self._mixes_in_noise:
            self.copy_bytes = (length + 2) * channels * height * width * max(4, checked.element_size())
        if layout.timestep_conditioned:
            self.notices.append(note(str(conditioning)))

    def graph_for(self, frames: int) -> Graph:
        _, channels, _, height, width = self.latent.shape
        net = Network((frames, height, width), channels)
        self.layout.decoder(net)
        return net.graph

    def note_unused(self, timestep_given: bool, seed_given: bool) -> None:
        """Add a note if the user gave a timestep, a noise scale or a seed that this VAE ignores."""
        if self.layout.takes_noise:
            if timestep_given:
                self.notices.append(_IGNORED_TIMESTEP)
        elif not self.layout.timestep_conditioned and (timestep_given or seed_given):
            self.notices.append(IGNORED_CONDITIONING)

    def with_its_noise_mixed_in(self) -> "Latents":
        """Return a source of the whole clip that can be compared with code that draws other noise.

        Its latent holds the seeded noise already, and its layers add none. A diffusion decoder still starts from noise.
        """
        latent = self.latent
        if self._mixes_in_noise:
            everything = whole((latent.shape[2], latent.shape[3], latent.shape[4]))
            latent = torch.stack([self.reader(item, self.dtype)(everything) for item in self.items]).movedim(4, 1)
        layout = without_noise(self.layout)
        noiseless = Latents(layout, latent, replace(self.conditioning, noise_scale=0), facts=self.facts)
        noiseless.notices = list(self.notices)
        if layout != self.layout:
            noiseless.notices.append(note("The noise between the layers is left out."))
        return noiseless

    def reader(self, item: int, dtype: torch.dtype, frames: np.ndarray | None = None) -> Reader:
        """Return a reader of one item's latent, with the noise of a timestep-conditioned VAE mixed in."""
        clip = self.latent[item].movedim(0, 3)
        if self._mixes_in_noise and not clip.is_meta:
            scale = self.conditioning.noise_scale
            seed = self.conditioning.seed
            clip = clip.to("cpu", copy=True, dtype=torch.promote_types(clip.dtype, torch.float32))
            for number, frame in enumerate(clip, self._first_frame):
                frame.mul_(1 - scale).add_(latent_noise(seed, item, number, *frame.shape), alpha=scale)

        def read(box: Box) -> Tensor:
            time, rows, columns = box
            first_frame = min(time.start, len(clip) - 1)  # past the end of the clip, its last frame repeats
            return pad_by_repeating(clip[first_frame : time.stop, rows, columns], box)

        return read

    def input_gradient(self, gradient: Tensor) -> Tensor:
        if self._mixes_in_noise:
            gradient.mul_(1 - self.conditioning.noise_scale)
        if self._is_rescaled:
            gradient.mul_(gradient.new_tensor(self.layout.latent_format.deviations))
        return gradient.movedim(4, 1).view(self._given_shape)


def _frames_text(frames: slice, length: int) -> str:
    if extent(frames) == length:
        return "All frames"
    if frames.stop == length and extent(frames) == 1:
        return f"The last of {length} frames"
    which = f"Frame {frames.start}" if extent(frames) == 1 else f"Frames {frames.start} to {frames.stop - 1}"
    return f"{which} of {length}, counting from 0"


def _possible_mistakes(layout: Layout, latent: Tensor, facts: ClipFacts, latent_values: str) -> Iterator[Notice]:
    """Yield a warning for each sign that this decode is not the one that the user means."""
    if needs_gradient(latent):
        yield NO_GRADIENT
    if mismatch := layout.mismatch_warning(facts.family, latent.shape[2] if latent.ndim == 5 else 1):
        yield warning(mismatch)
    if layout.latent_format.normalises and facts.latent_values not in (None, latent_values):
        yield warning(
            f"The latent was encoded with {facts.latent_values} values, but is decoded as {latent_values}. If the "
            "picture is washed out or burnt, change latent_values."
        )
    if layout.has_time_axis and latent.ndim == 4 and len(latent) == layout.latent_channels:
        yield warning(
            f"The latent {list(latent.shape)} has four axes, and is read as {len(latent)} still images. If it is one "
            "clip [channels, frames, height, width], put a batch axis in front."
        )


def placeholder(shape: Sequence[int]) -> Tensor:
    """Return a tensor with no memory, to stand for an input that is planned for but never read."""
    if any(not isinstance(length, numbers.Integral) or length < 1 for length in shape):
        raise InputError(f"The shape {list(shape)} is not made of whole numbers above 0. Check the clip's size.")
    if math.prod(map(int, shape)) >= 2**62:
        raise InputError(f"The shape {list(shape)} is too large for any tensor. Check the clip's size.")
    return torch.empty((), device="meta").expand(*shape)


def checked_latent(vae_name: str, channels: int, latent: Tensor, facts: ClipFacts) -> Tensor:
    """Return the latent as [B, C, t, h, w], or raise if its type or shape is wrong. Four axes are still images."""
    if not isinstance(latent, Tensor) or latent.ndim not in (4, 5) or not latent.is_floating_point():
        found = f"{latent.dtype} {list(latent.shape)}" if isinstance(latent, Tensor) else type(latent).__name__
        raise InputError(f"The latent must be a float tensor [batch, channels, frames, height, width], not {found}.")
    given_shape = list(latent.shape)
    latent = plain_floats(latent[:, :, None] if latent.ndim == 4 else latent)
    if latent.shape[1] != channels:
        raise wrong_channels(vae_name, channels, given_shape, facts)
    if 0 in latent.shape:
        raise InputError(f"The latent is empty: its shape is {list(latent.shape)}. Check the node that made it.")
    return latent


def check_finite_latent(latent: Tensor, first_frame: int = 0) -> None:
    if (bad := first_bad_frame(latent, 2)) is not None:
        raise InputError(
            f"The input latent holds NaN or infinity, first in latent frame {first_frame + bad} (counting from 0). "
            "The VAE is not the cause: check the sampler, and the precision and attention mode of the diffusion model."
        )


def _checked_noise(layout: Layout, noise: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Check the user's noise [B, C, F, H, W], and return it in the result's `shape`, which is [B, F, H, W, C]."""
    if not layout.takes_noise:
        raise InputError(
            f"noise was given, but only a diffusion decoder takes it, and this is {layout.name}. Leave it out."
        )
    wanted = [shape[0], shape[4], *shape[1:4]]
    if not (isinstance(noise, Tensor) and noise.is_floating_point() and list(noise.shape) == wanted):
        found = f"{noise.dtype} {list(noise.shape)}" if isinstance(noise, Tensor) else type(noise).__name__
        raise InputError(f"The noise must be a float tensor of the whole result's shape, {wanted}, not {found}.")
    noise = plain_floats(noise)
    if (bad := first_bad_frame(noise, 2)) is not None:
        raise InputError(f"The noise holds NaN or infinity, first in frame {bad}. Draw it with torch.randn.")
    return noise.movedim(1, 4)


def wrong_channels(vae_name: str, wanted: int, shape: list[int], facts: ClipFacts) -> InputError:
    """Make the error for a latent of this shape and a VAE that takes `wanted` channels."""
    channels = shape[1]
    found = likely_format(channels, facts)
    advice = found.right_vae if found else "It is no latent that this pack knows: use the VAE of the model it is from."
    # Wan's own code leaves out the batch, taehv puts frames first, and some tools put channels last.
    other_axes = [0 if len(shape) == 4 else 2]
    if found is None:
        other_axes.append(len(shape) - 1)
    axis = next((axis for axis in other_axes if shape[axis] == wanted), None)
    if axis is None:
        return InputError(f"The latent has {channels} channels, but this VAE ({vae_name}) takes {wanted}.", advice)
    move = "put a batch axis in front (latent[None])" if axis == 0 else f"move it (latent.movedim({axis}, 1))"
    remedy = [f"If axis {axis} holds the channels, {move}, and set latent_values if its maker normalises."]
    if found:
        remedy += [f"If it has {channels} channels, this is the wrong VAE.", advice]
    return InputError(
        f"The latent is {shape}, but this VAE ({vae_name}) takes [batch, {wanted} channels, frames, height, width].",
        *remedy,
    )


def _check_conditioning(conditioning: Conditioning) -> None:
    for name in ("timestep", "noise_scale"):
        value = getattr(conditioning, name)
        if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise InputError(f"The decode {name} is {value!r}. Give a number from 0 to 1.")
    if not (isinstance(conditioning.seed, numbers.Integral) and 0 <= conditioning.seed < 2**64):
        raise InputError(f"The seed is {conditioning.seed!r}. Give a whole number from 0 to 2^64 - 1.")
