"""Run each family on this device and precision against the CPU, and print a report fit for a bug report."""

import functools
import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..measuring.measure import measure
from ..tiling.device import records
from ..tiling.device.abilities import describe
from ..tiling.device.machine import MIB, Machine
from ..tiling.graph.ops.conv import Conv
from ..tiling.graph.ops.pointwise import Add
from ..tiling.kernels import offers
from ..tiling.kernels.probing import speeds
from ..tiling.kernels.probing.timing import DisturbedError
from ..tiling.kernels.programs.trial import with_programs
from ..tiling.planning.plan import Plan
from ..tiling.settings import Tiling
from ..vae.families.layout import Layout
from ..vae.families.registry import RELEASED
from ..vae.jobs.job import ONE_TILE, Job
from ..vae.loading import DTYPES, default_dtype, usable_device
from ..vae.sources.latents import Latents, placeholder
from ..vae.sources.pixels import Pixels
from ..vae.sources.source import Sink, Source
from ..vae.synthetic import random_vae
from ..vae.video_vae import VideoVAE
from . import data, options

# RMS error over RMS value. Rounding stays several times below these, and a backend fault lands far above.
_LIMITS = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TF32_LIMIT = _LIMITS[torch.float16]  # TF32 has float16's mantissa
_SCRATCH_BYTES = 16 * MIB  # for a kernel that the planner has not chosen


class _Case(NamedTuple):
    """A network, a clip size and a tiling, which are checked with one decode and one encode."""

    label: str
    layout: Layout
    latent_size: tuple[int, int, int]
    tiling: Tiling
    stressed: bool = False  # streamed, with tails and slabs parked, and with memory running out part of the way
    backward: bool = False  # the gradient of its decode is checked too
    convolution: str = ""  # the name of a kernel that runs every layer that it can, whatever the planner prefers


def add_arguments(parser: ArgumentParser) -> None:
    options.add_shared(parser, *options.DEVICE)
    parser.add_argument("--family", choices=RELEASED, action="append", help="Check only this one. It may be repeated.")


def run(args: Namespace) -> data.Data:
    device = usable_device(args.device)
    if device.type == "meta":
        raise InputError("The meta device computes nothing. Check a real one.")
    dtype = DTYPES.get(args.precision) or default_dtype(device)
    uses_tf32 = device.type == "cuda" and dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    limit = _TF32_LIMIT if uses_tf32 else _LIMITS[dtype]
    machine = with_programs(describe(device, dtype, args.kernels != "plain"))
    report = list(_machine_report(machine))
    print(*report, sep="\n")
    print(f"Random weights, narrowed. Error: relative RMS against one float32 tile on the CPU, limit {limit:g}.\n")
    print(f"{'':42}{'error':>9}{'planned':>13}{'measured':>13}")
    checks: list[data.Data] = []
    skipped: list[str] = []
    for case in _cases(args.family or list(RELEASED), machine):
        if dtype == torch.float16 and dtype not in case.layout.dtypes:
            skipped.append(f"{case.label:41} not checked: float16 is not safe for it")
            print(skipped[-1])
            continue
        vae = replace(random_vae(case.layout, device, dtype), kernels=args.kernels)
        for source in _sources(case):
            checks.append({"name": f"{case.label} {source.verb}"} | _check(case, vae, source, limit))
            print(_table_row(checks[-1]), flush=True)
        if case.backward:
            checks.append({"name": f"{case.label} gradient"} | _check_gradient(case, vae, limit))
            print(_table_row(checks[-1]), flush=True)
    failures = sum(bool(check["fault"]) for check in checks)
    if failures:
        print(f"\n{failures} checks FAILED. Try --kernels plain, and please send this report with a bug report.")
    else:
        print("\nAll checks passed.")
    return {"ok": not failures, "machine": report, "limit": limit, "checks": checks, "warnings": skipped}


