"""The image VAEs that are made of Wan's blocks, against diffusers, which runs each of them on one frame at a time."""

import functools
import json
import re

import diffusers
import pytest
import torch
from PIL import Image

import tiled_video_vae as tvv
from support import CONFIGS
from support.diffusers_vaes import STRICT_WARNINGS, on_the_engine
from support.files import save, save_gguf
from support.models import clip, distance, latent, small_vae
from support.references import from_tensors, randomise, reference
from tiled_video_vae.notices import Audience, warning_texts
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.files.naming import vae_names
from tiled_video_vae.vae.sources.latents import Latents

pytestmark = pytest.mark.xdist_group("image VAEs")
EXACT = 5e-4
TILES = tvv.Tiling(tile_frames=2, tile_size=16)
NARROW = {"base_dim": 6, "decoder_base_dim": 9}
OTHER_BUILD = {"dim_mult": [1, 1, 1], "num_res_blocks": 1, "temperal_downsample": [True, False]}


def in_2d(tensors):
    """Convert as the makers of Qwen2D-VAE do: each filter keeps its last frame, and the layers along time go."""
    flat = {name: tensor[:, :, -1] if tensor.ndim == 5 else tensor for name, tensor in tensors.items()}
    return {name: t.view(-1, 1, 1) if "gamma" in name else t for name, t in flat.items() if "time_conv" not in name}


def in_comfyui_form(tensors):
    """ComfyUI's file has the original names, and a time axis of length 1 outside the attention and the resamplers."""
    named = {name: tensors[stored] for name, stored in vae_names(tensors).items()}
    is_2d = {name for name in named if ".middle.1." in name or ".resample." in name or not name.endswith(".weight")}
    return {name: tensor if name in is_2d else tensor[:, :, None] for name, tensor in named.items()}


@functools.cache
def model_and_tensors(kind):
    """Return diffusers' model, and the tensors of the image VAE that should equal it on a still."""
    if kind.startswith("wan"):
        model = reference(kind).model
        return model, in_2d(model.state_dict())
    model = randomise(diffusers.AutoencoderKLQwenImage21(**NARROW | (OTHER_BUILD if kind == "other build" else {})))
    return model, model.state_dict()


def each_frame(call, clips):
    return torch.cat([call(frame) for frame in clips.split(1, dim=2)], dim=2)


def their_decode(model, z):
    return each_frame(lambda still: model.decode(still).sample, z)


def their_encode(model, x):
    return each_frame(lambda still: model.encode(still).latent_dist.mode(), x)


def with_gradient(call, values):
    values = values.detach().requires_grad_()
    result = call(values)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result.detach(), torch.autograd.grad(result, values, weights)[0]


def assert_same_with_gradient(ours, theirs, values):
    (found, gradient), (expected, true_gradient) = with_gradient(ours, values), with_gradient(theirs, values)
    assert expected.std() > 0.1 and distance(found, expected) < EXACT
    assert (gradient - true_gradient).norm() < 1e-4 * true_gradient.norm()


@pytest.mark.filterwarnings("ignore:This is an image VAE")
@pytest.mark.parametrize("kind", ["qwen2.1", "other build", "wan2.1", "wan2.2"])
def test_each_frame_of_each_clip_is_a_still(device, kind):
    model, tensors = model_and_tensors(kind)
    vae = from_tensors(tensors, device=device)
    z, x = latent(vae, 3, 2, 3, batch=2), clip(vae, 3, 3, 2, batch=2)
    pixels, encoded = their_decode(model, z), their_encode(model, x)
    assert min(pixels.std(), encoded.std()) > 0.1
    assert distance(vae.decode(z, TILES).clamp(-1, 1), pixels) < EXACT
    assert distance(vae.encode(x, TILES), encoded) < EXACT
    part = vae.decode(z[:, :, 1], crop=(3, 1, 7, 5))
    assert distance(part.clamp(-1, 1), pixels[:, :, 1:2, 1:6, 3:10]) < EXACT


def test_the_released_layouts_and_statistics_are_diffusers():
    with torch.device("meta"):
        qwen = diffusers.AutoencoderKLQwenImage21()
        first_qwen = diffusers.AutoencoderKLQwenImage()
    assert from_tensors(qwen.state_dict(), device="meta").layout == RELEASED["qwen-image-2.1"]
    assert from_tensors(in_2d(first_qwen.state_dict()), device="meta").layout == RELEASED["qwen-image-2d"]
    for family, model in ("qwen-image-2.1", qwen), ("qwen-image-2d", first_qwen):
        published = RELEASED[family].latent_format
        assert [*published.means, *published.deviations] == model.config.latents_mean + model.config.latents_std


