"""All that differs between ComfyUI versions."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from comfy.cli_args import LatentPreviewMethod, args
from comfy_api.latest import io

from ...vae.network import Conditioning
from . import running_job
from .attributes import overridden


def free_bytes(patcher: Any, device: torch.device) -> float:
    """Return the device's free memory, including what idle models would give up.

    Newer versions keep idle models resident until they are pushed out, and only the patcher counts those as free.
    """
    if device.type == "cuda" and hasattr(patcher, "get_free_memory"):
        return float(patcher.get_free_memory(device))
    return float(management.get_free_memory(device))


def release_host_memory(device: torch.device, wanted_bytes: float) -> None:
    """Ask ComfyUI to give up all its pinned copies of weights, and as many cached results as `wanted_bytes` needs.

    Dynamic VRAM keeps copies of weights pinned in most of the host memory, and can read them from disk again.
    Cached results fill the rest; those took work to make, so no more of them go than is needed.
    """
    total_host_bytes = management.get_total_memory(torch.device("cpu"))
    if hasattr(management, "ensure_pin_budget"):
        management.ensure_pin_budget(total_host_bytes)
    elif "pins_required" in inspect.signature(management.free_memory).parameters:
        management.free_memory(0, device, pins_required=total_host_bytes)
    if release_cached := getattr(sys.modules.get("comfy.memory_management"), "extra_ram_release", None):
        release_cached(wanted_bytes)


def file_name_of(patcher: Any) -> str:
    """Return the name of the file that the stock loader has read a VAE from, or "" if that is not known.

    Older versions do not keep it. There, it is that of the job's tiny VAE, if the job has just one: only for those does
    the name matter.
    """
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    if arguments and isinstance(arguments[0], str):
        return Path(arguments[0]).stem
    if hasattr(comfy.sd, "load_vae_patcher") or not running_job.node_id():
        return ""
    loaders = (entry for entry in running_job.prompt().values() if entry["class_type"] == "VAELoader")
    names = {PureWindowsPath(str(entry["inputs"].get("vae_name"))).stem for entry in loaders}  # it takes both slashes
    tiny = [name for name in names if "tae" in name.lower()]
    return tiny[0] if len(tiny) == 1 else ""


def allows_pinning() -> bool:
    """Say whether host memory may be pinned. Older versions pin nothing themselves, and have no flag to forbid it."""
    return not getattr(args, "disable_pinned_memory", False)


def may_load(path: Path) -> bool:
    """Say whether a model file may be loaded. Managed builds have a list of allowed ones, which their reader checks."""
    try:
        from app.governance import model_allowed
    except ImportError:
        return True
    return bool(model_allowed(str(path)))


def output_dtype(vae: Any) -> torch.dtype:
    """Return the dtype of a VAE's results. In older versions it is always float32."""
    return vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32


def schema(search_aliases: list[str], **fields: Any) -> io.Schema:
    """Return a node's schema, without what older versions lack.

    `has_intermediate_output` has ComfyUI send a cached node's report to the editor again.
    """
    newer = {"search_aliases": search_aliases, "has_intermediate_output": not fields.get("is_output_node")}
    return io.Schema(
        **fields, **{name: value for name, value in newer.items() if name in io.Schema.__dataclass_fields__}
    )


def shows_previews() -> bool:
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


def fixed_seed() -> Any:
    """Return the `control_after_generate` that keeps a seed fixed. Older versions can only be told to show the control.

    A seed that changed by itself would decode again on every run.
    """
    return io.ControlAfterGenerate.fixed if hasattr(io, "ControlAfterGenerate") else True


def ltx_config(model: Any) -> dict[str, Any] | None:
    """Return the config of a stock LTX model, or None for any other model.

    Older versions do not keep the config, but the model still shows what it was built from.
    """
    if isinstance(getattr(model, "config", None), dict):
        ignored_by_comfyui = "encoder_spatial_padding_mode", "decoder_spatial_padding_mode"
        return {key: value for key, value in model.config.items() if key not in ignored_by_comfyui}
    if not all(hasattr(getattr(model, half, None), "blocks_desc") for half in ("encoder", "decoder")):
        return None
    encoder = model.encoder
    decoder = model.decoder
    encoder_padding = encoder.conv_in.conv.padding_mode
    decoder_padding = decoder.conv_in.conv.padding_mode
    padding = {"encoder_spatial_padding_mode": encoder_padding, "decoder_spatial_padding_mode": decoder_padding}
    if encoder_padding == decoder_padding:
        padding["spatial_padding_mode"] = encoder_padding
    return {
        **padding,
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
    """Say whether a stock LTX model takes its timestep and noise scale as arguments, as in older versions."""
    return "timestep" in inspect.signature(type(model).decode).parameters


@contextmanager
def conditioned(model: Any, conditioning: Conditioning) -> Iterator[dict[str, float]]:
    """Set a stock LTX model's timestep, noise scale and seed within the block, and yield the `vae_options` to pass.

    Older versions take the timestep and the noise scale as options. Newer ones read them from the model's attributes.
    """
    values = {"timestep": conditioning.timestep, "noise_scale": conditioning.noise_scale}
    as_options = takes_noise_as_options(model)
    attributes = {} if as_options else {f"decode_{name}": value for name, value in values.items()}
    with torch.random.fork_rng(range(torch.cuda.device_count())), overridden(model, **attributes):
        torch.manual_seed(conditioning.seed)
        yield values if as_options else {}


def source_of(video: Any) -> tuple[Any, tuple[float, float]]:
    """Return the file behind a VIDEO, as a name or an open file, and the seconds in it where the VIDEO starts and ends.

    The file is None if the VIDEO is anything but a range of a file's frames, as when it is cropped.
    """
    # These attributes are private, and older versions lack them.
    start = getattr(video, "_VideoFromFile__start_time", 0)
    duration = getattr(video, "_VideoFromFile__duration", 0)
    crop = getattr(video, "_VideoFromFile__crop", 0)
    if type(video).__name__ != "VideoFromFile" or crop:
        return None, (0, math.inf)
    if start < 0:  # it counts from the end
        start = max(0, video._get_raw_duration() + start)
    end = start + duration if duration else math.inf
    return video.get_stream_source(), (start, end)


def nested(video: torch.Tensor, audio: torch.Tensor) -> Any:
    """Return an audio and video latent, or the video alone on older versions, which have no such latents."""
    try:
        from comfy.nested_tensor import NestedTensor
    except ImportError:
        return video
    return NestedTensor([video, audio])
