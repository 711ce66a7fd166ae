"""Working memory, FLOPs, transfers and kernel launches of large jobs, as bfloat16 dry runs at the released widths.

python benchmarks/memory.py      With ComfyUI's Python, its plain decoder is counted too. Fails if a limit is missed.

ComfyUI is counted as on a 6 GiB card, where it chooses its smallest chunks, and with fused attention. "Shapes" are the
distinct shapes of convolution, each of which cuDNN prepares once. FLOPs / untiled is below 1 with Winograd in time, and
the encodes with grey frames are set against a moving clip. Launches are counted without compiled norms.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from common import GIB
from support.models import METADATA, released_config
from tiled_video_vae import Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.kernels.attention.whole_frames import fused_attention
from tiled_video_vae.tiling.planning.plan import Segment
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.pixels import Pixels
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

WAN_720P, WAN_22, LTX_1080P = (81, 720, 1280), (121, 704, 1280), (121, 1088, 1920)
ROOMY = ("wan2.1", "decode", WAN_720P, 4)
JOBS = [  # family, kind, frames x height x width, budget in GiB
    ROOMY,
    ("wan2.1", "decode", WAN_720P, 1.25),
    ("wan2.1", "decode", WAN_720P, 0.5),
    ("wan2.1", "decode", WAN_720P, 0.25),
    ("wan2.1", "encode", WAN_720P, 1.25),
    ("wan2.1", "encode", WAN_720P, 0.4),
    ("wan2.1", "encode", WAN_720P, 0.25),
    ("wan2.1", "image-to-video", WAN_720P, 1.25),
    ("wan2.1", "first-and-last-frame", WAN_720P, 1.25),
    ("wan2.2", "decode", WAN_22, 0.75),
    ("wan2.2", "decode", WAN_22, 0.25),
    ("ltx2", "decode", LTX_1080P, 0.5),
    ("ltx2", "decode", LTX_1080P, 0.25),
    ("ltx2.3", "stream", (1201, 1088, 1920), 0.75),
    ("wan2.1", "decode", (81, 2160, 3840), 1.0),
    ("hunyuan1.5", "decode", (121, 720, 1280), 1.5),
    ("hunyuan1.5", "decode", (121, 1088, 1920), 3),
    ("hunyuan1.5", "encode", (121, 720, 1280), 1.5),
    ("qwen-image-2.1", "decode", (1, 4096, 4096), 1.5),
]
MAX_FLOPS_RATIO, MAX_MB_PER_TFLOP, MAX_LAUNCHES_PER_TFLOP = 1.02, 50, 500
# The grey frames of encodes that have some, and the most FLOPs that they may take against a moving clip.
GREY = {"image-to-video": (slice(1, None), 0.30), "first-and-last-frame": (slice(1, -1), 0.32)}
ROOMY_BYTES, ROOMY_LAUNCHES, ROOMY_SHAPES = 0.6e9, 17_000, 100


def source_for(vae, kind, size):
    frames, height, width = size
    if kind == "encode" or kind in GREY:
        columns = torch.rand(1, frames, 1, width, 3, generator=torch.Generator().manual_seed(0))
        if kind in GREY:
            columns[:, GREY[kind][0]] = 0
        return Pixels(vae.layout, columns.expand(1, *size, 3))
    cells = (frames - 1) // vae.time_ratio + 1, height // vae.space_ratio, width // vae.space_ratio
    return Latents(vae.layout, torch.zeros(1, vae.latent_channels, *cells), vae.conditioning())


def count(job):
    with Counter("meta") as counter:
        for _ in job.stream() if job.sink.stream else [job.run()]:
            pass
    return counter


def untiled_flops(vae, source):
    """Counted on the same graph in one tile, which the planner would never choose at these sizes, in plain kernels."""
    job = replace(vae, kernels="plain").job(source, Sink(vae.device))
    whole = Segment(range(1, job.plan.graph.last + 1), (10**6,) * 3, (0, 1, 2))
    job.plan = replace(job.plan, segments=(whole,), chained=False)
    return count(job).flops


def count_stock(vae, family, source, counting=None, card_gib=6):
    """Run ComfyUI's own code in the context `counting`. On a card of 6 GiB, it chooses its smallest chunks."""
    management = "comfy.model_management"
    card_bytes = card_gib * GIB
    with (
        mock.patch(f"{management}.load_models_gpu"),
        mock.patch(
            f"{management}.get_free_memory",
            lambda _=None, torch_free_too=False: (card_bytes, 0) if torch_free_too else card_bytes,
        ),
        mock.patch(f"{management}.get_total_memory", return_value=card_bytes),
        mock.patch(f"{management}.pytorch_attention_enabled_vae", return_value=True),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", lambda *qkv, **_: fused_attention(*qkv[:3])),
        torch.inference_mode(),
    ):
        with torch.device("meta"):
            stock = common.stock_vae(vae, released_config(family) if family in METADATA else None)
        stock.process_output = lambda pixels: pixels
        stock.process_input = stock.process_output
        with counting or Counter("meta") as counter:
            stock.encode(source.clips[0]) if source.verb == "encode" else stock.decode(source.latent)
    return counter


