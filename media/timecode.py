"""A file's timecode, and counting on from it."""

import re
from fractions import Fraction

import av


def timecode_of(container: av.container.InputContainer) -> str | None:
    places = [*(stream.metadata for stream in container.streams), container.metadata]
    found = (value for tags in places for key, value in tags.items() if key.lower() == "timecode")
    return next((text for text in found if re.fullmatch(r"\d\d:\d\d:\d\d[:;.]\d{2,3}", text)), None)


def advanced(timecode: str, rate: Fraction, seconds: Fraction, new_rate: Fraction) -> str:
    """So many seconds later. Drop-frame counting, marked by `;`, skips 2 of each 30 at all minutes but each tenth."""
    hours, minutes, second, frame = map(int, re.split("[:;.]", timecode))
    count, new_count = max(1, round(rate)), max(1, round(new_rate))
    skipped, minutes = count // 15 if timecode[8] != ":" and count % 30 == 0 else 0, 60 * hours + minutes
    number = (60 * minutes + second) * count + frame - skipped * (minutes - minutes // 10) + round(seconds * rate)
    tens, rest = divmod(number, 600 * count - 9 * skipped)
    number += skipped * (9 * tens + max(0, rest - skipped) // (60 * count - skipped))
    second, frame = divmod(number, count)
    mark = ";" if skipped and new_count == count else ":"
    return f"{second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}{mark}{frame * new_count // count:02}"
