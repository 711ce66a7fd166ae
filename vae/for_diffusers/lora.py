"""Looking past the layers that peft wraps around others, where they add nothing."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..modules import defining_module, layers, uncompiled


def without_peft_model(vae: Any) -> Any:
    """Return the VAE inside a `PeftModel`, with its adapters' layers still in it. Anything else stays as it is."""
    return vae.get_base_model() if hasattr(type(vae), "get_base_model") else vae


def layers_in_use(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a network's `layers`, with the original layer in the place of each LoRA that only calls it."""
    return layers(network, in_its_place=_without_idle_loras)


def _without_idle_loras(layer: nn.Module) -> nn.Module:
    while _is_idle(uncompiled(layer)):
        layer = uncompiled(layer).base_layer
    return layer


def _is_idle(layer: Any) -> bool:
    """Say whether this is a LoRA that is merged into its layer's weights, or else is switched off.

    One that is both takes itself out of the weights at its next call, so it still has work to do.
    """
    is_a_plain_lora = hasattr(layer, "lora_A") and defining_module(layer.forward).startswith("peft.tuners.lora")
    if not is_a_plain_lora or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    if layer.merged:
        return not layer.disable_adapters
    return layer.disable_adapters or not any(name in layer.lora_A for name in layer.active_adapters)
