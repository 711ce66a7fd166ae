"""Labels for pictures that stand side by side."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor


def captions(labels: Sequence[str], panel_width: int) -> Tensor:
    """A strip [H, W, 3] in [0, 1] to go under the panels. Its height is even, as video formats prefer."""
    size_pixels = max(8, min(panel_width // 14, 3 * panel_width // (2 * max(map(len, labels)))))
    font, panels = ImageFont.load_default(size_pixels), []
    for label in labels:
        panels.append(panel := Image.new("RGB", (panel_width, 2 * size_pixels)))
        ImageDraw.Draw(panel).text((panel_width / 2, size_pixels), label, "white", font, anchor="mm")
    return torch.from_numpy(np.hstack([np.asarray(panel) for panel in panels])) / 255
