"""Exactness, real memory and speed on a GPU, in about five minutes, with seeded random weights.

python benchmarks/gpu.py      It needs no ComfyUI, gguf or PyAV. Fails if a result is inexact or passes its plan.

It times a decode, an image-to-video encode and a backward pass. The reference is ComfyUI's own code where this Python
can run it, else diffusers on cuDNN, else one tile with plain kernels.
"""

import argparse
import functools
import importlib.util
import math
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import gradient

import common
import contestants
from common import GIB
from support.models import METADATA, clip, image_to_video, latent, released_config
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.measure import measure, timed
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.memory import release_cache
from tiled_video_vae.tiling.device.shortage import shortage_in
from tiled_video_vae.tiling.kernels.programs import trial
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.loading import DTYPES, usable_device
from tiled_video_vae.vae.synthetic import random_vae

FAMILIES = "wan2.1", "wan2.2", "ltx2", "ltx2.3", "ltx2.5-diffusion", "hunyuan1.5"
FLOAT32_LIMIT, HALF_LIMIT = 5e-4, 1.25  # the largest error; and the RMS error over the reference's own
TIMED_SECONDS = 150  # for all timed decodes, if each took as long as the reference's
DIFFUSERS, OURSELVES = "diffusers", "one tile with plain kernels"
NO_ROOM = "does not fit in this device's memory"


def reference_name(vae):
    if vae.layout.takes_noise:  # diffusion.py compares that decoder with diffusers
        return OURSELVES
    if version := common.import_comfyui(vae.device):
        return f"ComfyUI {version}"
    return DIFFUSERS if importlib.util.find_spec("diffusers") else OURSELVES


def reference(vae, args, tiling):
    """A call of (kind, input) with the same weights, whose result is float32 in host memory. `tiling` is for when
    it is this pack's own."""
    if args.reference == OURSELVES:
        plain = replace(vae, kernels="plain")
        return lambda kind, data: getattr(plain, kind)(data, tiling)
    if args.reference == DIFFUSERS:
        model = contestants.diffusers_twin(vae, args.family, args.divisor)
        return functools.partial(contestants.with_diffusers, model, vae)
    stock = common.stock_vae(vae, released_config(args.family) if args.family in METADATA else None)
    return functools.partial(contestants.with_comfyui, stock)


def if_it_fits(call, device):
    """None if memory runs out."""
    try:
        return call()
    except Exception as error:
        if not shortage_in(error):
            raise
    release_cache(device)
    return None


def forbid_spilling(device):
    """Windows would let a reference that does not fit spill to RAM and crawl, which would flatter us."""
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(free_bytes / total_bytes, device.index)


def cells_of(vae, frames, height, width):
    return (frames - 1) // vae.time_ratio + 1, max(2, height // vae.space_ratio), max(2, width // vae.space_ratio)


def pixel_size(vae, cells):
    return f"{vae.layout.pixel_frames(cells[0])} x {cells[1] * vae.space_ratio} x {cells[2] * vae.space_ratio}"