def _cases(families: list[str], machine: Machine) -> Iterator[_Case]:
    """Yield a small case for each family, and then the cases that provoke particular faults."""
    small_tiles = Tiling(tile_frames=2, tile_size=96)
    differentiable = next((family for family in families if not RELEASED[family].takes_noise), None)
    for family in families:
        cells = 128 // RELEASED[family].space_ratio
        layout = RELEASED[family].narrowed(8)
        yield _Case(family, layout, (3, cells, cells + 1), small_tiles, backward=family == differentiable)
    first = RELEASED[families[0]].narrowed(8)
    cells = 128 // first.space_ratio
    yield _Case("streamed, parked, short of memory", first, (5, cells, cells + 1), small_tiles, stressed=True)
    if "wan2.1" in families:
        # A small job leaves out kernels that a large one uses. The library's has to read our filters rightly, in 2-D
        # and in 3-D, which Metal's has failed to do.
        layout = RELEASED["wan2.1"].narrowed(6)
        layers = Latents(layout, placeholder((1, layout.latent_channels, 2, 4, 4)), layout.conditioning).graph.ops
        convolutions = (op for op in layers.values() if isinstance(op, Conv))
        for name in sorted({kernel.name for op in convolutions for kernel in offers(op, machine, _SCRATCH_BYTES)}):
            yield _Case(f"convolutions by {name}", layout, (2, 4, 4), ONE_TILE, convolution=name)
        # Frames above 65,536 pixels reach MPS's padding fault, and make a conv3d's workspace show beside the plan.
        # One 384-wide head is what fails in AMD's attention.
        widths = {"encoder_widths": (16, 16, 16, 32, 384), "decoder_widths": (384, 32, 32, 32, 16)}
        wide = replace(RELEASED["wan2.1"], **widths)  # type: ignore[arg-type]
        yield _Case("large frames, wide attention", wide, (2, 33, 33), ONE_TILE)


def _sources(case: _Case) -> tuple[Source, Source]:
    """Return a random latent to decode and a random clip to encode, both of the case's size."""
    layout = case.layout
    frames, height, width = case.latent_size
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(1, layout.latent_channels, frames, height, width, generator=generator)
    size = layout.pixel_frames(frames), height * layout.space_ratio, width * layout.space_ratio
    clip = torch.rand(1, *size, 3, generator=generator) * 2 - 1
    return Latents(layout, latent, layout.conditioning), Pixels(layout, clip)


def _check(case: _Case, vae: VideoVAE, source: Source, limit: float) -> data.Data:
    """Run one job, and compare its values with one float32 tile on the CPU and its memory with its plan.

    The result's "fault" is empty if both are right. If the job raises an error, the result has no figures.
    """
    reference = replace(random_vae(case.layout, "cpu", torch.float32), kernels="plain")
    expected = reference.job(source, tiling=ONE_TILE).run()
    try:
        job = vae.job(source, Sink(stream=case.stressed), case.tiling)
        if case.convolution:
            job.plan = _with_convolution(job.plan, case.convolution)
        planned_bytes = job.plan.working_bytes
        call = functools.partial(_run_stressed, job, torch.empty_like(expected)) if case.stressed else job.run
        if vae.device.type != "cpu":
            vae.job(source, tiling=case.tiling).run()  # cuBLAS takes a workspace at its first use, and keeps it
        result, _, working_bytes = measure(call, vae.device)
    except Exception as error:  # whatever the backend does belongs in the report
        return _raised(error)
    if case.stressed and vae.device.type == "cpu":
        working_bytes += result.nbytes  # `measure` takes off the output, which here was allocated before the call
    return _verdict(result, expected, limit, planned_bytes, working_bytes)


def _with_convolution(plan: Plan, name: str) -> Plan:
    """Return the plan with this kernel in every layer that it can run, and with room for what that may take more."""
    kernels = dict(plan.kernels)
    for value, op in plan.graph.ops.items():
        named = (kernel for kernel in offers(op, plan.machine, _SCRATCH_BYTES) if kernel.name == name)
        kernels[value] = next(named, kernels[value])
    prepared_bytes = sum(kernel.prepared_bytes(plan.machine) for kernel in kernels.values())
    return replace(plan, kernels=kernels, working_bytes=plan.working_bytes + prepared_bytes + 2 * _SCRATCH_BYTES)


