"""Inputs, outputs and reports that several nodes share. Their names and order are in users' saved workflows."""

import time
from typing import Any

from comfy_api.latest import io

from ..tiling.errors import InputError
from ..tiling.plan import Tiling
from ..vae.job import MAX_FRAMES, MAX_SIDE_PIXELS, Job
from ..vae.video_vae import LATENT_SCALINGS

CATEGORY = "latent/tiled video VAE"


def samples_input() -> Any:
    return io.Latent.Input("samples", tooltip="A video latent. Of an audio and video latent, the video is decoded.")


def vae_input() -> Any:
    return io.Vae.Input("vae", tooltip="A Wan, LTX or tiny video VAE, from any loader.")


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
            tooltip="Working memory on the device, in GiB, apart from the weights. 0: automatic, from what is free.",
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
        tooltip="-1: the exact result. From 0 up: stable-diffusion.cpp's approximate windows for LTX, with this "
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


def plan_output() -> Any:
    return io.String.Output(
        "plan", display_name="plan", tooltip="Tiles, memory, time, and whether the result is exact."
    )


def check_overlap(tile_frames: int | None, temporal_overlap: int | None) -> bool | str:
    """For `validate_inputs`. A linked value is None when the job is queued, and is checked at execution."""
    try:
        Tiling.from_inputs(
            0,
            MAX_FRAMES if tile_frames is None else tile_frames,
            0,
            -1 if temporal_overlap is None else temporal_overlap,
        )
    except InputError as error:
        return str(error)
    return True


def shown(text: str, *outputs: Any) -> io.NodeOutput:
    """`text` appears on the node, by way of web/show_plan.js, and in the API's history."""
    return io.NodeOutput(*outputs, ui={"text": [text]})


def with_plan(job: Job, started: float, *outputs: Any) -> io.NodeOutput:
    """The outputs, then the plan that ran and its time since `started` (a `time.perf_counter`)."""
    text = f"{job.vae.name}, {job.verb}d in {time.perf_counter() - started:.1f} s\n{job.plan_used}"
    return shown(text, *outputs, text)
