"""One running ComfyUI for each installation found, with small VAE files in its models folder."""

from dataclasses import replace

import pytest
import torch

from support.comfyui import MISSING, installations
from support.editor import CHROMIUM, editor
from support.files import save, save_gguf
from support.models import FAMILIES, METADATA, released_config, small_vae
from support.server import link_folder, running
from tiled_video_vae.vae.families.ltx.graphs import Block, LTXLayout
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.synthetic import random_vae


def slim_ltx():
    """LTX-Video 0.9.5's kinds of block at a constant width of 128."""
    res, every = Block("res", 128), (2, 2, 2)
    downs = [Block("down", 128, factors=factors) for factors in ((1, 2, 2), (2, 1, 1), every, every)]
    layout = LTXLayout(
        name="",
        encoder_stem=128,
        encoder_blocks=(res, *downs),
        encoder_head=129,
        decoder_stem=128,
        decoder_blocks=(res, *[Block("up", 128, factors=every, skip=True)] * 3),
        timestep_conditioned=True,
    )
    config = released_config("ltx0.9.5") | {
        "encoder_blocks": [
            ["res_x", 1],
            *([f"compress_{axes}_res", {"multiplier": 1}] for axes in ("space", "time", "all", "all")),
        ],
        "decoder_blocks": [*[["compress_all", {"residual": True}]] * 3, ["res_x", 1]],
        "spatial_padding_mode": "zeros",
    }
    return random_vae(layout, "cpu", torch.float32).weights.plain_tensors(), config


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        config = (
            released_config(family) | {"encoder_base_channels": 8, "decoder_base_channels": 8}
            if family in METADATA
            else None
        )
        vae = small_vae(family, torch.float32, divisor=1 if "tae" in family else 16, shallow=False)
        save(folder / "vae" / f"{family}.safetensors", vae.weights.plain_tensors(), config)
    wide = folder / "vae" / "wan2.1-wide.safetensors"
    save(wide, random_vae(RELEASED["wan2.1"], "cpu", torch.bfloat16).weights.plain_tensors())
    upscaling = replace(RELEASED["wan2.1"].narrowed(16), output_scale=2)
    save(folder / "vae" / "wan2.1-2x.safetensors", random_vae(upscaling, "cpu", torch.float32).weights.plain_tensors())
    tensors, config = slim_ltx()
    save(folder / "vae" / "ltx-slim.safetensors", tensors, config)
    quiet = {name: tensor for name, tensor in tensors.items() if "time" not in name and "scale_shift" not in name}
    save(folder / "vae" / "ltx-quiet.safetensors", quiet, config | {"timestep_conditioning": False})
    save(
        folder / "vae_approx" / "Tiny é" / "lighttaew2_1.safetensors",
        small_vae("taew2_1", torch.float32).weights.plain_tensors(),
    )
    half = small_vae("taehv", torch.float16, divisor=1).weights.plain_tensors()
    save(folder / "vae" / "tiny-float16.safetensors", half)  # the stock loader takes it for taehv
    save(folder / "vae" / "taew2_1-float16.safetensors", half)
    save_gguf(folder / "vae" / "wan2.1.GGUF", small_vae("wan2.1", torch.float32, divisor=16).weights.plain_tensors())
    yield folder
    wide.unlink()


@pytest.fixture(scope="session", params=installations() or [None], ids=lambda folder: folder.name if folder else "none")
def server(request, tmp_path_factory):
    if request.param is None:
        pytest.skip(MISSING)
    base = tmp_path_factory.mktemp("comfy")
    link_folder(base / "models", request.getfixturevalue("models"))
    with running(request.param, base) as started:
        yield started


@pytest.fixture(scope="module")
def page(server):
    """It is closed after each module, because an open editor takes much of a core from the other tests."""
    if CHROMIUM is None:
        pytest.skip("no Chromium on the PATH")
    with editor(server) as opened:
        yield opened
