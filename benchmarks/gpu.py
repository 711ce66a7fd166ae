"""Exactness, real memory and speed of one decode on a GPU, in under five minutes, with seeded random weights.

python benchmarks/gpu.py      It needs no ComfyUI, gguf or PyAV. Fails if a result is inexact or passes its plan.

The reference is diffusers where that is installed, and else one tile with plain kernels.
"""

import argparse
import functools
import importlib.util
import math
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch

import common
from common import GIB
from support.models import latent
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.measure import measure, timed
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.memory import release_cache
from tiled_video_vae.vae.job import ONE_TILE
from tiled_video_vae.vae.loading import DTYPES, usable_device
from tiled_video_vae.vae.synthetic import RELEASED, random_vae

FAMILIES = "wan2.1", "wan2.2", "ltx2", "ltx2.3", "ltx2.5-diffusion"
FLOAT32_LIMIT, HALF_LIMIT = 5e-4, 1.25  # the largest error; and the RMS error over the reference's own
TIMED_SECONDS = 150  # for all timed decodes, if each took as long as the reference's
HAS_DIFFUSERS = importlib.util.find_spec("diffusers") is not None


def against_diffusers(vae):
    return HAS_DIFFUSERS and not vae.layout.takes_noise  # diffusion.py compares that one


def reference(vae, args, tiling):
    """A decoder with the same weights, whose pixels are float32 in host memory. `tiling` is for without diffusers."""
    if not against_diffusers(vae):
        return functools.partial(replace(vae, kernels="plain").decode, tiling=tiling)
    import contestants

    model = contestants.diffusers_twin(vae, args.family, args.divisor)
    return functools.partial(contestants.with_diffusers, model, vae, "decode")


def latent_for(vae, frames, height, width):
    cells = (frames - 1) // vae.time_ratio + 1, max(2, height // vae.space_ratio), max(2, width // vae.space_ratio)
    return latent(vae, *cells, dtype=torch.float32)


def pixel_size(vae, z):
    return f"{vae.layout.pixel_frames(z.shape[2])} x {z.shape[3] * vae.space_ratio} x {z.shape[4] * vae.space_ratio}"


def triton_settings(vae):
    """By label, a function that gives a context to decode in."""
    without = {"no": lambda: mock.patch.object(abilities, "triton_works", return_value=False)}
    return {"yes": nullcontext, **without} if abilities.describe(vae.device, vae.dtype).triton else without


def errors(result, truth):
    """The largest and the RMS, within the range that is shown."""
    difference = result.clamp(-1, 1).sub_(truth.clamp(-1, 1))
    return float(difference.abs().max()), float(difference.square_().mean().sqrt())


def report_exactness(vae, args):
    """Returns the number of faults."""
    frames, height, width = args.size
    z, faults, plans = latent_for(vae, min(frames, 17), height // 2, width // 2), 0, []
    tiles = Tiling(tile_frames=2, tile_size=math.ceil(max(z.shape[3:]) / 3) * vae.space_ratio)
    wide = random_vae(vae.layout, vae.device, torch.float32)
    truth = reference(wide, args, ONE_TILE)(z)
    common.print_header(f"Exactness, {pixel_size(vae, z)}", "Triton", "Tiles", "Measure", "Found", "Limit")
    for model in [wide, vae] if vae.dtype.itemsize < 4 else [wide]:
        their_rms = errors(reference(model, args, ONE_TILE)(z), truth)[1] if model is not wide else None
        for label, setting in triton_settings(model).items():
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


def affordable(z, theirs, device, decodes):
    """`z`, cut to the frames that this device can decode so many times in `TIMED_SECONDS`."""
    sample = z[:, :, :2]
    theirs(sample)
    seconds_per_frame = timed(lambda: theirs(sample), device)[1] / 1.25  # a first latent frame is a single picture
    return z[:, :, : max(2, int(TIMED_SECONDS / decodes / seconds_per_frame))]


def report_speed(vae, args):
    """Returns the number of faults. Each plan runs twice: its memory is from the first run, its time from both."""
    whole, settings, device, faults = latent_for(vae, *args.size), triton_settings(vae), vae.device, 0
    theirs = reference(vae, args, replace(ONE_TILE, tile_frames=1))  # whole frames, in the stock decoders' order
    z = affordable(whole, theirs, device, 2 + 2 * len(settings) * len(args.budgets))
    if z.shape != whole.shape:
        print("\nThe clip is shortened, to end in time on this device.")
    expected, first_seconds, their_bytes = measure(lambda: theirs(z), device)
    their_seconds = timed(lambda: theirs(z), device)[1]

    memory, times = ("Planned GiB", "Peak GiB"), ("First call s", "Second s", "Speed")
    common.print_header(f"{vae.name} decode, {pixel_size(vae, z)}", "Triton", "Tiles", *memory, *times, "RMS distance")
    common.print_row(
        "Reference", "", "", "", f"{their_bytes / GIB:.2f}", f"{first_seconds:.2f}", f"{their_seconds:.2f}", "1.00x", ""
    )
    for budget_gib in args.budgets:
        for label, setting in settings.items():
            release_cache(device)
            vae.weights.prepared.clear()
            tiling, plans, title = Tiling(budget_gib), [], f"Ours in {budget_gib:g} GiB"
            try:
                with setting():
                    vae.plan_decode(z.shape, tiling)  # so that the probe's memory is not taken for the plan's
                    first = measure(functools.partial(vae.decode, z, tiling, on_plan=plans.append), device)
                    seconds = timed(functools.partial(vae.decode, z, tiling), device)[1]
            except BudgetError as error:
                common.print_row(title, label, error)
                continue
            holds = first.working_bytes <= plans[0].working_bytes and len(plans) == 1
            faults += not holds
            common.print_row(
                title + ("" if holds else " MISSED"),
                label,
                plans[0].tiles,
                *(f"{size_bytes / GIB:.2f}" for size_bytes in (plans[0].working_bytes, first.working_bytes)),
                *(f"{each:.2f}" for each in (first.seconds, seconds)),
                f"{their_seconds / seconds:.2f}x",
                f"{errors(first.result, expected)[1]:.1e}",
            )
    return faults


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
    vae = random_vae(RELEASED[args.family].narrowed(args.divisor), device, DTYPES[args.precision])
    against = "diffusers" if against_diffusers(vae) else "one tile with plain kernels (timed a latent frame at a time)"
    print(f"Random weights, {args.precision}; {common.machine(device)}. The reference is {against}.")
    with torch.inference_mode():
        tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
        faults = report_exactness(vae, args)
        torch.backends.cudnn.allow_tf32 = tf32
        return faults + report_speed(vae, args)


if __name__ == "__main__":
    raise SystemExit(main())
