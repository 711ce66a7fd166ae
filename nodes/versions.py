"""All that differs between ComfyUI versions, and the progress bar."""

import inspect
from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from comfy_api.latest import io

from ..tiling.running.executor import Progress


def free_bytes(patcher: Any, device: torch.device) -> float:
    """Newer versions keep idle models resident until they are pushed out, and only the patcher counts those as free."""
    knows_better = device.type == "cuda" and hasattr(patcher, "get_free_memory")
    return float((patcher if knows_better else management).get_free_memory(device))


def release_pinned_weights(device: torch.device) -> None:
    """Dynamic VRAM keeps copies of weights pinned in most of the host memory, and can read them from disk again."""
    everything = management.get_total_memory(torch.device("cpu"))
    if hasattr(management, "ensure_pin_budget"):
        management.ensure_pin_budget(everything)
    elif "pins_required" in inspect.signature(management.free_memory).parameters:
        management.free_memory(0, device, pins_required=everything)


def may_load(path: Path) -> bool:
    """Managed builds have a list of allowed models, which their own file reader enforces."""
    try:
        from app.governance import model_allowed
    except ImportError:
        return True
    return bool(model_allowed(str(path)))


def output_dtype() -> torch.dtype:
    return management.intermediate_dtype() if hasattr(management, "intermediate_dtype") else torch.float32


def fixed_seed() -> Any:
    """A seed that changed by itself would decode again on every run. Older versions cannot be told so."""
    return io.ControlAfterGenerate.fixed if hasattr(io, "ControlAfterGenerate") else True


def ltx_config(model: Any) -> dict[str, Any] | None:
    """Of a stock LTX model. Older versions do not keep it, but the model still shows what it was built from."""
    if isinstance(getattr(model, "config", None), dict):
        return dict(model.config)
    if not hasattr(getattr(model, "decoder", None), "blocks_desc"):
        return None
    return {
        "encoder_blocks": model.encoder.blocks_desc,
        "decoder_blocks": model.decoder.blocks_desc,
        "encoder_spatial_padding_mode": model.encoder.conv_in.conv.padding_mode,
        "decoder_spatial_padding_mode": model.decoder.conv_in.conv.padding_mode,
        "causal_decoder": model.decoder.causal,
    }


def is_cancel(error: BaseException) -> bool:
    return isinstance(error, management.InterruptProcessingException)


def progress() -> Progress:
    """Moves the running node's bar, and raises on Cancel."""
    bar = comfy.utils.ProgressBar(1)

    def update(done: int, total: int) -> None:
        management.throw_exception_if_processing_interrupted()  # the bar checks too, but not at every update
        bar.update_absolute(done, total)

    return update
