"""The names that `import tiled_video_vae` offers, apart from the two that need PyAV."""

# ruff: noqa: F401
from .conversions.latents import LatentFile, read_latent, write_latent
from .conversions.result import FileResult
from .demo import DEMO_VAE
from .errors import BudgetError, FileError, InputError, PrecisionError, TiledVAEError, TiledVAEWarning
from .media.latent_files.facts import ClipFacts
from .tiling.planning.plan import Plan
from .tiling.settings import Tiling
from .vae.for_diffusers.adapter import for_diffusers
from .vae.loading import load
from .vae.video_vae import VideoVAE
