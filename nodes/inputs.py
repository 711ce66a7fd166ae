"""Inputs and outputs that several nodes share. Their names and order are in users' saved workflows."""

from typing import Any, NamedTuple

from comfy_api.latest import io

from ..errors import InputError
from ..tiling.graph.span import Size
from ..tiling.settings import Tiling
from ..vae.part import Crop, box_of
from ..vae.source import MAX_FRAMES, MAX_SIDE_PIXELS
from ..vae.video_vae import KERNELS, LATENT_SCALINGS

CATEGORY = "latent/tiled video VAE"


def samples_input() -> Any:
    return io.Latent.Input("samples", tooltip="A video latent. Of an audio and video latent, the video is decoded.")


def vae_input() -> Any:
    return io.Vae.Input(
        "vae", tooltip="A Wan, LTX or tiny video VAE, from any loader. Any other runs its own code, untiled."
    )


def tiling_inputs() -> list[Any]:
    return [
        io.Float.Input(
            "memory_gib",
            default=0,
            min=0,
            max=4096,
            step=0.05,
            round=0.0001,
            optional=True,
            tooltip="All that a call allocates on the device, in GiB, apart from the loaded weights and the result. "
            "0: automatic, from what is free.",
        ),
        io.Int.Input(
            "tile_frames",
            default=0,
            min=0,
            max=MAX_FRAMES,
            optional=True,
            tooltip="Tile length in latent frames (4 frames each for Wan, 8 for LTX). 0: automatic.",
        ),
        io.Int.Input(
            "tile_size",
            default=0,
            min=0,
            max=MAX_SIDE_PIXELS,
            step=8,
            optional=True,
            tooltip="Tile height and width in pixels. 0: automatic. It changes speed and memory, not the result.",
        ),
    ]


def overlap_input() -> Any:
    return io.Int.Input(
        "temporal_overlap",
        default=-1,
        min=-1,
        max=MAX_FRAMES,
        optional=True,
        tooltip="-1: the exact result. From 0 up: stable-diffusion.cpp's approximate tiles for LTX, with this "
        "many latent frames of look-ahead. It must be smaller than tile_frames (4 when automatic).",
    )


def host_input() -> Any:
    return io.Float.Input(
        "host_gib",
        default=0,
        min=0,
        max=65536,
        step=0.05,
        round=0.0001,
        optional=True,
        tooltip="All that a call allocates in the computer's RAM, in GiB, its result included. To stay within it, a "
        "long clip is worked on in stretches, which repeats some work. 0: automatic, from what is free.",
    )


_PART = {
    "first_frame": (-MAX_FRAMES, MAX_FRAMES, "The first frame to decode, from 0. Negative: counted from the end."),
    "frame_count": (0, MAX_FRAMES, "How many frames to decode. 0: all up to the end."),
    "crop_x": (0, MAX_SIDE_PIXELS, "The left edge of the part to decode, in pixels."),
    "crop_y": (0, MAX_SIDE_PIXELS, "The top edge of the part to decode, in pixels."),
    "crop_width": (0, MAX_SIDE_PIXELS, "The width of the part to decode, in pixels. 0: up to the right edge."),
    "crop_height": (0, MAX_SIDE_PIXELS, "The height of the part to decode, in pixels. 0: down to the bottom edge."),
}


def part_inputs() -> list[Any]:
    return [
        io.Int.Input(name, default=0, min=least, max=most, optional=True, tooltip=tooltip)
        for name, (least, most, tooltip) in _PART.items()
    ]


class Part(NamedTuple):
    """Those inputs, and the frames at its start that repeat an earlier video's."""

    first_frame: int = 0
    frame_count: int = 0
    crop_x: int = 0
    crop_y: int = 0
    crop_width: int = 0
    crop_height: int = 0
    repeated_frames: int = 0

    def of(self, size: Size) -> tuple[slice | None, Crop | None]:
        """The frames and the crop, of a clip of this size."""
        _, height, width = size
        first, x, y = self.first_frame, self.crop_x, self.crop_y
        lo = box_of(size, slice(first, None), None)[0].start
        hi = box_of(size, slice(lo, lo + self.frame_count if self.frame_count else None), None)[0].stop
        if self.repeated_frames >= hi - lo:
            raise InputError(
                f"repeated_frames is {self.repeated_frames}, which leaves none of the {hi - lo}. Lower it."
            )
        frames = slice(lo + self.repeated_frames, hi) if any(self[:2]) or self.repeated_frames else None
        return frames, (x, y, self.crop_width or width - x, self.crop_height or height - y) if any(self[2:6]) else None


def split(values: dict[str, Any]) -> tuple[Tiling, Part]:
    """A node's settings."""
    part = {name: value for name, value in values.items() if name in Part._fields}
    return Tiling.from_inputs(**{name: value for name, value in values.items() if name not in part}), Part(**part)


def scaling_input() -> Any:
    return io.Combo.Input(
        "latent_scaling",
        options=list(LATENT_SCALINGS),
        default="auto",
        optional=True,
        tooltip="For tiny Wan VAEs only: taew files take normalised latents, lighttae files raw ones. "
        "Change it if the colours come out washed or burnt.",
    )


def kernels_input() -> Any:
    return io.Combo.Input(
        "kernels",
        options=list(KERNELS),
        default="auto",
        optional=True,
        tooltip="auto: the fastest that this device can run. plain: only what torch runs by itself, with no Triton "
        "and no Winograd. Try it after a crash or a wrong picture.",
    )


def plan_output() -> Any:
    return io.String.Output(
        "plan", display_name="plan", tooltip="Tiles, memory, time, and whether the result is exact."
    )


class ChecksOverlap(io.ComfyNode):
    """Refuses a bad `temporal_overlap` when the job is queued. A linked value is None then, and is checked later."""

    @classmethod
    def validate_inputs(cls, tile_frames: int | None = 0, temporal_overlap: int | None = -1) -> bool | str:
        try:
            frames = MAX_FRAMES if tile_frames is None else tile_frames
            Tiling.from_inputs(0, frames, 0, -1 if temporal_overlap is None else temporal_overlap)
        except InputError as error:
            return str(error)
        return True
