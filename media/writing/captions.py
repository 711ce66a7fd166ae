"""Labels for pictures that stand side by side."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor


def captions(labels: Sequence[str], panel_width: int) -> Tensor:
    """Draw a strip [H, W, 3] in [0, 1] with one label under each panel. Its height is even, as video formats prefer."""
    longest_label = max(map(len, labels))
    fitting_pixels = 3 * panel_width // (2 * longest_label)
    font_pixels = max(8, min(panel_width // 14, fitting_pixels))
    font = ImageFont.load_default(font_pixels)
    panels = []
    for label in labels:
        panel = Image.new("RGB", (panel_width, 2 * font_pixels))
        ImageDraw.Draw(panel).text((panel_width / 2, font_pixels), label, "white", font, anchor="mm")
        panels.append(panel)
    return torch.from_numpy(np.hstack([np.asarray(panel) for panel in panels])) / 255
