"""The LTX-2.5 diffusion decoder at its released width, with seeded random weights.

python benchmarks/diffusion.py memory      bfloat16 dry runs. Fails if a limit is missed.
python benchmarks/diffusion.py speed       Against diffusers with comfy_kitchen's attention, in one run.

Useful FLOPs count the keys that are made again for tails, but not the multiplies that the mask throws away.
"""

import argparse
import functools
import math
import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from common import GIB
from memory import count, source_for
from support.models import distance, latent
from tiled_video_vae import Tiling
from tiled_video_vae.measuring.measure import measure, timed
from tiled_video_vae.tiling.graph.span import size_of
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.loading import DTYPES, usable_device
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

JOBS = [("decode", (121, 704, 1280), 8), ("decode", (121, 704, 1280), 2), ("stream", (481, 1088, 1920), 3)]
MAX_FLOPS_RATIO, MAX_ELEMENTS = 1.12, 2**30


def untiled_flops(layout, latent_size):
    """Of the network as it was published: nothing is folded, trimmed, made twice or masked."""
    frames, *sides = latent_size
    size, total = [layout.decoder_frames(frames), *sides], 0
    total += 2 * math.prod(size) * layout.latent_channels * layout.stages[0].width
    for stage, following in zip(layout.stages, [*layout.stages[1:], None], strict=True):
        size[0] = size[0] if following else layout.pixel_frames(frames)
        seen, width = math.prod(map(min, stage.neighbourhood, size)), stage.width
        in_a_block = (32 if following else 34) * width**2 + 4 * width * seen
        after = math.prod(stage.factors) * following.width if following else 2 * 3 * layout.patch**2
        total += math.prod(size) * (stage.depth * in_a_block + 2 * width * after)
        size = [length * factor for length, factor in zip(size, stage.factors, strict=True)]
        size[0] -= stage.factors[0] - 1
    return total


def report_memory(args):
    vae, misses = random_vae(RELEASED["ltx2.5-diffusion"], "meta", torch.bfloat16), 0
    flops = "Useful FLOPs / untiled", "Attention's multiplies / useful"
    common.print_header("Job", "Budget", "Planned", "Counted", "Host", *flops, "GB transferred", "Thousand launches")
    for kind, size, budget_gib in JOBS:
        source = source_for(vae, kind, size)
        job = vae.job(source, Sink(stream=kind == "stream"), Tiling(budget_gib))
        plan, counter, boxes = job.plan, count(job), job.plan.request.boxes()
        attending = sum(
            getattr(op, "attending_flops", 0) * math.prod(size_of(boxes[value])) for value, op in plan.graph.ops.items()
        )
        ratio = (counter.flops - counter.attention_flops + attending) / untiled_flops(
            vae.layout, source.latent.shape[2:]
        )
        holds = counter.peak_bytes <= plan.working_bytes <= budget_gib * GIB
        holds = holds and ratio <= MAX_FLOPS_RATIO and counter.most_elements <= MAX_ELEMENTS
        misses += not holds
        beside_output = plan.host_bytes - (0 if kind == "stream" else job.output_bytes)
        common.print_row(
            f"{kind}, {' x '.join(map(str, size))}" + ("" if holds else " MISSED"),
            budget_gib,
            *(f"{size_bytes / GIB:.2f}" for size_bytes in (plan.working_bytes, counter.peak_bytes, beside_output)),
            f"{ratio:.3f}",
            f"{counter.attention_flops / attending:.2f}",
            f"{counter.transferred_bytes / 1e9:.1f}",
            f"{counter.launches / 1e3:.0f}",
        )
    return misses


def report_speed(args):
    from support.diffusion import DiffusionReference
    from support.models import noise_for

    device, dtype, theirs, plans = usable_device(args.device), DTYPES[args.precision], DiffusionReference(), []
    vae, (frames, height, width) = theirs.ours(dtype, device), args.size
    theirs.model.to(device, dtype)
    z = latent(vae, (frames - 1) // 8 + 1, height // 32, width // 32).to(device)
    noise = noise_for(vae, z).to(device)
    calls = {
        "diffusers with comfy_kitchen": functools.partial(theirs.decode, z, noise),
        "Ours": functools.partial(vae.decode, z, noise=noise, on_plan=plans.append),
    }
    print(f"Random weights, {args.precision}; {common.machine(device)}.")
    with torch.inference_mode():
        vae.plan_decode(z.shape)  # so that the probe's memory is not taken for the plan's
        firsts = {name: measure(call, device) for name, call in calls.items()}
        rounds = [[timed(call, device)[1] for call in calls.values()] for _ in range(args.rounds)]
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    common.print_header(" x ".join(map(str, args.size)), "Seconds", "Speed", "Working MiB", "Largest error")
    for (name, first), own in zip(firsts.items(), seconds, strict=True):
        error = distance(first.result, next(iter(firsts.values())).result)
        common.print_row(name, f"{own:.1f}", f"{seconds[0] / own:.2f}x", first.working_bytes >> 20, f"{error:.1e}")
    print(f"\n{plans[-1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=DTYPES, default="float32")
    parser.add_argument("--size", type=int, nargs=3, default=(17, 224, 224), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    raise SystemExit((report_memory if arguments.what == "memory" else report_speed)(arguments))
