"""Weights that require a gradient, which only diffusers' own code can give them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..modules import uncompiled
from .classes import is_used
from .lora import layers_in_use

_Network = Callable[[Tensor], Tensor]


def trained_weights(vae: nn.Module, verb: str) -> list[Tensor]:
    """Return the weights of an "encode" or a "decode" to which autograd would now send a gradient."""
    if not torch.is_grad_enabled():
        return []
    used = [uncompiled(layer) for name, layer in layers_in_use(vae) if is_used(name, verb)]
    return [weight for layer in used for weight in layer.parameters(recurse=False) if weight.requires_grad]


class OriginalInBackward(torch.autograd.Function):
    """Runs the engine, and diffusers' code only if a backward pass ever asks for the weights' gradient.

    `from_pretrained` leaves every weight requiring a gradient. A call that merely lacks `torch.no_grad()` should not
    need the memory of training.
    """

    @staticmethod
    def forward(ctx: Any, engine: _Network, original: _Network, values: Tensor, *weights: Tensor) -> Tensor:
        ctx.original = original
        ctx.save_for_backward(values, *weights)
        return engine(values).detach()  # autograd would not let the caller write to a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, *weights = ctx.saved_tensors
        with torch.enable_grad():
            result = ctx.original(values)
        found = torch.autograd.grad(result, weights, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True)
        return None, None, None, *found


class Readable(Tensor):
    """A result that leads back to the weights, but converts to numpy and is saved as one that does not.

    What is computed from it is a `Readable` too, so a program that never meant to train needs no `detach`.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__, Tensor.detach):
            return func(args[0].as_subclass(Tensor).detach(), *args[1:], **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)
