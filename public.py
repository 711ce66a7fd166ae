"""The names that `import tiled_video_vae` offers."""

# ruff: noqa: F401
from .tiling.errors import BudgetError, FileError, InputError, PrecisionError, TiledVAEError
from .tiling.plan import Plan, Tiling
from .vae.loading import load
from .vae.video_vae import VideoVAE