def _check_gradient(case: _Case, vae: VideoVAE, limit: float) -> data.Data:
    """Do what `_check` does for the gradient of a decode, which is taken in the case's tiles."""
    source, _ = _sources(case)
    assert isinstance(source, Latents)
    output_gradient = torch.randn(source.output_shape, generator=torch.Generator().manual_seed(0)).movedim(4, 1)
    plans: list[Plan] = []

    def gradient(model: VideoVAE, tiling: Tiling) -> Tensor:
        latent = source.latent.clone().requires_grad_()
        clip = model.decode(latent, tiling, on_plan=plans.append, differentiable=True)
        return torch.autograd.grad(clip, latent, output_gradient)[0]

    expected = gradient(replace(random_vae(case.layout, "cpu", torch.float32), kernels="plain"), ONE_TILE)
    try:
        if vae.device.type != "cpu":
            gradient(vae, case.tiling)  # autograd's thread gets a cuBLAS workspace of its own
        result, _, working_bytes = measure(lambda: gradient(vae, case.tiling), vae.device)
    except Exception as error:
        return _raised(error)
    if vae.device.type == "cpu":
        working_bytes -= output_gradient.nbytes  # the size of the decoded clip
    # A ReLU's slope jumps where rounding changes a sign, so a gradient's error is about the root of a value's.
    has_relu = any(isinstance(op, Add) and op.relu for op in source.graph.ops.values())
    return _verdict(result, expected, limit**0.5 if has_relu else limit, plans[-1].working_bytes, working_bytes)


def _raised(error: Exception) -> data.Data:
    first_line = str(error).partition("\n")[0]
    return {"fault": f"{type(error).__name__}: {first_line}"}


def _verdict(result: Tensor, expected: Tensor, limit: float, planned_bytes: int, working_bytes: int) -> data.Data:
    distance = float((result - expected).norm() / expected.norm())
    faults = []
    if not distance <= limit:  # NaN fails too
        faults.append("wrong values")
    if working_bytes > planned_bytes:
        faults.append("more memory than planned")
    fault = ", ".join(faults)
    return {"error": distance, "planned_bytes": planned_bytes, "measured_bytes": working_bytes, "fault": fault}


def _run_stressed(job: Job, output: Tensor) -> Tensor:
    """Stream a job into `output` with its tails and slabs parked, and make it run out of memory once on the way."""
    parked = tuple(replace(segment, parked_axes=2, parked_slab=True) for segment in job.plan.segments)
    first_plan = replace(job.plan, segments=parked)
    job.plan = first_plan

    def run_out_once(done: int, total: int) -> None:
        if job.plan is first_plan and 3 * done > 2 * total:
            raise torch.cuda.OutOfMemoryError("Simulated by the check.")

    frames = 0
    for slab in job.stream(run_out_once):
        output[:, frames : frames + slab.shape[1]] = slab
        frames += slab.shape[1]
    return output[:, :frames]


def _table_row(check: data.Data) -> str:
    row = f"{check['name']:42}"
    if "error" in check:
        row += f"{check['error']:9.1e}{check['planned_bytes'] / MIB:9.1f} MiB{check['measured_bytes'] / MIB:9.1f} MiB  "
    return row + (f"FAILED: {check['fault']}" if check["fault"] else "ok")


def _machine_report(machine: Machine) -> Iterator[str]:
    """Yield lines on the versions and the device. Optional kernels are timed afresh, and their speeds are stored."""
    try:
        version = metadata.version("tiled-video-vae")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    yield f"tiled-video-vae {version}, torch {torch.__version__}, Python {platform.python_version()}"
    yield f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    yield f"Checking {machine.dtype} on {machine.device}" + ("" if machine.native else ", which emulates it")
    if machine.device.type == "cuda":
        cudnn = torch.backends.cudnn
        yield f"{torch.cuda.get_device_name(machine.device)}, CUDA {torch.version.cuda}, HIP {torch.version.hip}"
        yield f"cuDNN {cudnn.version()}, takes dimensions {sorted(machine.library_dims)}, TF32: {cudnn.allow_tf32}"
        compiler = "NVRTC" if machine.has_programs else "none"
        yield f"Compiler for norms: {compiler}, fused attention: {machine.fused_attention}"
    if machine.why_no_programs:
        yield f"Norms are not compiled, since {machine.why_no_programs}."
    if machine.optional_kernels:
        yield from _speeds_report(machine)


def _speeds_report(machine: Machine) -> Iterator[str]:
    try:
        measured, kept = speeds.measure_afresh(machine)
    except DisturbedError as error:
        yield f"No speeds were measured, because {error}. Run the check again when the machine is idle."
        return
    rates = (f"{name} {rate.work_per_second / 1e9:,.0f}" for name, rate in measured.rates.items())
    yield f"Probed, billions a second: {', '.join(rates)}"
    if kept:
        yield f"Large jobs now plan with these speeds, which are kept in {records.folder()}"
    else:
        yield f"These speeds cannot be kept in {records.folder()}. Make it writable, or set TORCH_HOME."
