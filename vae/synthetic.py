"""VAEs with seeded random weights, for checks and benchmarks that have no weight file."""

import math
import re

import torch
from torch import Tensor

from .families.layout import Layout
from .families.ltx.graphs import DEVIATION, MULTIPLIER
from .video_vae import VideoVAE
from .weights import Weights, own_copy


def random_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw the weight of this name, scaled so that activations keep their size through the network.

    No bias is zero, because that would hide mistakes in the padding.
    """
    if name.endswith(MULTIPLIER):
        return torch.tensor(1000.0)
    values = torch.rand(shape, generator=generator).sub_(0.5).mul_(12**0.5)  # the mean is 0 and the variance 1
    if name.endswith(("gamma", DEVIATION, "latents_std")) or re.search(r"norm(\d|_\w+)?\.weight$", name):
        return values.mul_(0.1).add_(1)
    return values.mul_(math.prod(shape[1:]) ** -0.5 if name.endswith("weight") else 0.1)


def random_vae(layout: Layout, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> VideoVAE:
    device = torch.empty(0, device=device).device  # this fills in the device's index
    generator = torch.Generator().manual_seed(seed)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, device="meta") if device.type == "meta" else random_tensor(name, shape, generator)
        return own_copy(values, device, dtype)

    weights = Weights({name: tensor(name, shape) for name, shape in layout.tensor_shapes().items()})
    return VideoVAE(layout, weights, device, dtype)
