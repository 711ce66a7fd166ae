"""The decoders and encoders that the speed benchmark runs. Each call gives [F, H, W, 3] in [0, 1], or a latent."""

import functools
from typing import Any, NamedTuple
from unittest import mock

import torch

import common
from tiled_video_vae.vae.files.naming import vae_names

PLAIN, OURS, LEAN = "ComfyUI plain", "Ours", "Ours, in stock's memory"
CHANNELS_LAST = "ComfyUI, channels-last"  # the plain path with nothing changed but the filters' order in memory


class Models(NamedTuple):
    ours: Any
    stock: Any
    channels_last: Any  # a second stock VAE
    diffusers: Any  # None where it has no class for the layout


def build(vae, family, config):
    """All hold the same values."""
    stock, channels_last = (common.stock_vae(vae, config) for _ in range(2))
    with_channels_last(channels_last.first_stage_model)
    return Models(vae, stock, channels_last, family and diffusers_twin(vae, family))


def diffusers_twin(vae, family, divisor=1):
    from support.references import diffusers_model

    with torch.device("meta"):
        model = diffusers_model(family, divisor)
    tensors = vae.weights.plain_tensors()
    model.load_state_dict(
        {stored: tensors[name] for name, stored in vae_names(model.state_dict()).items()}, assign=True
    )
    model = model.to(vae.device)
    # With cuDNN 9.8 to 9.14, torch keeps a contiguous half-precision conv3d from it (pytorch/pytorch#166643) and
    # copies out all the patches instead. ComfyUI works around that, and channels-last filters do so here.
    if vae.device.type == "cuda":
        with_channels_last(model)
    return model


def with_channels_last(model):
    formats = {torch.nn.Conv2d: torch.channels_last, torch.nn.Conv3d: torch.channels_last_3d}
    for layer in model.modules():
        for kind, memory_format in formats.items():
            if isinstance(layer, kind):
                layer.to(memory_format=memory_format)


def ours(vae, kind, data, tiling=None, on_plan=None):
    if kind == "decode":
        return vae.decode(data, tiling, noise_scale=0, on_plan=on_plan)[0].movedim(0, 3).add_(1).div_(2).clamp_(0, 1)
    return vae.encode(data, tiling, on_plan=on_plan)


def others(models, kind, data, size):
    """At these sizes the default tiles cover the clip, so the other tiled runs take half of its longer side."""
    import nodes

    stock, tile = models.stock, max(64, max(size[1:]) // 64 * 32)
    for each in stock, models.channels_last:
        each.first_stage_model.decode_noise_scale = 0
    if kind == "decode":
        plain = functools.partial(nodes.VAEDecode().decode, samples={"samples": data})
        tiled = functools.partial(nodes.VAEDecodeTiled().decode, stock, {"samples": data})
    else:
        pixels = (data[0].movedim(0, 3) + 1) / 2
        plain = functools.partial(nodes.VAEEncode().encode, pixels=pixels)
        tiled = functools.partial(nodes.VAEEncodeTiled().encode, stock, pixels)

    def unpacked(node, *args):
        (result,) = node(*args)
        return result if kind == "decode" else result["samples"]

    calls = {
        PLAIN: lambda: unpacked(plain, stock),
        CHANNELS_LAST: lambda: unpacked(plain, models.channels_last),
        "ComfyUI tiled, defaults": lambda: unpacked(tiled, 512, 64, 64, 8),
        "ComfyUI tiled, space only": lambda: unpacked(tiled, tile, tile // 96 * 32 or 16, 4096, 8),
    }
    if models.diffusers:
        calls["diffusers plain"] = lambda: _diffusers(models, kind, data, None)
        calls["diffusers tiled"] = lambda: _diffusers(models, kind, data, tile)
    return calls


def with_comfyui(stock, kind, data):
    """What our `encode` or `decode` gives, from ComfyUI's plain path. Where that would fall back to its tiler, which
    is slower and not exact, this runs out of memory instead."""
    stock.first_stage_model.decode_noise_scale = 0
    refusal = mock.Mock(side_effect=torch.cuda.OutOfMemoryError("ComfyUI would fall back to its tiler."))
    with mock.patch.multiple(stock, decode_tiled_3d=refusal, encode_tiled_3d=refusal):
        if kind == "encode":
            return stock.encode(data[0].movedim(0, 3).add(1).div_(2)).to("cpu", torch.float32)
        return stock.decode(data).to("cpu", torch.float32).mul_(2).sub_(1).movedim(4, 1)


def _diffusers(models, kind, data, tile):
    model, vae = models.diffusers, models.ours
    model.disable_tiling()
    if tile:
        stride = tile * 3 // 4 // vae.space_ratio * vae.space_ratio
        sizes = {"min": tile, "stride": stride}
        model.enable_tiling(
            **{f"tile_sample_{key}_{side}": sizes[key] for key in sizes for side in ("height", "width")}
        )
    result = with_diffusers(model, vae, kind, data)
    return result if kind == "encode" else result[0].movedim(0, 3).add_(1).div_(2).clamp_(0, 1)


def with_diffusers(model, vae, kind, data):
    """What our `encode` or `decode` gives."""
    mean, deviation = 0, 1
    if "latents_mean" in model.state_dict():
        mean, deviation = (vector.view(1, -1, 1, 1, 1) for vector in (model.latents_mean, model.latents_std))
    data = data.to(vae.device, vae.dtype)
    if kind == "encode":
        return ((model.encode(data).latent_dist.mode() - mean) / deviation).to("cpu", torch.float32)
    timestep = [torch.full((1,), 0.05, device=vae.device)] if vae.timestep_conditioned else []
    return model.decode(data * deviation + mean, *timestep).sample.to("cpu", torch.float32)