def short_size(vae, args):
    """A size in pixels at which a float32 decode, or a backward pass, takes little time."""
    frames, height, width = args.size
    return min(frames, 17), *(max(2 * vae.space_ratio, side // 2) for side in (height, width))


def compiler_settings(vae):
    """By label, a function that gives a context to run in."""
    without = {"none": lambda: mock.patch("tiled_video_vae.vae.jobs.job.with_programs", lambda machine: machine)}
    machine = trial.with_programs(abilities.describe(vae.device, vae.dtype))
    return {"NVRTC": nullcontext, **without} if machine.has_programs else without


def errors(result, truth, limit=1):
    """The largest and the RMS, within the range that is shown."""
    difference = result.clamp(-limit, limit).sub_(truth.clamp(-limit, limit))
    return float(difference.abs().max()), float(difference.square_().mean().sqrt())


def report_exactness(vae, args):
    """Returns the number of faults."""
    cells, faults, plans = cells_of(vae, *short_size(vae, args)), 0, []
    z = latent(vae, *cells, dtype=torch.float32)
    tiles = Tiling(tile_frames=2, tile_size=math.ceil(max(cells[1:]) / 3) * vae.space_ratio)
    wide = random_vae(vae.layout, vae.device, torch.float32)
    truth = if_it_fits(lambda: reference(wide, args, ONE_TILE)("decode", z), vae.device)
    if truth is None:
        print(f"\nExactness is not checked: the float32 reference {NO_ROOM}. Give a smaller --size.")
        return 0
    common.print_header(f"Exactness, {pixel_size(vae, cells)}", "Compiler", "Tiles", "Measure", "Found", "Limit")
    for model in [wide, vae] if vae.dtype.itemsize < 4 else [wide]:
        their_rms = errors(reference(model, args, ONE_TILE)("decode", z), truth)[1] if model is not wide else None
        for label, setting in compiler_settings(model).items():
            for tiling in None, tiles:
                with setting():
                    largest, rms = errors(model.decode(z, tiling, on_plan=plans.append), truth)
                name, found, limit = (
                    ("RMS error / the reference's", rms / their_rms, HALF_LIMIT)
                    if their_rms
                    else ("largest error", largest, FLOAT32_LIMIT)
                )
                faults += not found <= limit
                verdict = limit if found <= limit else f"{limit} MISSED"
                common.print_row(model.dtype, label, plans[-1].tiles, name, f"{found:.3g}", verdict)
    return faults


def affordable_frames(vae, theirs, cells, decodes):
    """The latent frames that this device can decode so many times in `TIMED_SECONDS`."""
    sample = latent(vae, 2, *cells[1:], dtype=torch.float32)
    decode = functools.partial(theirs, "decode", sample)
    if if_it_fits(decode, vae.device) is None:
        decode = functools.partial(vae.decode, sample)
        decode()
    seconds_per_frame = timed(decode, vae.device)[1] / 1.25  # a first latent frame is a single picture
    return min(cells[0], max(2, int(TIMED_SECONDS / decodes / seconds_per_frame)))


def report_reference(call, device):
    """Prints its row, and returns its result and the seconds of its second call, or None if it does not fit."""
    first = if_it_fits(lambda: measure(call, device), device)
    second = first and if_it_fits(lambda: timed(call, device), device)
    if second is None:
        common.print_row("Reference", "", NO_ROOM)
        return None
    times = (f"{seconds:.2f}" for seconds in (first.seconds, second[1]))
    common.print_row("Reference", "", "", "", f"{first.working_bytes / GIB:.2f}", *times, "1.00x", "")
    return second


def report_speed(vae, theirs, kind, data, title, args):
    """Returns the number of faults. Each plan runs twice: its memory is from the first run, its time from both."""
    device, faults = vae.device, 0
    memory, times = ("Planned GiB", "Peak GiB"), ("First call s", "Second s", "Speed")
    common.print_header(title, "Compiler", "Tiles", *memory, *times, "RMS distance")
    compared = report_reference(lambda: theirs(kind, data), device)
    for budget_gib in args.budgets:
        for label, setting in compiler_settings(vae).items():
            release_cache(device)
            vae.weights.prepared.clear()
            tiling, plans, name = Tiling(budget_gib), [], f"Ours in {budget_gib:g} GiB"
            ours = functools.partial(getattr(vae, kind), data, tiling, on_plan=plans.append)
            try:
                with setting():
                    getattr(vae, f"plan_{kind}")(data.shape, tiling)  # so that the probe's memory is not counted
                    first = measure(ours, device)
                    seconds = timed(ours, device)[1]
            except BudgetError as error:
                common.print_row(name, label, error)
                continue
            holds = first.working_bytes <= plans[0].working_bytes and len(plans) == 2  # a retry would add a plan
            faults += not holds
            against_theirs = "", ""
            if compared:
                expected, their_seconds = compared
                rms = errors(first.result, expected, 1 if kind == "decode" else math.inf)[1]
                against_theirs = f"{their_seconds / seconds:.2f}x", f"{rms:.1e}"
            common.print_row(
                name + ("" if holds else " MISSED"),
                label,
                plans[0].tiles,
                *(f"{size_bytes / GIB:.2f}" for size_bytes in (plans[0].working_bytes, first.working_bytes)),
                *(f"{each:.2f}" for each in (first.seconds, seconds)),
                *against_theirs,
            )
    return faults


def report_speeds(vae, args):
    """Returns the number of faults."""
    theirs = reference(vae, args, replace(ONE_TILE, tile_frames=1))  # whole frames, in the stock decoders' order
    cells = cells_of(vae, *args.size)
    frames = affordable_frames(vae, theirs, cells, 2 + 2 * len(compiler_settings(vae)) * len(args.budgets))
    if frames < cells[0]:
        print("\nThe decoded clip is shortened, to end in time on this device.")
    z = latent(vae, frames, *cells[1:], dtype=torch.float32)
    faults = report_speed(vae, theirs, "decode", z, f"{vae.name} decode, {pixel_size(vae, z.shape[2:])}", args)

    # What repeated frames save depends on the clip's length, so this one is made smaller instead.
    shrinking = math.sqrt(frames / cells[0])
    cells = cells[0], *(max(2, round(side * shrinking)) for side in cells[1:])
    x, title = image_to_video(clip(vae, *cells, dtype=torch.float32)), f"{vae.name} image-to-video encode"
    if args.reference == OURSELVES:
        print("\nThis reference computes repeated frames once too, so the speeds below leave that gain out.")
    return faults + report_speed(vae, theirs, "encode", x, f"{title}, {pixel_size(vae, cells)}", args)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=DTYPES, default="bfloat16")
    parser.add_argument("--family", choices=FAMILIES, default="wan2.1")
    parser.add_argument("--size", type=int, nargs=3, default=(81, 720, 1280), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--budgets", type=float, nargs="+", default=(0.5, 2, 8), metavar="GIB")
    parser.add_argument("--divisor", type=int, default=1, help="narrow a Wan model, for a trial on a CPU")
    args = parser.parse_args()

    device = usable_device(args.device)
    forbid_spilling(device)
    vae = random_vae(RELEASED[args.family].narrowed(args.divisor), device, DTYPES[args.precision])
    args.reference = reference_name(vae)
    like_the_reference = vae.layout.as_stock_loads_it(None) if args.reference.startswith("ComfyUI") else vae.layout
    vae = replace(vae, layout=like_the_reference)
    print(f"Random weights, {args.precision}; {common.machine(device)}. The reference is {args.reference}.")
    with torch.inference_mode():
        tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
        faults = report_exactness(vae, args)
        torch.backends.cudnn.allow_tf32 = tf32
        faults += report_speeds(vae, args)
    if not vae.layout.takes_noise:  # that decoder has no gradient
        faults += gradient.report_gradient(vae, args.family, short_size(vae, args), args.budgets, args.divisor)
    return faults


if __name__ == "__main__":
    raise SystemExit(main())
