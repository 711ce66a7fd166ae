"""diffusers' LTX-2.5 diffusion decoder with seeded random weights, every norm and table included."""

import functools
import json

import torch
from diffusers import LTX2VideoDiffusionDecoderModel

from support.references import from_tensors, randomise

SMALL = {
    "decoder_head_dim": 16,
    "decoder_stage_channels": (128, 64, 32, 32, 16),
    "decoder_stage_depths": (1, 2, 1, 1, 2),
    "decoder_stage_kernels": ((3, 3, 3), (3, 5, 3), (3, 5, 5), (3, 5, 5)),
    "decoder_stage5_kernel": (5, 7, 5),
}
# Other ratios, several heads, even neighbourhoods, and four repeated frames.
ODD = {
    "latent_channels": 12,
    "patch_size": 2,
    "decoder_head_dim": 24,
    "decoder_stage_channels": (96, 48, 48, 48),
    "decoder_stage_depths": (2, 1, 1, 3),
    "decoder_stage_kernels": ((5, 2, 3), (1, 4, 4), (3, 3, 6)),
    "decoder_upsample_strides": ((2, 1, 1), (2, 2, 2), (1, 2, 2)),
    "decoder_upsample_channel_reductions": (2, 1, 1),
    "decoder_stage5_kernel": (4, 9, 3),
    "decoder_t_emb_dim": 40,
    "decoder_timestep_scale_multiplier": 700.0,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}


class Kitchen:
    """ComfyUI's attention, in place of diffusers' own, which builds a dense score matrix."""

    def __call__(self, attn, x, block_mask=None):
        import comfy_kitchen

        return attn.to_out[0](comfy_kitchen.na3d(*attn.project_qkv(x), list(attn.kernel_size), None, 1.0).flatten(-2))


class DiffusionReference:
    def __init__(self, **config):
        self.model = randomise(LTX2VideoDiffusionDecoderModel(**config))
        self.model.set_attn_processor(Kitchen())
        for layer in self.model.modules():
            if hasattr(layer, "project_qkv"):  # skips the refusal of short axes: ComfyUI shrinks the neighbourhood
                layer.forward = functools.partial(layer.processor, layer)
        self.tensors, self.config = self.model.state_dict(), json.loads(self.model.to_json_string())

    def ours(self, dtype=torch.float32, device="cpu"):
        return from_tensors(self.tensors, self.config, dtype, device)

    def decode(self, z, noise):
        model, decoder = self.model, self.model.decoder
        z = z * model.latents_std.view(-1, 1, 1, 1) + model.latents_mean.view(-1, 1, 1, 1)
        return decoder.denoise(decoder.forward_stage_4(decoder.forward_stages_1_to_3(z)), noise, 1)
