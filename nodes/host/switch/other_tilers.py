"""Standing in for other packs' tiled decodes, which would cut the latent into pieces before the VAE sees it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import nodes as stock_nodes
import torch
from torch import Tensor

from ..jobs import running_job
from ..vaes import adoption
from ..values.latents import video_part
from . import interception
from .interception import Handler


def _as_ltxvideo(vae: Any, latents: dict[str, Any], last_frame_fix: bool = False, **_: Any) -> tuple[Tensor]:
    """Give an IMAGE. With `last_frame_fix`, the decoder looks ahead to a copy of the last latent frame."""
    latent = video_part(latents["samples"])
    if not last_frame_fix:
        return (vae.decode(latent).flatten(0, 1),)
    clips = vae.decode(torch.cat([latent, latent[:, :, -1:]], dim=2))
    return (clips[:, : -vae.temporal_compression_decode()].flatten(0, 1),)


def _as_kjnodes_plain(vae: Any, samples: dict[str, Any], **_: Any) -> Tensor:
    """Give an IMAGE. The node's own code does not tile here, but it holds the whole clip on the GPU."""
    return vae.decode(video_part(samples["samples"])).flatten(0, -4)


def _as_kjnodes_tiled(vae: Any, samples: Any, **_: Any) -> Tensor:
    """Give pixels in [0, 1], with the channels before the frames."""
    return vae.decode(video_part(samples)).movedim(-1, 1)


# By a node's id and the name of its method. Each function takes that method's arguments by name.
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("LTXVTiledVAEDecode", "decode"): _as_ltxvideo,
    ("LTXVSpatioTemporalTiledVAEDecode", "decode_spatial_temporal"): _as_ltxvideo,
    ("DecodeAndSaveVideo", "decode_video"): _as_kjnodes_plain,
    ("DecodeAndSaveVideo", "decode_tiled"): _as_kjnodes_tiled,
}


def install() -> None:
    for (node, method), stand_in in _STAND_INS.items():
        classes = getattr(stock_nodes.NODE_CLASS_MAPPINGS.get(node), "__mro__", ())
        if owner := next((each for each in classes if method in vars(each)), None):
            interception.inside(owner, method, functools.partial(_serve, stand_in))


def _serve(stand_in: Callable[..., Any], own: Handler, *arguments: Any, **options: Any) -> Any:
    """Decode whole if the engine will do that. Otherwise the node's own tiles are all that bounds its memory."""
    if running_job.serves_calls():
        given = inspect.signature(own).bind_partial(*arguments, **options).arguments
        parameters = inspect.signature(stand_in).parameters.values()
        needed = {each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD}
        if needed <= given.keys() and not adoption.routed(given["vae"], "decode", None)[1]:
            return stand_in(**given)
    return own(*arguments, **options)
