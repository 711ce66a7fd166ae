"""Our speed and memory beside ComfyUI's and diffusers', interleaved in one run, at the released widths.

python benchmarks/speed.py [--device cuda --precision bfloat16] [--vae FILE --size 81 720 1280]

Each first call is timed in a process of its own, on which nothing has been measured or kept.
Run it with ComfyUI's Python, with diffusers and matplotlib installed there.
"""

import argparse
import functools
import gc
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
import contestants
from common import GIB, MIB
from contestants import CHANNELS_LAST, LEAN, OURS, PLAIN
from support.comfyui import MISSING
from support.models import METADATA, clip, distance, image_to_video, latent, released_config
from tiled_video_vae import BudgetError, Tiling, load
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import measure, timed
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.loading import DTYPES, opened, usable_device
from tiled_video_vae.vae.sources.repeated_frames import repeated_frames_in
from tiled_video_vae.vae.synthetic import random_vae

KINDS = "decode", "encode", "image-to-video"
IMAGE_TO_VIDEO_SIZE = 81, 64, 96  # for Wan 2.1 alone: the other families' nodes encode no grey frames
SIZES = {"wan2.1": (17, 128, 192), "wan2.2": (17, 96, 128), "ltx2.3": (25, 256, 384), "hunyuan1.5": (17, 96, 128)}


class Result(NamedTuple):
    seconds: float
    working_bytes: int  # of a first call
    flops: int
    error: float  # the largest distance from ComfyUI's plain result


class Race(NamedTuple):
    kind: str
    size: tuple[int, int, int]
    results: dict[str, Result]
    tilings: dict[str, Tiling | None]  # of those whose first call is timed
    notes: list[str]


def input_for(vae, kind, size):
    cells = (size[0] - 1) // vae.time_ratio + 1, size[1] // vae.space_ratio, size[2] // vae.space_ratio
    data = (latent if kind == "decode" else clip)(vae, *cells, dtype=torch.float32)
    return image_to_video(data) if kind == "image-to-video" else data


def verb_of(kind):
    return "decode" if kind == "decode" else "encode"


