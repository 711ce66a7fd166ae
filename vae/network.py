"""What a family uses to describe its network: named weights, and layers appended to a graph."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..tiling.graph import Graph
from ..tiling.ops.base import Activation, Op
from ..tiling.ops.conv import Conv, channels_last, fold_upsampling
from ..tiling.span import Size, Spans
from ..tiling.weight import Weight
from .weights import Weights


@dataclass(frozen=True)
class Conditioning:
    """What a timestep-conditioned decoder takes besides the latent."""

    timestep: float = 0.05
    noise_scale: float = 0.025
    seed: int = 0

    def __str__(self) -> str:
        return f"Timestep {self.timestep:g}, noise scale {self.noise_scale:g}, seed {self.seed}."


class Network:
    """Without `weights` it can be built and planned but not run, which is how a family lists what it expects."""

    def __init__(
        self,
        size: Size,
        channels: int,
        cell: Size = (1, 1, 1),
        weights: Weights | None = None,
        device: torch.device | str = "meta",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.graph = Graph([size], [channels], cell)
        self.weights, self.device, self.dtype = weights, device, dtype
        self.expected: dict[str, tuple[int, ...]] = {}
        self._prepared = weights.prepared.setdefault(f"{device} {dtype}", {}) if weights else {}
        self._for_this_call: dict[str, Tensor] = {}

    def width(self, value: int) -> int:
        return self.graph.channels[value]

    def add(self, op: Op, *sources: int, activation: Activation | None = None) -> int:
        return self.graph.add(op, *sources, activation=activation)

    def take(self, name: str, *shape: int) -> Weight:
        self.expected[name] = shape
        weights, device, dtype = self.weights, self.device, self.dtype

        def fetch() -> Tensor:
            assert weights is not None
            return weights.tensor(name).to(device, dtype)  # no copy, unless a host short of memory left it behind

        return Weight(name, shape, fetch, self._prepared)

    def pair(self, name: str, *shape: int) -> tuple[Weight, Weight]:
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[0])

    def computed(self, name: str, shape: tuple[int, ...], make: Callable[[], Tensor]) -> Weight:
        """A small tensor that is made once for this call."""
        device, dtype = self.device, self.dtype

        def placed() -> Tensor:
            tensor = make()
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return Weight(name, shape, placed, self._for_this_call, prepared=True)

    def conv(
        self,
        x: int,
        name: str,
        channels: int,
        spans: Spans,
        activation: Activation | None = None,
        keep: int | None = None,
    ) -> int:
        """A stored 3-D convolution. With `keep`, only its first that many outputs are computed."""
        kernel = tuple(span.kernel for span in spans)
        weight, bias = self.pair(name, channels, self.width(x), *kernel)
        if keep is not None and keep < channels:
            weight = weight.derive("kept", (keep, *weight.shape[1:]), lambda tensor: channels_last(tensor[:keep]))
            bias = bias.derive("kept", (keep,), lambda tensor: tensor[:keep])
        return self.add(Conv(weight, bias, spans), x, activation=activation)

    def upsample_conv(self, x: int, weight: Weight, bias: Weight | None) -> int:
        """Nearest 2x in space, then a 3x3 convolution."""
        conv, spread = fold_upsampling(weight, bias)
        return self.add(spread, self.add(conv, x))
