"""The memory, work and time of a decode with its backward pass, beside plain autograd, with seeded random weights.

python benchmarks/gradient.py      A dry run at the released size, then timings at --size. Fails if a limit is missed.

Plain autograd is that through diffusers' Wan class, and is left out where diffusers is not installed.
"""

import argparse
import functools
import importlib.util
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
import contestants
from common import GIB
from support.models import latent
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import measure, timed
from tiled_video_vae.tiling.device.memory import release_cache
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.loading import DTYPES, usable_device
from tiled_video_vae.vae.synthetic import random_vae

DRY_SIZE = 81, 480, 832
MAX_DEVICE_GIB, MAX_DECODES, MAX_HOST_GIB = 4, 4, 16


def has_diffusers():
    return importlib.util.find_spec("diffusers") is not None


def latent_for(vae, size):
    frames, height, width = size
    cells = (frames - 1) // vae.time_ratio + 1, height // vae.space_ratio, width // vae.space_ratio
    return latent(vae, *cells, dtype=torch.float32)


def our_decode(vae, tiling, on_plan=None):
    return functools.partial(vae.decode, tiling=tiling, on_plan=on_plan, differentiable=True)


def plain_decode(vae, family, divisor=1):
    model = contestants.diffusers_twin(vae, family, divisor).requires_grad_(False)
    return lambda z: model.decode(z.to(vae.device, vae.dtype)).sample


def gradient_of(decode, z, output_gradient):
    z = z.detach().requires_grad_()
    clip = decode(z)
    return torch.autograd.grad(clip, z, output_gradient.to(clip))[0]


def count(decode, z, output_gradient):
    """Return the peak GiB on the device and on the host, without the clip, and the work in decodes with no gradient."""
    with torch.no_grad(), Counter("meta") as alone:
        clip_device = decode(z).device
    with Counter("cpu") as host, Counter("meta") as device:
        gradient_of(decode, z, output_gradient)
    host_bytes = host.peak_bytes - (output_gradient.nbytes if clip_device.type == "cpu" else 0)
    return device.peak_bytes / GIB, device.flops / alone.flops, host_bytes / GIB


def report_dry_run():
    """Return the number of limits that are missed."""
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    z, output_gradient = latent_for(vae, DRY_SIZE), torch.empty(1, 3, *DRY_SIZE)
    ours = count(our_decode(vae, Tiling(MAX_DEVICE_GIB)), z, output_gradient)
    plain = count(plain_decode(vae, "wan2.1"), z, output_gradient) if has_diffusers() else [None] * 3
    title = f"{vae.name} decode and backward, {' x '.join(map(str, DRY_SIZE))}, bfloat16 dry run"
    common.print_header(title, "Plain autograd", "Ours", "Limit")
    labels = "GiB on the device", "Work, in plain decodes", "GiB on the host, beside the result and its gradient"
    limits = MAX_DEVICE_GIB, MAX_DECODES, MAX_HOST_GIB
    for label, theirs, figure, limit in zip(labels, plain, ours, limits, strict=True):
        verdict = limit if figure <= limit else f"{limit} MISSED"
        common.print_row(label, "" if theirs is None else f"{theirs:.2f}", f"{figure:.2f}", verdict)
    return sum(figure > limit for figure, limit in zip(ours, limits, strict=True))


def run_twice(call, device):
    """Return the first run's measurements, and the seconds of the second."""
    release_cache(device)
    return measure(call, device), timed(call, device)[1]


@torch.inference_mode(False)
def report_gradient(vae, family, size, budgets_gib, divisor=1):
    """Time a decode and its backward pass in each budget, and return the number of runs that pass their plan.

    `size` is in pixels, and a budget of None is automatic. `vae` must not have been made under inference mode.
    """
    device, z, faults, plain = vae.device, latent_for(vae, size), 0, None
    clip = vae.decode(z)
    # diffusers clamps the picture, so the loss leaves out the pixels near the ends of the range.
    output_gradient = torch.randn(clip.shape, generator=torch.Generator().manual_seed(1)).mul_(clip.abs() < 0.9)
    title = f"{vae.name} decode and backward, {' x '.join(map(str, clip.shape[2:]))}"
    clip_bytes = clip.nbytes if device.type == "cpu" else 0
    del clip
    times = "First call s", "Second s", "Time / plain autograd"
    common.print_header(title, "Tiles", "Planned GiB", "Peak GiB", *times, "Relative distance")
    if has_diffusers() and family.startswith("wan"):
        call = functools.partial(gradient_of, plain_decode(vae, family, divisor), z, output_gradient)
        try:
            plain, plain_seconds = run_twice(call, device)
            figures = plain.working_bytes / GIB, plain.seconds, plain_seconds
            common.print_row("Plain autograd", "", "", *(f"{each:.2f}" for each in figures), "1.00", "")
        except torch.cuda.OutOfMemoryError:
            common.print_row("Plain autograd", "does not fit in this device's memory")
    for budget_gib in budgets_gib:
        plans, name = [], f"Ours in {budget_gib:g} GiB" if budget_gib else "Ours, with no budget"
        call = functools.partial(gradient_of, our_decode(vae, Tiling(budget_gib), plans.append), z, output_gradient)
        try:
            first, seconds = run_twice(call, device)
        except BudgetError as error:
            common.print_row(name, error)
            continue
        peak_bytes = first.working_bytes - clip_bytes
        holds = peak_bytes <= plans[0].working_bytes and len(plans) == 2  # a retry would add a plan
        faults += not holds
        against_plain = "", ""
        if plain:
            distance = float((first.result - plain.result).norm() / plain.result.norm())
            against_plain = f"{seconds / plain_seconds:.2f}", f"{distance:.1e}"
        figures = plans[0].working_bytes / GIB, peak_bytes / GIB, first.seconds, seconds
        label = name + ("" if holds else " MISSED")
        common.print_row(label, plans[0].tiles, *(f"{each:.2f}" for each in figures), *against_plain)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=DTYPES, default="float32")
    parser.add_argument("--size", type=int, nargs=3, default=(9, 128, 192), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--budgets", type=float, nargs="+", default=(0.5, 4), metavar="GIB")
    parser.add_argument("--divisor", type=int, default=1, help="narrow the timed model, for a quick trial")
    parser.add_argument("--only", choices=("dry-run", "timings"), help="leave the other table out")
    args = parser.parse_args()

    device = usable_device(args.device)
    print(f"Seeded random weights. Timings are in {args.precision}; {common.machine(device)}.")
    faults = 0 if args.only == "timings" else report_dry_run()
    if args.only != "dry-run":
        vae = random_vae(RELEASED["wan2.1"].narrowed(args.divisor), device, DTYPES[args.precision])
        faults += report_gradient(vae, "wan2.1", args.size, args.budgets, args.divisor)
    return faults


if __name__ == "__main__":
    raise SystemExit(main())
