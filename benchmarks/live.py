"""A live decode: its delays beside those of diffusers' Wan decoder with its own cache, and its growth with the length.

python benchmarks/live.py speed      Wan 2.1 and 2.2 at their released widths, with seeded random weights.
python benchmarks/live.py length     The demo VAE, to 10,000 frames. Both fail if a limit is missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
import tiled_video_vae as tvv
from support.models import distance, latent
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device.memory import synchronize

BLOCK_FRAMES = 3
BLOCKS = 3
ROUNDS = 2
LENGTHS = 1_000, 10_000  # frames of video
MOST_GROWTH = 1.15


class CachedDiffusers:
    """diffusers' decoder, given one latent frame at a time with its own cache, as its `decode` does for a clip."""

    def __init__(self, model):
        self.model = model
        self.is_first = True
        model.clear_cache()

    def push(self, block):
        from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

        model = self.model
        pieces = []
        for frame in model.post_quant_conv(block).split(1, 2):
            pieces.append(model.decoder(frame, feat_cache=model._feat_map, feat_idx=[0], first_chunk=self.is_first))
            self.is_first = False
        return unpatchify(torch.cat(pieces, 2), model.config.patch_size or 1)


def timed_pushes(opened, blocks):
    """Return the seconds of each push, the first of which includes opening, and the frames."""
    seconds, pieces = [], []
    started = time.perf_counter()
    stream = opened()
    for block in blocks:
        pieces.append(stream.push(block))
        synchronize(block.device)
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    return seconds, torch.cat(pieces, 2)


@torch.inference_mode()
def speed(device, dtype, size_pixels):
    from support.references import reference  # only this benchmark needs diffusers

    columns = "First frame, first stream", "First frame, later streams", "Each later block"
    common.print_header("Ours / diffusers', in seconds", *columns, "Largest difference")
    holds = True
    for family in "wan2.1", "wan2.2":
        theirs = reference(family, 1)
        vae = theirs.ours(dtype, device)
        model = theirs.model.to(device, dtype)
        cells = [side // vae.space_ratio for side in size_pixels]
        blocks = latent(vae, BLOCK_FRAMES * BLOCKS, *cells).to(device).split(BLOCK_FRAMES, 2)
        contestants = vae.live_decoder, lambda model=model: CachedDiffusers(model)
        rounds = [[timed_pushes(opened, blocks) for opened in contestants] for _ in range(ROUNDS)]
        figures = []
        for runs in zip(*rounds, strict=True):
            firsts = [seconds[0] for seconds, _ in runs]
            later = statistics.median(each for seconds, _ in runs for each in seconds[1:])
            figures.append((firsts[0], min(firsts[1:]), later))
        cells_text = [f"{ours:.2f} / {other:.2f} = {ours / other:.2f}" for ours, other in zip(*figures, strict=True)]
        common.print_row(vae.name, *cells_text, f"{distance(*(frames for _, frames in rounds[0])):.1e}")
        holds &= all(ours <= other for ours, other in zip(*figures, strict=True))
    return holds


def length(device, dtype):
    vae, plans = tvv.load(tvv.DEMO_VAE, device, dtype), []
    block = latent(vae, BLOCK_FRAMES, 8, 12)
    common.print_header("After frames", "Seconds for a push", "Peak of a push, MiB", "The process, MiB")
    rows = []
    frames = 0
    with vae.live_decoder(tvv.Tiling(memory_gib=0.05), on_plan=plans.append) as decoder:
        for goal in LENGTHS:
            seconds = []
            while frames < goal:
                started = time.perf_counter()
                frames += decoder.push(block).shape[2]
                seconds.append(time.perf_counter() - started)
            process_bytes = psutil.Process().memory_info().rss
            with allocator_peak(vae.device) as peak:
                frames += decoder.push(block).shape[2]
            rows.append((statistics.median(seconds[-50:]), peak.size_bytes / common.MIB, process_bytes / common.MIB))
            common.print_row(f"{goal:,}", f"{rows[-1][0]:.3f}", f"{rows[-1][1]:.1f}", f"{rows[-1][2]:.0f}")
    print(f"\nThe plan's working memory is {plans[0].working_bytes / common.MIB:.1f} MiB.")
    return all(late <= MOST_GROWTH * early for early, late in zip(*rows, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "length"])
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--size", nargs=2, type=int, default=[128, 192], metavar=("HEIGHT", "WIDTH"), help="for speed")
    args = parser.parse_args()
    print(common.machine(args.device))
    dtype = getattr(torch, args.precision)
    holds = speed(args.device, dtype, args.size) if args.what == "speed" else length(args.device, dtype)
    sys.exit(0 if holds else "A limit was missed.")
