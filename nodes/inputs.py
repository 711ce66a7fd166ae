"""Inputs and outputs that several nodes share. Their names and order are in users' saved workflows."""

from typing import Any

from comfy_api.latest import io

from ..errors import InputError
from ..tiling.settings import Tiling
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
