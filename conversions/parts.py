"""Writing a video in parts and joining them. A later run picks up finished parts, and ranks can share the work."""

import bisect
import functools
import hashlib
import itertools
import json
import math
import shutil
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path

import av

from ..errors import FileError, InputError
from ..media.atomic import explaining_write_errors, replacing
from ..media.formats import Encoding
from ..media.joining import EarlierVideo, join, unpack
from ..media.sequences import PictureSequence
from ..media.sound import Sound
from ..media.sound_file import SoundFile
from ..media.video_file import stored_size
from ..media.video_writer import write_pictures
from .frames import Frames, Run, is_resumable
from .ranks import Ranks

_STALE_SECONDS = 7 * 24 * 3600  # for the parts of an output or a node that has not been run again
_USUAL_PART_COUNT = 16
_MIN_PART_FRAMES = 16
_MAX_PART_FRAMES = 250


def part_frames(frames: int) -> int:
    """Return how many frames go into each part of a clip of this length."""
    return min(max(math.ceil(frames / _USUAL_PART_COUNT), _MIN_PART_FRAMES), _MAX_PART_FRAMES)


def parts_folder_in(folder: Path, owner: str) -> Path:
    """Return the hidden subfolder for the parts of one output or node. All but its latest job's parts are stale."""
    return folder / f".tiled-video-vae-{hashlib.sha256(owner.encode(errors='replace')).hexdigest()[:16]}.parts"


def record(
    path: Path,
    frames: Frames,
    encoding: Encoding,
    cache: Path,
    sound: Sound | SoundFile | None = None,
    earlier: EarlierVideo | None = None,
    ranks: Ranks | None = None,
    on_resume: Callable[[str], None] | None = None,
    first_number: int = 1,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the parts that `cache` lacks, and join them all at `path`.

    `sound` starts with the first frame, and both follow `earlier`. Numbered pictures start at `first_number`.
    """
    ranks = ranks or Ranks()
    items, length = frames.shape[:2]
    pictures = PictureSequence.of(path) if encoding.form.is_sequence else None
    if isinstance(sound, Sound):
        sound = sound.checked_for(items * length / encoding.rate)
    parts = _Parts(frames, encoding, cache, one_per_item=ranks.size == 1 and not is_resumable(length))
    writes_one_file = ranks.rank == 0 and not pictures
    with replacing(path) if writes_one_file else nullcontext(path) as partial:
        try:
            paths = _write_missing_parts(parts, ranks, on_resume)
            with ExitStack() as stack:
                if earlier:
                    assert not isinstance(sound, SoundFile)
                    paths.insert(0, stack.enter_context(earlier.in_the_form_of(paths[0], encoding)))
                    sound = earlier.followed_by(sound, encoding.rate)
                if writes_one_file:
                    join(partial, paths, encoding, sound, metadata)
                elif ranks.rank == 0 and pictures:
                    with explaining_write_errors(path):
                        unpack(pictures, first_number, paths, metadata)
        except BaseException:
            keeps_the_parts = ranks.size > 1 or (is_resumable(length) and any(parts.folder.glob("*.part")))
            if not keeps_the_parts:
                discard(cache)
            raise
    ranks.gather(None)  # all wait here: until the output is complete, any rank's parts may be needed again
    discard(cache)


def _write_missing_parts(parts: "_Parts", ranks: Ranks, on_resume: Callable[[str], None] | None) -> list[Path]:
    """Have each rank write its share of the missing parts, and bring them to rank 0. Return the paths of all parts."""
    cache = parts.folder.parent
    numbers = range(len(parts.runs))
    with explaining_write_errors(cache):
        parts.prepare_folder()
    folder_names, finished_by_rank = zip(*ranks.gather((parts.folder.name, parts.finished())), strict=True)
    if len(set(folder_names)) > 1:
        raise InputError("The ranks have different latents, VAEs or settings. Give them all the same.")
    missing = [number for number in numbers if not any(number in finished for finished in finished_by_rank)]
    if on_resume and len(missing) < len(numbers):
        on_resume(f"Resumed: {len(numbers) - len(missing)} of {len(numbers)} parts were already there.")
    parts.write(shares_of(missing, ranks.size, parts.work)[ranks.rank])
    paths = [parts.path(number) for number in numbers]
    with explaining_write_errors(cache):
        ranks.collect(paths)
    return paths


def discard(cache: Path) -> None:
    """Delete a folder of parts, as far as that is possible."""
    shutil.rmtree(cache, ignore_errors=True)


class _Parts:
    """The numbered parts of one video. They lie in a subfolder of the cache, named after all that decides them."""

    def __init__(self, frames: Frames, encoding: Encoding, cache: Path, one_per_item: bool) -> None:
        self.frames = frames
        self.encoding = encoding
        items, length = frames.shape[:2]
        step = length if one_per_item else part_frames(length)
        starts = itertools.product(range(items), range(0, length, step))
        self.runs = [Run(item, slice(lo, min(lo + step, length))) for item, lo in starts]
        # A true key takes time, and a part that is a whole clip is never used again.
        key = uuid.uuid4().hex if one_per_item else frames.key()
        facts = {"frames": key, "encoding": repr(encoding), "part_frames": step, "av": av.__version__}
        self.manifest = json.dumps(facts, indent=1)
        self.folder = cache / hashlib.sha256(self.manifest.encode()).hexdigest()[:32]

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06}.part"

    def prepare_folder(self) -> None:
        """Create the folder with its manifest. Delete other jobs' parts in this cache, and old caches beside it."""
        cache = self.folder.parent
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in set(cache.iterdir()) - {self.folder}:
            discard(stale)
        cache.touch()
        for other_cache in cache.parent.glob(".tiled-video-vae-*.parts"):
            with suppress(OSError):
                last_change = max(each.stat().st_mtime for each in [other_cache, *other_cache.iterdir()])
                if time.time() - last_change > _STALE_SECONDS:
                    discard(other_cache)
        (self.folder / "manifest.json").write_text(self.manifest)

    def finished(self) -> set[int]:
        """Return the numbers of the parts that hold all their frames, and delete the other parts.

        The frames are counted because, after a power cut, a file that has its name may still lack its end.
        """
        numbers = set()
        for number, run in enumerate(self.runs):
            with suppress(FileError):
                stored_frames, _, _ = stored_size(self.path(number))
                if stored_frames == run.frames.stop - run.frames.start:
                    numbers.add(number)
            if number not in numbers:
                self.path(number).unlink(missing_ok=True)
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

    def write(self, numbers: list[int]) -> None:
        """Read the frames of these parts, and encode each part into its file."""
        with closing(self.frames.read(self.merged_runs(numbers))) as frames:
            for number in numbers:
                wanted = self.runs[number].frames
                write_pictures(self.path(number), itertools.islice(frames, wanted.stop - wanted.start), self.encoding)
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
