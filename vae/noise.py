"""Noise that depends on the seed and the position alone.

It is drawn with NumPy: torch's CPU generator would keep only 32 bits of the seed. Noise on pixels is too much to draw
on the host, so only its key is.
"""

import zlib

import numpy as np
import torch
from torch import Tensor


def _normal(seed: int, stream: tuple[int, ...], *shape: int) -> Tensor:
    """Draw float32 normal noise from the random stream that `stream` names under this seed."""
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))
    return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))


def latent_noise(seed: int, item: int, frame: int, height: int, width: int, channels: int) -> Tensor:
    """Return the noise [H, W, C] for one latent frame of one batch item."""
    return _normal(seed, (0, item, frame), height, width, channels)


def pixel_noise_key(seed: int, item: int) -> Tensor:
    """Return the int64 key from which `PixelNoise` makes the noise of one batch item."""
    state = np.random.SeedSequence(seed, spawn_key=(2, item)).generate_state(1, np.uint64)
    return torch.from_numpy(state.view(np.int64))[0]


def block_noise(seed: int, scale_name: str, height: int, width: int) -> Tensor:
    """Return the plane of noise [H, W] that LTX-Video 0.9.1 adds, times the tensor `scale_name`, to all frames."""
    return _normal(seed, (1, zlib.crc32(scale_name.encode())), height, width)
