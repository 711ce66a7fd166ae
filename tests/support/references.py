"""diffusers' VAEs with seeded random weights, behind our conventions: LATENT values in, pixels in [-1, 1] out."""

import functools
import json

import torch
from diffusers import AutoencoderKLHunyuanVideo15, AutoencoderKLLTX2Video, AutoencoderKLLTXVideo, AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_ltx2 import LTX2VideoResnetBlock3d

from support import CONFIGS
from support.models import our_block_noise, with_latent_noise
from tiled_video_vae.vae.files.checkpoint import Checkpoint
from tiled_video_vae.vae.files.naming import vae_names
from tiled_video_vae.vae.loading import read_weights, recognise
from tiled_video_vae.vae.synthetic import random_tensor
from tiled_video_vae.vae.video_vae import VideoVAE

_LTX_091 = {
    "decoder_block_out_channels": (256, 512, 1024),
    "decoder_layers_per_block": (5, 6, 7, 8),
    "decoder_spatio_temporal_scaling": (True, True, True),
    "decoder_inject_noise": (True, True, True, False),
    "upsample_residual": (True, True, True),
    "upsample_factor": (2, 2, 2),
    "timestep_conditioning": True,
}
_LTX_095 = {
    **_LTX_091,
    "block_out_channels": (128, 256, 512, 1024, 2048),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True,) * 4,
    "layers_per_block": (4, 6, 6, 2, 2),
    "decoder_layers_per_block": (5, 5, 5, 5),
    "decoder_inject_noise": (False,) * 4,
}
_LTX_090 = {"decoder_block_out_channels": (128, 256, 512, 512), "decoder_layers_per_block": (4, 3, 3, 3, 4)}
# family: the class, the released config unless that is its defaults, and what differs from that
_RECIPES = {
    "wan2.1": (AutoencoderKLWan, "wan-2.1", {}),
    "wan2.1-rgba": (AutoencoderKLWan, "wan-2.1", {"in_channels": 4, "out_channels": 4}),
    "wan2.1-upscale": (AutoencoderKLWan, "wan-2.1", {"out_channels": 12}),
    "wan2.2": (AutoencoderKLWan, "wan-2.2", {}),
    "ltx0.9.0": (AutoencoderKLLTXVideo, "ltxv-0.9.0", _LTX_090),
    "ltx0.9.1": (AutoencoderKLLTXVideo, "ltxv-0.9.0", _LTX_091),
    "ltx0.9.5": (AutoencoderKLLTXVideo, "ltxv-0.9.0", _LTX_095),
    "ltx2": (AutoencoderKLLTX2Video, "ltx-2.0", {}),
    "ltx2.3": (AutoencoderKLLTX2Video, "ltx-2.5-conv", {}),
    "ltx2.3-pruned": (AutoencoderKLLTX2Video, "ltx-2.5-conv", {"decoder_block_out_channels": (128, 256, 384, 1024)}),
    "hunyuan1.5": (AutoencoderKLHunyuanVideo15, None, {"block_out_channels": (128, 256, 512, 1024, 1024)}),
}
REFERENCES = list(_RECIPES)


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_tensor(name, tuple(tensor.shape), generator))
    return model.eval().requires_grad_(False)


def from_tensors(tensors, config=None, dtype=torch.float32, device="cpu", name=""):
    checkpoint, device = Checkpoint.of_tensors("test", tensors, config), torch.device(device)
    layout = recognise(checkpoint, name)
    return VideoVAE(layout, read_weights(checkpoint, layout, device, dtype), device, dtype)


def diffusers_model(family, divisor=1):
    model_class, released, changes = _RECIPES[family]
    config = (json.loads((CONFIGS / f"{released}.diffusers.json").read_text()) if released else {}) | changes
    for key in {"base_dim", "decoder_base_dim"} & set(config):
        config[key] //= divisor
    for key in {"block_out_channels", "decoder_block_out_channels"} & set(config):
        config[key] = [width // divisor for width in config[key]]
    if model_class is AutoencoderKLLTX2Video:
        config["latent_channels"] //= divisor  # it is also the width of that class's encoder
    model = model_class.from_config(config)
    if family == "ltx2.3-pruned":  # the class gives its width-changing blocks the wrong widths for this layout
        for block, widths in zip(model.decoder.up_blocks[1:3], ((512, 384), (384, 256)), strict=True):
            block.conv_in = LTX2VideoResnetBlock3d(*(width // divisor for width in widths))
    if model_class is AutoencoderKLHunyuanVideo15:  # its attention's mask has the wrong shape for a batch
        model.enable_slicing()
    if model_class is AutoencoderKLLTXVideo:  # it has no option for the padding that ComfyUI uses
        for layer in model.decoder.modules():
            if isinstance(layer, torch.nn.Conv3d):
                layer.padding_mode = "reflect"
    return model


class Reference:
    def __init__(self, family, divisor):
        self.family, self.model = family, randomise(diffusers_model(family, divisor))
        self.tensors, self.config = self.model.state_dict(), json.loads(self.model.to_json_string())
        self.original_tensors = {name: self.tensors[stored] for name, stored in vae_names(self.tensors).items()}

    def ours(self, dtype=torch.float32, device="cpu"):
        return from_tensors(self.tensors, self.config, dtype, device)

    def _statistics(self):
        return (vector.view(1, -1, 1, 1, 1) for vector in (self.model.latents_mean, self.model.latents_std))

    def encode(self, x):
        z = self.model.encode(x).latent_dist.mode()
        if not self.family.startswith("ltx"):
            return z
        mean, deviation = self._statistics()
        return (z - mean) / deviation

    def decode(self, z, timestep=0.05, noise_scale=0.025, seed=0):
        """Wan's is clamped."""
        if not self.family.startswith("ltx"):
            x = self.model.decode(z).sample
            return torch.pixel_shuffle(x.transpose(1, 2), 2).transpose(1, 2) if x.shape[1] == 12 else x
        conditioned = self.config["timestep_conditioning"]
        mean, deviation = self._statistics()
        z = with_latent_noise(z, noise_scale, seed) if conditioned else z
        with our_block_noise(self.original_tensors, seed):
            timesteps = torch.full((len(z),), timestep) if conditioned else None
            return self.model.decode(z * deviation + mean, timesteps).sample


@functools.cache
def reference(family, divisor=16):
    return Reference(family, divisor)
