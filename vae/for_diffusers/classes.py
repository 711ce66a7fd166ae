"""What diffusers' class says a VAE should be, whatever has been done to the VAE since it was built."""

import functools
import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...errors import InputError
from ..families.registry import FAMILIES

# How the names of the layers start that an encode or a decode does not run.
_UNUSED_LAYERS = {"encode": ("decoder", "post_quant_conv"), "decode": ("encoder", "quant_conv")}


def stock_class(vae: Any) -> type:
    """Return diffusers' class of which this VAE is an instance, or raise if no family serves it."""
    served = [name for family in FAMILIES for name in family.diffusers_classes]
    for kind in reversed(type(vae).__mro__):
        if kind.__name__ in served:
            return kind
    raise InputError(f"for_diffusers got a {type(vae).__name__}.", f"Give it one of {', '.join(served)}.")


def is_used(name: str, verb: str) -> bool:
    """Say whether the layer or the tensor of this name takes part in an "encode" or a "decode"."""
    return not name.startswith(_UNUSED_LAYERS[verb])


def pristine(vae: Any) -> Any:
    """Return the VAE that diffusers builds from this one's config, on `meta`. Callers must not change it."""
    return _built(stock_class(vae), vae.to_json_string())


@functools.lru_cache(maxsize=8)
def _built(kind: type, config_json: str) -> nn.Module:
    accepted = inspect.signature(kind).parameters
    config = {key: value for key, value in json.loads(config_json).items() if key in accepted}
    with torch.inference_mode(False), torch.device("meta"):
        return kind(**config).train(False).requires_grad_(False)


def can_encode(vae: Any, shape: Sequence[int]) -> bool:
    """Say whether diffusers' code takes clips of this shape [B, C, F, H, W], by running it on `meta`."""
    return _can_encode(pristine(vae), tuple(shape))


@functools.lru_cache(maxsize=32)
def _can_encode(model: Any, shape: tuple[int, ...]) -> bool:
    try:
        model.encode(torch.empty(shape, device="meta"))
    except (RuntimeError, ValueError):
        return False
    return True
