"""Exact tiled encode and decode for the Wan and LTX video VAEs: a ComfyUI node pack and a Python package.

Nothing is imported until it is asked for: ComfyUI must not be needed by Python users, and pytest imports this file
without its package.
"""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .public import (
        BudgetError,
        FileError,
        InputError,
        Plan,
        PrecisionError,
        TiledVAEError,
        Tiling,
        VideoVAE,
        load,
    )

__all__ = [
    "BudgetError",
    "FileError",
    "InputError",
    "Plan",
    "PrecisionError",
    "TiledVAEError",
    "Tiling",
    "VideoVAE",
    "load",
]
WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import public

    return getattr(public, name)


async def comfy_entrypoint() -> Any:
    try:
        from .nodes.extension import TiledVideoVAEExtension
    except Exception:
        logging.exception("Tiled Video VAE could not load its nodes.")  # ComfyUI would log no traceback
        raise
    return TiledVideoVAEExtension()
