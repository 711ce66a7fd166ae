"""Parts of a clip: their share of the work, a limit on host memory, resuming, and several ranks.

python benchmarks/parts.py [shares] [host] [encoder] [resume] [ranks]      Fails if a limit is missed.
"""

import itertools
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from common import GIB, MIB
from tiled_video_vae import Tiling
from tiled_video_vae.conversions.parts import part_frames, shares_of
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.media.formats import FORMATS, Encoding
from tiled_video_vae.media.latent_files.latent_file import write_slabs
from tiled_video_vae.media.writing.video_writer import write_pictures
from tiled_video_vae.tiling.graph.graph import work_of
from tiled_video_vae.tiling.planning.stretches import stretches
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.sources.latents import Latents, placeholder
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

# The least that the layers' reach allows for the last frame, frames 40 to 50, and a 256 px square.
LEAST_SHARES = {
    ("wan2.1", (81, 720, 1280)): (0.28, 0.37, 0.11),
    ("wan2.1", (481, 720, 1280)): (0.049, 0.063, 0.11),
    ("wan2.2", (121, 704, 1280)): (0.19, 0.25, 0.12),
    ("ltx2.3", (481, 1088, 1920)): (0.049, 0.12, 0.13),
}


def dry(family, size):
    vae = random_vae(RELEASED[family], "meta", torch.bfloat16)
    cells = (size[0] - 1) // vae.time_ratio + 1, size[1] // vae.space_ratio, size[2] // vae.space_ratio
    return vae, (1, vae.latent_channels, *cells)


def gain(source, ranks):
    """The whole's FLOPs over the busiest rank's."""
    length = part_frames(source.frames)

    def work(parts):
        frames = slice(parts[0] * length, min((parts[-1] + 1) * length, source.frames))
        return work_of(source.graph, source.part(0, frames).box)

    parts = [*range(math.ceil(source.frames / length))]
    return work(parts) / max(work(share) for share in shares_of(parts, ranks, work) if share)


def shares():
    common.print_header("Decode", "Last frame", "Eleven frames", "256 px square", "2, 4, 8 GPUs, by arithmetic")
    misses = 0
    for (family, size), least in LEAST_SHARES.items():
        (vae, shape), (_, height, width) = dry(family, size), size

        def flops(vae=vae, shape=shape, **part):
            return replace(vae, kernels="plain").plan_decode(shape, Tiling(4), **part).flops

        whole, square = flops(), ((width - 256) // 2, (height - 256) // 2, 256, 256)
        found = flops(frames=slice(-1, None)), flops(frames=slice(40, 51)), flops(crop=square)
        misses += any(part / whole > 1.1 * share for part, share in zip(found, least, strict=True))
        gains = (gain(Latents(vae.layout, placeholder(shape), vae.conditioning()), ranks) for ranks in (2, 4, 8))
        label = f"{vae.name}, {' x '.join(map(str, size))}"
        common.print_row(label, *(f"{part / whole:.3f}" for part in found), ", ".join(f"{g:.2f}" for g in gains))
    return misses


def host():
    """Each stretch is planned as in a run."""
    vae, shape = dry("wan2.1", (1441, 1080, 1920))
    common.print_header("host_gib", "Working GiB", "Host GiB", "Stretches", "FLOPs / unlimited")
    unlimited = None
    for host_gib in None, 8, 4, 2:
        source = Latents(vae.layout, placeholder(shape), vae.conditioning())
        job = vae.job(source, Sink(torch.device("cpu"), stream=True), Tiling(2, host_gib=host_gib))
        plans = [
            job.plan_for(source.items, box) for box in stretches(source.box, job.plan.stretch_frames or source.frames)
        ]
        flops = sum(plan.flops for plan in plans)
        unlimited = unlimited or flops
        working, held = (max(getattr(plan, name) for plan in plans) / GIB for name in ("working_bytes", "host_bytes"))
        common.print_row(host_gib or "none", f"{working:.2f}", f"{held:.2f}", len(plans), f"{flops / unlimited:.2f}")
        if working > 2 or held > (host_gib or held) or (host_gib == 4 and flops > 1.35 * unlimited):
            return 1
    return 0


def encoder_growth(encoding, height, width):
    frame, sizes = torch.rand(height // 8, width // 8, 3).repeat_interleave(8, 0).repeat_interleave(8, 1), []

    def frames():
        for _ in range(81 if encoding.format in ("h264", "h265") else 9):  # the others look at one frame only
            sizes.append(psutil.Process().memory_info().rss)
            yield frame.mul_(0.98)

    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder, "a"), frames(), encoding)
    return max(sizes) - sizes[0]


def encoder():
    common.print_header("Format", "Frames of", "The process grows by", "Counted")
    misses = 0
    for name, size in itertools.product(FORMATS, [(720, 1280), (2160, 3840)]):
        encoding = Encoding.checked(24, format=name)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            growth, counted = pool.apply(encoder_growth, (encoding, *size)), encoding.encoder_bytes(*size)
        misses += growth > counted
        common.print_row(name, f"{size[0]} x {size[1]}", f"{growth / MIB:.0f} MiB", f"{counted / MIB:.0f} MiB")
    return misses


def decode_seconds(folder, ranks=None, kill_after_seconds=None):
    """Of the whole command, with one thread for each process."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * bool(ranks)
    command = [sys.executable, *launcher, str(common.ROOT), "decode", "z.latent", "--vae", str(DEMO_VAE)]
    environment, started = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter()
    try:
        options = {"capture_output": True, "check": True, "timeout": kill_after_seconds}
        subprocess.run([*command, "--device", "cpu"], cwd=folder, env=environment, **options)
    except subprocess.TimeoutExpired:
        return None
    return time.perf_counter() - started


def prepare(folder, frames, height, width):
    latent = torch.randn(1, 16, frames // 4 + 1, height // 8, width // 8, generator=torch.Generator().manual_seed(0))
    write_slabs(Path(folder, "z.latent"), latent.shape, [latent / 4])
    return f"{frames} x {height} x {width}"


def resume():
    with tempfile.TemporaryDirectory() as folder:
        label = prepare(folder, 301, 256, 384)
        whole = decode_seconds(folder)
        assert decode_seconds(folder, kill_after_seconds=0.75 * whole) is None
        rest = decode_seconds(folder)
    common.print_header("Clip", "Unbroken", "The rest, after a kill at three quarters of that")
    common.print_row(label, f"{whole:.1f} s", f"{rest:.1f} s ({rest / whole:.2f})")
    return rest > whole / 2


def ranks():
    with tempfile.TemporaryDirectory() as folder:
        label = prepare(folder, 961, 192, 256)
        one, two = (decode_seconds(folder, count) for count in (1, 2))
    common.print_header("Clip", "One rank", "Two ranks")
    common.print_row(label, f"{one:.1f} s", f"{two:.1f} s ({one / two:.2f} times as fast)")
    return one / two < 1.6


if __name__ == "__main__":
    print(common.machine(torch.device("cpu")))
    steps = {step.__name__: step for step in (shares, host, encoder, resume, ranks)}
    raise SystemExit(sum(steps[name]() for name in sys.argv[1:] or steps))
