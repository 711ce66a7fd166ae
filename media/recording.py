"""Writing a video in closed parts, which a later run picks up and several ranks can share, and joining them."""

import bisect
import functools
import hashlib
import itertools
import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import av

from ..errors import FileError, InputError
from .atomic import explaining, replacing
from .formats import Encoding
from .joining import Earlier, join, unpack
from .sequences import Numbered
from .sound import Sound
from .sound_file import SoundFile
from .team import Team
from .video_file import stored_size
from .video_writer import write_pictures

_KEPT_FROM_FRAMES = 129  # a shorter clip is one part: each part starts with a key frame, which costs bits
_STALE_SECONDS = 7 * 24 * 3600  # for the parts of an output or a node that has not been run again
_PARTS, _PART_FRAMES = 16, (16, 250)


class Run(NamedTuple):
    """Frames that follow one another."""

    item: int
    frames: slice


class Film(NamedTuple):
    items: int  # which follow one another in the file
    frames: int  # of each
    encoding: Encoding
    key: str  # equal where the frames are
    decode: Callable[[list[Run]], Any]  # a generator of their frames, each [H, W, C] in [0, 1]
    work: Callable[[Run], float]


def is_kept(frames: int) -> bool:
    """Whether a clip's parts outlast a failure."""
    return frames >= _KEPT_FROM_FRAMES


def part_frames(frames: int) -> int:
    return min(max(math.ceil(frames / _PARTS), _PART_FRAMES[0]), _PART_FRAMES[1])


def cache_in(folder: Path, owner: str) -> Path:
    """Where the parts wait for one output or node. Whatever else lies there is stale."""
    return folder / f".tiled-video-vae-{hashlib.sha256(owner.encode(errors='replace')).hexdigest()[:16]}.parts"


def record(
    path: Path,
    film: Film,
    cache: Path,
    sound: Sound | SoundFile | None = None,
    earlier: Earlier | None = None,
    team: Team | None = None,
    on_resume: Callable[[str], None] | None = None,
    first_number: int = 1,
) -> None:
    """`sound` starts with the film's first frame, and both follow `earlier`. A sequence has a `first_number`."""
    team, pictures = team or Team(), Numbered.of(path) if film.encoding.form.is_sequence else None
    if isinstance(sound, Sound):
        sound = sound.heard(film.items * film.frames / film.encoding.rate)
    parts = _Parts(film, cache, in_one=team.size == 1 and not is_kept(film.frames))
    with replacing(path) if team.rank == 0 and not pictures else nullcontext(path) as partial:
        try:
            with explaining(cache):
                parts.open()
            keys, held = zip(*team.gather((parts.folder.name, parts.closed())), strict=True)
            if len(set(keys)) > 1:
                raise InputError("The ranks have different latents, VAEs or settings. Give them all the same.")
            missing = [number for number in range(len(parts.runs)) if not any(number in each for each in held)]
            if on_resume and len(missing) < len(parts.runs):
                on_resume(f"Resumed: {len(parts.runs) - len(missing)} of {len(parts.runs)} parts were already there.")
            parts.write(shares_of(missing, team.size, parts.work)[team.rank])
            with explaining(cache):
                team.collect(paths := [parts.path(number) for number in range(len(parts.runs))])
            with ExitStack() as stack:
                if earlier:
                    assert not isinstance(sound, SoundFile)
                    paths.insert(0, stack.enter_context(earlier.in_the_form_of(paths[0], film.encoding)))
                    sound = earlier.followed_by(sound, film.encoding.rate)
                if team.rank == 0 and pictures:
                    with explaining(path):
                        unpack(pictures, first_number, paths)
                elif team.rank == 0:
                    join(partial, paths, film.encoding, sound)
        except BaseException:
            if team.size == 1 and not (is_kept(film.frames) and any(parts.folder.glob("*.part"))):
                discard(cache)
            raise
    team.gather(None)  # until the file stands, every rank's parts may be needed again
    discard(cache)


def discard(cache: Path) -> None:
    shutil.rmtree(cache, ignore_errors=True)


class _Parts:
    def __init__(self, film: Film, cache: Path, in_one: bool) -> None:
        length = film.frames if in_one else part_frames(film.frames)
        starts = itertools.product(range(film.items), range(0, film.frames, length))
        self.film, self.runs = film, [Run(item, slice(lo, min(lo + length, film.frames))) for item, lo in starts]
        facts = {"frames": film.key, "encoding": repr(film.encoding), "part_frames": length, "av": av.__version__}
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
        return sum(map(self.film.work, self.joined_runs(numbers)))

    def write(self, numbers: list[int]) -> None:
        with closing(self.film.decode(self.joined_runs(numbers))) as frames:
            for number in numbers:
                wanted = self.runs[number].frames
                write_pictures(
                    self.path(number), itertools.islice(frames, wanted.stop - wanted.start), self.film.encoding
                )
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
