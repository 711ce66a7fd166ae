"""What other packs get as `first_stage_model`: the model itself, but with a `decode` and an `encode` that tile.

A view shares the model's attributes, so whatever a pack sets on it, or on a layer, is set on the model.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from . import changes, reports
from .managed_model import ManagedModel

NO_LAYERS = (
    "A VAE from Load Tiled Video VAE has weights but no layers, so a node that changes layers can do nothing to it. "
    "Leave that node out, or use the stock Load VAE and put it before Video VAE Tiling."
)


class _Owner(Protocol):
    """What a view needs of its `BoundedVAE`."""

    searched: bool

    def as_network(self, verb: str, values: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor: ...


class _View:
    __slots__ = ()
    _model: nn.Module
    _vae: _Owner

    def decode(self, z: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return self._vae.as_network("decode", z, arguments, options)

    def encode(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return self._vae.as_network("encode", x, arguments, options)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(self._model, ManagedModel) and "prefix" not in options:  # which `parameters` passes
            self._vae.searched = True
            reports.tell(NO_LAYERS)
        return self._model.named_modules(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(value, "__self__", None), _View) and name in ("decode", "encode"):
            vars(self).pop(name, None)  # a pack puts back what it had replaced
        else:
            setattr(self._model, name, value)

    def __copy__(self) -> nn.Module:
        return copy.copy(self._model)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._model, memo)


@functools.cache
def _view_class(kind: type, name: str) -> type:
    return type(name, (_View, kind), {"__slots__": ("_model", "_vae")})


def view_of(model: nn.Module, vae: _Owner) -> Any:
    name = model.vae.layout.stock_class_name if isinstance(model, ManagedModel) else type(model).__name__
    kind: Any = type(model)
    view: Any = object.__new__(_view_class(kind, name))
    for key, value in {"__dict__": vars(model), "_model": model, "_vae": vae}.items():
        object.__setattr__(view, key, value)
    return view


def model_behind(model: Any) -> Any:
    model = changes.uncompiled(model)
    return model._model if isinstance(model, _View) else model
