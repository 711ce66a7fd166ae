"""Writing a video in closed parts, which a later run picks up and several ranks can share, and joining them."""

import bisect
import functools
import hashlib
import itertools
import json
import math
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path

import av

from ..errors import FileError, InputError
from ..media.atomic import explaining, replacing
from ..media.formats import Encoding
from ..media.joining import Earlier, join, unpack
from ..media.sequences import Numbered
from ..media.sound import Sound
from ..media.sound_file import SoundFile
from ..media.video_file import stored_size
from ..media.video_writer import write_pictures
from .frames import Frames, Run, is_resumable
from .ranks import Ranks

_STALE_SECONDS = 7 * 24 * 3600  # for the parts of an output or a node that has not been run again
_PARTS, _PART_FRAMES = 16, (16, 250)


def part_frames(frames: int) -> int:
    return min(max(math.ceil(frames / _PARTS), _PART_FRAMES[0]), _PART_FRAMES[1])


def cache_in(folder: Path, owner: str) -> Path:
    """Where the parts wait for one output or node. Whatever else lies there is stale."""
    return folder / f".tiled-video-vae-{hashlib.sha256(owner.encode(errors='replace')).hexdigest()[:16]}.parts"


def record(
    path: Path,
    frames: Frames,
    encoding: Encoding,
    cache: Path,
    sound: Sound | SoundFile | None = None,
    earlier: Earlier | None = None,
    ranks: Ranks | None = None,
    on_resume: Callable[[str], None] | None = None,
    first_number: int = 1,
) -> None:
    """Write the parts that `cache` lacks, and join them all at `path`.

    `sound` starts with the first frame, and both follow `earlier`. Numbered pictures start at `first_number`.
    """
    ranks = ranks or Ranks()
    items, length = frames.shape[:2]
    pictures = Numbered.of(path) if encoding.form.is_sequence else None
    if isinstance(sound, Sound):
        sound = sound.heard(items * length / encoding.rate)
    parts = _Parts(frames, encoding, cache, in_one=ranks.size == 1 and not is_resumable(length))
    with replacing(path) if ranks.rank == 0 and not pictures else nullcontext(path) as partial:
        try:
            paths = _write_missing_parts(parts, ranks, on_resume)
            with ExitStack() as stack:
                if earlier:
                    assert not isinstance(sound, SoundFile)
                    paths.insert(0, stack.enter_context(earlier.in_the_form_of(paths[0], encoding)))
                    sound = earlier.followed_by(sound, encoding.rate)
                if ranks.rank == 0 and pictures:
                    with explaining(path):
                        unpack(pictures, first_number, paths)
                elif ranks.rank == 0:
                    join(partial, paths, encoding, sound)
        except BaseException:
            if ranks.size == 1 and not (is_resumable(length) and any(parts.folder.glob("*.part"))):
                discard(cache)
            raise
    ranks.gather(None)  # until the file stands, every rank's parts may be needed again
    discard(cache)


def _write_missing_parts(parts: "_Parts", ranks: Ranks, on_resume: Callable[[str], None] | None) -> list[Path]:
    """Have each rank write its share of the missing parts, and bring them to rank 0. Returns the paths of all parts."""
    cache = parts.folder.parent
    numbers = range(len(parts.runs))
    with explaining(cache):
        parts.open()
    keys, held = zip(*ranks.gather((parts.folder.name, parts.closed())), strict=True)
    if len(set(keys)) > 1:
        raise InputError("The ranks have different latents, VAEs or settings. Give them all the same.")
    missing = [number for number in numbers if not any(number in each for each in held)]
    if on_resume and len(missing) < len(numbers):
        on_resume(f"Resumed: {len(numbers) - len(missing)} of {len(numbers)} parts were already there.")
    parts.write(shares_of(missing, ranks.size, parts.work)[ranks.rank])
    paths = [parts.path(number) for number in numbers]
    with explaining(cache):
        ranks.collect(paths)
    return paths


def discard(cache: Path) -> None:
    shutil.rmtree(cache, ignore_errors=True)


class _Parts:
    def __init__(self, frames: Frames, encoding: Encoding, cache: Path, in_one: bool) -> None:
        self.frames = frames
        self.encoding = encoding
        items, length = frames.shape[:2]
        step = length if in_one else part_frames(length)
        starts = itertools.product(range(items), range(0, length, step))
        self.runs = [Run(item, slice(lo, min(lo + step, length))) for item, lo in starts]
        key = uuid.uuid4().hex if in_one else frames.key()  # a true key takes time, and a single part is never reused
        facts = {"frames": key, "encoding": repr(encoding), "part_frames": step, "av": av.__version__}
        self.manifest = json.dumps(facts, indent=1)
        self.folder = cache / hashlib.sha256(self.manifest.encode()).hexdigest()[:32]

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06}.part"

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in set(self.folder.parent.iterdir()) - {self.folder}:
            discard(stale)
        self.folder.parent.touch()
        for other in self.folder.parent.parent.glob(".tiled-video-vae-*.parts"):
            with suppress(OSError):
                if time.time() - max(each.stat().st_mtime for each in [other, *other.iterdir()]) > _STALE_SECONDS:
                    discard(other)
        (self.folder / "manifest.json").write_text(self.manifest)

    def closed(self) -> set[int]:
        """After a power cut, a file that has its name may still lack its end."""
        found = set()
        for number, run in enumerate(self.runs):
            with suppress(FileError):
                if stored_size(self.path(number))[0] == run.frames.stop - run.frames.start:
                    found.add(number)
            if number not in found:
                self.path(number).unlink(missing_ok=True)
        return found

    def joined_runs(self, numbers: Sequence[int]) -> list[Run]:
        runs: list[Run] = []
        for run in map(self.runs.__getitem__, numbers):
            if runs and (runs[-1].item, runs[-1].frames.stop) == (run.item, run.frames.start):
                run = Run(run.item, slice(runs.pop().frames.start, run.frames.stop))
            runs.append(run)
        return runs

    def work(self, numbers: list[int]) -> float:
        return sum(map(self.frames.work, self.joined_runs(numbers)))

    def write(self, numbers: list[int]) -> None:
        with closing(self.frames.read(self.joined_runs(numbers))) as frames:
            for number in numbers:
                wanted = self.runs[number].frames
                write_pictures(self.path(number), itertools.islice(frames, wanted.stop - wanted.start), self.encoding)
            next(frames, None)  # lets the decode end


def shares_of(parts: list[int], ranks: int, work: Callable[[list[int]], float]) -> list[list[int]]:
    """Of parts that follow one another, because each run has to warm up. The largest is as small as can be."""
    if ranks == 1 or not parts:
        return [parts] * ranks
    span_work = functools.cache(lambda lo, hi: work(parts[lo:hi]))

    def cuts_within(most: float) -> list[int]:
        cuts = [0]
        for _ in range(ranks):
            ends = range(cuts[-1] + 1, len(parts) + 1)
            cuts.append(cuts[-1] + bisect.bisect_right(ends, most, key=functools.partial(span_work, cuts[-1])))
        return cuts

    too_little, enough = 0.0, span_work(0, len(parts))
    for _ in range(12):
        middle = (too_little + enough) / 2
        too_little, enough = (too_little, middle) if cuts_within(middle)[-1] == len(parts) else (middle, enough)
    return [parts[lo:hi] for lo, hi in itertools.pairwise(cuts_within(enough))]
