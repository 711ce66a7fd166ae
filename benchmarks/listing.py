"""The processor time that it takes to find the clips in a flat folder, for one and for ten times as many files.

python benchmarks/listing.py      The time includes reading the sizes and dates that tell whether a clip has changed.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))  # an isolated or portable Python leaves this folder out

import common
from tiled_video_vae.conversions.folders import recipe_of, sources_in

SEQUENCES = 30, 300
FRAMES = 49
ROUNDS = 5
MOST_GROWTH = 15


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


def main():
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
    raise SystemExit(main())
