"""Why a call is handed over to the VAE's own code."""

from typing import NamedTuple


class Obstacle(NamedTuple):
    reason: str  # phrased to follow "because"
    is_another_nodes_change: bool = False

    @staticmethod
    def from_another_node(change: str) -> "Obstacle":
        """Make the obstacle for a change, which is phrased to follow "another node"."""
        return Obstacle(f"another node {change}", is_another_nodes_change=True)

    @property
    def warning(self) -> str:
        text = f"Not tiled by this pack, because {self.reason}. The VAE's own code runs, with no memory limit."
        return f"{text} Leave that node out to have it tiled." if self.is_another_nodes_change else text


NOT_A_VIDEO_VAE = Obstacle("it is not a video VAE")
