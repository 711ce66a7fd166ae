"""What a family uses to describe its network: named weights, and layers appended to a graph."""

from dataclasses import dataclass

from ..tiling.graph.graph import Graph
from ..tiling.graph.ops.base import Op
from ..tiling.graph.ops.conv import Conv, fold_upsampling
from ..tiling.graph.span import Size, Spans
from ..tiling.graph.weight import Setting, Weight

TIMESTEP, SEED = Setting("timestep"), Setting("seed")  # fields of `Conditioning`


@dataclass(frozen=True)
class Conditioning:
    """What a timestep-conditioned decoder takes besides the latent."""

    timestep: float = 0.05
    noise_scale: float = 0.025
    seed: int = 0

    def __str__(self) -> str:
        return f"Timestep {self.timestep:g}, noise scale {self.noise_scale:g}, seed {self.seed}."


class Network:
    """Building it touches no tensor, and lists those that the family expects."""

    def __init__(self, size: Size, channels: int, cell: Size = (1, 1, 1)) -> None:
        self.graph = Graph([size], [channels], cell)
        self.expected: dict[str, tuple[int, ...]] = {}

    def width(self, value: int) -> int:
        return self.graph.channels[value]

    def add(self, op: Op, *sources: int) -> int:
        if isinstance(op, Conv) and op.filter_size[0] > 1 and self.graph.sizes[sources[0]][0] == 1:
            op = op.for_one_frame()
        return self.graph.add(op, *sources)

    def take(self, name: str, *shape: int) -> Weight:
        self.expected[name] = shape
        return Weight(name, shape)

    def pair(self, name: str, *shape: int) -> tuple[Weight, Weight]:
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[0])

    def conv(
        self, x: int, name: str, channels: int, spans: Spans, keep: int | None = None, tolerant: bool = False
    ) -> int:
        """A stored 3-D convolution. With `keep`, only its first that many outputs are computed."""
        weight, bias = self.pair(name, channels, self.width(x), *(span.kernel for span in spans))
        return self.add(Conv(min(keep or channels, channels), self.width(x), weight, bias, spans, tolerant), x)

    def flat_conv(self, x: int, name: str, channels: int, spans: Spans, bias: bool = True) -> int:
        """A stored 2-D convolution, on each frame."""
        weight = self.take(f"{name}.weight", channels, self.width(x), spans[1].kernel, spans[2].kernel)
        return self.add(
            Conv(channels, self.width(x), weight, self.take(f"{name}.bias", channels) if bias else None, spans), x
        )

    def upsample_conv(self, x: int, weight: Weight, bias: Weight | None) -> int:
        """Nearest 2x in space, then a 3x3 convolution."""
        conv, spread = fold_upsampling(weight, bias)
        return self.add(spread, self.add(conv, x))
