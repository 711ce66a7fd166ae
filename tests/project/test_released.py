"""Files that users stored with a release. The workflows are opened by the host tests."""

from fractions import Fraction

import torch

import tiled_video_vae as tvv
from support import ROOT
from tiled_video_vae.conversions import folders
from tiled_video_vae.demo import DEMO_VAE

FOLDER = ROOT / "tests" / "released" / "1.1.0"


def test_a_latent_of_format_version_2_opens_whole():
    found = tvv.read_latent(FOLDER / "with_audio.latent")
    assert torch.equal(found.samples, torch.arange(192.0).view(1, 16, 3, 2, 2) / 192)
    assert torch.equal(found.audio, torch.arange(24.0).view(1, 2, 3, 4))
    assert found.facts == tvv.ClipFacts(
        frames=6,
        width=14,
        height=12,
        frame_rate=Fraction(24000, 1001),
        pixel_aspect=Fraction(4, 3),
        start_seconds=Fraction(1, 2),
        colour_primaries="bt2020",
        colour_transfer="arib-std-b67",
        colour_matrix="bt2020nc",
        colour_range="tv",
        family="Wan 2.1",
        latent_values="raw",
    )


def test_a_folder_that_the_release_encoded_is_not_encoded_again():
    """Its latents hold a digest of the VAE, which follows the fields of a layout."""
    digest = folders.vae_digest(tvv.load(DEMO_VAE, "cpu"))
    assert digest == "f4cfccd451fb3a2e7ca32f396a9669d2ba44c4bf530d313ce887875e0a0da443"
