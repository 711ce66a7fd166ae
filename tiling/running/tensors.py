"""The tensors behind a graph's weights, for one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..device.machine import Machine
from ..graph.weight import Setting, Weight


class Tensors:
    """The `Lookup` of one call, which remembers the weights that it has made or that may stay on the device.

    Stored tensors are asked for anew in each call, because ComfyUI may move them between calls.
    """

    def __init__(self, stored: Callable[[str], Tensor], settings: Mapping[str, Any], machine: Machine) -> None:
        self._stored = stored
        self._settings = settings
        self._machine = machine
        self._known: dict[str, Tensor] = {}

    def __call__(self, weight: Weight, /) -> Tensor:
        if (known := self._known.get(weight.name)) is not None:
            return known
        machine = self._machine
        tensor = weight.make(*map(self._argument, weight.arguments)) if weight.make else self._stored(weight.name)
        tensor = tensor.to(machine.device, None if weight.indices else machine.dtype)
        if weight.make or machine.weights_resident:
            self._known[weight.name] = tensor
        return tensor

    def give(self, weight: Weight, tensor: Tensor) -> None:
        """Bind a weight to a tensor that belongs to one batch item. The tensor keeps its device and dtype."""
        self._known[weight.name] = tensor

    def _argument(self, argument: Any) -> Any:
        """Return what an argument of a weight's `make` stands for: a setting's value, a tensor, or itself."""
        if isinstance(argument, Setting):
            return self._settings[argument.name]
        if not isinstance(argument, Weight):
            return argument
        if self._machine.weights_resident or self._machine.is_dry:
            return self(argument)
        # A large weight that ComfyUI left behind is used where it lies.
        tensor = self(argument) if argument.make else self._stored(argument.name)
        return tensor.to(torch.device("cpu"), self._machine.dtype)
