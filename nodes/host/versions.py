"""All that differs between ComfyUI versions."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch
from comfy.cli_args import LatentPreviewMethod, args
from comfy_api.latest import io

from ...vae.network import Conditioning
from .attributes import overridden


def free_bytes(patcher: Any, device: torch.device) -> float:
    """Newer versions keep idle models resident until they are pushed out, and only the patcher counts those as free."""
    knows_better = device.type == "cuda" and hasattr(patcher, "get_free_memory")
    return float((patcher if knows_better else management).get_free_memory(device))


def release_host_memory(device: torch.device, wanted_bytes: float) -> None:
    """Dynamic VRAM keeps copies of weights pinned in most of the host memory, and can read them from disk again.
    Cached results fill the rest; those took work to make, so no more of them go than is needed."""
    everything = management.get_total_memory(torch.device("cpu"))
    if hasattr(management, "ensure_pin_budget"):
        management.ensure_pin_budget(everything)
    elif "pins_required" in inspect.signature(management.free_memory).parameters:
        management.free_memory(0, device, pins_required=everything)
    if release_cached := getattr(sys.modules.get("comfy.memory_management"), "extra_ram_release", None):
        release_cached(wanted_bytes)


def allows_pinning() -> bool:
    """Older versions pin nothing themselves, and have no flag for it."""
    return not getattr(args, "disable_pinned_memory", False)


def may_load(path: Path) -> bool:
    """Managed builds have a list of allowed models, which their own file reader enforces."""
    try:
        from app.governance import model_allowed
    except ImportError:
        return True
    return bool(model_allowed(str(path)))


def output_dtype(vae: Any) -> torch.dtype:
    return vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32


def schema(search_aliases: list[str], **fields: Any) -> io.Schema:
    """Older versions search the names alone."""
    return io.Schema(
        **fields, **({"search_aliases": search_aliases} if "search_aliases" in io.Schema.__dataclass_fields__ else {})
    )


def shows_previews() -> bool:
    """ComfyUI's are off by default, as a sampler's take work. Ours take none, so in the editor they are on unless
    the user has turned previews off."""
    if args.preview_method != LatentPreviewMethod.NoPreviews:
        return True
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None or any(word.startswith("--preview-method") for word in sys.argv):
        return False
    extras = [item[3] for item in server.prompt_queue.get_current_queue_volatile()[0]]
    return any(each.get("extra_pnginfo") and each.get("preview_method") != "none" for each in extras)


def fixed_seed() -> Any:
    """A seed that changed by itself would decode again on every run. Older versions cannot be told so."""
    return io.ControlAfterGenerate.fixed if hasattr(io, "ControlAfterGenerate") else True


def ltx_config(model: Any) -> dict[str, Any] | None:
    """Of a stock LTX model. Older versions do not keep it, but the model still shows what it was built from."""
    halves = "encoder_spatial_padding_mode", "decoder_spatial_padding_mode"  # keys that ComfyUI ignores
    if isinstance(getattr(model, "config", None), dict):
        return {key: value for key, value in model.config.items() if key not in halves}
    if not all(hasattr(getattr(model, half, None), "blocks_desc") for half in ("encoder", "decoder")):
        return None
    encoder, decoder = model.encoder, model.decoder
    modes = encoder.conv_in.conv.padding_mode, decoder.conv_in.conv.padding_mode
    return {
        **dict(zip(halves, modes, strict=True)),
        **({"spatial_padding_mode": modes[0]} if modes[0] == modes[1] else {}),
        "encoder_blocks": encoder.blocks_desc,
        "decoder_blocks": decoder.blocks_desc,
        "causal_decoder": decoder.causal,
        "timestep_conditioning": model.timestep_conditioning,
        "latent_channels": decoder.conv_in.in_channels,
        "latent_log_var": encoder.latent_log_var,
        "norm_layer": encoder.norm_layer,
        "patch_size": decoder.patch_size,
        "dims": 3,
    }


def takes_noise_as_options(model: Any) -> bool:
    return "timestep" in inspect.signature(type(model).decode).parameters


@contextmanager
def conditioned(model: Any, conditioning: Conditioning) -> Iterator[dict[str, float]]:
    """Sets up a stock LTX model's noise. Yields the `vae_options`, by which older versions take it."""
    values = {"timestep": conditioning.timestep, "noise_scale": conditioning.noise_scale}
    as_options = takes_noise_as_options(model)
    attributes = {} if as_options else {f"decode_{name}": value for name, value in values.items()}
    with torch.random.fork_rng(range(torch.cuda.device_count())), overridden(model, **attributes):
        torch.manual_seed(conditioning.seed)
        yield values if as_options else {}


def source_of(video: Any) -> tuple[Any, tuple[float, float]]:
    """The file, by name or open, that a VIDEO is a stretch of, and that stretch in seconds. None if it is more."""
    start, duration, crop = (
        getattr(video, f"_VideoFromFile__{name}", 0) for name in ("start_time", "duration", "crop")
    )
    if type(video).__name__ != "VideoFromFile" or crop:
        return None, (0, math.inf)
    start = max(0, video._get_raw_duration() + start) if start < 0 else start
    return video.get_stream_source(), (start, start + (duration or math.inf))


def nested(video: torch.Tensor, audio: torch.Tensor) -> Any:
    """An audio and video latent, or on older versions the video alone."""
    try:
        from comfy.nested_tensor import NestedTensor
    except ImportError:
        return video
    return NestedTensor([video, audio])
