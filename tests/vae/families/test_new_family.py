"""A family is its own files and one entry in a list. This one has Wan's channel count, and none of Wan's facts."""

from dataclasses import dataclass, replace
from fractions import Fraction

import pytest
import torch
from torch.nn import functional

import tiled_video_vae as tvv
from support.files import save
from support.models import distance, small_vae
from tiled_video_vae.tiling.graph.ops.resample import DepthToSpace, SpaceToDepth
from tiled_video_vae.tiling.graph.span import POINT, POINTWISE, Span
from tiled_video_vae.vae.families import registry
from tiled_video_vae.vae.families.family import Family
from tiled_video_vae.vae.families.latent_format import LatentFormat
from tiled_video_vae.vae.families.layout import Layout, elements
from tiled_video_vae.vae.synthetic import random_vae

FORMAT = LatentFormat(family="Mosaic", channels=16, frame_rate=Fraction(30), right_vae="Use the Mosaic VAE.")


@dataclass(frozen=True, kw_only=True)
class MosaicLayout(Layout):
    name: str = "Mosaic"
    time_ratio: int = 1
    space_ratio: int = 8

    @property
    def latent_format(self):
        return replace(FORMAT, channels=self.latent_channels)

    def decoder(self, net):
        patches = net.conv(0, "decoder.patches", 192, POINTWISE)
        net.add(DepthToSpace(3, (POINT, Span(up=8), Span(up=8)), "c dt dy dx"), patches)

    def encoder(self, net):
        patches = net.add(SpaceToDepth(192, (POINT, Span(8, 8), Span(8, 8)), "c dt dy dx"), 0)
        net.conv(patches, "encoder.patches", self.latent_channels, POINTWISE)

    def narrowed(self, divisor):
        return self


def from_diffusers_names(names):
    if "decoder.tiles.weight" not in names:
        return None
    return {name: name.replace("tiles", "patches") for name in names}


@pytest.fixture(autouse=True)
def registered():
    family = Family(
        description="Mosaic",
        matches=lambda shapes: "decoder.patches.weight" in shapes,
        recognise=lambda shapes, _: MosaicLayout(latent_channels=elements(shapes, "encoder.patches.bias")),
        released={},
        latent_formats=(FORMAT, replace(FORMAT, channels=32)),
        from_diffusers_names=from_diffusers_names,
    )
    registry.FAMILIES.append(family)
    yield
    registry.FAMILIES.remove(family)


@pytest.fixture
def vae(tmp_path):
    tensors = random_vae(MosaicLayout(latent_channels=16), "cpu", torch.float32).weights.plain_tensors()
    renamed = {name.replace("patches", "tiles"): tensor for name, tensor in tensors.items()}
    return tvv.load(save(tmp_path / "mosaic.safetensors", renamed), "cpu")


def z(channels=16):
    return torch.randn(1, channels, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def test_it_loads_under_its_other_names_and_tiles(vae):
    patches = functional.conv3d(z(), *(vae.weights.tensor(f"decoder.patches.{part}") for part in ("weight", "bias")))
    expected = functional.pixel_shuffle(patches.transpose(1, 2), 8).transpose(1, 2)
    assert distance(vae.decode(z(), tvv.Tiling(tile_frames=1, tile_size=16)), expected) < 1e-5


def test_it_has_none_of_wans_statistics(vae):
    x = vae.decode(z())
    assert torch.equal(vae.decode(z(), latent_values="normalised"), x)
    x = x.clamp(-1, 1)
    assert torch.equal(vae.encode(x, latent_values="normalised"), vae.encode(x))


def test_it_has_its_own_frame_rate(vae, tmp_path):
    tvv.write_latent(tmp_path / "a.latent", z())
    with pytest.warns(tvv.TiledVAEWarning, match="30 is assumed"):
        assert tvv.decode_file(vae, tmp_path / "a.latent", tmp_path / "a.mp4").facts.frame_rate == 30


def test_its_latent_in_another_vae_gets_its_own_advice(tmp_path):
    tvv.write_latent(tmp_path / "a.latent", z(), tvv.ClipFacts(family="Mosaic", frame_rate=30))
    with pytest.raises(tvv.InputError, match=r"takes 48\. Use the Mosaic VAE\.$"):
        tvv.decode_file(small_vae("wan2.2"), tmp_path / "a.latent", tmp_path / "a.mp4")
    with pytest.warns(tvv.TiledVAEWarning, match="VAE of Mosaic, but this one is of Wan 2.1"):
        tvv.decode_file(small_vae("wan2.1"), tmp_path / "a.latent", tmp_path / "a.mp4")


def test_its_latent_without_a_batch_axis_is_one_clip(tmp_path):
    torch.save(z(32)[0], tmp_path / "a.pt")
    assert tvv.read_latent(tmp_path / "a.pt").samples.shape == (1, 32, 3, 4, 4)
