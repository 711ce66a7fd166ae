"""Grouping a folder's pictures into clips by their names, as a person would. No file is opened or looked for."""

import collections
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from ..sequences import ListedSequence, PictureSequence

_SHORTEST_CLIP = 5  # frames; a VAE makes a still of fewer
_USUAL_DIGITS = 3  # a number that is padded to this many looks like a frame's
_MOST_DIGITS = 9
_VERSION = re.compile(r"(?<![a-z])(v|ver[-_. ]?|version[-_. ]?)\Z", re.IGNORECASE)
_VIEW = re.compile(r"(?<![a-z])(take|cam|camera|view)[-_. ]?\Z", re.IGNORECASE)
_FROM_A_CAMERA = re.compile(r"(IMG|_MG|_?DSC[A-Z]?|DJI|GOPR|PICT|Screenshot)[-_ (]*")

_Name = tuple[str, ...]  # texts and numbers in turn, as in ("s_", "0001", "_v", "2", ".png")


class _Reading(NamedTuple):
    """What comes of taking one of the numbers in a family of names for the frame number."""

    place: int  # in a `_Name`
    groups: dict[PictureSequence, dict[int, _Name]]  # the names by their numbers; each group has two or more
    run_length: float  # the mean length of the runs of consecutive numbers
    digits: int  # the fewest
    is_labelled: bool  # the text before the number says that it counts versions or views


def sequences_among(pictures: list[Path]) -> list[ListedSequence]:
    """Return the sequences among these files: two or more pictures whose names differ in one number."""
    families: dict[tuple[Path, _Name], list[_Name]] = collections.defaultdict(list)  # names alike but for numbers
    for path in pictures:
        *parts, last = re.split("([0-9]+)", path.stem)
        name = (*parts, last + path.suffix)
        families[path.parent, name[::2]].append(name)
    return [sequence for (folder, _), names in families.items() for sequence in _sequences_of(folder, names)]


def _sequences_of(folder: Path, names: list[_Name]) -> list[ListedSequence]:
    """Group a family of names by its likeliest frame number, then those that are left by the next, and so on."""
    sequences = []
    places = list(range(1, len(names[0]), 2))
    while names:
        readings = [reading for place in places if (reading := _read(folder, names, place)).groups]
        if not readings:
            break
        chosen = _likeliest(readings)
        used: set[_Name] = set()
        for sequence, members in chosen.groups.items():
            numbers = tuple(sorted(members))
            if not _is_scattered(sequence, numbers):
                sequences.append(ListedSequence(sequence, numbers, _ambiguity(sequence, numbers, chosen, readings)))
                used.update(members.values())
        places.remove(chosen.place)
        names = [name for name in names if name not in used]
    return sequences


def _read(folder: Path, names: list[_Name], place: int) -> _Reading:
    """Group the names that differ only in the number at this place, and whose numbers are padded alike."""
    alike = collections.defaultdict(list)
    for name in names:
        if len(name[place]) <= _MOST_DIGITS:
            alike["".join(name[:place]), "".join(name[place + 1 :])].append(name)
    groups: dict[PictureSequence, dict[int, _Name]] = collections.defaultdict(dict)
    for (before, after), members in alike.items():
        paddings = {len(name[place]) for name in members if name[place].startswith("0")}
        shortest = min(len(name[place]) for name in members)
        for name in members:
            digits = max((padding for padding in paddings if padding <= len(name[place])), default=shortest)
            groups[PictureSequence(folder, before, digits, after)][int(name[place])] = name
    steps = sum(number - 1 in members for members in groups.values() for number in members)
    several = {sequence: members for sequence, members in groups.items() if len(members) > 1}
    digits = min((sequence.digits for sequence in several), default=0)
    label = names[0][place - 1]
    is_labelled = bool(_VERSION.search(label) or (_VIEW.search(label) and digits < _USUAL_DIGITS))
    return _Reading(place, several, len(names) / (len(names) - steps), digits, is_labelled)


def _likeliest(readings: list[_Reading]) -> _Reading:
    """Return the reading with the longest runs, unless the names themselves say otherwise.

    They do if they call a number a version or a view. They also do if their last number makes whole clips and is
    padded no less than the others: shot_001_0001.png to shot_300_0009.png are 300 clips, not nine.
    """
    readings = [reading for reading in readings if not reading.is_labelled] or readings
    last = readings[-1]
    enough_digits = min(_USUAL_DIGITS, max(reading.digits for reading in readings))
    if last.run_length >= _SHORTEST_CLIP and last.digits >= enough_digits:
        return last
    return max(readings, key=lambda reading: (reading.run_length, reading.digits, reading.place))


def _is_scattered(sequence: PictureSequence, numbers: tuple[int, ...]) -> bool:
    """Say whether the numbers are those of separate pictures, rather than of a clip that may lack some frames."""
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    gaps = sum(step > 1 for step in steps)
    if gaps and _FROM_A_CAMERA.fullmatch(sequence.before):
        return True
    is_regular = len(steps) > 1 and len(set(steps)) == 1
    return gaps > len(steps) / 2 and not is_regular


def _ambiguity(sequence: PictureSequence, numbers: tuple[int, ...], chosen: _Reading, readings: list[_Reading]) -> str:
    """Return a sentence that says why these pictures may not be one clip, or "" if there is no such reason."""
    if chosen.is_labelled:
        return "Their number seems to count versions or views, not frames."
    if len(numbers) < _SHORTEST_CLIP:
        return f"There are only {len(numbers)} of them."
    if _FROM_A_CAMERA.fullmatch(sequence.before):
        return "They are named as separate photographs are."
    for other in readings:
        if _is_a_rival(other, chosen):
            example = next(iter(other.groups)).pattern.name
            return f"Another number in their names could count the frames, as in {example}."
    return ""


def _is_a_rival(other: _Reading, chosen: _Reading) -> bool:
    """Say whether a person might well have chosen the other reading."""
    if other is chosen or other.is_labelled or other.run_length == 1:
        return False
    if other.place > chosen.place:
        return other.digits >= chosen.digits or other.run_length >= _SHORTEST_CLIP
    return other.digits >= chosen.digits and other.run_length > chosen.run_length
