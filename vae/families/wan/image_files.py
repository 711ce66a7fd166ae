"""Recognising the files of Qwen-Image 2.1's VAE and of 2-D conversions of Wan's, and their released layouts.

Their tensors have Wan's names. ComfyUI's files store a filter as [out, in, 1, 3, 3], and others as [out, in, 3, 3].
"""

import reprlib
from dataclasses import replace

from ....errors import FileError
from ..family import Family
from ..layout import Config, Layout, Shapes, elements
from . import files
from .graphs import WanLayout, block_name
from .image_graphs import QwenImage21Layout, WanImageLayout
from .qwen_latents import QWEN_IMAGE_21

_RELEASED: dict[str, Layout] = {
    "qwen-image-2.1": QwenImage21Layout(
        name="Qwen-Image 2.1",
        nested=True,
        latent_channels=64,
        space_ratio=16,
        input_channels=4,
        output_channels=4,
        encoder_widths=(96, 96, 192, 384, 768, 768),
        decoder_widths=(1152, 1152, 1152, 576, 288, 144),
        time_stages=(1, 2, 3),
    ),
    "qwen-image-2d": WanImageLayout(  # the first Qwen-Image has Wan 2.1's layout and latents
        name="Wan 2.1 in 2-D",
        nested=False,
        latent_channels=16,
        space_ratio=8,
        encoder_widths=(96, 96, 192, 384, 384),
        decoder_widths=(384, 384, 384, 192, 96),
        time_stages=(1, 2),
    ),
}


def recognise(shapes: Shapes, config: Config) -> WanImageLayout:
    """Read an image VAE's layout from tensor shapes. Stages with skips but no patches make it Qwen-Image 2.1's."""
    has_patches = files.is_nested(shapes) and elements(shapes, "decoder.head.2.bias") in (12, 16)
    stages = files.count_stages(shapes)
    blocks = files.read_layout(shapes, config, stages, patch=2 if has_patches else 1, time_taps=1)
    is_qwen = blocks.nested and not has_patches
    name = QWEN_IMAGE_21.family if is_qwen else f"{blocks.name} in 2-D"
    kind = QwenImage21Layout if is_qwen else WanImageLayout
    layout = kind(**vars(replace(blocks, name=name, time_ratio=1)), time_stages=_time_stages(blocks, shapes, config))
    _check_skips(layout)
    return layout


def _time_stages(blocks: WanLayout, shapes: Shapes, config: Config) -> tuple[int, ...]:
    """Return the encoder's stages that would halve time.

    The config says which they are, and so do the unused convolutions along time. A file with neither is taken to be
    like every released one, in which all resamplers but the first do.
    """
    stages = range(blocks.resamplers)
    if config and (flags := config.get("temperal_downsample")) is not None:  # diffusers spells it so
        if not isinstance(flags, list | tuple) or len(flags) < len(stages):
            raise FileError(
                f"does not match its config: temperal_downsample is {reprlib.repr(flags)}, but the tensors have "
                f"{len(stages)} downsamplers.",
                "Use the config that was released with these weights.",
            )
        return tuple(stage for stage in stages if flags[stage])

    def has_time_conv(stage: int) -> bool:
        downsampler = block_name("encoder", blocks.nested, blocks.depth, stage, blocks.depth)
        upsampler = block_name("decoder", blocks.nested, blocks.depth, stages[-1] - stage, blocks.depth + 1)
        return any(name.startswith((f"{downsampler}.time_conv.", f"{upsampler}.time_conv.")) for name in shapes)

    return tuple(filter(has_time_conv, stages)) or tuple(stages[1:])


def _check_skips(layout: WanImageLayout) -> None:
    """Refuse an encoder whose skip connections would have to widen a still more than the released ones do."""
    if not (layout.nested and layout.has_encoder):
        return
    for stage in layout.time_stages:
        before, after = layout.encoder_widths[stage : stage + 2]
        if 2 * before % after:
            raise FileError(
                f"looks like {layout.name}, but stage {stage} of its encoder goes from {before} to {after} channels, "
                "which no released one does.",
                "Use the original release.",
            )


FAMILY = Family(
    description="Qwen-Image 2.1, Wan's in 2-D",
    matches=files.has_2d_filters,
    recognise=recognise,
    released=_RELEASED,
    latent_formats=(QWEN_IMAGE_21,),
    diffusers_classes=("AutoencoderKLQwenImage21",),
)
