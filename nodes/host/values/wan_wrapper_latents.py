"""The LATENT of kijai's WanVideoWrapper. Its values are normalised, and its keys say which frames are shown."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....errors import InputError
from ....pixel_range import to_signed_range_, to_unit_range_
from ....vae.families.wan.latents import WAN_21, WAN_22
from .. import changes
from ..jobs import job_graph, running_job
from ..jobs.job_graph import Entry, Role
from .latents import facts_of, with_facts

_SAMPLERS_KEYS = {"looped", "end_image", "has_ref", "drop_last"}
_FORMATS = {each.channels: each for each in (WAN_21, WAN_22)}
_MET_THE_SWITCH = "tiled_video_vae_met_the_switch"  # an attribute of a tensor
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
    if comes_straight_from_us():
        return False  # its facts say what its values are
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


def comes_straight_from_us() -> bool:
    """Say whether one of our nodes has given the running node its LATENT, so that none has changed its values since."""
    source = _source_of_the_latent(running_job.entry_of(running_job.running_node() or ""))
    return job_graph.is_ours(running_job.entry_of(source or ""))


def _source_of_the_latent(entry: Entry) -> str | None:
    names = (name for name, kind in job_graph.linked_types(entry).items() if kind == "LATENT")
    return job_graph.sources_of(entry).get(next(names, ""))


def to_be_saved(latent: dict[str, Any]) -> dict[str, Any]:
    """Return a LATENT that says in its facts what its keys and its source say, since a file keeps only the facts."""
    if "samples" not in latent:
        raise InputError("This sampler has decoded its clip itself, and gives no latent. Save its video instead.")
    if not is_normalised(latent):
        return shown_part(latent)
    return with_facts(shown_part(latent)["samples"], replace(facts_of(latent), latent_values="normalised"))


def with_raw_values(latent: dict[str, Any]) -> dict[str, Any]:
    samples = _FORMATS[latent["samples"].shape[1]].rescaled(latent["samples"], "raw")
    return latent | with_facts(samples, replace(facts_of(latent), latent_values="raw"))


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
    if not isinstance(video, Tensor):
        return None
    images = video.to("cpu", torch.float32, copy=True)
    return images if _was_rescaled(video) else to_unit_range_(images.clamp_(-1, 1))


def undo_an_earlier_decode(node: str, inputs: dict[str, list[Any]], under_the_switch: bool) -> None:
    """Put such a sampler's frames back into [-1, 1], if the switch makes the wrapper's decode take them once more.

    That decode rescales them in place, in the sampler's cached result, and so would wash them out a second time.
    """
    for latent in inputs.get("samples", ()):
        video = latent.get("video") if isinstance(latent, dict) else None
        if not (isinstance(video, Tensor) and (under_the_switch or hasattr(video, _MET_THE_SWITCH))):
            continue
        setattr(video, _MET_THE_SWITCH, True)  # taking the switch away runs the decode again too
        if (
            _is_the_wrappers(running_job.entry_of(node))
            and running_job.role_of(node) is Role.DECODE
            and _was_rescaled(video)
        ):
            to_signed_range_(video)


def _was_rescaled(video: Tensor) -> bool:
    """In [-1, 1], a clip has some value below mid-grey."""
    return bool(video.numel() and video.amin() >= 0)


def seam_of_the_loop(latent: dict[str, Any]) -> list[Tensor]:
    """Return the latent frames around the point where a loop starts again, as the clips that the wrapper decodes."""
    samples = _trimmed(latent)
    seam = torch.cat([samples[:, :, -3:], samples[:, :, :2]], dim=2)
    return [seam] if latent.get("end_image") is None else [seam[:, :, :-1], seam[:, :, -1:]]


def looped(images: Tensor, seam_pixels: Tensor) -> Tensor:
    """Give an IMAGE the start that the wrapper gives a loop: the end of its seam, stretched to fill [0, 1]."""
    least, most = seam_pixels.aminmax()
    return torch.cat([((seam_pixels[9:] - least) / (most - least)).to(images), images[5:]])
