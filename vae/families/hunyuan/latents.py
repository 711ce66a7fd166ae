"""HunyuanVideo's two latent formats. The diffusion model sees a LATENT's values times one published factor."""

from fractions import Fraction

from ..latent_format import LatentFormat


def _scaled(family: str, channels: int, factor: float, right_vae: str) -> LatentFormat:
    return LatentFormat(
        family=family,
        channels=channels,
        frame_rate=Fraction(24),
        right_vae=right_vae,
        normalises=True,
        means=(0.0,) * channels,
        deviations=(1 / factor,) * channels,
    )


HUNYUAN_10 = _scaled(
    "HunyuanVideo 1.0", 16, 0.476986, "It comes from HunyuanVideo 1.0: use that model's VAE, or taehv."
)
HUNYUAN_15 = _scaled("HunyuanVideo 1.5", 32, 1.03682, "It comes from HunyuanVideo 1.5: use hunyuanvideo15_vae_fp16.")
