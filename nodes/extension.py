"""What ComfyUI loads. It imports nothing else of the pack until it knows that ComfyUI is new enough."""

import logging
import re

from comfy_api.latest import ComfyExtension, io
from comfyui_version import __version__ as host_version

_OLDEST_HOST = 0, 18, 1


class TiledVideoVAEExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        if tuple(map(int, re.findall(r"\d+", host_version))) < _OLDEST_HOST:
            logging.error(
                "Tiled Video VAE needs ComfyUI %d.%d.%d or newer, but this is %s. Update ComfyUI to get its nodes.",
                *_OLDEST_HOST,
                host_version,
            )
            return []
        try:
            from .node_list import installed_nodes
        except Exception:
            logging.exception("Tiled Video VAE could not load its nodes.")  # ComfyUI would log no traceback
            raise
        return installed_nodes()
