"""The two ranges of pixel values: the networks' signed range [-1, 1], and the unit range [0, 1] of pictures."""

from torch import Tensor


def to_unit_range_(pixels: Tensor) -> Tensor:
    """Rescale from [-1, 1] to [0, 1] in place, without clamping."""
    return pixels.add_(1).div_(2)


def to_signed_range_(pixels: Tensor, white: float = 1) -> Tensor:
    """Rescale from [0, white] to [-1, 1] in place."""
    return pixels.mul_(2 / white).sub_(1)
