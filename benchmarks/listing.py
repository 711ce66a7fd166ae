"""The processor time that it takes to find and to encode the clips in a flat folder, and ten times as many.

python benchmarks/listing.py      Finding includes reading the sizes and dates that tell whether a clip has changed.
"""

import contextlib
import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from support.files import record_frames
from tiled_video_vae import cli
from tiled_video_vae.conversions.folders import recipe_of, sources_in
from tiled_video_vae.demo import DEMO_VAE

SEQUENCES = 30, 300
FRAMES = 49
ROUNDS = 5
MOST_GROWTH = 15
ENCODED_CLIPS = 150, 1500
MOST_GROWTH_OF_ENCODING = 11


def fill(folder, sequences):
    """Make the sequences' files. They can be empty, as listing decodes no picture."""
    folder.mkdir()
    for shot in range(sequences):
        for frame in range(FRAMES):
            (folder / f"shot{shot:03}_{frame:04}.png").touch()


def listing_seconds(folder, sequences):
    """Return the processor time for finding a folder's clips, and the recipe of each."""
    start = time.process_time()
    latents, _ = sources_in(folder, folder.with_suffix(".latents"))
    recipes = [recipe_of(source, None) for source in latents]
    seconds = time.process_time() - start
    assert len(recipes) == sequences
    return seconds


def encoding_seconds(folder, clips):
    """Return the processor time of the encode command. The clips are tiny, so that the folder's size shows."""
    folder.mkdir()
    record_frames(folder / "clip0.mp4", torch.rand(1, 16, 16, 3))
    for number in range(1, clips):
        shutil.copy(folder / "clip0.mp4", folder / f"clip{number}.mp4")
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        status = cli.main(["encode", str(folder), "--vae", str(DEMO_VAE), "-o", f"{folder}.latents"])
    seconds = time.process_time() - start
    assert status == 0 and len(list(Path(f"{folder}.latents").iterdir())) == clips
    return seconds


def encoding_grows_too_fast():
    with tempfile.TemporaryDirectory() as scratch:
        encoding_seconds(Path(scratch, "warming up"), 5)
        few, many = (encoding_seconds(Path(scratch, str(clips)), clips) for clips in ENCODED_CLIPS)
    common.print_header("Clips encoded", "Processor time")
    common.print_row(ENCODED_CLIPS[0], f"{few:.1f} s")
    common.print_row(ENCODED_CLIPS[1], f"{many:.1f} s ({many / few:.1f} times)")
    return many / few > MOST_GROWTH_OF_ENCODING


def listing_grows_too_fast():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {sequences: Path(scratch, str(sequences)) for sequences in SEQUENCES}
        for sequences, folder in folders.items():
            fill(folder, sequences)
        rounds = [[listing_seconds(folder, sequences) for sequences, folder in folders.items()] for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    common.print_header("Sequences", "Files", "Processor time")
    common.print_row(SEQUENCES[0], SEQUENCES[0] * FRAMES, f"{few:.3f} s")
    common.print_row(SEQUENCES[1], SEQUENCES[1] * FRAMES, f"{many:.3f} s ({many / few:.1f} times)")
    return many / few > MOST_GROWTH


if __name__ == "__main__":
    print(common.machine(torch.device("cpu")))
    raise SystemExit(listing_grows_too_fast() | encoding_grows_too_fast())
