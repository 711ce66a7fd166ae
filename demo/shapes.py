"""Generated clips of moving shapes."""

from collections.abc import Callable

import torch


def moving_shapes(
    frames: int, height: int, width: int, seed: int, progress: Callable[[int, int], None] | None = None
) -> torch.Tensor:
    """Discs and boxes drifting over a colour gradient, as [3, F, H, W] in [-1, 1].

    Shape sizes, speeds and density are in pixels, so a small clip looks like a crop of a large one.
    """
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator) * (high - low) + low

    t = torch.arange(frames).view(-1, 1, 1)
    y = torch.arange(height).view(1, -1, 1)
    x = torch.arange(width).view(1, 1, -1)
    phase = uniform(0, 6.3, 3, 1, 1, 1) + uniform(-0.05, 0.05, 3, 1, 1, 1) * t
    clip = 0.6 * torch.sin(phase + uniform(-0.02, 0.02, 3, 1, 1, 1) * y + uniform(-0.02, 0.02, 3, 1, 1, 1) * x)

    count = (height + 24) * (width + 24) // 2200 + 1
    for number in range(count):
        elapsed = t - frames / 2
        dy = (y - uniform(-12, height + 12) - uniform(-1.2, 1.2) * elapsed).abs()
        dx = (x - uniform(-12, width + 12) - uniform(-1.2, 1.2) * elapsed).abs()
        distance = torch.hypot(dy, dx) if uniform(0, 1) < 0.6 else torch.maximum(dy, dx)
        cover = ((uniform(7, 18) - distance) / 2 + 0.5).clamp(0, 1)
        clip.lerp_(uniform(-0.9, 0.9, 3, 1, 1, 1), cover)
        if progress:
            progress(number + 1, count)
    return clip


def psnr_db(error: torch.Tensor) -> float:
    """Of a difference between two clips in [-1, 1]."""
    return float(10 * torch.log10(4 / error.detach().square().mean()))
