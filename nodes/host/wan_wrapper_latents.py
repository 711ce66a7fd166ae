"""The LATENT of kijai's WanVideoWrapper. Its values are normalised, and its keys say which frames are shown."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...vae.families.wan_latents import WAN_21, WAN_22
from . import changes, job_graph, running_job
from .job_graph import Entry, Role

_SAMPLERS_KEYS = {"looped", "end_image", "has_ref", "drop_last"}
_FORMATS = {each.channels: each for each in (WAN_21, WAN_22)}
_RESCALE = "WanVideoLatentReScale"  # converts between the wrapper's values and ComfyUI's


def runs_a_node_of_the_wrapper() -> bool:
    return _is_the_wrappers(running_job.entry_of(running_job.running_node() or ""))


def _is_the_wrappers(entry: Entry) -> bool:
    module = getattr(job_graph.class_of(entry), "__module__", "")
    return f"{module.partition('.')[0]}.{changes.WAN_WRAPPER_MODULE}" in sys.modules


def is_normalised(latent: dict[str, Any]) -> bool:
    """Say whether the LATENT that the running node has got holds the wrapper's values.

    The node that last gave it new values decides. Its keys cannot: not every node of the wrapper sets them, and
    ComfyUI's samplers copy them. They serve only where that node is not known.
    """
    samples = latent.get("samples")
    if not (isinstance(samples, Tensor) and samples.ndim == 5 and samples.shape[1] in _FORMATS):
        return False
    node = running_job.running_node() or ""
    while source := _source_of_the_latent(running_job.entry_of(node)):
        node = source
        entry = running_job.entry_of(node)
        if entry["class_type"] == _RESCALE:
            return bool(entry["inputs"].get("direction") == "comfy_to_wrapper")
        if _is_the_wrappers(entry) and not (running_job.role_of(node) is Role.LATENT and _source_of_the_latent(entry)):
            return True
        if running_job.role_of(node) is Role.ENCODE or {"MODEL", "GUIDER"} & {*job_graph.linked_types(entry).values()}:
            return False
    return bool(_SAMPLERS_KEYS & latent.keys())


def _source_of_the_latent(entry: Entry) -> str | None:
    names = (name for name, kind in job_graph.linked_types(entry).items() if kind == "LATENT")
    return job_graph.sources_of(entry).get(next(names, ""))


def with_raw_values(latent: dict[str, Any]) -> dict[str, Any]:
    return latent | {"samples": _FORMATS[latent["samples"].shape[1]].rescaled(latent["samples"], "raw")}


def shown_part(latent: dict[str, Any]) -> dict[str, Any]:
    """Return the LATENT without the latent frames that only guided the sampler: a reference, and an end picture."""
    if not _SAMPLERS_KEYS & latent.keys():
        return latent
    samples = _trimmed(latent)
    if latent.get("end_image") is not None and samples.shape[2] > 1:
        samples = samples[:, :, :-1]
    kept = {key: value for key, value in latent.items() if key not in _SAMPLERS_KEYS}
    return kept | {"samples": samples}


def _trimmed(latent: dict[str, Any]) -> Tensor:
    samples: Tensor = latent["samples"]
    return samples[:, :, 1 if latent.get("has_ref") else 0 : -1 if latent.get("drop_last") else None]


def finished_frames(latent: dict[str, Any]) -> Tensor | None:
    """Return the IMAGE of a sampler that has decoded as it went, or None for an ordinary LATENT."""
    video = latent.get("video")
    return video.float().clamp(-1, 1).add_(1).div_(2).cpu() if isinstance(video, Tensor) else None


def seam_of_the_loop(latent: dict[str, Any]) -> list[Tensor]:
    """Return the latent frames around the point where a loop starts again, as the clips that the wrapper decodes."""
    samples = _trimmed(latent)
    seam = torch.cat([samples[:, :, -3:], samples[:, :, :2]], dim=2)
    return [seam] if latent.get("end_image") is None else [seam[:, :, :-1], seam[:, :, -1:]]


def looped(images: Tensor, seam_pixels: Tensor) -> Tensor:
    """Give an IMAGE the start that the wrapper gives a loop: the end of its seam, stretched to fill [0, 1]."""
    least, most = seam_pixels.aminmax()
    return torch.cat([((seam_pixels[9:] - least) / (most - least)).to(images), images[5:]])
