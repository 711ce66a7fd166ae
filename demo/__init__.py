"""What the demo needs without a download: a narrow trained VAE, and clips of the kind it was trained on."""

from pathlib import Path

DEMO_VAE = Path(__file__).parent / "demo_wan21_narrow.safetensors"