def test_a_diffusers_folder_and_both_kinds_of_names_in_each_form(tmp_path):
    model, tensors = model_and_tensors("qwen2.1")
    model.save_pretrained(tmp_path / "pipeline" / "vae")
    torch.save(tensors, tmp_path / "diffusers.pt")
    save(tmp_path / "comfyui.safetensors", in_comfyui_form(tensors))
    save_gguf(tmp_path / "comfyui.gguf", in_comfyui_form(tensors), merge=True)
    save_gguf(tmp_path / "diffusers.gguf", tensors)
    expected = from_tensors(tensors)
    for path in tmp_path.iterdir():
        vae = tvv.load(path, "cpu")
        assert vae.layout == expected.layout
        torch.testing.assert_close(vae.weights.plain_tensors(), expected.weights.plain_tensors(), rtol=0, atol=0)


def test_a_conversion_may_keep_its_originals_config_and_layers_along_time():
    model, tensors = model_and_tensors("wan2.1")
    along_time = {name: tensor for name, tensor in model.state_dict().items() if "time_conv" in name}
    config = json.loads((CONFIGS / "wan-2.1.diffusers.json").read_text("utf-8"))
    assert from_tensors(tensors | along_time, config).layout == from_tensors(tensors).layout
    with pytest.raises(tvv.FileError, match=r"temperal_downsample is \[True\], but the tensors have 3"):
        from_tensors(tensors, config | {"temperal_downsample": [True]})


def test_a_skip_that_widens_too_much_is_refused():
    with torch.device("meta"):
        model = diffusers.AutoencoderKLQwenImage21(dim_mult=[1, 4, 4], temperal_downsample=[False, True])
    with pytest.raises(tvv.FileError, match="stage 1 of its encoder goes from 96 to 384"):
        from_tensors(model.state_dict(), device="meta")


def test_a_picture_without_alpha_is_opaque():
    model, tensors = model_and_tensors("qwen2.1")
    vae = from_tensors(tensors)
    x = clip(vae, 1, 2, 2).index_fill(1, torch.tensor(3), 1)
    assert distance(vae.encode(x[:, :3]), their_encode(model, x)) < EXACT


@STRICT_WARNINGS
def test_for_diffusers_gives_the_same_values_and_gradients():
    theirs, tensors = model_and_tensors("qwen2.1")
    ours, vae = tvv.for_diffusers(theirs, TILES), from_tensors(tensors)
    assert type(ours) is type(theirs)
    z, x = latent(vae, 1, 2, 2, batch=2), clip(vae, 1, 2, 2, batch=2)
    with on_the_engine(ours):
        assert_same_with_gradient(lambda z: ours.decode(z).sample, functools.partial(their_decode, theirs), z)
        assert_same_with_gradient(ours._encode, theirs._encode, x)


def test_a_picture_keeps_its_alpha_from_file_to_file(tmp_path):
    model, tensors = model_and_tensors("qwen2.1")
    vae = from_tensors(tensors)
    steps = torch.randint(256, (32, 48, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    Image.fromarray(steps.numpy()).save(tmp_path / "in.png")
    tvv.encode_file(vae, tmp_path / "in.png", tmp_path / "a.latent")
    z = their_encode(model, steps.movedim(2, 0)[None, :, None] / 127.5 - 1)
    assert distance(tvv.read_latent(tmp_path / "a.latent").samples, z[:, :, 0]) < EXACT  # as ComfyUI shapes it

    tvv.decode_file(vae, tmp_path / "a.latent", tmp_path / "out_%d.png")
    with Image.open(tmp_path / "out_1.png") as picture:
        found = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(32, 48, 4)
    assert distance(found, (their_decode(model, z)[0, :, 0].movedim(0, 2) + 1) * 127.5) < 1  # one 8-bit step


@pytest.mark.parametrize(
    ("family", "frames", "encoder", "message"),
    [
        ("qwen-image-2d", 3, None, "3 frames are decoded as 3 stills.*use the whole Wan 2.1 VAE"),
        ("qwen-image-2d", 3, "wan2.1", "3 frames are decoded as 3 stills"),
        ("wan2.1", 3, "qwen-image-2d", "encoded with a VAE of Wan 2.1 in 2-D"),
        ("qwen-image-2d", 3, "qwen-image-2d", None),
        ("qwen-image-2d", 1, "wan2.1", None),
        ("wan2.1", 1, "qwen-image-2d", None),
        ("qwen-image-2.1", 3, None, None),
    ],
)
def test_only_a_still_passes_between_wans_vae_and_its_conversion_without_a_warning(family, frames, encoder, message):
    vae = small_vae(family)
    facts = tvv.ClipFacts(family=encoder and RELEASED[encoder].family)
    source = Latents(vae.layout, latent(vae, frames, 2, 2), vae.conditioning(), facts=facts)
    texts = warning_texts(source.notices, Audience.PYTHON)
    assert [bool(re.search(message, text)) for text in texts] == [True] if message else not texts
