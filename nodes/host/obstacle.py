"""Why a call is handed over to the VAE's own code."""

from typing import NamedTuple

from ...errors import InputError


class Obstacle(NamedTuple):
    reason: str  # phrased to follow "because"
    remedy: str = ""

    @staticmethod
    def from_another_node(change: str) -> "Obstacle":
        """Make the obstacle for a change, which is phrased to follow "another node"."""
        return Obstacle(f"another node {change}", "Leave that node out to have it tiled.")

    @property
    def warning(self) -> str:
        text = f"Not tiled by this pack, because {self.reason}. The VAE's own code runs, with no memory limit."
        return f"{text} {self.remedy}".strip()

    def as_error(self) -> InputError:
        """Return the error for a user who wants no VAE to run untiled."""
        remedy = "To let it run its own code, set when_not_tiled to warn on Tile Every Video VAE."
        return InputError(f"This VAE cannot be tiled, because {self.reason}.", *filter(None, [self.remedy, remedy]))


NOT_A_VIDEO_VAE = Obstacle("it is not a video VAE")
