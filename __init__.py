"""Exact tiled encode and decode for the Wan and LTX video VAEs: a ComfyUI node pack and a Python package.

Nothing is imported until it is asked for: ComfyUI must not be needed by Python users, and pytest imports this file
without its package.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .conversions.decoding import decode_file
    from .conversions.encoding import encode_file
    from .public import (
        DEMO_VAE,
        BudgetError,
        ClipFacts,
        FileError,
        FileResult,
        InputError,
        LatentFile,
        Plan,
        PrecisionError,
        TiledVAEError,
        TiledVAEWarning,
        Tiling,
        VideoVAE,
        for_diffusers,
        load,
        read_latent,
        write_latent,
    )

__all__ = [
    "DEMO_VAE",
    "BudgetError",
    "ClipFacts",
    "FileError",
    "FileResult",
    "InputError",
    "LatentFile",
    "Plan",
    "PrecisionError",
    "TiledVAEError",
    "TiledVAEWarning",
    "Tiling",
    "VideoVAE",
    "decode_file",
    "encode_file",
    "for_diffusers",
    "load",
    "read_latent",
    "write_latent",
]
WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("encode_file", "decode_file"):  # all else works without PyAV
        from .conversions import decoding, encoding

        return getattr(encoding if name == "encode_file" else decoding, name)
    from . import public

    return getattr(public, name)


async def comfy_entrypoint() -> Any:
    from .nodes.extension import TiledVideoVAEExtension

    return TiledVideoVAEExtension()
