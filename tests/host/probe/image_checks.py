"""Checks of the image VAEs that are made of Wan's blocks, against the host's own layers."""

from unittest import mock

import comfy.sd
import nodes
import torch
from comfy.ldm.wan import vae as wan21
from comfy.ldm.wan import vae2_2 as wan22

from support.models import distance
from tiled_video_vae import InputError, Tiling
from tiled_video_vae.nodes.compare import CompareVideoVAEDecode
from tiled_video_vae.nodes.decode import TiledTemporalDecode
from tiled_video_vae.nodes.encode import TiledSpatialEncode
from tiled_video_vae.nodes.host.vaes import adoption

from .checks import CPU, ours, raises
from .use_checks import watching


def with_2d_filters(model, tensors):
    """Give a video network these tensors, and filters that are one frame long."""
    for name, layer in model.named_modules():
        if isinstance(layer, wan21.CausalConv3d):
            weight = tensors.get(f"{name}.weight", layer.weight[:, :, -1:])
            outputs, inputs, _, side, _ = weight.shape
            model.set_submodule(
                name, wan21.CausalConv3d(inputs, outputs, (1, side, side), padding=(0, *[side // 2] * 2))
            )
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all("time_conv" in name for name in missing)
    return model


def stock_qwen_image_21():
    """Return a `VAE` as the stock loader of a ComfyUI after 0.32 sets it up, around this host's own layers."""
    model = wan22.WanVAE(6, 9, 64, dim_mult=[1, 2, 4, 8, 8], temperal_downsample=[False, True, True, True])
    with_2d_filters(model, ours("qwen-image-2.1.safetensors").get_sd())
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, device=CPU, dtype=torch.float32)
    vae.first_stage_model = model
    vae.latent_channels, vae.output_channels, vae.pad_channel_value = 64, 4, 1.0
    vae.downscale_ratio = vae.upscale_ratio = 16
    return vae


def pictures(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def exact_qwen_image_21():
    theirs = stock_qwen_image_21()
    model = theirs.first_stage_model

    def encode(x):
        """That ComfyUI's network takes stills, and has no patches."""
        return model.conv1(model.encoder(x[:, :, None]))[:, :64, 0]

    def decode(z):
        empty_cache = [None] * wan22.count_conv3d(model.decoder)
        return model.decoder(model.conv2(z[:, :, None]), empty_cache, [0], first_chunk=True)[:, :, 0]

    with mock.patch.object(model, "encode", encode), mock.patch.object(model, "decode", decode):
        rgba = pictures(2, 37, 48, 4)
        z, opaque_z = theirs.encode(rgba), theirs.encode(rgba[..., :3])
        images = theirs.decode(z)
    assert z.shape == (2, 64, 2, 3) and images.shape == (2, 32, 48, 4) and images.std() > 0.05

    for vae in ours("qwen-image-2.1.safetensors"), adoption.with_settings(theirs, Tiling(), "auto", "auto"):
        assert (vae.latent_dim, vae.downscale_ratio, vae.temporal_compression_decode()) == (2, 16, None)
        with watching() as (plans, _):
            found = (
                (vae.encode(rgba), z),
                (vae.encode_tiled(rgba[..., :3], 16, 16), opaque_z),
                (vae.first_stage_model.encode(rgba[:, 2:34].movedim(3, 1) * 2 - 1), z),
                (TiledSpatialEncode.execute(rgba, vae).args[0]["samples"], z),
                (vae.decode(z), images),
                (nodes.VAEDecodeTiled().decode(vae, {"samples": z}, 64)[0], images),
                (vae.process_output(vae.first_stage_model.decode(z)).movedim(1, 3), images),
                (TiledTemporalDecode.execute({"samples": z}, vae).args[0], images),
                (vae.decode(z.movedim(0, 1)[None]), images),
            )
        assert len(plans) == len(found) and all(distance(*pair) < 5e-4 for pair in found)
        assert vae.memory_used_decode(z.shape, None) > 0 and vae.memory_used_encode((1, 4, 32, 32), None) > 0

    model.decoder.conv1.register_forward_hook(lambda *_: None)
    with raises(InputError, "video latent of 64 channels"):  # ComfyUI's code would keep only the first frame
        adoption.bounded(theirs)[0].decode(z.movedim(0, 1)[None])


def exact_2d_conversion():
    vae = ours("qwen-image-2d.safetensors")
    model = with_2d_filters(wan21.WanVAE(dim=6, z_dim=16, temperal_downsample=[False, True, True]), vae.get_sd())
    rgb = pictures(3, 16, 24, 3)
    z = model.encode(rgb.movedim(3, 1)[:, :, None] * 2 - 1)
    assert z.shape == (3, 16, 1, 2, 3) and distance(vae.encode(rgb), z) < 5e-4
    assert distance(vae.decode(z), (model.decode(z).movedim(1, 4) / 2 + 0.5).clamp(0, 1)) < 5e-4


def padded_stills_come_back_at_their_size_and_can_be_compared(name):
    vae = ours(name)
    rgb = pictures(2, 19, 70, 3)
    samples = TiledSpatialEncode.execute(rgb, vae, extra_pixels="pad").args[0]
    images, text = TiledTemporalDecode.execute(samples, vae).args
    assert images.shape[:3] == rgb.shape[:3] and "still" not in text and "encoded with" not in text
    picture, text, *_ = CompareVideoVAEDecode.execute(samples, vae, 64, 16).args
    assert len(picture) == 2 and "Stock tiled" in text
