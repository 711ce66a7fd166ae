"""Run each family on this device and precision against the CPU, and print a report fit for a bug report."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import NamedTuple

import torch

from ..tiling.errors import InputError
from ..tiling.measure import measure
from ..tiling.ops.activation import checked_kernel, plain_norm_silu
from ..tiling.plan import Tiling
from ..vae.decoding import DecodeJob
from ..vae.encoding import EncodeJob
from ..vae.families.layout import Layout
from ..vae.families.wan import WanLayout
from ..vae.job import ONE_TILE, Job
from ..vae.loading import DTYPES, default_dtype, usable_device
from ..vae.synthetic import RELEASED, narrowed, random_vae
from ..vae.video_vae import VideoVAE
from . import options

# RMS error over RMS value. Rounding stays several times below these, and a backend fault lands far above.
_LIMITS = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TF32_LIMIT = _LIMITS[torch.float16]  # TF32 has float16's mantissa
_MIB = 2**20


class _Case(NamedTuple):
    label: str
    layout: Layout
    latent_size: tuple[int, int, int]
    tiling: Tiling


def add_arguments(parser: ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--family", choices=RELEASED, action="append", help="check only this one; may be repeated")


def _cases(families: list[str]) -> Iterator[_Case]:
    for family in families:
        layout = RELEASED[family]
        cells = 128 // layout.space_ratio
        yield _Case(family, narrowed(layout, 8), (3, cells, cells + 1), Tiling(tile_frames=2, tile_size=96))
    if "wan2.1" in families:
        wan = RELEASED["wan2.1"]
        assert isinstance(wan, WanLayout)
        # Frames above 65,536 pixels reach MPS's padding fault, and make a conv3d's workspace show beside the plan.
        # One 384-wide head is what fails in AMD's attention.
        wide_head = replace(wan, encoder_widths=(16, 16, 16, 32, 384), decoder_widths=(384, 32, 32, 32, 16))
        yield _Case("large frames, wide attention", wide_head, (2, 33, 33), ONE_TILE)


def run(args: Namespace) -> int:
    device = usable_device(args.device)
    if device.type == "meta":
        raise InputError("The meta device computes nothing. Check a real one.")
    dtype = DTYPES.get(args.precision) or default_dtype(device)
    tf32 = device.type == "cuda" and dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    limit = _TF32_LIMIT if tf32 else _LIMITS[dtype]
    print(*_machine(device, dtype), sep="\n")
    print(f"Random weights, narrowed. Error: relative RMS against one float32 tile on the CPU, limit {limit:g}.\n")
    print(f"{'':37}{'error':>9}{'planned':>13}{'measured':>13}")
    failures = 0
    for case in _cases(args.family or list(RELEASED)):
        if dtype == torch.float16 and dtype not in case.layout.dtypes:
            print(f"{case.label:37}not checked: float16 is not safe for it")
            continue
        for verb in ("decode", "encode"):
            text, passed = _check(case, verb, device, dtype, limit)
            print(f"{case.label + ' ' + verb:37}{text}", flush=True)
            failures += not passed
    print(
        f"\n{failures} checks FAILED. Please send this report with a bug report."
        if failures
        else "\nAll checks passed."
    )
    return 1 if failures else 0


def _check(case: _Case, verb: str, device: torch.device, dtype: torch.dtype, limit: float) -> tuple[str, bool]:
    layout, (frames, height, width) = case.layout, case.latent_size
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(1, layout.latent_channels, frames, height, width, generator=generator)
    size = layout.pixel_frames(frames), height * layout.space_ratio, width * layout.space_ratio
    clip = torch.rand(1, *size, 3, generator=generator) * 2 - 1

    def job_on(vae: VideoVAE) -> Job:
        return DecodeJob(vae, latent, vae.conditioning()) if verb == "decode" else EncodeJob(vae, clip)

    reference = job_on(random_vae(layout, "cpu", torch.float32))
    expected = reference.run(reference.plan(ONE_TILE))
    try:
        job = job_on(random_vae(layout, device, dtype))
        plan = job.plan(case.tiling)
        job.run(plan)  # prepares weights, and lets the libraries set themselves up
        result, _, working_bytes = measure(lambda: job.run(plan), device)
    except Exception as error:  # whatever the backend does belongs in the report
        return f"FAILED: {type(error).__name__}: {str(error).partition(chr(10))[0]}", False
    distance = float((result - expected).norm() / expected.norm())
    faults = {"wrong values": not distance <= limit, "more memory than planned": working_bytes > plan.working_bytes}
    found = ", ".join(fault for fault, present in faults.items() if present)
    figures = f"{distance:9.1e}{plan.working_bytes / _MIB:9.1f} MiB{working_bytes / _MIB:9.1f} MiB"
    return f"{figures}  {'FAILED: ' + found if found else 'ok'}", not found


def _machine(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    try:
        version = metadata.version("tiled-video-vae")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    yield f"tiled-video-vae {version}, torch {torch.__version__}, Python {platform.python_version()}"
    yield f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    yield f"Checking {dtype} on {device}"
    if device.type == "cuda":
        cudnn = torch.backends.cudnn
        yield f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, HIP {torch.version.hip}"
        yield f"cuDNN {cudnn.version()}, enabled: {cudnn.enabled}, TF32: {cudnn.allow_tf32}"
        yield f"Triton norm in use: {checked_kernel(device, dtype) is not plain_norm_silu}"
