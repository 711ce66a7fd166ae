"""The list of nodes."""

from comfy_api.latest import ComfyExtension, io

from ..errors import TiledVAEError
from .compare import CompareVideoVAEDecode
from .decode import TiledTemporalDecode, TimestepConditionedDecode
from .demo_clip import VideoVAEDemoClip
from .encode import TiledEncodeVideo, TiledSpatialEncode
from .latent_files import LoadVideoLatent, SaveVideoLatent
from .loaders import TiledVideoVAELoader, VideoVAETiling
from .to_video import TiledDecodeToVideo


def _name_by_the_package(kind: type[Exception]) -> None:
    """ComfyUI names a pack's modules by their path, which would then open each error's message."""
    kind.__module__ = "tiled_video_vae"
    for each in kind.__subclasses__():
        _name_by_the_package(each)


class TiledVideoVAEExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        _name_by_the_package(TiledVAEError)
        return [
            TiledVideoVAELoader,
            VideoVAETiling,
            TiledTemporalDecode,
            TiledSpatialEncode,
            TimestepConditionedDecode,
            TiledDecodeToVideo,
            CompareVideoVAEDecode,
            VideoVAEDemoClip,
            TiledEncodeVideo,
            SaveVideoLatent,
            LoadVideoLatent,
        ]
