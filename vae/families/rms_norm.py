"""The RMS norm that Wan and HunyuanVideo 1.5 share."""

from ...tiling.graph.ops.norm import NormSiLU
from ..network import Network


def rms_eps(width: int) -> float:
    """Return the RMS norm's epsilon that stands for the original's division by max(L2 norm, 1e-12)."""
    return 1e-24 / width


def norm_silu(net: Network, x: int, name: str) -> int:
    """Append an RMS norm and the SiLU after it."""
    width = net.width(x)
    return net.add(NormSiLU(width, rms_eps(width), net.take(f"{name}.gamma", width, 1, 1, 1)), x)
