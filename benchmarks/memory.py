"""Working memory, FLOPs, transfers and kernel launches of large jobs, as bfloat16 dry runs at the released widths.

python benchmarks/memory.py      With ComfyUI's Python, its plain decoder is counted too. Fails if a limit is missed.
"""

import time
from dataclasses import replace
from unittest import mock

import torch

import common
from common import GIB
from support.files import METADATA, released_config
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.counter import Counter
from tiled_video_vae.tiling.plan import Segment
from tiled_video_vae.vae.decoding import DecodeJob
from tiled_video_vae.vae.encoding import EncodeJob
from tiled_video_vae.vae.synthetic import RELEASED, random_vae

JOBS = [  # family, kind, frames x height x width, budget in GiB
    ("wan2.1", "decode", (81, 720, 1280), 1.25),
    ("wan2.1", "encode", (81, 720, 1280), 1.25),
    ("wan2.1", "decode", (81, 720, 1280), 0.5),
    ("wan2.1", "encode", (81, 720, 1280), 0.4),
    ("wan2.2", "decode", (121, 704, 1280), 0.75),
    ("ltx2", "decode", (121, 1088, 1920), 0.5),
    ("ltx2.3", "stream", (1201, 1088, 1920), 0.75),
    ("wan2.1", "decode", (81, 2160, 3840), 1.0),
]
MAX_FLOPS_RATIO, MAX_MB_PER_TFLOP, MAX_LAUNCHES_PER_TFLOP = 1.02, 50, 500


def job_for(vae, kind, size):
    frames, height, width = size
    if kind == "encode":
        return EncodeJob(vae, torch.zeros(1, 1, 1, 1, 3).expand(1, *size, 3))
    cells = (frames - 1) // vae.time_ratio + 1, height // vae.space_ratio, width // vae.space_ratio
    return DecodeJob(vae, torch.zeros(1, vae.latent_channels, *cells), vae.conditioning(), stream=kind == "stream")


def count(job, plan):
    plan.prepare()
    with Counter("meta") as counter:
        for _ in job.stream(plan) if job.streamed else [job.run(plan)]:
            pass
    return counter


def untiled_flops(job, plan):
    """Counted on the same graph in one tile, which the planner would never choose at these sizes."""
    whole = tuple(Segment(values, (10**6,) * 3, (0, 1, 2)) for values in plan.graph.stages())
    with mock.patch(
        "torch.empty", lambda *shape, empty=torch.empty, **options: empty(*shape, **{**options, "device": "meta"})
    ):
        return count(job, replace(plan, segments=whole, chained=False)).flops


def count_stock(vae, family, kind, job):
    """As on a card of 6 GiB, where ComfyUI chooses its smallest chunks."""
    management = "comfy.model_management"
    with (
        mock.patch(f"{management}.load_models_gpu"),
        mock.patch(
            f"{management}.get_free_memory",
            lambda _=None, torch_free_too=False: (6 * GIB, 0) if torch_free_too else 6 * GIB,
        ),
        mock.patch(f"{management}.get_total_memory", return_value=6 * GIB),
        torch.inference_mode(),
    ):
        with torch.device("meta"):
            stock = common.stock_vae(vae, released_config(family) if family in METADATA else None)
        stock.process_output = lambda pixels: pixels
        with Counter("meta") as counter:
            stock.encode(job.clips[0]) if kind == "encode" else stock.decode(job.latent)
    return counter


def main():
    version, misses, stock_rows = common.import_comfyui(torch.device("meta")), 0, {}
    common.print_header(
        "Job",
        "Budget",
        "Planned",
        "Counted",
        "Parked",
        "Tiles",
        "FLOPs / untiled",
        "MB / TFLOP",
        "Launches / TFLOP",
        "Planning",
    )
    for family, kind, size, budget_gib in JOBS:
        vae = random_vae(RELEASED[family], "meta", torch.bfloat16)
        job, started = job_for(vae, kind, size), time.perf_counter()
        plan = job.plan(Tiling(budget_gib))
        planning, counter, untiled = time.perf_counter() - started, count(job, plan), untiled_flops(job, plan)
        rates = counter.flops / untiled, counter.transferred_bytes / untiled * 1e6, counter.launches / untiled * 1e12
        limits = MAX_FLOPS_RATIO, MAX_MB_PER_TFLOP, MAX_LAUNCHES_PER_TFLOP
        holds = counter.peak_bytes <= plan.working_bytes <= budget_gib * GIB and all(
            map(lambda a, b: a <= b, rates, limits)
        )
        misses += not holds
        label = f"{vae.name} {kind}, {' x '.join(map(str, size))}"
        sizes = (
            f"{size_bytes / GIB:.2f}" for size_bytes in (plan.working_bytes, counter.peak_bytes, plan.parked_bytes)
        )
        figures = f"{rates[0]:.3f}", f"{rates[1]:.0f}", f"{rates[2]:.0f}", f"{planning:.2f} s"
        common.print_row(label + ("" if holds else " MISSED"), budget_gib, *sizes, plan.tiles, *figures)
        if version and kind != "stream" and budget_gib <= 1:
            stock_rows[label] = counter, count_stock(vae, family, kind, job)

    if stock_rows:
        common.print_header(f"Ours / ComfyUI {version} plain", "GiB", "TFLOP", "GB transferred", "Thousand launches")
    for label, pair in stock_rows.items():
        units = {"peak_bytes": GIB, "flops": 1e12, "transferred_bytes": 1e9, "launches": 1e3}
        digits = {"peak_bytes": 2, "flops": 0}
        common.print_row(
            label,
            *(
                " / ".join(f"{getattr(c, name) / unit:.{digits.get(name, 1)}f}" for c in pair)
                for name, unit in units.items()
            ),
        )
    return misses


if __name__ == "__main__":
    raise SystemExit(main())
