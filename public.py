"""The names that `import tiled_video_vae` offers."""

# ruff: noqa: F401
from .errors import BudgetError, FileError, InputError, PrecisionError, TiledVAEError
from .tiling.planning.plan import Plan
from .tiling.settings import Tiling
from .vae.loading import load
from .vae.video_vae import VideoVAE
