"""The list of nodes."""

from comfy_api.latest import io

from ..errors import TiledVAEError
from .compare import CompareVideoVAEDecode
from .decode import TiledTemporalDecode, TimestepConditionedDecode
from .demo_clip import VideoVAEDemoClip
from .encode import TiledEncodeVideo, TiledSpatialEncode
from .host.switch.posted_jobs import follow_posted_jobs
from .latent_files import LoadVideoLatent, SaveVideoLatent
from .loaders import TiledVideoVAELoader, VideoVAETiling
from .switch import TileEveryVideoVAE
from .to_video import TiledDecodeToVideo


def _shorten_module_name(error_class: type[Exception]) -> None:
    """Give an error class and all its subclasses the package's plain name as their module.

    ComfyUI names a pack's modules by their path, which would otherwise open each error's message.
    """
    error_class.__module__ = "tiled_video_vae"
    for subclass in error_class.__subclasses__():
        _shorten_module_name(subclass)


def installed_nodes() -> list[type[io.ComfyNode]]:
    """Hook the pack into ComfyUI, and return its nodes."""
    _shorten_module_name(TiledVAEError)
    follow_posted_jobs()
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
        TileEveryVideoVAE,
    ]
