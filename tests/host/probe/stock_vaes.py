"""The VAEs that stay on ComfyUI's code, each built by its own branch of the stock loader, and checks of them."""

import functools
import pkgutil
from contextlib import ExitStack, contextmanager
from unittest import mock

import comfy.sd
import torch

from tiled_video_vae.nodes.decode import TiledTemporalDecode
from tiled_video_vae.nodes.encode import TiledSpatialEncode
from tiled_video_vae.nodes.host.vaes import vae_kinds

from .checks import switched_on

REFINER = "HunyuanImage 2.1's refiner VAE"


def halves(module, names, **arguments):
    return {f"{module}:{name}": arguments for name in names.split()}


SD = halves("modules.diffusionmodules.model", "Encoder Decoder", ch=32, num_res_blocks=1)
# name: the tensors by which the loader knows it, and the arguments that narrow its classes in comfy.ldm
WITH_A_TIME_AXIS = {
    "CogVideoX's VAE": (
        {
            "decoder.conv_in.conv.weight": (1, 16),
            "decoder.mid_block.resnets.0.norm1.norm_layer.weight": (),
            "encoder.conv_out.conv.weight": (32,),
        },
        {"cogvideo.vae:AutoencoderKLCogVideoX": {"block_out_channels": (32,) * 4, "layers_per_block": 1}},
    ),
    "the Cosmos tokenizer": (
        {"decoder.unpatcher3d.wavelets": ()},
        {"cosmos.vae:CausalContinuousVideoTokenizer": {"channels": 8, "num_res_blocks": 1}},
    ),
    "Mochi's VAE": (
        {"decoder.blocks.2.blocks.3.stack.5.weight": ()},
        halves(
            "genmo.vae.model",
            "Encoder Decoder",
            base_channels=32,
            channel_multipliers=[1, 2, 1, 2],
            num_res_blocks=[1] * 5,
        ),
    ),
    "SeedVR2's VAE": (
        {"decoder.up_blocks.2.upsamplers.0.upscale_conv.weight": ()},
        halves("seedvr.vae", "Encoder3D Decoder3D", block_out_channels=(32,) * 4, layers_per_block=1),
    ),
    "Stable Video Diffusion's VAE": ({"decoder.mid.block_1.mix_factor": ()}, SD),
    "HunyuanVideo 1.0's VAE": ({"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (16, 16)}, SD),
    "MiniMax H3's VAE": (
        {"decoder.transformer_blocks.0.scale1": (), "encoder.down.5.block.0.conv1.weight": ()},
        {
            "minimax.vae:MiniMaxH3VideoVAE": {"ch": 32, "ch_mult": (1,) * 6, "num_res_blocks": 1},
            "minimax.vae:ViT3DDecoder": {"num_layers": 1, "heads": 1},
        },
    ),
    REFINER: (
        {"decoder.conv_in.weight": (1, 32, 3, 3, 3)},
        halves("hunyuan_video.vae_refiner", "Encoder Decoder", block_out_channels=[32, 32, 32, 64, 64]),
    ),
}
SD_TENSORS = {"decoder.conv_in.weight": (512, 4, 3, 3), "encoder.down.2.downsample.conv.weight": ()}
# The tensors by which the loader knows each of its other VAEs.
NOT_FOR_VIDEO = {
    "Stable Diffusion": SD_TENSORS | {"post_quant_conv.weight": (4, 4)},
    "Flux": SD_TENSORS,
    "Flux 2": SD_TENSORS | {"post_quant_conv.weight": (4, 4), "bn.running_mean": ()},
    "TAESD": {"taesd_decoder.1.weight": (64, 4)},
    "Stable Cascade's stage A": {"vquantizer.codebook.weight": ()},
    "Stable Cascade's stage C": {"encoder.backbone.1.0.block.0.1.num_batches_tracked": ()},
    "Mage": {"student.dconv_encoder.proj_out.weight": ()},
    "HunyuanImage 2.1": {"decoder.conv_in.weight": (1, 64)},
    "pixel space": {"pixel_space_vae": ()},
    "Stable Audio": {"decoder.layers.1.layers.0.beta": ()},
    "Stable Audio 3": {"decoder.layers.3.transformers.0.pre_norm.alpha": ()},
    "ACE-Step": {"vocoder.backbone.channel_layers.0.0.bias": ()},
    "LTX's audio": {"vocoder.resblocks.0.convs1.0.weight": ()},
    "MMAudio": {"vocoder.activation_post.downsample.lowpass.filter": ()},
    "MiniMax H3's audio": {"pre_block.attn.zero_k_bias": ()},
    "Hunyuan3D": {"geo_decoder.cross_attn_decoder.ln_1.bias": ()},
    "TripoSplat": {"gs.base_offset_scale": (), "octree.out_proj.weight": ()},
}


def built(shapes, metadata=None):
    """Have the stock loader build the VAE that it knows by these tensors, and load no weights."""
    with mock.patch.object(torch.nn.Module, "load_state_dict", return_value=([], [])):
        tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        return comfy.sd.VAE(sd=tensors, dtype=torch.float32, metadata=metadata)


def narrowed(constructor, overrides):
    return functools.wraps(constructor)(lambda *arguments, **options: constructor(*arguments, **options | overrides))


@contextmanager
def narrow_classes(name):
    _, classes = WITH_A_TIME_AXIS[name]
    with ExitStack() as stack:
        for class_name, overrides in classes.items():
            kind = pkgutil.resolve_name(f"comfy.ldm.{class_name}")
            stack.enter_context(mock.patch.object(kind, "__init__", narrowed(kind.__init__, overrides)))
        yield


def narrow_vae(name):
    with narrow_classes(name):
        vae = built(WITH_A_TIME_AXIS[name][0])
    generator = torch.Generator().manual_seed(0)
    for weight in vae.first_stage_model.parameters():
        values = torch.randn(weight.shape, generator=generator)
        weight.data.copy_(values / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.5 + values / 10)
    # Some encoders draw a sample, which two runs must draw alike.
    vae.first_stage_model.encoder.register_forward_pre_hook(reseed)
    return vae


def reseed(*_):
    torch.manual_seed(0)


def every_vae_that_is_not_for_video_passes_the_switch_untouched():
    from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder

    ltx_audio = {"config": {"audio_vae": CausalAudioAutoencoder.get_default_config(None), "vocoder": {}}}
    for name, shapes in NOT_FOR_VIDEO.items():
        with torch.device("cpu" if name == "ACE-Step" else "meta"):  # its constructor reads tensors' values
            vae = built(shapes, ltx_audio)
        assert vae.first_stage_model is not None and not vae_kinds.is_for_video(vae), name


def the_refiner_vae_keeps_stocks_result():
    """It has the classes of HunyuanVideo 1.5's VAE, but group norms."""
    vae, x = narrow_vae(REFINER), torch.rand(2, 32, 32, 3)
    with switched_on():
        assert vae.decode(vae.encode(x)).std() > 0.01
    z, encoded = TiledSpatialEncode.execute(x, vae).args
    images, decoded = TiledTemporalDecode.execute(z, vae).args
    assert torch.equal(z["samples"], vae.encode(x)) and torch.equal(images, vae.decode(z["samples"]).flatten(0, 1))
    assert images.std() > 0.01 and all(f"it is {REFINER}, whose group norms" in text for text in (encoded, decoded))
