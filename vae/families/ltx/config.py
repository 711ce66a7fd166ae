"""Applying an LTX config, original or diffusers, to the layout that the shapes gave."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from ....errors import FileError
from ...network import Conditioning
from .graphs import Block, LTXLayout

AnyLTXLayout = TypeVar("AnyLTXLayout", bound=LTXLayout)
_TILEABLE = {  # the only values of these keys that the engine runs
    "dims": 3,
    "norm_layer": "pixel_norm",
    "patch_size_t": 1,
    "encoder_causal": True,
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
# The original configs' names for the types of block.
_RES_KINDS = {"res_x": "res", "res_x_y": "widen"}
_RESAMPLER_FACTORS = {"compress_all": (2, 2, 2), "compress_space": (1, 2, 2), "compress_time": (2, 1, 1)}


def with_config(layout: LTXLayout, config: Mapping[str, Any]) -> LTXLayout:
    """Check a config against the layout, and return the layout with what only the config can tell."""
    with explaining_bad_config():
        _check_config(layout, config)
        return _apply_config(layout, config)


def with_encoder_config(layout: AnyLTXLayout, config: Mapping[str, Any]) -> AnyLTXLayout:
    """Check and apply a config that holds only the encoder's keys, like the one in the diffusion decoder's file."""
    _check_tileable(layout, config)
    blocks = layout.encoder_blocks
    if "blocks" in config:
        blocks = _with_block_list(blocks, config["blocks"], "encoder")
    padding = _checked_padding(config.get("spatial_padding_mode", "zeros"))
    return replace(layout, encoder_blocks=blocks, encoder_padding=padding)


@contextmanager
def explaining_bad_config() -> Iterator[None]:
    """Turn whatever a malformed config makes the enclosed code raise into a `FileError`."""
    try:
        yield
    except FileError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        reason = f"{type(error).__name__}: {error}"[:200]
        raise FileError(f"has a config that cannot be understood ({reason}).", "Use the original release.") from error


def check_agreement(what: str, stated: Any, found: Any) -> None:
    """Raise an error if the value that a config states differs from the one found in the tensors."""
    if stated != found:
        raise FileError(
            f"does not match its config: {what} is {reprlib.repr(stated)} in the config but {found!r} in the tensors.",
            "Use the config that was released with these weights, or download them again.",
        )


def _check_config(layout: LTXLayout, config: Mapping[str, Any]) -> None:
    """Raise an error if a config, apart from its lists of blocks, contradicts the tensors or cannot be tiled."""
    if config.get("_class_name") == "CausalDiffusionVAE":
        check_agreement("the decoder", "the diffusion decoder", "a convolutional one")  # this always raises
    _check_tileable(layout, config)
    found = {"latent_channels": layout.latent_channels, "timestep_conditioning": layout.timestep_conditioned}
    for key, value in found.items():
        check_agreement(key, config.get(key, value), value)


def _check_tileable(layout: LTXLayout, config: Mapping[str, Any]) -> None:
    """Raise an error if a config asks for an option that the engine does not run."""
    for key, value in (_TILEABLE | {"patch_size": layout.conv_patch}).items():
        if config.get(key, value) != value:
            raise _untileable_error(f"{key} = {reprlib.repr(config[key])}")


def _apply_config(layout: LTXLayout, config: Mapping[str, Any]) -> LTXLayout:
    """Return the layout with the config's blocks, padding, causality and default conditioning."""
    encoder = layout.encoder_blocks
    decoder = layout.decoder_blocks
    if listed := config.get("decoder_blocks", config.get("blocks")):
        decoder = _with_block_list(decoder, listed[::-1], "decoder")  # configs list it from the pixel end
        if layout.has_encoder:
            encoder = _with_block_list(encoder, config.get("encoder_blocks", config.get("blocks")), "encoder")
    elif "layers_per_block" in config:
        decoder = _with_diffusers_skips(decoder, config)
    else:
        return layout  # the config describes no video VAE

    # Where the config is silent, these are ComfyUI's defaults.
    shared_padding = config.get("spatial_padding_mode")
    return replace(
        layout,
        encoder_blocks=encoder,
        decoder_blocks=decoder,
        encoder_padding=_checked_padding(config.get("encoder_spatial_padding_mode", shared_padding) or "zeros"),
        decoder_padding=_checked_padding(config.get("decoder_spatial_padding_mode", shared_padding) or "reflect"),
        causal=bool(config.get("causal_decoder", config.get("decoder_causal", False))),
        conditioning=Conditioning(
            _read_fraction(config, "decode_timestep", layout.conditioning.timestep),
            _read_fraction(config, "decode_noise_scale", layout.conditioning.noise_scale),
        ),
        assumptions=(),  # the config has settled all that was guessed from the shapes
    )


