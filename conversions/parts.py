"""Writing a video's frames in parts. A later run picks up finished parts, and ranks can share the work."""

import bisect
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import av

from ..errors import FileError
from ..media.formats import Encoding
from ..media.reading.video_file import stored_size
from ..media.writing.video_writer import write_pictures
from ..notices import Notice, Wording, warning
from .frames import Frames, Run, is_resumable
from .parts_folders import MANIFEST, stopped_today
from .ranks import Ranks

_USUAL_PART_COUNT = 16
_MIN_PART_FRAMES = 16
_MAX_PART_FRAMES = 250
_NOT_RESUMED = warning(
    "A stopped decode of a clip like this one is not resumed, because its latent, its VAE or its part was another.",
    Wording(
        python="To resume it, decode that very latent with the same VAE.",
        editor="To resume it, open its saved latent with Load Video Latent. Or else put back all that comes before the "
        "latent, the seed and any memory_gib that an encode gets included, and lower memory_gib on this node alone.",
    ),
)


def part_frames(frames: int) -> int:
    """Return how many frames go into each part of a clip of this length."""
    return min(max(math.ceil(frames / _USUAL_PART_COUNT), _MIN_PART_FRAMES), _MAX_PART_FRAMES)


class Parts:
    """The numbered parts of one video."""

    def __init__(self, frames: Frames, encoding: Encoding, ranks: Ranks) -> None:
        self.frames = frames
        self.encoding = encoding
        self.ranks = ranks
        items, length = frames.shape[:2]
        one_per_item = ranks.size == 1 and not is_resumable(length)
        step = length if one_per_item else part_frames(length)
        starts = itertools.product(range(items), range(0, length, step))
        self.runs = [Run(item, slice(lo, min(lo + step, length))) for item, lo in starts]
        # A key takes time, and a part that is a whole clip is never used again.
        key = None if one_per_item else frames.key()
        facts = {"frames": key, "encoding": repr(encoding), "part_frames": step, "av": av.__version__}
        self.manifest = json.dumps(facts, indent=1)
        # It stands for all that decides the parts, and is None if no later run could use them.
        self.digest = hashlib.sha256(self.manifest.encode()).hexdigest()[:24] if key else None

    def paths_in(self, folder: Path) -> list[Path]:
        return [folder / f"{number:06}.part" for number in range(len(self.runs))]

    def complete(self, folder: Path, on_resume: Callable[[str], None], tell: Callable[[Notice], None]) -> list[Path]:
        """Have each rank write its share of the missing parts, and bring them to rank 0. Return all parts' paths."""
        paths = self.paths_in(folder)
        if self.digest:
            (folder / MANIFEST).write_text(self.manifest)
        finished = set().union(*self.ranks.gather(self._finished(paths, tell)))
        if finished:
            on_resume(f"Resumed: {len(finished)} of {len(paths)} parts were already there.")
        elif self.digest and any(map(self._differs_only_in_its_frames, stopped_today(folder.parent))):
            tell(_NOT_RESUMED)
        missing = [number for number in range(len(paths)) if number not in finished]
        self._write(paths, shares_of(missing, self.ranks.size, self.work)[self.ranks.rank])
        self.ranks.collect(paths)
        return paths

    def _differs_only_in_its_frames(self, other: Path) -> bool:
        """Say whether a stopped decode's folder holds a video of this size and encoding."""
        with suppress(OSError, ValueError):  # a `FileError` too
            theirs, ours = (
                json.loads(text) | {"frames": None} for text in ((other / MANIFEST).read_text(), self.manifest)
            )
            return theirs == ours and stored_size(self.paths_in(other)[0])[1:] == tuple(self.frames.shape[2:4])
        return False

    def _finished(self, paths: list[Path], tell: Callable[[Notice], None]) -> set[int]:
        """Return the numbers of the parts that hold all their frames, and delete the other parts.

        The frames are counted because, after a power cut, a file that has its name may still lack its end.
        """
        numbers = set()
        for number, (run, path) in enumerate(zip(self.runs, paths, strict=True)):
            with suppress(FileError):
                stored_frames, _, _ = stored_size(path)
                if stored_frames == run.frames.stop - run.frames.start:
                    numbers.add(number)
            if number not in numbers and path.exists():
                path.unlink(missing_ok=True)
                tell(warning(f"Part {number + 1} from the earlier run was damaged, and is decoded again."))
        return numbers

    def merged_runs(self, numbers: Sequence[int]) -> list[Run]:
        """Return the frames of these parts as runs, with parts that follow one another merged into one."""
        merged: list[Run] = []
        for number in numbers:
            run = self.runs[number]
            if merged and merged[-1].item == run.item and merged[-1].frames.stop == run.frames.start:
                merged[-1] = Run(run.item, slice(merged[-1].frames.start, run.frames.stop))
            else:
                merged.append(run)
        return merged

    def work(self, numbers: list[int]) -> float:
        """Estimate what it takes one rank to decode these parts."""
        return sum(map(self.frames.work, self.merged_runs(numbers)))

    def _write(self, paths: list[Path], numbers: list[int]) -> None:
        """Read the frames of these parts, and encode each part into its file."""
        with closing(self.frames.read(self.merged_runs(numbers))) as frames:
            for number in numbers:
                wanted = self.runs[number].frames
                write_pictures(paths[number], itertools.islice(frames, wanted.stop - wanted.start), self.encoding)
            next(frames, None)  # this lets the decode run to its end


def shares_of(parts: list[int], ranks: int, work: Callable[[list[int]], float]) -> list[list[int]]:
    """Divide the parts among the ranks, so that the largest share is as little work as can be.

    Each rank gets parts that follow one another, because every run has to warm up.
    """
    if ranks == 1 or not parts:
        return [parts] * ranks

    @functools.cache
    def work_between(lo: int, hi: int) -> float:
        return work(parts[lo:hi])

    def cuts_within(work_limit: float) -> list[int]:
        """Return the shares' bounds if each rank in turn takes as many parts as the limit allows."""
        cuts = [0]
        for _ in range(ranks):
            start = cuts[-1]
            ends = range(start + 1, len(parts) + 1)
            taken = bisect.bisect_right(ends, work_limit, key=functools.partial(work_between, start))
            cuts.append(start + taken)
        return cuts

    # Bisect for the lowest limit at which the ranks take all the parts.
    too_little = 0.0
    enough = work_between(0, len(parts))
    for _ in range(12):
        middle = (too_little + enough) / 2
        if cuts_within(middle)[-1] == len(parts):
            enough = middle
        else:
            too_little = middle
    return [parts[lo:hi] for lo, hi in itertools.pairwise(cuts_within(enough))]
