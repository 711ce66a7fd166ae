"""The running node's progress bar, its preview, and Cancel."""

import base64
import io
import math
import sys
import time
from collections.abc import Callable

import comfy.model_management as management
import comfy.utils
import torch
from comfy.cli_args import LatentPreviewMethod, args
from PIL import Image
from torch import Tensor

from ..jobs import running_job

_PREVIEW_SECONDS = 0.5  # the least time from one preview to the next


def check_cancel(*_: int) -> None:
    """Raise if the user has pressed Cancel. It ignores its arguments, so that it can serve as a `Progress`."""
    management.throw_exception_if_processing_interrupted()


class Bar:
    """The running node's progress bar. It is a `Progress` that raises on Cancel."""

    def __init__(self) -> None:
        self._bar = comfy.utils.ProgressBar(1)
        self._next_preview = 0 if _shows_previews() else math.inf

    def __call__(self, done: int, total: int) -> None:
        check_cancel()  # the bar checks too, but not at every update
        self._bar.update_absolute(done, total)

    def show(self, fetch: Callable[[], Tensor]) -> None:
        """Fetch a frame [H, W, C] in [-1, 1] and show it, if a preview is due. This method is an `OnFrame`."""
        if time.monotonic() < self._next_preview:
            return
        frame = fetch()
        step = max(1, max(frame.shape[:2]) // args.preview_size)
        pixels = (frame[::step, ::step, :3].float() * 127.5 + 128).nan_to_num_().clamp_(0, 255).to("cpu", torch.uint8)
        jpeg = io.BytesIO()
        Image.fromarray(pixels.contiguous().numpy()).save(jpeg, "JPEG")
        # ComfyUI's own previews stay on a node, hide its result, and land on whichever workflow is open.
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        running_job.send_to_the_editor("frame", {"node": running_job.node_id(), "frame": url})
        self._next_preview = time.monotonic() + _PREVIEW_SECONDS


def _shows_previews() -> bool:
    """Say whether the running node should show previews of its frames.

    ComfyUI's previews are off by default, as a sampler's take work. Ours take none, so in the editor they are on
    unless the user has turned previews off.
    """
    if args.preview_method != LatentPreviewMethod.NoPreviews:
        return True
    server = running_job.server()
    if server is None or any(word.startswith("--preview-method") for word in sys.argv):
        return False
    running_prompts = server.prompt_queue.get_current_queue_volatile()[0]
    for prompt in running_prompts:
        extra_data = prompt[3]
        is_from_the_editor = bool(extra_data.get("extra_pnginfo"))
        if is_from_the_editor and extra_data.get("preview_method") != "none":
            return True
    return False
