"""A VAE that ComfyUI's own model runs, a chunk of time in each call, so that the clip is never held whole.

That is MiniMax H3's. It encodes each 17 frames by themselves, to 5 latent frames, and leaves off the clip's last 3. It
decodes each 17 frames from those 5 and the next 2, and blends their start with what the chunk before has made of it.
Its own result is the right one, so nothing is done here but to give it the pieces on which each part of that depends.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ....errors import PrecisionError
from ....tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ....tiling.graph.span import Size
from ....vae.families.minimax import MINIMAX_H3
from ....vae.sources.source import first_bad_frame, pad_by_repeating
from ....vae.weights import checksum
from .. import changes
from ..attributes import overridden
from ..jobs import running_job
from ..reporting.obstacle import Obstacle
from ..reporting.progress import check_cancel
from ..reporting.report import OWN_CHUNKS, Call, Report
from . import other_vaes
from .model_view import model_behind

_MADE_ROOM = "The GPU's memory ran out, so other models were unloaded, and it carried on."
_RULE = "clip_length", "tokens_chunk_size", "token_overlap", "token_drop", "frame_overlap", "decode_output_shape"


class ChunkedVAE:
    """It serves one encode or decode, and keeps that call's figures."""

    latent_format = MINIMAX_H3

    @staticmethod
    def of(vae: Any, obstacle: Obstacle | None) -> "ChunkedVAE | None":
        """Return a VAE in this form if all that keeps it from the engine is that it cuts its own tiles."""
        if obstacle != other_vaes.MINIMAX_H3.obstacle:
            return None
        model = model_behind(vae.first_stage_model)
        return ChunkedVAE(vae) if all(hasattr(model, name) for name in _RULE) else None

    def __init__(self, vae: Any) -> None:
        self.vae = vae
        self._model = model_behind(vae.first_stage_model)
        self.chunk_frames: int = self._model.clip_length
        self.space_ratio: int = vae.spacial_compression_encode()
        self._started = time.perf_counter()
        self._estimated_bytes = 0
        self._has_made_room = False

    def decoded_size(self, latent_shape: torch.Size) -> Size:
        """Return the frames, the height and the width that a latent [B, C, t, h, w] decodes to."""
        _, _, frames, height, width = self._model.decode_output_shape(latent_shape)
        return frames, height, width

    def usual_length(self, frames: int, rounding: Callable[[float], int]) -> int:
        """Return a length that comes back whole, which is 1 or 17n + 5, by rounding n with this function."""
        rest = self._model.frame_overlap
        return 1 if frames == 1 else self.chunk_frames * max(0, rounding((frames - rest) / self.chunk_frames)) + rest

    def decode(self, latent: Tensor, frames: slice) -> Iterator[Tensor]:
        """Yield these frames of one clip's latent [C, t, h, w], in pieces [F, H, W, C] in the range of an IMAGE."""
        model = self._model
        step = model.tokens_chunk_size
        last_chunk = max(0, math.ceil((latent.shape[1] - model.token_overlap) / step) - 1)
        decode_chunk = _RememberingTheLast(getattr(model, "_adaptive_decode", None))
        start = frames.start
        while start < frames.stop:
            chunk = min(start // self.chunk_frames, last_chunk)
            stop = frames.stop if chunk == last_chunk else min(frames.stop, (chunk + 1) * self.chunk_frames)
            is_blended = chunk > 0 and start - chunk * self.chunk_frames < model.frame_overlap
            first_chunk = chunk - 1 if is_blended else chunk
            window = latent[None, :, first_chunk * step : (chunk + 1) * step + model.token_overlap]
            # The model is given two chunks so that it blends them. It has decoded the first of them in the last call.
            with overridden(model, _adaptive_decode=decode_chunk):
                pixels = self._run("decode", window.shape, functools.partial(self._decoded, window))
            offset = first_chunk * self.chunk_frames
            yield pixels[0, :, start - offset : stop - offset].movedim(0, 3)
            del pixels
            start = stop

    def _decoded(self, window: Tensor) -> Tensor:
        vae = self.vae
        pixels = self._model.decode(window.to(vae.device, vae.vae_dtype)).to(vae.output_device, vae.vae_output_dtype())
        processed = vae.process_output(pixels)
        return pixels if processed is None else processed

    def encode(self, read: Callable[[int, int], Tensor], frames: int, progress: Callable[[int, int], None]) -> Tensor:
        """Encode one clip to [C, t, h, w]. `read(lo, hi)` gives those of its frames as an IMAGE."""
        if frames == 1:  # a still has a way of its own through the model
            return self._encoded(read(0, 1))
        chunk_count = math.ceil(frames / self.chunk_frames)
        pieces = []
        for chunk in range(chunk_count):
            start = chunk * self.chunk_frames
            pixels = read(start, min(frames, start + self.chunk_frames))
            filled = slice(0, self.chunk_frames), slice(0, pixels.shape[1]), slice(0, pixels.shape[2])
            with overridden(self._model, token_drop=0) if chunk < chunk_count - 1 else nullcontext():
                pieces.append(self._encoded(pad_by_repeating(pixels, filled)))
            progress(chunk + 1, chunk_count)
        return torch.cat(pieces, dim=1)

    def _encoded(self, image: Tensor) -> Tensor:
        vae = self.vae
        clip = vae.process_input(vae.vae_encode_crop_pixels(image).movedim(3, 0)[None]).to(vae.vae_dtype)
        latent = self._run("encode", clip.shape, functools.partial(self._model.encode, clip, device=vae.device))
        return latent[0].to(vae.output_device, vae.vae_output_dtype())

    def _run(self, verb: str, shape: torch.Size, call: Callable[[], Tensor]) -> Tensor:
        """Load the model as ComfyUI would, and make one call. If the GPU is full, unload all others and call again."""
        vae = self.vae
        estimated_bytes = int(getattr(vae, f"memory_used_{verb}")(shape, vae.vae_dtype))
        self._estimated_bytes = max(self._estimated_bytes, estimated_bytes)
        for is_retry in False, True:
            check_cancel()
            try:
                with management.cuda_device_context(vae.device), running_job.own_code():
                    if is_retry:
                        self._make_room()
                    management.load_models_gpu([vae.patcher], estimated_bytes, force_full_load=vae.disable_offload)
                    return self._checked(call())
            except Exception as error:
                if shortage_in(error) is not Shortage.DEVICE:
                    raise
                reason = str(error).partition("\n")[0][:200]  # the error itself would hold the failed call's tensors
        raise DeviceFullError(
            f"{vae.device} ran out of memory in one chunk of this {verb}, with all other models unloaded ({reason}).",
            "Close other programs, or use a smaller picture.",
        )

    def _checked(self, result: Tensor) -> Tensor:
        """Return a chunk's result [B, C, T, H, W], or raise if it is not finite."""
        if first_bad_frame(result, 2) is None:
            return result
        dtype = self.vae.vae_dtype
        remedy = "The weights may be damaged." if dtype == torch.float32 else "Start ComfyUI with --fp32-vae."
        raise PrecisionError(f"The input is finite, but the VAE made NaN or infinity in {dtype}.", remedy)

    def _make_room(self) -> None:
        """Unload every other model. ComfyUI would not do so under dynamic VRAM, where it counts them as free."""
        ours = [each for each in management.current_loaded_models if each.model and each.model.model is self._model]
        management.free_memory(1e30, self.vae.device, keep_loaded=ours)
        management.soft_empty_cache()
        self._has_made_room = True

    def decoder_key(self) -> str | None:
        """Return a text that is equal wherever the decoder is, or None if another pack has had a hand in it."""
        vae = self.vae
        model = self._model
        is_stock = changes.is_stock(vae.process_output) and not changes.is_replaced(model, "decode")
        if not is_stock or changes.change_in_patcher(vae.patcher, "decode", weights_too=True):
            return None
        if changes.change_in_network(model, "decode", {}):
            return None
        settings = {name: value for name, value in vars(model).items() if name.startswith(("til", "token", "clip"))}
        weights = [tensor for name, tensor in model.state_dict().items() if not name.startswith("encoder.")]
        return repr((vae.vae_dtype, settings, checksum(weights)))

    def report(self, verb: str, file_bytes: int = 0) -> Report:
        """Say how the call went. `file_bytes` is the size of a result that lies in a file."""
        in_ram = torch.device(self.vae.device).type == "cpu"
        seconds = time.perf_counter() - self._started
        call = Call(verb, OWN_CHUNKS, "", self._estimated_bytes, in_ram, seconds, file_bytes=file_bytes)
        details = (
            f"{self.latent_format.family}'s VAE is made for its own tiles, so this is its own result, from ComfyUI's "
            f"model, {self.chunk_frames} frames at a time. memory_gib and the tile sizes do not apply to it."
        )
        return Report([_MADE_ROOM] if self._has_made_room else [], details=details, calls=[call])


class _RememberingTheLast:
    """Calls a function of one tensor, unless that equals the one before. What it remembers is kept off the GPU."""

    def __init__(self, function: Callable[[Tensor], Tensor] | None) -> None:
        self._function = function
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, values: Tensor) -> Tensor:
        assert self._function is not None  # a model that lacks it never calls this
        if self._last and torch.equal(self._last[0], values.cpu()):
            return self._last[1].to(values.device, copy=True)
        self._last = None
        result = self._function(values)
        self._last = values.to("cpu", copy=True), result.to("cpu", copy=True)
        return result
