"""Modelled GPU time beside ComfyUI's: bfloat16 dry runs at the released widths, on a timeline of assumed rates.

python benchmarks/modelled.py [--quick]      Run it with ComfyUI's Python. Fails if a limit is missed.

The probe, the planner, the executor and the copier are the real ones. Only the clocks are modelled, in
tests/support/timeline.py. Both sides go from a float32 input in RAM to a float32 result there, with their weights on
the card. Neither rescales pixels, which in a node is the same work for both.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
import memory
from common import GIB
from memory import LTX_1080P, WAN_22, WAN_720P
from support.comfyui import MISSING
from support.timeline import LARGE_CARD, MIDDLE_CARD, SMALL_CARD, Modelled, Timeline, probed_on, run_on
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.planning import policy
from tiled_video_vae.tiling.planning.plan import Plan
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

# With no setting, on the middle card: the most GiB, and the least speed against stock.
LIMITS = {
    ("wan2.1", "decode", WAN_720P): (2, 1.8),
    ("wan2.2", "decode", WAN_22): (3, 1.5),
    ("ltx2.3", "decode", LTX_1080P): (2, 1.5),
}
OTHER_JOBS = [
    ("wan2.1", "decode", (17, 256, 256)),
    ("wan2.1", "decode", (1, 1328, 1328)),
    ("wan2.1", "decode", (81, 480, 832)),
    ("wan2.1", "decode", (81, 2160, 3840)),
    ("wan2.1", "encode", WAN_720P),
    ("wan2.1", "image-to-video", WAN_720P),
    ("wan2.2", "decode", (481, 704, 1280)),
    ("wan2.2", "encode", WAN_22),
    ("ltx2", "decode", LTX_1080P),
    ("ltx2.3", "decode", (97, 512, 768)),
    ("ltx2.3", "encode", LTX_1080P),
    ("hunyuan1.5", "decode", (121, 720, 1280)),
]
BUDGETS_GIB = 0.5, 1, 8
# Each row of the last table scales these fields of the middle card. A call's time is the inverse of a rate.
RATES = {
    "Convolution": ["flops_per_second"],
    "GPU memory": ["memory_bytes_per_second"],
    "Bus": ["bus_bytes_per_second"],
    "Host's calls": ["operation_seconds", "convolution_seconds", "program_seconds", "new_shape_seconds"],
    "RAM": ["fresh_ram_bytes_per_second", "ram_bytes_per_second"],
}
OTHER_ASSUMPTIONS = {
    "Convolutions run in whole waves": {"in_whole_waves": True},
    "cuDNN reads channels-first for free": {"transposes": False},
}


class Run(NamedTuple):
    plan: Plan
    modelled: Modelled


def vae_and_source(family, kind, size):
    vae = random_vae(RELEASED[family].as_stock_loads_it(None), "meta", torch.bfloat16)
    return vae, memory.source_for(vae, kind, size)


def ours(card, job, budget_gib=None):
    vae, source = vae_and_source(*job)
    with probed_on(card):
        planned = vae.job(source, Sink(), Tiling(budget_gib))
    return Run(planned.plan, run_on(card, planned).result())


def planning_seconds(job):
    """This one time is really measured, on this processor. It comes before the first run of each size."""
    vae, source = vae_and_source(*job)
    policy.within.cache_clear()
    started = time.perf_counter()
    vae.job(source)
    return time.perf_counter() - started


def stock(card, job):
    vae, source = vae_and_source(*job)
    return memory.count_stock(vae, job[0], source, Timeline(card).running(), card.memory_gib).result()


def label_of(job):
    family, kind, size = job
    return f"{RELEASED[family].name} {kind}, {' x '.join(map(str, size))}"


def speed_text(run, theirs):
    return f"{theirs.seconds / run.modelled.seconds:.2f}x"


def report_defaults(card, jobs):
    """Returns the number of limits that are missed. Any default has to take less of the GPU than stock does."""
    figures = "Stock GiB", "Our GiB", "Our RAM, GiB", "Stock s", "Our s", "Speed", "GPU busy", "Planning, measured"
    common.print_header(f"Modelled, {card.name}", *figures)
    misses = 0
    for job in jobs:
        theirs = stock(card, job)
        plan, modelled = run = ours(card, job)
        most_gib, least_speed = LIMITS[job] if job in LIMITS and card == MIDDLE_CARD else (theirs.peak_bytes / GIB, 0)
        is_small = modelled.peak_bytes <= plan.working_bytes <= most_gib * GIB
        holds = is_small and theirs.seconds >= least_speed * modelled.seconds
        misses += not holds
        sizes_bytes = theirs.peak_bytes, plan.working_bytes, plan.host_bytes - plan.request.result_host_bytes
        common.print_row(
            label_of(job) + ("" if holds else " MISSED"),
            *(f"{size_bytes / GIB:.2f}" for size_bytes in sizes_bytes),
            *(f"{seconds:.2f}" for seconds in (theirs.seconds, modelled.seconds)),
            speed_text(run, theirs),
            f"{modelled.busy_share:.0%}",
            f"{planning_seconds(job):.2f} s",
        )
    return misses


def report_budgets():
    common.print_header(f"Modelled speed, {MIDDLE_CARD.name}", *(f"memory_gib = {gib}" for gib in BUDGETS_GIB))
    for job in LIMITS:
        theirs = stock(MIDDLE_CARD, job)
        common.print_row(label_of(job), *(speed_text(ours(MIDDLE_CARD, job, gib), theirs) for gib in BUDGETS_GIB))


def other_cards():
    """Yield a name and a card for each change to the assumptions."""
    for name, fields in RATES.items():
        for word, factor in ("half", 0.5), ("twice", 2):
            factors = {field: 1 / factor if field.endswith("_seconds") else factor for field in fields}
            scaled = {field: getattr(MIDDLE_CARD, field) * each for field, each in factors.items()}
            yield f"{name} {word} as fast", replace(MIDDLE_CARD, **scaled)
    for name, fields in OTHER_ASSUMPTIONS.items():
        yield name, replace(MIDDLE_CARD, **fields)


def report_other_assumptions():
    common.print_header("Modelled speed and GiB, if", *map(label_of, LIMITS))
    for name, card in other_cards():
        runs = ((ours(card, job), stock(card, job)) for job in LIMITS)
        cells = (f"{speed_text(run, theirs)}, {run.plan.working_bytes / GIB:.1f}" for run, theirs in runs)
        common.print_row(name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only the jobs that have limits, on the middle card")
    args = parser.parse_args()

    version = common.import_comfyui(torch.device("meta"))
    if version is None:
        raise SystemExit(f"Run this with ComfyUI's Python. Or {MISSING}.")
    print(f"Every time but that of planning is modelled. ComfyUI {version}; {common.machine(torch.device('cpu'))}.")
    if args.quick:
        return report_defaults(MIDDLE_CARD, LIMITS)
    misses = report_defaults(MIDDLE_CARD, [*LIMITS, *OTHER_JOBS])
    misses += sum(report_defaults(card, LIMITS) for card in (SMALL_CARD, LARGE_CARD))
    report_budgets()
    report_other_assumptions()
    return misses


if __name__ == "__main__":
    raise SystemExit(main())
