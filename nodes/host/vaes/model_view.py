"""What other packs get as `first_stage_model`: the model itself, but with a `decode` and an `encode` that tile.

A view shares the model's attributes, so whatever a pack sets on it, or on a layer, is set on the model.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from ....vae.modules import uncompiled
from ..reporting import showing
from .managed_model import ManagedModel

NO_LAYERS = (
    "A VAE from Load Tiled Video VAE has weights but no layers, so a node that changes layers can do nothing to it. "
    "Leave that node out, or use the stock Load VAE and put it before Video VAE Tiling."
)


class _Owner(Protocol):
    """What a view needs of its `BoundedVAE`."""

    layers_were_requested: bool

    def as_network(self, verb: str, values: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor: ...


class _View:
    """The methods that a view has in place of its model's. `_view_class` mixes them with the model's class."""

    __slots__ = ()
    _model: nn.Module
    _vae: _Owner

    def decode(self, z: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return self._vae.as_network("decode", z, arguments, options)

    def encode(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return self._vae.as_network("encode", x, arguments, options)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        is_from_torch = "prefix" in options  # torch's `parameters` comes here too, and passes a prefix
        if not is_from_torch:
            self._warn_if_it_has_no_layers()
        return self._model.named_modules(*arguments, **options)

    def apply(self, change: Callable[[nn.Module], None]) -> "_View":
        self._warn_if_it_has_no_layers()
        self._model.apply(change)
        return self

    def _warn_if_it_has_no_layers(self) -> None:
        if isinstance(self._model, ManagedModel):
            self._vae.layers_were_requested = True
            showing.tell(NO_LAYERS)

    def __setattr__(self, name: str, value: Any) -> None:
        is_method_of_a_view = isinstance(getattr(value, "__self__", None), _View)
        if is_method_of_a_view and name in ("decode", "encode"):
            vars(self).pop(name, None)  # a pack puts back what it had replaced
        else:
            setattr(self._model, name, value)

    def __copy__(self) -> nn.Module:
        return copy.copy(self._model)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._model, memo)


@functools.cache
def _view_class(model_class: type, name: str) -> type:
    """Make the class for views of one kind of model. It is a subclass, so that a view passes `isinstance` checks."""
    return type(name, (_View, model_class), {"__slots__": ("_model", "_vae")})


def view_of(model: nn.Module, vae: _Owner) -> Any:
    """Return a view of `model` whose `decode` and `encode` run through `vae`. Its class has the stock class's name."""
    model_class: Any = type(model)
    name = model.vae.layout.stock.class_name if isinstance(model, ManagedModel) else model_class.__name__
    view: Any = object.__new__(_view_class(model_class, name))
    # The view's own `__setattr__` would pass these on to the model.
    object.__setattr__(view, "__dict__", vars(model))
    object.__setattr__(view, "_model", model)
    object.__setattr__(view, "_vae", vae)
    return view


def model_behind(model: Any) -> Any:
    """Return the model inside a view or a wrapper of torch.compile. Anything else is returned as it is."""
    model = uncompiled(model)
    return model._model if isinstance(model, _View) else model
