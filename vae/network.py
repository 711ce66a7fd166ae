"""What a family uses to describe its network: named weights, and layers appended to a graph."""

from dataclasses import dataclass

from ..tiling.graph.graph import Graph
from ..tiling.graph.ops.base import Op
from ..tiling.graph.ops.conv import Conv, fold_upsampling
from ..tiling.graph.span import Size, Spans
from ..tiling.graph.weight import Setting, Weight

# These name fields of `Conditioning`.
TIMESTEP = Setting("timestep")
SEED = Setting("seed")


@dataclass(frozen=True)
class Conditioning:
    """What a timestep-conditioned decoder takes besides the latent."""

    timestep: float = 0.05
    noise_scale: float = 0.025
    seed: int = 0

    def __str__(self) -> str:
        return f"Timestep {self.timestep:g}, noise scale {self.noise_scale:g}, seed {self.seed}."


class Network:
    """A graph under construction. Building it touches no tensor, but lists those that the family expects."""

    def __init__(self, size: Size, channels: int, cell: Size = (1, 1, 1)) -> None:
        self.graph = Graph([size], [channels], cell)
        self.expected: dict[str, tuple[int, ...]] = {}

    def width(self, value: int) -> int:
        """Return the number of channels of a value."""
        return self.graph.channels[value]

    def add(self, op: Op, *sources: int) -> int:
        """Append a layer and return its value. A convolution of a single frame is given 2-D filters."""
        if isinstance(op, Conv) and op.filter_size[0] > 1 and self.graph.sizes[sources[0]][0] == 1:
            op = op.for_one_frame()
        return self.graph.add(op, *sources)

    def take(self, name: str, *shape: int) -> Weight:
        """Record that the file must hold a tensor of this name and shape, and return a reference to it."""
        self.expected[name] = shape
        return Weight(name, shape)

    def weight_and_bias(self, name: str, *shape: int) -> tuple[Weight, Weight]:
        """Take a layer's weight, which has this shape, and its bias."""
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[0])

    def conv(
        self, x: int, name: str, channels: int, spans: Spans, keep: int | None = None, tolerant: bool = False
    ) -> int:
        """Append a 3-D convolution with stored weights. With `keep`, only the first so many channels are computed."""
        weight, bias = self.weight_and_bias(name, channels, self.width(x), *(span.taps for span in spans))
        return self.add(Conv(min(keep or channels, channels), self.width(x), weight, bias, spans, tolerant), x)

    def flat_conv(self, x: int, name: str, channels: int, spans: Spans, bias: bool = True) -> int:
        """Append a 2-D convolution with stored weights, which runs on each frame."""
        weight = self.take(f"{name}.weight", channels, self.width(x), spans[1].taps, spans[2].taps)
        stored_bias = self.take(f"{name}.bias", channels) if bias else None
        return self.add(Conv(channels, self.width(x), weight, stored_bias, spans), x)

    def upsample_conv(self, x: int, weight: Weight, bias: Weight | None) -> int:
        """Append the equivalent of nearest 2x upsampling in space followed by a 3x3 convolution."""
        conv, spread = fold_upsampling(weight, bias)
        return self.add(spread, self.add(conv, x))
