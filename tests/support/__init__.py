"""Helpers for the tests and the benchmarks. Importing them makes the checkout importable as `tiled_video_vae`,
whatever its folder is called, installed or not."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "tests" / "configs"

_spec = importlib.util.spec_from_file_location("tiled_video_vae", ROOT / "__init__.py")
sys.modules["tiled_video_vae"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["tiled_video_vae"])