def _with_block_list(blocks: tuple[Block, ...], listed: Sequence[Any], half: str) -> tuple[Block, ...]:
    """Check an original config's list against the blocks, and return them with its factors and skip connections."""
    for name, _ in listed:
        if name not in ("res_x", "res_x_y") and _without_variant(name) not in _RESAMPLER_FACTORS:
            raise _untileable_error(f"a block of type {reprlib.repr(name)}")
    check_agreement(f"the number of {half} blocks", len(listed), len(blocks))
    result = []
    for number, (block, (name, options)) in enumerate(zip(blocks, listed, strict=True)):
        if not isinstance(options, Mapping):
            options = {"num_layers": options}
        factors = _RESAMPLER_FACTORS.get(_without_variant(name), (1, 1, 1))
        kind = _block_kind(name, half)
        check_agreement(f"the type of {half} block {number}", kind, block.kind)
        if kind == "res":
            check_agreement(f"the depth of {half} block {number}", options["num_layers"], block.depth)
        if kind != "stride":  # shapes do not show a convolution's strides
            check_agreement(f"the factors of {half} block {number}", factors, block.factors)
        result.append(replace(block, factors=factors, skip=kind == "up" and bool(options.get("residual"))))
    return tuple(result)


def _without_variant(name: str) -> str:
    """Return a config's name for a resampler without the suffix for its variant, so that it names only the axes."""
    return name.removesuffix("_res").removesuffix("_x_y")


def _block_kind(name: str, half: str) -> str:
    """Return the `Block.kind` for an original config's name for a type of block."""
    if name in _RES_KINDS:
        return _RES_KINDS[name]
    if half == "decoder":
        return "up"
    return "down" if name.endswith("_res") else "stride"


def _with_diffusers_skips(blocks: tuple[Block, ...], config: Mapping[str, Any]) -> tuple[Block, ...]:
    """Check a diffusers config against the decoder's blocks, and return them with its upsamplers' skip connections.

    The config's lists run from the pixel end, and the blocks from the latent end.
    """
    stated_depths = config.get("decoder_layers_per_block", config["layers_per_block"])
    found_depths = [block.depth for block in blocks if block.kind == "res"]
    check_agreement("the decoder's depths", list(stated_depths)[::-1], found_depths)
    if "upsample_residual" not in config:
        return blocks
    resamples = config.get("decoder_spatio_temporal_scaling") or [True] * len(config["upsample_residual"])
    skips = [skip for skip, has_upsampler in zip(config["upsample_residual"], resamples, strict=False) if has_upsampler]
    check_agreement("the number of upsamplers", len(skips), sum(block.kind == "up" for block in blocks))
    return tuple(replace(block, skip=bool(skips.pop())) if block.kind == "up" else block for block in blocks)


def _checked_padding(mode: str) -> str:
    if mode not in ("zeros", "reflect", "replicate"):
        raise _untileable_error(f"{reprlib.repr(mode)} padding")
    return mode


def _read_fraction(config: Mapping[str, Any], key: str, default: float) -> float:
    """Return a config's number from 0 to 1, or the default if the key is missing or null."""
    value = default if config.get(key) is None else config[key]
    if not 0 <= value <= 1:
        raise ValueError(f"{key} is {reprlib.repr(value)}, not from 0 to 1")
    return float(value)


def _untileable_error(what: str) -> FileError:
    return FileError(
        f"has a config that asks for {what}, which this pack cannot tile exactly.",
        "Use the stock VAE nodes for it, or a released LTX VAE.",
    )