def first_call_seconds(args, family, kind, size, tiling, is_ours):
    """In a new process with an empty cache, so that ours also times its kernels, as it does once on each machine."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCH_HOME=cache),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,  # it raises if its process is killed
    ):
        return pool.submit(_first_call_seconds, args, family, kind, size, tiling, is_ours).result()


def _first_call_seconds(args, family, kind, size, tiling, is_ours):
    device = usable_device(args.device)
    common.import_comfyui(device)
    vae, _, config, _ = entrant(args, family, device)
    data = input_for(vae, kind, size)
    if is_ours:
        call = functools.partial(contestants.ours, vae, verb_of(kind), data, tiling)
    else:
        stock = common.stock_vae(vae, config)  # and no channels-last twin, for which memory may be too short
        call = contestants.others(contestants.Models(vae, stock, stock, None), verb_of(kind), data, size)[PLAIN]
    with torch.inference_mode():
        return timed(call, device)[1]


def race(models, family, job, size, args):
    """Everyone runs once to be counted, which also warms up. Then all are timed in turn, and the median counts."""
    vae, kind, data = models.ours, verb_of(job), input_for(models.ours, job, size)
    ours = functools.partial(contestants.ours, vae, kind, data)
    others = contestants.others(models, kind, data, size)

    def counted(call):
        vae.weights.prepared.clear()
        with Counter(vae.device) as counter:
            measured = measure(call, vae.device)
        return measured, counter

    if vae.device.type != "cpu":
        for name in PLAIN, CHANNELS_LAST:
            others[name]()  # loads ComfyUI's weights, which are not working memory
    getattr(vae, f"plan_{kind}")(data.shape)  # so that the probe's memory is not counted
    counts, note = {PLAIN: counted(others[PLAIN])}, ""
    main_calls = {PLAIN: others.pop(PLAIN), CHANNELS_LAST: others.pop(CHANNELS_LAST), OURS: ours}
    # Stock's tensors alone, without the copies inside its libraries, which our budget has to cover.
    run, counter = counts[PLAIN]
    lean = Tiling(min(run.working_bytes, counter.peak_bytes - run.result.nbytes * (vae.device.type == "cpu")) / GIB)
    try:
        getattr(vae, f"plan_{kind}")(data.shape, lean)
        main_calls[LEAN] = functools.partial(ours, lean)
    except BudgetError as error:
        note = f" {LEAN}: {error}"
    calls = main_calls if args.quick else main_calls | others
    counts |= {name: counted(call) for name, call in calls.items() if name != PLAIN}
    plans = []
    ours(on_plan=plans.append)  # so that its prepared weights are there again
    # On a CPU the rest take too long to run twice, and counting their few, large operations adds little.
    raced = main_calls if vae.device.type == "cpu" else calls
    rounds = [{name: timed(call, vae.device)[1] for name, call in raced.items()} for _ in range(args.rounds)]
    times = {name: [each.get(name, counts[name][0].seconds) for each in rounds] for name in calls}

    results = {
        name: Result(
            statistics.median(times[name]),
            run.working_bytes,
            counter.flops,
            distance(run.result, counts[PLAIN][0].result),
        )
        for name, (run, counter) in counts.items()
    }
    ratios = [plain / own for plain, own in zip(times[PLAIN], times[OURS], strict=True)]
    plan = plans[0]
    summary = (
        f"Warm, ours ran at {min(ratios):.2f}x to {max(ratios):.2f}x. {plan.prepared_bytes / MIB:.0f} MiB of its "
        f"memory are prepared weights. {plan.description()[-1]}.{note}"
    )
    tilings = {name: lean if name == LEAN else None for name in main_calls if name != CHANNELS_LAST}
    return Race(job, size, results, tilings, [summary])


def report(title, raced, first_seconds):
    results = raced.results
    plain = results[PLAIN]
    common.print_header(title, "First call", "Warm", "Warm / channels-last", "Working MiB", "TFLOP", "Largest error")
    for name, result in results.items():
        first = f"{first_seconds[PLAIN] / first_seconds[name]:.2f}x" if name in first_seconds else ""
        warm, memory = f"{plain.seconds / result.seconds:.2f}x", f"{result.working_bytes / MIB:.0f}"
        against_the_peer = f"{results[CHANNELS_LAST].seconds / result.seconds:.2f}x"
        common.print_row(
            name, first, warm, against_the_peer, memory, f"{result.flops / 1e12:.2f}", f"{result.error:.1e}"
        )
    print(f"\nComfyUI plain took {first_seconds[PLAIN]:.1f} s at first, and {plain.seconds:.1f} s warm.", *raced.notes)


def search_note(vae, size, seconds):
    """What looking for repeated frames costs a moving clip: one that moves everywhere, and the worst there is."""
    moving = input_for(vae, "encode", size)[0].movedim(0, 3)
    nearly_still = torch.zeros_like(moving)
    nearly_still[:, -1, -1, -1] = torch.arange(len(moving))
    shares = (timed(functools.partial(repeated_frames_in, x), vae.device)[1] / seconds for x in (moving, nearly_still))
    return "The search for repeated frames takes {:.3%} of ours, or {:.3%} if only the last value moves.".format(
        *shares
    )


def scaling_note(vae, size, seconds):
    frames, height, width = size
    large = frames, *(math.ceil(side * 10**0.5 / vae.space_ratio) * vae.space_ratio for side in (height, width))
    data, pixels = input_for(vae, "decode", large), math.prod(large) / math.prod(size)
    vae.decode(data[:, :, :2])
    ratio = timed(lambda: vae.decode(data), vae.device)[1] / seconds / pixels
    return f"At {' x '.join(map(str, large))} ({pixels:.1f} times the pixels), our time per pixel is {ratio:.2f}x."


@torch.inference_mode()
def races_of(models, family, size, args, with_scaling):
    vae = models.ours
    races = []
    for kind in args.kind or KINDS:
        if kind == "image-to-video" and vae.layout.family != "Wan 2.1":
            continue
        raced = race(models, family, kind, args.size or IMAGE_TO_VIDEO_SIZE if kind == "image-to-video" else size, args)
        if kind == "encode":
            raced.notes.append(search_note(vae, size, raced.results[OURS].seconds))
        if kind == "decode" and with_scaling:
            raced.notes.append(scaling_note(vae, size, raced.results[OURS].seconds))
        races.append(raced)
        vae.weights.prepared.clear()
    return races


def draw(decodes, caption, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(decodes), figsize=(3.6 * len(decodes), 4.2), squeeze=False, layout="constrained")
    colours = {"Ours": "tab:green", "ComfyUI": "tab:blue", "diffusers": "tab:orange"}
    for axis, (title, results) in zip(axes[0], decodes.items(), strict=True):
        for (name, result), marker in zip(results.items(), "oD*Ps^os", strict=False):
            colour, point = (
                colours[name.split()[0].rstrip(",")],
                (result.working_bytes / MIB, result.seconds / results[PLAIN].seconds),
            )
            axis.plot(
                *point,
                marker,
                color=colour,
                markersize=10,
                alpha=0.8,
                label=name,
                clip_on=False,
            )
        axis.set(
            title=title,
            xlabel="working memory, MiB",
            xlim=(0, 1.08 * axis.get_xlim()[1]),
            ylim=(0, 1.08 * axis.get_ylim()[1]),
        )
        axis.title.set_fontsize(10)
        axis.grid(alpha=0.3)
    axes[0][0].set_ylabel("time / ComfyUI plain")
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(caption, fontsize=10)
    figure.savefig(path, dpi=110)


def families_of(args):
    """A file's family is known only once it is loaded, so None stands for it."""
    return [None] if args.vae else args.family or list(SIZES)


