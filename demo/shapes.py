"""Generated clips of moving shapes, and a measure of how well a VAE reproduces a clip."""

from collections.abc import Callable

import torch


def moving_shapes(
    frames: int, height: int, width: int, seed: int, progress: Callable[[int, int], None] | None = None
) -> torch.Tensor:
    """Generate a clip of discs and boxes that drift over a colour gradient, as [3, F, H, W] in [-1, 1].

    Shape sizes, speeds and density are in pixels, so a small clip looks like a crop of a large one.
    """
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator) * (high - low) + low

    t = torch.arange(frames).view(-1, 1, 1)
    y = torch.arange(height).view(1, -1, 1)
    x = torch.arange(width).view(1, 1, -1)
    per_colour = (3, 1, 1, 1)  # the shape of one random number for each channel
    phase = uniform(0, 6.3, *per_colour) + uniform(-0.05, 0.05, *per_colour) * t
    clip = 0.6 * torch.sin(phase + uniform(-0.02, 0.02, *per_colour) * y + uniform(-0.02, 0.02, *per_colour) * x)

    # There is a shape for every 2200 pixels. In the middle of the clip, its centre is at most 12 outside the picture.
    count = (height + 24) * (width + 24) // 2200 + 1
    for number in range(count):
        elapsed = t - frames / 2
        dy = (y - uniform(-12, height + 12) - uniform(-1.2, 1.2) * elapsed).abs()
        dx = (x - uniform(-12, width + 12) - uniform(-1.2, 1.2) * elapsed).abs()
        is_disc = uniform(0, 1) < 0.6
        distance = torch.hypot(dy, dx) if is_disc else torch.maximum(dy, dx)
        radius = uniform(7, 18)
        opacity = ((radius - distance) / 2 + 0.5).clamp(0, 1)  # the edge fades over two pixels
        colour = uniform(-0.9, 0.9, *per_colour)
        clip.lerp_(colour, opacity)
        if progress:
            progress(number + 1, count)
    return clip


def psnr_db(error: torch.Tensor) -> float:
    """Return the peak signal-to-noise ratio in decibels, given the difference between two clips in [-1, 1]."""
    return float(10 * torch.log10(4 / error.detach().square().mean()))
