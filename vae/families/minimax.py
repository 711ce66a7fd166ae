"""MiniMax H3's latents. Its VAE is made for its own tiles, so it has no graph here: ComfyUI's model runs it."""

from fractions import Fraction

from .latent_format import LatentFormat

CHUNK_FRAMES = 17  # a clip is padded in steps of so many frames

MINIMAX_H3 = LatentFormat(
    family="MiniMax H3",
    channels=24,
    frame_rate=Fraction(24),
    right_vae="It comes from MiniMax H3: decode it in ComfyUI, with that model's video VAE from the stock Load VAE.",
    has_sound=True,
)