def entrant(args, family, device):
    """(our VAE, the family whose diffusers class fits it, its config, the clip size)"""
    dtype = DTYPES[args.precision]
    if not args.vae:
        config = released_config(family) if family in METADATA else None
        vae = random_vae(RELEASED[family].as_stock_loads_it(None), device, dtype)
        return vae, family, config, args.size or SIZES[family]
    with opened(args.vae) as (checkpoint, _):
        config = checkpoint.config
    vae = load(args.vae, device, dtype)
    shapes = vae.layout.tensor_shapes()
    family = next((name for name, layout in RELEASED.items() if layout.tensor_shapes() == shapes), None)
    if family and "tae" in family:
        family = None
    else:
        vae = replace(vae, layout=vae.layout.as_stock_loads_it(None))
    return vae, family, config, args.size or SIZES.get(family, SIZES["ltx2.3"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=DTYPES, default="float32")
    parser.add_argument("--vae", type=Path, help="a real checkpoint, in place of random weights")
    parser.add_argument("--family", choices=SIZES, action="append")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only ours and ComfyUI untiled, and no larger size")
    parser.add_argument("--chart", type=Path, help="a .png file to draw the decodes in")
    args = parser.parse_args()

    device = usable_device(args.device)
    version = common.import_comfyui(device)
    if version is None:
        raise SystemExit(f"Run this with ComfyUI's Python. Or {MISSING}.")
    decodes, weights = {}, args.vae.name if args.vae else "Random weights"
    caption = f"{weights}, {args.precision}; {common.machine(device)}; ComfyUI {version}"
    print(caption)
    for asked in families_of(args):
        vae, family, config, size = entrant(args, asked, device)
        name = vae.name
        models = contestants.build(vae, None if args.quick else family, config)
        races = races_of(models, family, size, args, with_scaling=not (decodes or args.quick))
        del models, vae  # the first calls load them again, and memory may not hold both
        gc.collect()
        for raced in races:
            title = f"{name} {raced.kind}, {' x '.join(map(str, raced.size))}"
            first_seconds = {
                who: first_call_seconds(args, family, raced.kind, raced.size, tiling, who != PLAIN)
                for who, tiling in raced.tilings.items()
            }
            report(title, raced, first_seconds)
            if raced.kind == "decode":
                decodes[title] = raced.results
    if args.chart:
        draw(decodes, caption, args.chart)


if __name__ == "__main__":
    main()
