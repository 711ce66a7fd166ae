"""The list of nodes."""

from comfy_api.latest import ComfyExtension, io

from .compare import CompareVideoVAEDecode
from .decode import TiledTemporalDecode, TimestepConditionedDecode
from .demo_clip import VideoVAEDemoClip
from .encode import TiledEncodeVideo, TiledSpatialEncode
from .latent_files import LoadVideoLatent, SaveVideoLatent
from .loaders import TiledVideoVAELoader, VideoVAETiling
from .to_video import TiledDecodeToVideo


class TiledVideoVAEExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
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
