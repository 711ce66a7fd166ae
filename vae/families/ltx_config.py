"""Applying an LTX config, original or diffusers, to the layout that the shapes gave."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from reprlib import repr as brief
from typing import Any, TypeVar

from ...errors import FileError
from ..network import Conditioning
from .ltx import Block, LTXLayout

ALayout = TypeVar("ALayout", bound=LTXLayout)
_TILEABLE = {  # the only values of these keys that the engine runs
    "dims": 3,
    "norm_layer": "pixel_norm",
    "patch_size_t": 1,
    "encoder_causal": True,
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
_RESAMPLERS = {"compress_all": (2, 2, 2), "compress_space": (1, 2, 2), "compress_time": (2, 1, 1)}


def with_config(layout: LTXLayout, config: Mapping[str, Any]) -> LTXLayout:
    with understood():
        return _apply(layout, config)


def with_encoder_config(layout: ALayout, config: Mapping[str, Any]) -> ALayout:
    """For a config that has the encoder's keys to themselves."""
    _check_tileable(config, layout)
    blocks = (
        _listed(layout.encoder_blocks, config["blocks"], "encoder") if "blocks" in config else layout.encoder_blocks
    )
    return replace(layout, encoder_blocks=blocks, encoder_padding=_padding(config.get("spatial_padding_mode", "zeros")))


@contextmanager
def understood() -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        reason = f"{type(error).__name__}: {error}"[:200]
        raise FileError(f"has a config that cannot be understood ({reason}).", "Use the original release.") from error


def _check_tileable(config: Mapping[str, Any], layout: LTXLayout) -> None:
    for key, value in (_TILEABLE | {"patch_size": layout.conv_patch}).items():
        if config.get(key, value) != value:
            raise _untileable(f"{key} = {brief(config[key])}")


def _apply(layout: LTXLayout, config: Mapping[str, Any]) -> LTXLayout:
    if config.get("_class_name") == "CausalDiffusionVAE":
        agree("the decoder", "the diffusion decoder", "a convolutional one")
    _check_tileable(config, layout)
    agree("latent_channels", config.get("latent_channels", layout.latent_channels), layout.latent_channels)
    agree(
        "timestep_conditioning",
        config.get("timestep_conditioning", layout.timestep_conditioned),
        layout.timestep_conditioned,
    )

    encoder, decoder = layout.encoder_blocks, layout.decoder_blocks
    if listed := config.get("decoder_blocks", config.get("blocks")):
        decoder = _listed(decoder, listed[::-1], "decoder")  # configs list it from the pixel end
        if layout.has_encoder:
            encoder = _listed(encoder, config.get("encoder_blocks", config.get("blocks")), "encoder")
    elif "layers_per_block" in config:
        decoder = _diffusers_decoder(decoder, config)
    else:
        return layout  # it describes no video VAE

    # Where the config is silent, these are ComfyUI's defaults.
    shared, defaults = config.get("spatial_padding_mode"), layout.conditioning
    return replace(
        layout,
        encoder_blocks=encoder,
        decoder_blocks=decoder,
        encoder_padding=_padding(config.get("encoder_spatial_padding_mode", shared) or "zeros"),
        decoder_padding=_padding(config.get("decoder_spatial_padding_mode", shared) or "reflect"),
        causal=bool(config.get("causal_decoder", config.get("decoder_causal", False))),
        conditioning=Conditioning(
            _number(config, "decode_timestep", defaults.timestep),
            _number(config, "decode_noise_scale", defaults.noise_scale),
        ),
        assumptions=(),
    )


def _listed(blocks: tuple[Block, ...], listed: Sequence[Any], half: str) -> tuple[Block, ...]:
    """Check an original config's block list, and take from it what shapes cannot tell."""
    for name, _ in listed:
        if name not in ("res_x", "res_x_y") and name.removesuffix("_res").removesuffix("_x_y") not in _RESAMPLERS:
            raise _untileable(f"a block of type {brief(name)}")
    agree(f"the number of {half} blocks", len(listed), len(blocks))
    result = []
    for number, (block, (name, options)) in enumerate(zip(blocks, listed, strict=True)):
        options = options if isinstance(options, Mapping) else {"num_layers": options}
        factors = _RESAMPLERS.get(name.removesuffix("_res").removesuffix("_x_y"), (1, 1, 1))
        resampler = "up" if half == "decoder" else "down" if name.endswith("_res") else "stride"
        kind = {"res_x": "res", "res_x_y": "widen"}.get(name, resampler)
        agree(f"the type of {half} block {number}", kind, block.kind)
        if kind == "res":
            agree(f"the depth of {half} block {number}", options["num_layers"], block.depth)
        if kind != "stride":
            agree(f"the factors of {half} block {number}", factors, block.factors)
        result.append(replace(block, factors=factors, skip=kind == "up" and bool(options.get("residual"))))
    return tuple(result)


def _diffusers_decoder(blocks: tuple[Block, ...], config: Mapping[str, Any]) -> tuple[Block, ...]:
    """Its lists run from the pixel end."""
    depths = config.get("decoder_layers_per_block", config["layers_per_block"])
    agree("the decoder's depths", list(depths)[::-1], [block.depth for block in blocks if block.kind == "res"])
    if "upsample_residual" not in config:
        return blocks
    resamples = config.get("decoder_spatio_temporal_scaling") or [True] * len(config["upsample_residual"])
    skips = [skip for skip, has_upsampler in zip(config["upsample_residual"], resamples, strict=False) if has_upsampler]
    agree("the number of upsamplers", len(skips), sum(block.kind == "up" for block in blocks))
    return tuple(replace(block, skip=bool(skips.pop())) if block.kind == "up" else block for block in blocks)


def _padding(mode: str) -> str:
    if mode not in ("zeros", "reflect", "replicate"):
        raise _untileable(f"{brief(mode)} padding")
    return mode


def _number(config: Mapping[str, Any], key: str, default: float) -> float:
    value = default if config.get(key) is None else config[key]
    if not 0 <= value <= 1:
        raise ValueError(f"{key} is {brief(value)}, not from 0 to 1")
    return float(value)


def agree(what: str, stated: Any, found: Any) -> None:
    if stated != found:
        raise FileError(
            f"does not match its config: {what} is {brief(stated)} in the config but {found!r} in the tensors.",
            "Use the config that was released with these weights, or download them again.",
        )


def _untileable(what: str) -> FileError:
    return FileError(
        f"has a config that asks for {what}, which this pack cannot tile exactly.",
        "Use the stock VAE nodes for it, or a released LTX VAE.",
    )
