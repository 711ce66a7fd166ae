"""Unit Gaussian noise on pixels, made for any box from a key and the positions alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..span import Box, Spans, size_of
from ..weight import Lookup, Weight
from .base import Figure, SimpleOp

# This is given for each batch item: an int64 key, or a whole field [F, H, W, colours] in its place.
NOISE = Weight("noise", ())
_SIDE_BITS = 15  # for a pixel's row, and again for its column
_COLOUR_BITS = 2
_UNIFORM_BITS = 23
# SplitMix64 (Steele, Lea and Flood, 2014): the step, then each round's shift and factor. Products wrap around.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


@dataclass(frozen=True)
class PixelNoise(SimpleOp):
    """Makes pixel noise in patches, with the channels in the order "c dx dy".

    Its input only sets its size and its place in the loops.
    """

    reach: Spans
    patch: int

    launches = 24
    passes = 80
    special_frames = math.inf

    @property
    def spans(self) -> tuple[Spans, ...]:
        return (self.reach,)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        noise = lookup(NOISE)
        patch = self.patch
        colours = self.channels // patch**2
        pixels = box[0], *(slice(part.start * patch, part.stop * patch) for part in box[1:])
        if noise.ndim > 0:
            values = noise[pixels]
        else:
            values = normal(int(noise), pixels, colours, into.device, torch.promote_types(into.dtype, torch.float32))
        t, h, w = size_of(box)
        patches = values.unflatten(2, (w, patch)).unflatten(1, (h, patch)).permute(0, 1, 3, 5, 4, 2)
        into.view(t, h, w, colours, patch, patch).copy_(patches)

    def scratch_bytes(self, box_cells: Figure, window_cells: Figure, itemsize: int) -> Figure:
        return box_cells * (self.channels + self.patch**2) * 16 + 256


def normal(key: int, box: tuple[slice, ...], colours: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return unit Gaussian noise [F, H, W, colours] for a box of pixels, by hashing each position with the key.

    It is integer arithmetic up to the last step, so every device gives the same.
    """
    t, y, x, c = (torch.arange(part.start, part.stop, device=device) for part in (*box, slice(0, colours)))
    rows = (t[:, None] << _SIDE_BITS) + y
    state = (rows << (_SIDE_BITS + _COLOUR_BITS))[:, :, None, None] + ((x[:, None] << _COLOUR_BITS) + c)
    state.mul_(_STEP).add_(key)
    for shift, factor in _ROUNDS:
        # The mask makes the shift of a signed integer act as that of an unsigned one.
        state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    uniform = state.bitwise_right_shift_(64 - _UNIFORM_BITS).to(dtype)  # it is signed, so it is centred on 0
    return uniform.add_(0.5).mul_(2.0 ** (1 - _UNIFORM_BITS)).erfinv_().mul_(2**0.5)
