"""The running node's progress bar, its preview, and Cancel."""

import math
import time
from collections.abc import Callable

import comfy.model_management as management
import comfy.utils
import torch
from comfy.cli_args import args
from PIL import Image
from torch import Tensor

from . import versions

_PREVIEW_SECONDS = 0.5  # at least, from one to the next


def check_cancel(*_: int) -> None:
    management.throw_exception_if_processing_interrupted()


class Bar:
    """A `Progress` that raises on Cancel."""

    def __init__(self) -> None:
        self._bar = comfy.utils.ProgressBar(1)
        self._next_preview = 0 if versions.shows_previews() else math.inf

    def __call__(self, done: int, total: int) -> None:
        check_cancel()  # the bar checks too, but not at every update
        self._bar.update_absolute(done, total)

    def show(self, fetch: Callable[[], Tensor]) -> None:
        """An `OnFrame`."""
        if time.monotonic() < self._next_preview:
            return
        frame = fetch()
        step = max(1, max(frame.shape[:2]) // (2 * args.preview_size))
        pixels = (frame[::step, ::step, :3].float() * 127.5 + 128).nan_to_num_().clamp_(0, 255).to("cpu", torch.uint8)
        preview = "JPEG", Image.fromarray(pixels.contiguous().numpy()), min(args.preview_size, max(frame.shape[:2]))
        self._bar.update_absolute(self._bar.current, preview=preview)
        self._next_preview = time.monotonic() + _PREVIEW_SECONDS