def main():
    version, misses, stock_counts, pairs = common.import_comfyui(torch.device("meta")), 0, {}, {}
    memory = "Budget", "Planned", "Counted", "Host"
    rates = "FLOPs / untiled", "MB / TFLOP", "Launches / TFLOP"
    common.print_header("Job", *memory, "Tiles", *rates, "Shapes", "Planning")
    for row in JOBS:
        family, kind, size, budget_gib = row
        vae = random_vae(RELEASED[family].as_stock_loads_it(None), "meta", torch.bfloat16)
        source, started = source_for(vae, kind, size), time.perf_counter()
        job = vae.job(source, Sink(stream=kind == "stream"), Tiling(budget_gib))
        planning, plan, counter = time.perf_counter() - started, job.plan, count(job)
        untiled = untiled_flops(vae, source_for(vae, "encode", size) if kind in GREY else source)
        rates = counter.flops / untiled, counter.transferred_bytes / untiled * 1e6, counter.launches / untiled * 1e12
        bounds = [*zip(rates, (MAX_FLOPS_RATIO, MAX_MB_PER_TFLOP, MAX_LAUNCHES_PER_TFLOP), strict=True)]
        bounds += [(counter.peak_bytes, plan.working_bytes), (plan.working_bytes, budget_gib * GIB)]
        if kind in GREY:
            bounds += [(rates[0], GREY[kind][1])]
        if row == ROOMY:
            bounds += [(counter.transferred_bytes, ROOMY_BYTES), (counter.launches, ROOMY_LAUNCHES)]
            bounds += [(len(counter.conv_shapes), ROOMY_SHAPES)]
        holds = all(figure <= bound for figure, bound in bounds)
        misses += not holds
        label = f"{vae.name} {kind}, {' x '.join(map(str, size))}"
        beside_output = plan.host_bytes - (0 if kind == "stream" else job.output_bytes)
        sizes = (f"{size_bytes / GIB:.2f}" for size_bytes in (plan.working_bytes, counter.peak_bytes, beside_output))
        figures = f"{rates[0]:.3f}", f"{rates[1]:.0f}", f"{rates[2]:.0f}", len(counter.conv_shapes), f"{planning:.2f} s"
        common.print_row(label + ("" if holds else " MISSED"), budget_gib, *sizes, plan.tiles, *figures)
        if version and kind != "stream" and (0.25 < budget_gib <= 1 or row == ROOMY or family == "hunyuan1.5"):
            stock_counts[label] = stock_counts.get(label) or count_stock(vae, family, source)
            pairs[label, budget_gib] = counter, stock_counts[label]
            misses += counter.flops > MAX_FLOPS_RATIO * stock_counts[label].flops

    if pairs:
        common.print_header(f"Ours / ComfyUI {version} plain", "GiB", "TFLOP", "GB transferred", "Thousand launches")
    units = {"peak_bytes": (GIB, 2), "flops": (1e12, 0), "transferred_bytes": (1e9, 2), "launches": (1e3, 1)}
    for (label, _), pair in pairs.items():
        cells = ([f"{getattr(c, name) / unit:.{digits}f}" for c in pair] for name, (unit, digits) in units.items())
        common.print_row(label, *map(" / ".join, cells))
    return misses


if __name__ == "__main__":
    raise SystemExit(main())
