"""All that differs between ComfyUI versions."""

import math
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch

from .jobs import running_job


def release_host_memory(device: torch.device, wanted_bytes: float) -> None:
    """Ask ComfyUI to give up all its pinned copies of weights, and as many cached results as `wanted_bytes` needs.

    Dynamic VRAM keeps copies of weights pinned in most of the host memory, and can read them from disk again.
    Cached results fill the rest; those took work to make, so no more of them go than is needed.
    """
    total_host_bytes = management.get_total_memory(torch.device("cpu"))
    if hasattr(management, "ensure_pin_budget"):
        management.ensure_pin_budget(total_host_bytes)
    else:
        management.free_memory(0, device, pins_required=total_host_bytes)
    if release_cached := getattr(sys.modules.get("comfy.memory_management"), "extra_ram_release", None):
        release_cached(wanted_bytes)


def file_name_of(patcher: Any) -> str:
    """Return the name of the file that the stock loader has read a VAE from, or "" if that is not known.

    ComfyUI 0.18 does not keep it. There, it is that of the job's tiny VAE, if the job has just one: only for those does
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


def may_load(path: Path) -> bool:
    """Say whether a model file may be loaded. Managed builds have a list of allowed ones, which their reader checks."""
    try:
        from app.governance import model_allowed
    except ImportError:
        return True
    return bool(model_allowed(str(path)))


def source_of(video: Any) -> tuple[Any, tuple[float, float]]:
    """Return the file behind a VIDEO, as a name or an open file, and the seconds in it where the VIDEO starts and ends.

    The file is None if the VIDEO is anything but a range of a file's frames, as when it is cropped.
    """
    # These attributes are private, and only versions after 0.32 crop.
    start = getattr(video, "_VideoFromFile__start_time", 0)
    duration = getattr(video, "_VideoFromFile__duration", 0)
    crop = getattr(video, "_VideoFromFile__crop", 0)
    if type(video).__name__ != "VideoFromFile" or crop:
        return None, (0, math.inf)
    if start < 0:  # it counts from the end
        start = max(0, video._get_raw_duration() + start)
    end = start + duration if duration else math.inf
    return video.get_stream_source(), (start, end)
