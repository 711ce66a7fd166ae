"""Why a call is handed over to the VAE's own code."""

from typing import NamedTuple

from ....errors import InputError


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


def own_tiles(verb: str) -> Obstacle:
    """Return what is wrong with a node that gives the VAE a clip in pieces."""
    remedy = f"Turn off that node's tiling, or use VAE {verb.title()} in its place."
    return Obstacle("its node cuts the clip into tiles of its own", remedy)


NOT_A_VIDEO_VAE = Obstacle("it is not a video VAE")
UNKNOWN_DECODER = Obstacle(
    "its node decodes with code that this pack does not know",
    "If it is a Wan, LTX or HunyuanVideo 1.5 VAE, load its file with Load Tiled Video VAE, and use VAE Decode.",
)
